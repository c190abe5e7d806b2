//! A storage in memory, whose files a test can reach and whose calls it can fail.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Mutex, MutexGuard},
};

use sealstore_containers::{
    Error, ObjectId, ObjectKind, ObjectName, Objects, Storage, StoreOptions,
};

#[derive(Clone, Default)]
pub(crate) struct Memory(Arc<Mutex<State>>);

#[derive(Default)]
pub(crate) struct State {
    pub(crate) files: BTreeMap<ObjectName, Vec<u8>>,
    /// The length of each read.
    pub(crate) reads: Vec<usize>,
    /// Sectors whose reading fails with `read_errno`, until their file is replaced.
    pub(crate) unreadable: BTreeSet<(ObjectName, usize)>,
    pub(crate) read_errno: i32,
    /// The disk is full for this kind.
    pub(crate) full_for: Option<ObjectKind>,
    /// The next creation of a container calls this before it stores anything.
    pub(crate) before_container: Option<Box<dyn FnOnce() + Send>>,
}

impl Memory {
    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    pub(crate) fn objects(&self) -> Objects {
        self.with_parity(StoreOptions::default().parity_percent)
    }

    pub(crate) fn with_parity(&self, percent: u8) -> Objects {
        let mut options = StoreOptions::default();
        options.parity_percent = percent;
        Objects::new(self.clone(), &options)
    }

    pub(crate) fn file(&self, name: ObjectName) -> Vec<u8> {
        self.state().files[&name].clone()
    }

    pub(crate) fn edit(&self, name: ObjectName, edit: impl FnOnce(&mut Vec<u8>)) {
        edit(self.state().files.entry(name).or_default());
    }

    pub(crate) fn take_reads(&self) -> Vec<usize> {
        std::mem::take(&mut self.state().reads)
    }
}

impl State {
    fn write(&mut self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        if self.full_for == Some(name.kind) {
            return Err(io::Error::from(io::ErrorKind::StorageFull).into());
        }
        self.unreadable.retain(|(file, _)| *file != name);
        self.files.insert(name, pieces.concat());
        Ok(())
    }
}

impl Storage for Memory {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let hook = self.state().before_container.take_if(|_| name.kind == ObjectKind::Container);
        hook.into_iter().for_each(|hook| hook());
        let mut state = self.state();
        if state.files.contains_key(&name) {
            return Err(Error::AlreadyExists);
        }
        state.write(name, pieces)
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.state().write(name, pieces)
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        let mut state = self.state();
        state.reads.push(length);
        let file = state.files.get(&name).ok_or(Error::NotFound)?;
        let start = file.len().min(offset as usize);
        let end = file.len().min(start.saturating_add(length));
        let sectors = (name, start / 4096)..(name, end.div_ceil(4096));
        if state.unreadable.range(sectors).next().is_some() {
            return Err(io::Error::from_raw_os_error(state.read_errno).into());
        }
        Ok(file[start..end].to_vec())
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.state().files.get(&name).map(|file| file.len() as u64).ok_or(Error::NotFound)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let state = self.state();
        let ids = state.files.keys().rev().filter(|name| name.kind == kind).map(|name| name.id);
        Ok(ids.filter(|&id| below.is_none_or(|below| id < below)).take(limit).collect())
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.state().files.remove(&name);
        Ok(())
    }
}
