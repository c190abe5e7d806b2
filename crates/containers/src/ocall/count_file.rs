//! Encrypted counts that the trusted core keeps outside: a hash table in a file, by linear probing.
//!
//! Nothing here is checked or made atomic. The core authenticates each value, and after a crash it
//! believes none.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use crate::{
    Error,
    environment::{FileSystem, OpenFile, OpenMode},
    io_errors::{AtPath, if_present},
};

const HEADER_BYTES: u64 = 24;
/// A row has a byte that marks it as used, then the slot, and then the value.
const KEY_BYTES: usize = 9;
const FIRST_ROWS: u64 = 1 << 12;
const MAX_ROWS: u64 = 1 << 42;
const MAX_VALUE_BYTES: u64 = 1 << 20;

/// Slot *n* is first tried in row *n*, so slots that count up from 0 leave no gaps in the file.
pub(super) struct CountFile {
    path: PathBuf,
    files: Arc<dyn FileSystem>,
    file: Box<dyn OpenFile>,
    value_bytes: u64,
    rows: u64,
    used: u64,
}

impl CountFile {
    /// Opens a table, unless its file is missing or malformed.
    pub(super) fn open(files: Arc<dyn FileSystem>, path: &Path) -> io::Result<Option<Self>> {
        let Some(file) = if_present(files.open(path, OpenMode::Update))? else { return Ok(None) };
        let mut header = [[0; 8]; 3];
        read_or_zero(&*file, header.as_flattened_mut(), 0)?;
        let [value_bytes, rows, used] = header.map(u64::from_le_bytes);
        let is_sound = value_bytes <= MAX_VALUE_BYTES && rows <= MAX_ROWS && used < rows;
        Ok(is_sound.then(|| Self { files, path: path.into(), file, value_bytes, rows, used }))
    }

    /// Replaces any file at `path` with an empty table.
    pub(super) fn create(
        files: Arc<dyn FileSystem>,
        path: &Path,
        value_bytes: usize,
    ) -> Result<Self, Error> {
        if value_bytes as u64 > MAX_VALUE_BYTES {
            return Err(Error::BadRequest("a count's value is over 1 MiB"));
        }
        Ok(Self::with_rows(files, path, value_bytes as u64, FIRST_ROWS)?)
    }

    fn with_rows(
        files: Arc<dyn FileSystem>,
        path: &Path,
        value_bytes: u64,
        rows: u64,
    ) -> io::Result<Self> {
        let file = files.open(path, OpenMode::Truncate)?;
        Ok(Self { files, path: path.into(), file, value_bytes, rows, used: 0 })
    }

    /// The value of a slot; empty if it has none.
    pub(super) fn read(&self, slot: u64) -> io::Result<Bytes> {
        let mut row = vec![0; self.row_bytes()];
        self.find(slot, &mut row)?;
        Ok(if slot_of(&row).is_some() { Bytes::from(row).slice(KEY_BYTES..) } else { Bytes::new() })
    }

    pub(super) fn write<'a>(
        &mut self,
        values: impl Iterator<Item = (u64, &'a [u8])>,
    ) -> Result<(), Error> {
        for (slot, value) in values {
            if value.len() as u64 != self.value_bytes {
                return Err(Error::BadRequest("the values of a count table differ in length"));
            }
            if self.used >= self.rows / 8 * 5 {
                self.grow()?;
            }
            self.put(slot, &[&[1], &slot.to_le_bytes()[..], value].concat())?;
        }
        let header = [self.value_bytes, self.rows, self.used].map(u64::to_le_bytes);
        Ok(self.file.write_all_at(header.as_flattened(), 0)?)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync()?;
        self.path.parent().map_or(Ok(()), |folder| self.files.sync_folder(folder))
    }

    fn put(&mut self, slot: u64, row: &[u8]) -> io::Result<()> {
        let mut key = [0; KEY_BYTES];
        let offset = self.find(slot, &mut key)?;
        self.used += u64::from(slot_of(&key).is_none());
        self.file.write_all_at(row, offset)
    }

    /// Fills `row` from the row that has `slot` or is free for it, and returns its offset.
    fn find(&self, slot: u64, row: &mut [u8]) -> io::Result<u64> {
        for step in 0..self.rows {
            let offset = self.offset((slot % self.rows + step) % self.rows);
            read_or_zero(&*self.file, row, offset)?;
            if slot_of(row).is_none_or(|found| found == slot) {
                return Ok(offset);
            }
        }
        Err(io::Error::new(ErrorKind::InvalidData, "it has no free row")).at(&self.path)
    }

    fn grow(&mut self) -> io::Result<()> {
        let unfinished = self.path.with_added_extension("new");
        let grown = self.copy_to(&unfinished).and_then(|grown| {
            self.files.rename(&unfinished, &self.path)?;
            Ok(Self { path: self.path.clone(), ..grown })
        });
        *self = grown.inspect_err(|_| _ = self.files.remove_file(&unfinished))?;
        Ok(())
    }

    fn copy_to(&self, path: &Path) -> io::Result<Self> {
        let mut grown = Self::with_rows(self.files.clone(), path, self.value_bytes, 2 * self.rows)?;
        let (length, mut row) = (self.file.metadata()?.length, vec![0; self.row_bytes()]);
        for offset in (0..self.rows).map(|row| self.offset(row)).take_while(|&at| at < length) {
            read_or_zero(&*self.file, &mut row, offset)?;
            slot_of(&row).map(|slot| grown.put(slot, &row)).transpose()?;
        }
        Ok(grown)
    }

    fn row_bytes(&self) -> usize {
        KEY_BYTES + self.value_bytes as usize
    }

    fn offset(&self, row: u64) -> u64 {
        HEADER_BYTES + row * self.row_bytes() as u64
    }
}

fn slot_of(row: &[u8]) -> Option<u64> {
    Some(u64::from_le_bytes(*row.strip_prefix(&[1])?.first_chunk()?))
}

/// Rows past the end of the file are free.
fn read_or_zero(file: &dyn OpenFile, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    match file.read_exact_at(bytes, offset) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            bytes.fill(0);
            Ok(())
        }
        read => read,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::disk::RealDisk;

    #[test]
    fn each_slot_keeps_its_last_value_through_growth_and_reopening() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("counts");
        let slots = || (0..3 * FIRST_ROWS).map(|n| n.wrapping_mul(n).wrapping_mul(0x9e37_79b9));
        let mut table = CountFile::create(Arc::new(RealDisk), &path, 8).unwrap();
        for round in 0..2 {
            let values: Vec<_> = slots().map(|slot| (slot, (slot + round).to_le_bytes())).collect();
            table.write(values.iter().map(|(slot, value)| (*slot, &value[..]))).unwrap();
            table = CountFile::open(Arc::new(RealDisk), &path).unwrap().unwrap();
        }
        assert!(slots().all(|slot| table.read(slot).unwrap() == (slot + 1).to_le_bytes()[..]));
        assert!(table.read(2).unwrap().is_empty() && table.used == 3 * FIRST_ROWS);
        assert!(table.write([(0, &[0; 7][..])].into_iter()).is_err());

        std::fs::write(&path, [0xff; 100]).unwrap();
        assert!(CountFile::open(Arc::new(RealDisk), &path).unwrap().is_none());
    }
}
