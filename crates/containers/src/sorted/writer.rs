//! Writes a run, in one pass.

use std::{
    io::{self, BufWriter, Write},
    mem,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::run::{Run, Shape};
use crate::{
    encoding::append_checksum,
    environment::{FileSystem, OpenMode, Sequential},
};

/// A block ends with the entry that takes it to this length.
const BLOCK_BYTES: usize = 4 << 10;

/// Takes entries in the order of their keys. Dropping it before it is finished deletes its file.
pub(crate) struct RunWriter {
    file: BufWriter<Sequential>,
    unfinished: Unfinished,
    shape: Shape,
    /// The block that is filling at each level, the leaf first.
    levels: Vec<Filling>,
}

#[derive(Default)]
struct Filling {
    bytes: Vec<u8>,
    last_key: Vec<u8>,
}

struct Unfinished {
    files: Arc<dyn FileSystem>,
    path: Option<PathBuf>,
}

impl RunWriter {
    pub(super) fn create(files: Arc<dyn FileSystem>, dir: &Path, number: u64) -> io::Result<Self> {
        let shape = Shape { number, ..Shape::default() };
        let path = dir.join(shape.file_name());
        let file = Sequential::new(files.open(&path, OpenMode::Truncate)?);
        let unfinished = Unfinished { files, path: Some(path) };
        Ok(Self {
            file: BufWriter::with_capacity(64 << 10, file),
            unfinished,
            shape,
            levels: vec![],
        })
    }

    /// The key must be far shorter than a block.
    pub(crate) fn push(&mut self, key: &[u8], value: &[u8]) -> io::Result<()> {
        self.shape.entries += 1;
        self.push_at(0, key, value)
    }

    /// Opens the run, unless it has no entries.
    pub(super) fn finish(mut self) -> io::Result<Option<Run>> {
        if self.levels.is_empty() {
            return Ok(None);
        }
        // The top level has not ended a block yet, or there would be one above it.
        let mut level = 0;
        while level + 1 < self.levels.len() {
            self.end_block(level)?;
            level += 1;
        }
        (self.shape.root, self.shape.height) = (self.shape.length, self.levels.len() as u8);
        self.write_block(level)?;
        let file = self.file.into_inner().map_err(io::IntoInnerError::into_error)?.file;
        let path = self.unfinished.path.take().unwrap_or_default();
        Run::in_file(file, path, self.shape).map(Some)
    }

    fn push_at(&mut self, level: usize, key: &[u8], value: &[u8]) -> io::Result<()> {
        if level == self.levels.len() {
            self.levels.push(Filling::default());
        }
        let Filling { bytes, last_key } = &mut self.levels[level];
        bytes.extend((key.len() as u16).to_le_bytes());
        bytes.extend((value.len() as u32).to_le_bytes());
        bytes.extend(key);
        bytes.extend(value);
        key.clone_into(last_key);
        if bytes.len() >= BLOCK_BYTES { self.end_block(level) } else { Ok(()) }
    }

    /// Writes a level's block if it has any entries, and adds it to its parent.
    fn end_block(&mut self, level: usize) -> io::Result<()> {
        if self.levels[level].bytes.is_empty() {
            return Ok(());
        }
        let offset = self.shape.length;
        let last_key = self.write_block(level)?;
        let length = (self.shape.length - offset) as u32;
        let place = [&offset.to_le_bytes()[..], &length.to_le_bytes()].concat();
        self.push_at(level + 1, &last_key, &place)
    }

    /// Returns the block's last key.
    fn write_block(&mut self, level: usize) -> io::Result<Vec<u8>> {
        let Filling { mut bytes, last_key } = mem::take(&mut self.levels[level]);
        append_checksum(self.shape.seed(self.shape.length), &mut bytes);
        self.shape.length += bytes.len() as u64;
        self.file.write_all(&bytes).map(|()| last_key)
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(path) = &self.path {
            self.files.remove_file(path).ok();
        }
    }
}
