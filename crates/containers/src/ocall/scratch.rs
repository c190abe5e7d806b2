//! Encrypted pages that the trusted core has no memory for, in a file with no name.

use std::{collections::HashMap, io, sync::Arc};

use parking_lot::Mutex;

use crate::{Error, access::Access, environment::OpenFile};

pub(crate) struct Scratch {
    access: Arc<Access>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// It is created when the first page is written.
    file: Option<Box<dyn OpenFile>>,
    slots: HashMap<u32, Extent>,
    end: u64,
}

#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    length: usize,
    capacity: usize,
}

impl Scratch {
    pub(crate) fn new(access: Arc<Access>) -> Self {
        Self { access, state: Mutex::default() }
    }

    pub(super) fn write(&self, slot: u32, page: &[u8]) -> io::Result<()> {
        let State { file, slots, end } = &mut *self.state.lock();
        let file = match file {
            Some(file) => file,
            none => none.insert(self.create_file()?),
        };
        let fitting = slots.remove(&slot).filter(|extent| extent.capacity >= page.len());
        let extent = fitting.unwrap_or_else(|| {
            // A page that grows leaves its old extent unused. Doubling bounds that waste.
            let (offset, capacity) = (*end, page.len().next_power_of_two());
            *end += capacity as u64;
            Extent { offset, length: 0, capacity }
        });
        file.write_all_at(page, extent.offset)?;
        slots.insert(slot, Extent { length: page.len(), ..extent });
        Ok(())
    }

    pub(super) fn read(&self, slot: u32) -> Result<Vec<u8>, Error> {
        let State { file, slots, .. } = &*self.state.lock();
        let (file, extent) = file.as_ref().zip(slots.get(&slot)).ok_or(Error::NotFound)?;
        let mut page = vec![0; extent.length];
        file.read_exact_at(&mut page, extent.offset)?;
        Ok(page)
    }

    pub(super) fn clear(&self) {
        *self.state.lock() = State::default();
    }

    /// A reader may have no right to write under the store, so it falls back to a temporary folder.
    fn create_file(&self) -> io::Result<Box<dyn OpenFile>> {
        let files = &self.access.files;
        files
            .create_unnamed(&self.access.index_folder())
            .or_else(|_| files.create_unnamed(&files.temporary_root()))
    }
}
