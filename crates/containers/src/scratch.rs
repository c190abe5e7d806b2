//! Pages that the trusted core has no memory for, in a file with no name.

use std::{collections::HashMap, io, path::Path};

use crate::{
    Error,
    environment::{FileSystem, OpenFile},
};

#[derive(Default)]
pub(crate) struct Scratch {
    file: Option<Box<dyn OpenFile>>,
    slots: HashMap<u32, Extent>,
    end: u64,
}

#[derive(Clone, Copy)]
struct Extent {
    offset: u64,
    length: usize,
    room: usize,
}

impl Scratch {
    /// The file is made in `folder` when it is first needed.
    pub(crate) fn write(
        &mut self,
        files: &dyn FileSystem,
        folder: &Path,
        slot: u32,
        page: &[u8],
    ) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(
                files
                    .create_unnamed(folder)
                    .or_else(|_| files.create_unnamed(&files.temporary_root()))?,
            ),
        };
        let fitting = self.slots.remove(&slot).filter(|extent| extent.room >= page.len());
        let extent = fitting.unwrap_or_else(|| {
            // Pages grow, and doubling bounds the space that they leave behind.
            let (offset, room) = (self.end, page.len().next_power_of_two());
            self.end += room as u64;
            Extent { offset, length: 0, room }
        });
        file.write_all_at(page, extent.offset)?;
        self.slots.insert(slot, Extent { length: page.len(), ..extent });
        Ok(())
    }

    pub(crate) fn read(&self, slot: u32) -> Result<Vec<u8>, Error> {
        let (file, extent) =
            self.file.as_ref().zip(self.slots.get(&slot)).ok_or(Error::NotFound)?;
        let mut page = vec![0; extent.length];
        file.read_exact_at(&mut page, extent.offset)?;
        Ok(page)
    }
}
