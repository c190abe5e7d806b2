//! The simulated disk as the product sees it.

use std::{
    fmt,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use sealstore_containers::environment::{
    FileSystem, Metadata, OpenFile, OpenMode,
    disk::{Disk, Listing, OpenFolder, Space, TEMPORARY_PREFIX, Temporary},
};

use super::{
    image::{Image, Node},
    open_file::{Handle, Unfinished, describe},
    state::{Access, Operation},
};

pub(crate) struct Mount {
    pub(crate) access: Access,
    /// Only a disk that reports its inodes gets ballast for them.
    pub(crate) reports_inodes: bool,
}

impl Mount {
    fn handle(
        &self,
        operation: Operation,
        path: &Path,
        find: impl FnOnce(&mut Image) -> io::Result<Node>,
    ) -> io::Result<Handle> {
        self.access.perform(operation, path, |image| {
            let node = find(image)?;
            let failed_syncs = if node == Node::Folder { image.failed_syncs(path)? } else { 0 };
            Ok(Handle { access: self.access.clone(), path: path.into(), node, failed_syncs })
        })
    }

    fn new_name(&self, folder: &Path, prefix: &str) -> PathBuf {
        folder.join(format!("{prefix}{}", self.access.disk.image().new_number()))
    }
}

impl Disk for Mount {
    fn create_folder(&self, path: &Path) -> io::Result<()> {
        self.access.perform(Operation::Create, path, |image| image.create_folder(path))
    }

    fn open_folder(&self, path: &Path) -> io::Result<Box<dyn OpenFolder>> {
        Ok(Box::new(self.handle(Operation::Look, path, |image| image.node(path))?))
    }

    fn remove_folder(&self, path: &Path) -> io::Result<()> {
        self.access.perform(Operation::Remove, path, |image| image.remove_folder(path))
    }

    fn list<'a>(&self, folder: &'a Path) -> io::Result<Listing<'a>> {
        let entries = self.access.perform(Operation::Look, folder, |it| Ok(it.list(folder)))?;
        Ok(Box::new(entries.into_iter().map(Ok)))
    }

    fn create_temporary(&self, folder: &Path) -> io::Result<Box<dyn Temporary>> {
        let path = self.new_name(folder, TEMPORARY_PREFIX);
        let create = |image: &mut Image| image.create_file(&path).map(Node::File);
        let handle = self.handle(Operation::Create, &path, create)?;
        Ok(Box::new(Unfinished { handle, length: 0, is_named: false }))
    }

    fn read(&self, path: &Path, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        self.access.perform(Operation::Read { offset, length }, path, |image| {
            Ok(image.file(image.file_at(path)?).read(offset, length)?.to_vec())
        })
    }

    fn length(&self, path: &Path) -> io::Result<u64> {
        self.metadata(path).map(|found| found.length)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.access.perform(Operation::Remove, path, |image| image.remove_file(path))
    }

    fn space(&self, _: &Path) -> Option<Space> {
        Some(self.access.disk.image().space())
    }

    fn inodes(&self, _: &Path) -> Option<Space> {
        self.reports_inodes.then(|| self.access.disk.image().inodes())
    }
}

impl FileSystem for Mount {
    fn open(&self, path: &Path, mode: OpenMode) -> io::Result<Box<dyn OpenFile>> {
        let may_create = matches!(mode, OpenMode::Create | OpenMode::Truncate);
        let operation = if may_create { Operation::Create } else { Operation::Look };
        let handle = self.handle(operation, path, |image| match image.node(path) {
            Err(_) if may_create => image.create_file(path).map(Node::File),
            Ok(Node::File(number)) if mode == OpenMode::Truncate => {
                image.truncate(number);
                Ok(Node::File(number))
            }
            found => found,
        })?;
        Ok(Box::new(handle))
    }

    fn create_unnamed(&self, folder: &Path) -> io::Result<Box<dyn OpenFile>> {
        let path = self.new_name(folder, "unnamed-");
        let handle = self.handle(Operation::Create, &path, |image| {
            let number = image.create_file(&path)?;
            image.remove_file(&path).map(|()| Node::File(number))
        })?;
        Ok(Box::new(handle))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.access.perform(Operation::Look, path, |image| Ok(describe(image, image.node(path)?)))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.access.perform(Operation::Rename, to, |image| image.rename(from, to))
    }

    fn create_folders(&self, path: &Path) -> io::Result<()> {
        if self.access.disk.image().node(path).is_ok() {
            return Ok(());
        }
        path.parent().map_or(Ok(()), |parent| self.create_folders(parent))?;
        match self.create_folder(path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            created => created,
        }
    }

    fn remove_tree(&self, path: &Path) -> io::Result<()> {
        for entry in self.list(path)? {
            let entry = entry?;
            match entry.is_file {
                true => self.remove_file(&path.join(entry.name))?,
                false => self.remove_tree(&path.join(entry.name))?,
            }
        }
        self.remove_folder(path)
    }

    /// It is on the same disk, so it is full when that is.
    fn temporary_root(&self) -> PathBuf {
        "/tmp".into()
    }

    fn create_temporary_folder(&self) -> io::Result<PathBuf> {
        let path = self.new_name(&self.temporary_root(), "private-");
        self.create_folders(&path).map(|()| path)
    }
}

impl fmt::Debug for Mount {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Mount").field(&self.access.name).finish()
    }
}
