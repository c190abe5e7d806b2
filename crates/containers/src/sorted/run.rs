//! Reads a run, which is a tree of blocks in one file.
//!
//! A block is a series of entries, each the key's length (2), the value's (4), the key and the
//! value, and then a checksum. An inner block has an entry for each child: the child's last key,
//! with its offset (8) and length (4). The root is the file's last block.

use std::{
    io::{self, ErrorKind},
    iter,
    ops::Range,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use bytes::Bytes;

use super::{Entries, Entry};
use crate::{
    encoding::{Fields, strip_checksum},
    environment::{FileSystem, OpenFile, OpenMode},
    io_errors::AtPath,
};

pub(super) const RUN_SUFFIX: &str = ".run";

/// What the manifest says of a run.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    /// It is random, so that no two runs ever have the same name.
    pub(super) number: u64,
    pub(super) entries: u64,
    /// Where the root starts.
    pub(super) root: u64,
    /// The length of the file.
    pub(super) length: u64,
    /// How many blocks lead from the root to an entry.
    pub(super) height: u8,
}

impl Shape {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        let numbers = [self.number, self.entries, self.root, self.length];
        out.extend(numbers.into_iter().flat_map(u64::to_le_bytes).chain([self.height]));
    }

    pub(super) fn decode(fields: &mut Fields) -> Option<Self> {
        let (number, entries) = (fields.u64()?, fields.u64()?);
        let (root, length, [height]) = (fields.u64()?, fields.u64()?, fields.array()?);
        (height > 0).then_some(Self { number, entries, root, length, height })
    }

    pub(super) fn file_name(&self) -> String {
        format!("{:016x}{RUN_SUFFIX}", self.number)
    }

    /// Ties a block's checksum to its run and its place.
    pub(super) fn seed(&self, offset: u64) -> u32 {
        crc32fast::hash([self.number.to_le_bytes(), offset.to_le_bytes()].as_flattened())
    }
}

pub(super) struct Run {
    pub(super) shape: Shape,
    pub(super) path: PathBuf,
    file: Box<dyn OpenFile>,
    is_damaged: AtomicBool,
}

impl Run {
    pub(super) fn open(files: &dyn FileSystem, dir: &Path, shape: Shape) -> io::Result<Self> {
        let path = dir.join(shape.file_name());
        Self::in_file(files.open(&path, OpenMode::Read)?, path, shape)
    }

    pub(super) fn in_file(
        file: Box<dyn OpenFile>,
        path: PathBuf,
        shape: Shape,
    ) -> io::Result<Self> {
        let run = Self { shape, path, file, is_damaged: AtomicBool::new(false) };
        if run.file.metadata()?.length == shape.length { Ok(run) } else { run.fail() }
    }

    pub(super) fn is_damaged(&self) -> bool {
        self.is_damaged.load(SeqCst)
    }

    pub(super) fn sync(&self) -> io::Result<()> {
        self.file.sync()
    }

    fn read(&self, place: Range<u64>) -> io::Result<Block> {
        if place.is_empty() || place.end > self.shape.length {
            return self.fail();
        }
        let mut bytes = vec![0; (place.end - place.start) as usize];
        let read = self.file.read_exact_at(&mut bytes, place.start);
        read.inspect_err(|_| self.is_damaged.store(true, SeqCst))?;
        Block::parse(bytes, place.start, &self.shape).map_or_else(|| self.fail(), Ok)
    }

    fn fail<T>(&self) -> io::Result<T> {
        self.is_damaged.store(true, SeqCst);
        Err(io::Error::new(ErrorKind::InvalidData, "it is damaged")).at(&self.path)
    }
}

/// A block that has passed its checksum, and a place in it.
struct Block {
    offset: u64,
    bytes: Vec<u8>,
    /// Where each entry's key starts, where its value starts, and where that ends.
    bounds: Vec<[usize; 3]>,
    at: usize,
}

impl Block {
    fn parse(bytes: Vec<u8>, offset: u64, shape: &Shape) -> Option<Self> {
        let content = strip_checksum(shape.seed(offset), &bytes)?;
        let (mut fields, mut bounds) = (Fields(content), Vec::new());
        while !fields.0.is_empty() {
            let (key, value) = (usize::from(fields.u16()?), fields.u32()? as usize);
            let start = content.len() - fields.0.len();
            fields.0 = fields.0.get(key + value..)?;
            bounds.push([start, start + key, start + key + value]);
        }
        (!bounds.is_empty()).then_some(Self { offset, bytes, bounds, at: 0 })
    }

    fn current(&self) -> Option<(&[u8], &[u8])> {
        let &[key, value, end] = self.bounds.get(self.at)?;
        Some((&self.bytes[key..value], &self.bytes[value..end]))
    }

    fn child(&self) -> Option<Range<u64>> {
        let mut fields = Fields(self.current()?.1);
        let offset = fields.u64()?;
        Some(offset..offset.checked_add(fields.u32()?.into())?)
    }
}

/// A place in a run. It keeps the blocks that lead there, so that a near place costs no reads.
pub(super) struct Cursor {
    run: Arc<Run>,
    path: Vec<Block>,
}

impl Cursor {
    pub(super) fn new(run: Arc<Run>) -> Self {
        Self { run, path: Vec::new() }
    }

    pub(super) fn find(&mut self, key: &[u8]) -> io::Result<Option<Bytes>> {
        let found = self.seek(key)?.filter(|(found, _)| *found == key);
        Ok(found.map(|(_, value)| Bytes::copy_from_slice(value)))
    }

    /// The entries from the key `start` on.
    pub(super) fn entries_from(mut self, start: &[u8]) -> Entries<'static> {
        let mut next = Some(start.to_vec());
        Box::new(iter::from_fn(move || {
            let entry = self.next_entry(&next.take()?).transpose()?;
            next = entry.as_ref().ok().map(|(key, _)| [key, &[0][..]].concat());
            Some(entry)
        }))
    }

    /// Like [`seek`](Self::seek), for a key that comes right after the present one.
    fn next_entry(&mut self, key: &[u8]) -> io::Result<Option<Entry>> {
        let found = match self.path.last_mut() {
            Some(leaf) if leaf.at + 1 < leaf.bounds.len() => {
                leaf.at += 1;
                leaf.current()
            }
            _ => self.seek(key)?,
        };
        match found.map(|(key, value)| (key.to_vec(), Bytes::copy_from_slice(value))) {
            // Keys that are out of order could make a scan go on for ever.
            Some((found, _)) if found[..] < *key => self.run.fail(),
            entry => Ok(entry),
        }
    }

    /// The first entry whose key is at least `key`.
    fn seek(&mut self, key: &[u8]) -> io::Result<Option<(&[u8], &[u8])>> {
        let Shape { root, length, height, .. } = self.run.shape;
        let mut place = root..length;
        for depth in 0..usize::from(height) {
            if self.path.get(depth).is_none_or(|block| block.offset != place.start) {
                self.path.truncate(depth);
                self.path.push(self.run.read(place.clone())?);
            }
            let block = &mut self.path[depth];
            block.at = block.bounds.partition_point(|it| block.bytes[it[0]..it[1]] < *key);
            if block.current().is_none() {
                return Ok(None);
            }
            if depth + 1 < usize::from(height) {
                place = block.child().map_or_else(|| self.run.fail(), Ok)?;
            }
        }
        Ok(self.path.last().and_then(Block::current))
    }
}
