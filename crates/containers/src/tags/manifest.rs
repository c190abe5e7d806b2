//! The file that says which runs make up the index, and how far they reach.

use std::{
    io::{self, ErrorKind},
    path::Path,
};

use bytes::Bytes;

use super::format::Shape;
use crate::{
    encoding::{Fields, append_checksum, strip_checksum},
    environment::{FileSystem, OpenMode},
    io_errors::{AtPath, if_present},
};

pub(super) const FILE_NAME: &str = "tags.manifest";
const NEXT_FILE_NAME: &str = "tags.manifest.next";
/// Another version's index is simply rebuilt.
const MAGIC: [u8; 8] = *b"SEALTAG1";
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Manifest {
    /// The oldest comes first.
    pub(super) runs: Vec<Shape>,
    pub(super) cursor: Bytes,
}

impl Manifest {
    /// A missing manifest is that of an empty index.
    pub(super) fn read(files: &dyn FileSystem, dir: &Path) -> io::Result<Self> {
        let path = dir.join(FILE_NAME);
        let Some(bytes) = if_present(files.read(&path, 0, MAX_BYTES))? else {
            return Ok(Self::default());
        };
        Self::decode(&bytes).ok_or(ErrorKind::InvalidData.into()).at(&path)
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let mut fields = Fields(strip_checksum(0, bytes)?.strip_prefix(&MAGIC)?);
        let mut runs = Vec::new();
        for _ in 0..fields.u32()? {
            runs.push(Shape {
                number: fields.u64()?,
                entries: fields.u32()?,
                containers: fields.u32()?,
                directory_bits: fields.u32()?,
            });
        }
        Some(Self { runs, cursor: Bytes::copy_from_slice(fields.0) })
    }

    /// Replaces the manifest atomically and durably.
    pub(super) fn write(&self, files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend((self.runs.len() as u32).to_le_bytes());
        for run in &self.runs {
            bytes.extend(run.number.to_le_bytes());
            let counts = [run.entries, run.containers, run.directory_bits];
            bytes.extend(counts.into_iter().flat_map(u32::to_le_bytes));
        }
        bytes.extend(&self.cursor);
        append_checksum(0, &mut bytes);

        files.create_folders(dir)?;
        let next = dir.join(NEXT_FILE_NAME);
        let file = files.open(&next, OpenMode::Truncate)?;
        file.write_all_at(&bytes, 0)?;
        file.sync()?;
        files.rename(&next, &dir.join(FILE_NAME))?;
        files.sync_folder(dir)
    }

    /// Makes the index empty for whoever opens it next.
    pub(super) fn remove(files: &dyn FileSystem, dir: &Path) -> io::Result<()> {
        if files.remove_if_present(&dir.join(FILE_NAME))? { files.sync_folder(dir) } else { Ok(()) }
    }
}
