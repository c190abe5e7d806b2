//! What the trusted core's layers run on while they fill a store.

use std::{
    fs,
    io::{self, Write},
    path::Path,
    sync::Arc,
};

use rand::RngCore;
use sealstore_boundary::{Platform, PlatformError, SealingKey};
use sealstore_containers::{
    Store,
    environment::disk::{Disk, Listing, OpenFolder, RealDisk, Space, Temporary},
};
use sealstore_proto::Rope;

/// Stands in for an unshielded daemon.
pub(super) struct Machine {
    store: Arc<Store>,
    key: Vec<u8>,
}

impl Machine {
    /// It unseals what the daemon whose home folder is `home` has sealed.
    pub(super) fn new(store: Arc<Store>, home: &Path) -> Self {
        let digits = fs::read_to_string(home.join("machine.key")).unwrap();
        let byte = |at: usize| u8::from_str_radix(&digits[2 * at..][..2], 16).unwrap();
        Self { store, key: (0..32).map(byte).collect() }
    }
}

impl Platform for Machine {
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        rand::rng().fill_bytes(bytes);
        Ok(())
    }

    fn sealing_key(&self, _request: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        Ok(SealingKey { secret: self.key.clone().into(), request: Vec::new(), is_outdated: false })
    }

    fn report(&self, _target: &[u8], _data: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        Err(PlatformError)
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        Ok(self.store.serve_vectored(request))
    }
}

/// The real disk, with no syncs, and with each file written straight under its final name.
#[derive(Debug)]
pub(super) struct UnsyncedDisk;

struct UnsyncedFolder;

#[derive(Default)]
struct Unwritten(Vec<u8>);

impl Disk for UnsyncedDisk {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        RealDisk.create_folder(path)
    }

    fn open_folder(&self, _path: &Path) -> io::Result<Box<dyn OpenFolder>> {
        Ok(Box::new(UnsyncedFolder))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        RealDisk.remove_folder(path)
    }

    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>> {
        RealDisk.list(folder)
    }

    fn create_temporary(&self, _folder: &Path) -> io::Result<Box<dyn Temporary>> {
        Ok(Box::new(Unwritten::default()))
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        RealDisk.read(path, offset, length)
    }

    fn length(&self, path: &Path) -> io::Result<u64> {
        RealDisk.length(path)
    }

    fn link(&self, from: &Path, to: &Path) -> io::Result<()> {
        RealDisk.link(from, to)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        RealDisk.remove_file(path)
    }

    fn space(&self, path: &Path) -> Option<Space> {
        RealDisk.space(path)
    }
}

impl OpenFolder for UnsyncedFolder {
    fn sync(&self) -> io::Result<()> {
        Ok(())
    }
}

impl Write for Unwritten {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Temporary for Unwritten {
    fn sync(&mut self) -> io::Result<()> {
        Ok(())
    }

    fn rename_new(self: Box<Self>, path: &Path) -> io::Result<()> {
        fs::File::create_new(path)?.write_all(&self.0)
    }

    fn rename_over(self: Box<Self>, path: &Path) -> io::Result<()> {
        fs::write(path, &self.0)
    }
}
