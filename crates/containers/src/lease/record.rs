//! A lease record says who may write to a bucket. Records are numbered, and only the newest counts.

use std::{io, time::Duration};

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    encoding::{Fields, append_checksum, strip_checksum},
    envelope::MAX_FILE_BYTES,
    environment::Environment,
};

const MAGIC: [u8; 8] = *b"SEALCLM\n";
/// Writers of version 1 delete old records, which would hide a successor from a later writer. They
/// stop at a record of a version that they do not know.
const VERSION: u16 = 2;
const HOLDER_BYTES: usize = 96;
/// The state byte is 0 for a daemon, 1 once the lease is released, and this for a brief writer.
const BRIEF: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct LeaseRecord {
    /// A random id that is the same in all records of one writer.
    pub(super) writer: u128,
    /// The id of the writer's cache slot, which only one process at a time can lock.
    pub(super) cache_slot: u128,
    /// How long others wait for the next record before they take over.
    pub(super) duration: Duration,
    /// Whether the writer has closed the store.
    pub(super) is_released: bool,
    /// Whether it has closed the store with no log entry of any writer still in flight.
    pub(super) is_settled: bool,
    /// Whether the writer ends by itself, so that others wait for it.
    pub(super) is_brief: bool,
    /// The writer's process and host, for people to read.
    pub(super) holder: String,
    /// How often the writer has overwritten this record, to show that it is alive.
    pub(super) renewals: u32,
    /// A key header that must be stored before anyone writes again.
    pub(super) header: Option<(ObjectId, Vec<u8>)>,
}

pub(super) fn name(number: u128) -> ObjectName {
    ObjectName { kind: ObjectKind::Lease, id: ObjectId(number) }
}

pub(super) fn number_after(number: u128) -> Result<u128, Error> {
    number.checked_add(1).ok_or(Error::Damaged("the lease numbers have run out"))
}

/// The error for a number that is refused as taken, although no record is found under it.
pub(super) fn hidden() -> Error {
    io::Error::other("the server does not show a lease record that it has").into()
}

/// Whether the newest record is of this version. If so, no writer of version 1 follows it.
pub(crate) fn newest_is_of_this_version(storage: &dyn Storage) -> Result<bool, Error> {
    let Some(newest) = storage.list(ObjectKind::Lease, None, 1)?.pop() else { return Ok(false) };
    match storage.read(name(newest.0), 0, MAX_FILE_BYTES) {
        Err(Error::NotFound) => Ok(false),
        read => Ok(fields_of(&read?).u16() == Some(VERSION)),
    }
}

/// What follows the magic bytes. That is nothing if the record is damaged.
fn fields_of(bytes: &[u8]) -> Fields<'_> {
    let body = strip_checksum(0, bytes).and_then(|body| body.strip_prefix(&MAGIC));
    Fields(body.unwrap_or_default())
}

impl LeaseRecord {
    pub(super) fn new(environment: &dyn Environment, cache_slot: u128, duration: Duration) -> Self {
        Self {
            writer: environment.random(),
            cache_slot,
            duration,
            is_released: false,
            is_settled: false,
            is_brief: false,
            holder: environment.process_name(),
            renewals: 0,
            header: None,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut holder = self.holder.clone().into_bytes();
        holder.resize(HOLDER_BYTES, 0);
        let state =
            if self.is_brief && !self.is_released { BRIEF } else { self.is_released.into() };
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &[state, self.is_settled.into()],
            &u32::try_from(self.duration.as_millis()).unwrap_or(u32::MAX).to_le_bytes(),
            &self.writer.to_le_bytes(),
            &self.cache_slot.to_le_bytes(),
            &holder,
            &self.renewals.to_le_bytes(),
        ]
        .concat();
        if let Some((id, file)) = &self.header {
            bytes.extend(id.0.to_le_bytes().iter().chain(file));
        }
        append_checksum(0, &mut bytes);
        bytes
    }

    /// Reads a record, or gives nothing if it is damaged.
    pub(super) fn read(storage: &dyn Storage, number: u128) -> Result<Option<Self>, Error> {
        let bytes = storage.read(name(number), 0, MAX_FILE_BYTES)?;
        let mut fields = fields_of(&bytes);
        match fields.u16() {
            Some(version) if version > VERSION => Err(Error::NewerFormat),
            version => Ok(version.and_then(|version| Self::parse(version, fields))),
        }
    }

    fn parse(version: u16, mut fields: Fields) -> Option<Self> {
        let [state, settled]: [u8; 2] = fields.array()?;
        let (is_released, is_brief, is_settled) = (state == 1, state == BRIEF, settled == 1);
        let duration = Duration::from_millis(fields.u32()?.into());
        let (writer, cache_slot) = (fields.array()?, fields.array()?);
        let holder = fields.array::<HOLDER_BYTES>()?.into_iter();
        let holder = holder.filter(|byte| matches!(byte, b' '..=b'~')).map(char::from).collect();
        let renewals = if version < 2 { 0 } else { fields.u32()? };
        let header = fields.array().map(|id| (ObjectId(u128::from_le_bytes(id)), fields.0.into()));
        let [writer, cache_slot] = [writer, cache_slot].map(u128::from_le_bytes);
        Some(Self {
            writer,
            cache_slot,
            duration,
            is_released,
            is_settled,
            is_brief,
            holder,
            renewals,
            header,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::environment::RealEnvironment;

    #[test]
    fn records_of_both_versions_are_read() {
        let mut record = LeaseRecord::new(&RealEnvironment, 7, Duration::from_secs(30));
        record.header = Some((ObjectId(3), b"a header".into()));
        let fields = |record: &LeaseRecord| {
            strip_checksum(0, &record.encode()).unwrap()[MAGIC.len() + 2..].to_vec()
        };
        let (mut first, renewals_at) = (fields(&record), 2 + 4 + 32 + HOLDER_BYTES);
        first.drain(renewals_at..renewals_at + 4);
        assert_eq!(LeaseRecord::parse(1, Fields(&first)), Some(record.clone()));
        record.renewals = 5;
        assert_eq!(LeaseRecord::parse(VERSION, Fields(&fields(&record))), Some(record));
    }
}
