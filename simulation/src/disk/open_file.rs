//! The open files and folders of the simulated disk.

use std::{
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
};

use sealstore_containers::environment::{
    LockKind, Metadata, OpenFile,
    disk::{OpenFolder, Temporary},
};

use super::{
    file::media_error,
    image::{Image, Node},
    state::{Access, Operation},
};

pub(super) struct Handle {
    pub(super) access: Access,
    pub(super) path: PathBuf,
    pub(super) node: Node,
    /// A folder's failed syncs when it was opened. As on Linux, only later ones are reported.
    pub(super) failed_syncs: u64,
}

/// A file that is removed unless it gets a name.
pub(super) struct Unfinished {
    pub(super) handle: Handle,
    pub(super) length: u64,
    pub(super) is_named: bool,
}

pub(super) fn describe(image: &Image, node: Node) -> Metadata {
    let Node::File(number) = node else {
        return Metadata { is_folder: true, ..Default::default() };
    };
    let length = image.file(number).len() as u64;
    Metadata { length, allocated: length, identity: (0, number), ..Default::default() }
}

impl Handle {
    fn number(&self) -> io::Result<u64> {
        match self.node {
            Node::File(number) => Ok(number),
            Node::Folder => Err(ErrorKind::IsADirectory.into()),
        }
    }
}

impl OpenFolder for Handle {
    fn sync(&self) -> io::Result<()> {
        let sync = |image: &mut Image| match image.failed_syncs(&self.path)? {
            failures if failures == self.failed_syncs => image.sync_folder(&self.path),
            _ => Err(media_error()),
        };
        let instead = |image: &mut Image| image.drop_unsynced_names(&self.path);
        self.access.perform_or(Operation::SyncFolder, &self.path, sync, instead)
    }
}

impl OpenFile for Handle {
    fn read_at(&self, into: &mut [u8], offset: u64) -> io::Result<usize> {
        self.access.perform(Operation::Read { offset, length: into.len() }, &self.path, |image| {
            let bytes = image.file(self.number()?).read(offset, into.len())?;
            into[..bytes.len()].copy_from_slice(bytes);
            Ok(bytes.len())
        })
    }

    fn write_all_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.access.perform(Operation::Write { offset, length: bytes.len() }, &self.path, |image| {
            image.write(self.number()?, offset as usize, bytes)
        })
    }

    fn metadata(&self) -> io::Result<Metadata> {
        self.access.perform(Operation::Look, &self.path, |image| Ok(describe(image, self.node)))
    }

    fn truncate(&self) -> io::Result<()> {
        self.access.perform(Operation::Write { offset: 0, length: 0 }, &self.path, |image| {
            self.number().map(|number| image.truncate(number))
        })
    }

    fn sync(&self) -> io::Result<()> {
        let Node::File(number) = self.node else { return OpenFolder::sync(self) };
        let sync = |image: &mut Image| {
            image.file_mut(number).sync();
            Ok(())
        };
        let instead = |image: &mut Image| image.file_mut(number).drop_unsynced();
        self.access.perform_or(Operation::SyncFile, &self.path, sync, instead)
    }

    /// No two processes that take locks are ever alive on one disk.
    fn try_lock(&self, _: LockKind) -> io::Result<bool> {
        Ok(true)
    }
}

impl Unfinished {
    fn rename(&mut self, to: &Path, may_replace: bool) -> io::Result<()> {
        self.handle.access.perform(Operation::Rename, to, |image| match image.node(to) {
            Ok(_) if !may_replace => Err(ErrorKind::AlreadyExists.into()),
            _ => image.rename(&self.handle.path, to),
        })?;
        self.is_named = true;
        Ok(())
    }
}

impl Write for Unfinished {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.handle.write_all_at(bytes, self.length)?;
        self.length += bytes.len() as u64;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Temporary for Unfinished {
    fn sync(&mut self) -> io::Result<()> {
        OpenFile::sync(&self.handle)
    }

    fn rename_new(mut self: Box<Self>, path: &Path) -> io::Result<()> {
        self.rename(path, false)
    }

    fn rename_over(mut self: Box<Self>, path: &Path) -> io::Result<()> {
        self.rename(path, true)
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        let Handle { access, path, .. } = &self.handle;
        if !self.is_named {
            access.perform(Operation::Remove, path, |image| image.remove_file(path)).ok();
        }
    }
}
