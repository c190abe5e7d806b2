//! The file that says which runs make up the index, and how far they reach.

use std::{
    fs::{self, File},
    io::{self, ErrorKind, Read, Write},
    path::Path,
};

use bytes::Bytes;

use super::format::Shape;
use crate::{
    encoding::{Fields, append_checksum, strip_checksum},
    files::{self, AtPath, if_present},
};

pub(super) const FILE_NAME: &str = "tags.manifest";
const NEXT_FILE_NAME: &str = "tags.manifest.next";
/// Another version's index is simply rebuilt.
const MAGIC: [u8; 8] = *b"SEALTAG1";
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Manifest {
    /// Oldest first.
    pub(super) runs: Vec<Shape>,
    pub(super) cursor: Bytes,
}

impl Manifest {
    /// A missing manifest is that of an empty index.
    pub(super) fn read(dir: &Path) -> io::Result<Self> {
        let path = dir.join(FILE_NAME);
        let Some(file) = if_present(File::open(&path)).at(&path)? else {
            return Ok(Self::default());
        };
        let mut bytes = Vec::new();
        file.take(MAX_BYTES).read_to_end(&mut bytes).at(&path)?;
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
    pub(super) fn write(&self, dir: &Path) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        bytes.extend((self.runs.len() as u32).to_le_bytes());
        for run in &self.runs {
            bytes.extend(run.number.to_le_bytes());
            let counts = [run.entries, run.containers, run.directory_bits];
            bytes.extend(counts.into_iter().flat_map(u32::to_le_bytes));
        }
        bytes.extend(&self.cursor);
        append_checksum(0, &mut bytes);

        fs::create_dir_all(dir).at(dir)?;
        let next = dir.join(NEXT_FILE_NAME);
        let mut file = File::create(&next).at(&next)?;
        file.write_all(&bytes).and_then(|()| file.sync_all()).at(&next)?;
        fs::rename(&next, dir.join(FILE_NAME)).at(&next)?;
        files::sync_folder(dir)
    }

    /// Makes the index empty for whoever opens it next.
    pub(super) fn remove(dir: &Path) -> io::Result<()> {
        if files::remove_file(&dir.join(FILE_NAME))? { files::sync_folder(dir) } else { Ok(()) }
    }
}
