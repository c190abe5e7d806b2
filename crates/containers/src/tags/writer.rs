//! Writes a run, in one pass.

use std::{
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    format::{ENTRY_BYTES, Entry, MAX_DIRECTORY_BITS, PAGE_ENTRIES, Shape},
    run::Run,
};
use crate::{
    ObjectId,
    encoding::append_checksum,
    environment::{FileSystem, OpenMode, Sequential},
};

/// Takes all the entries, in order of their tags, and then all the containers.
pub(super) struct RunWriter {
    files: Arc<dyn FileSystem>,
    file: BufWriter<Sequential>,
    path: PathBuf,
    /// Dropping the writer deletes the file until this is set.
    complete: bool,
    shape: Shape,
    offset: u64,
    block: Vec<u8>,
    bucket_sizes: Vec<u32>,
}

impl RunWriter {
    /// Starts run `number`, for at most `entries` entries.
    pub(super) fn create(
        files: Arc<dyn FileSystem>,
        dir: &Path,
        number: u64,
        entries: u32,
    ) -> io::Result<Self> {
        let directory_bits = (entries / 128).max(1).ilog2().min(MAX_DIRECTORY_BITS);
        let shape = Shape { number, entries: 0, containers: 0, directory_bits };
        let path = shape.path(dir);
        files.create_folders(dir)?;
        let file = BufWriter::with_capacity(
            256 << 10,
            Sequential::new(files.open(&path, OpenMode::Truncate)?),
        );
        let bucket_sizes = vec![0; 1 << directory_bits];
        Ok(Self {
            files,
            file,
            path,
            complete: false,
            shape,
            offset: 0,
            block: Vec::new(),
            bucket_sizes,
        })
    }

    pub(super) fn push_entry(&mut self, entry: Entry) -> io::Result<()> {
        self.block.extend(entry.encode());
        self.shape.entries += 1;
        self.bucket_sizes[self.shape.bucket_of(entry.tag)] += 1;
        if self.block.len() == PAGE_ENTRIES * ENTRY_BYTES {
            self.end_block()?;
        }
        Ok(())
    }

    pub(super) fn push_container(&mut self, container: ObjectId) -> io::Result<()> {
        self.end_block()?;
        self.block.extend(container.0.to_be_bytes());
        self.shape.containers += 1;
        Ok(())
    }

    /// Syncs the run, and opens it.
    pub(super) fn finish(mut self, dir: &Path) -> io::Result<Run> {
        self.end_block()?;
        let mut below = 0u32;
        for size in &self.bucket_sizes {
            self.block.extend(below.to_le_bytes());
            below += size;
        }
        self.end_block()?;
        self.file.flush().and_then(|()| self.file.get_ref().file.sync())?;
        let run = Run::open(&*self.files, dir, self.shape)?;
        self.complete = true;
        Ok(run)
    }

    fn end_block(&mut self) -> io::Result<()> {
        if !self.block.is_empty() {
            append_checksum(self.shape.seed(self.offset), &mut self.block);
            self.file.write_all(&self.block)?;
            self.offset += self.block.len() as u64;
            self.block.clear();
        }
        Ok(())
    }
}

impl Drop for RunWriter {
    fn drop(&mut self) {
        if !self.complete {
            // What stays behind is removed at the next opening.
            let _ = self.files.remove_file(&self.path);
        }
    }
}
