//! Answers the calls for the counts of the privacy schemes.

use std::path::PathBuf;

use bytes::Bytes;
use sealstore_proto::internal::{self as wire, CountTable};

use crate::{Error, Store, counts::CountFile, envelope::MAX_PAYLOAD_BYTES};

impl Store {
    pub(super) fn read_counts(&self, call: &wire::ReadCounts) -> Result<Vec<Bytes>, Error> {
        let _alone = self.counting.lock();
        let (file, mut room) =
            (CountFile::open(self.files(), &self.count_path(call.table())?)?, MAX_PAYLOAD_BYTES);
        let read = |&slot: &u64| {
            let value = file.as_ref().map(|file| file.read(slot)).transpose()?.unwrap_or_default();
            let left = room.checked_sub(value.len());
            room = left.ok_or(Error::BadRequest("the reply would be over 1 GiB"))?;
            Ok(value)
        };
        call.slots.iter().map(read).collect()
    }

    pub(super) fn write_counts(&self, call: &wire::WriteCounts) -> Result<(), Error> {
        let (_alone, path) = (self.counting.lock(), self.count_path(call.table())?);
        if call.slots.len() != call.values.len() {
            return Err(Error::BadRequest("each slot needs one value"));
        }
        if call.clear {
            self.files().remove_if_present(&path)?;
        }
        let mut file = match (CountFile::open(self.files(), &path)?, call.values.first()) {
            (Some(file), _) => file,
            (None, Some(first)) => CountFile::create(self.files(), &path, first.len())?,
            (None, None) => return Ok(()),
        };
        if !call.values.is_empty() {
            self.check_reserve()?;
            file.write(call.slots.iter().copied().zip(call.values.iter().map(|it| &it[..])))?;
        }
        Ok(if call.sync { file.sync() } else { Ok(()) }?)
    }

    fn count_path(&self, table: CountTable) -> Result<PathBuf, Error> {
        self.check_writer()?;
        Ok(self.index_folder().join(match table {
            CountTable::Saved => "counts.saved",
            CountTable::Overflow => "counts.overflow",
        }))
    }
}
