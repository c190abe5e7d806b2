//! Answers the calls for the counts of the privacy schemes.

use std::{path::PathBuf, sync::Arc};

use bytes::Bytes;
use parking_lot::Mutex;
use sealstore_proto::internal::{self as proto, CountTable};

use super::count_file::CountFile;
use crate::{Error, access::Access, envelope::MAX_PAYLOAD_BYTES, free_space::FreeSpace};

pub(crate) struct CountCalls {
    access: Arc<Access>,
    free_space: Arc<FreeSpace>,
    /// Each call holds this while it has a table open.
    in_use: Mutex<()>,
}

impl CountCalls {
    pub(crate) fn new(access: Arc<Access>, free_space: Arc<FreeSpace>) -> Self {
        Self { access, free_space, in_use: Mutex::default() }
    }

    pub(super) fn read(&self, call: &proto::ReadCounts) -> Result<Vec<Bytes>, Error> {
        let _alone = self.in_use.lock();
        let (file, mut room) = (
            CountFile::open(self.access.files.clone(), &self.count_path(call.table())?)?,
            MAX_PAYLOAD_BYTES,
        );
        let read = |&slot: &u64| {
            let value = file.as_ref().map(|file| file.read(slot)).transpose()?.unwrap_or_default();
            let left = room.checked_sub(value.len());
            room = left.ok_or(Error::BadRequest("the reply would be over 1 GiB"))?;
            Ok(value)
        };
        call.slots.iter().map(read).collect()
    }

    pub(super) fn write(&self, call: &proto::WriteCounts) -> Result<(), Error> {
        let (_alone, path) = (self.in_use.lock(), self.count_path(call.table())?);
        if call.slots.len() != call.values.len() {
            return Err(Error::BadRequest("each slot needs one value"));
        }
        if call.clear {
            self.access.files.remove_if_present(&path)?;
        }
        let mut file =
            match (CountFile::open(self.access.files.clone(), &path)?, call.values.first()) {
                (Some(file), _) => file,
                (None, Some(first)) => {
                    CountFile::create(self.access.files.clone(), &path, first.len())?
                }
                (None, None) => return Ok(()),
            };
        if !call.values.is_empty() {
            self.free_space.admit()?;
            file.write(call.slots.iter().copied().zip(call.values.iter().map(|it| &it[..])))?;
        }
        Ok(if call.sync { file.sync() } else { Ok(()) }?)
    }

    fn count_path(&self, table: CountTable) -> Result<PathBuf, Error> {
        self.access.check_writer()?;
        Ok(self.access.index_folder().join(match table {
            CountTable::Saved => "counts.saved",
            CountTable::Overflow => "counts.overflow",
        }))
    }
}
