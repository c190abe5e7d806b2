//! Objects in their envelopes, on any storage.

use std::ops::Range;

use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use crate::{
    Error, Health, Inspection, NewObject, ObjectId, ObjectKind, ObjectName, Storage, StoreOptions,
    envelope::{self, HEADER_BYTES, Header, SECTOR_BYTES},
};

/// Which bytes of a payload to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Span {
    /// All of it. This checks every byte of the object, and takes nothing from a cache.
    Whole,
    /// The last bytes, as many as its creator said.
    Tail,
    /// A range, which must lie inside the payload.
    Range {
        /// Where it starts.
        offset: u64,
        /// How many bytes it has.
        length: u64,
    },
}

/// Some of an object's payload, with what its envelope says.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Part {
    /// Which of the store's keys sealed the payload.
    pub key_generation: u32,
    /// What the object's own key is derived with.
    pub salt: [u8; 32],
    /// The bytes asked for.
    pub payload: Bytes,
}

/// Write-once objects. Every byte that a read returns has passed a checksum.
pub struct Objects {
    storage: Box<dyn Storage>,
    envelopes: Mutex<EnvelopeCache>,
}

impl Objects {
    /// Keeps objects on `storage`.
    pub fn new(storage: impl Storage + 'static, options: &StoreOptions) -> Self {
        let budget = options.envelope_memory;
        let envelopes = EnvelopeCache { entries: LruCache::unbounded(), bytes: 0, budget };
        Self { storage: Box::new(storage), envelopes: Mutex::new(envelopes) }
    }

    /// Stores an object durably, or fails with [`Error::AlreadyExists`].
    pub fn create(&self, object: &NewObject) -> Result<(), Error> {
        let (header, checksums) = object.envelope()?;
        let pieces = [&[&header[..]], object.payload, &[&checksums[..]]].concat();
        self.storage.create(object.name, &pieces)?;
        self.envelopes.lock().forget(object.name);
        Ok(())
    }

    /// Reads part of a payload. Damage to sectors outside the span does not fail it.
    pub fn read(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let part = match span {
            Span::Whole => self.read_whole(name),
            _ => self.read_part(name, span),
        };
        part.inspect_err(|error| {
            // The fault may be in the cached checksums, and the file may yet be mended.
            self.envelopes.lock().forget(name);
            if let Error::Damaged(cause) = error {
                tracing::warn!(object = %name, cause, "an object is damaged");
            }
        })
    }

    /// Reads every byte of an object, past every cache.
    pub fn inspect(&self, name: ObjectName) -> Result<Inspection, Error> {
        let mut found =
            Inspection { health: Health::Missing, part: None, tail_length: 0, bytes_read: 0 };
        let mut file = match self.storage.read(name, 0, 2 * envelope::MAX_PAYLOAD_BYTES) {
            Err(Error::NotFound) => return Ok(found),
            file => file?,
        };
        self.envelopes.lock().forget(name);
        (found.health, found.bytes_read) = (Health::Damaged, file.len() as u64);
        let header = match Header::parse(name, &file) {
            Err(Error::Damaged(_)) => return Ok(found),
            header => header?,
        };
        let table = header.checksums();
        let mut is_sound = file.len() == table.end;
        file.resize(table.end, 0);
        let (body, checksums) = file.split_at_mut(table.start);
        for (number, sector) in body.chunks_mut(SECTOR_BYTES).enumerate() {
            if envelope::verify(sector, number * SECTOR_BYTES, checksums).is_err() {
                sector.fill(0);
                is_sound = false;
            }
        }
        if is_sound {
            found.health = Health::Sound;
        }
        found.part = Some(part(&header, Bytes::from(file).slice(HEADER_BYTES..table.start)));
        Ok(Inspection { tail_length: header.tail_length as u32, ..found })
    }

    /// Up to `limit` ids of a kind, greatest first. Pass the last as `below` for the next page.
    pub fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.storage.list(kind, below, limit)
    }

    /// Removes an object. One that is already gone is no failure.
    pub fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.envelopes.lock().forget(name);
        self.storage.remove(name)
    }

    fn read_whole(&self, name: ObjectName) -> Result<Part, Error> {
        // Most log entries fit in this first read.
        let mut file = self.storage.read(name, 0, SECTOR_BYTES)?;
        let header = Header::parse(name, &file)?;
        let checksums = header.checksums();
        if file.len() == SECTOR_BYTES {
            // One byte more shows whether anything was appended.
            file = self.storage.read(name, 0, checksums.end + 1)?;
        }
        if file.len() < checksums.end || (file.len() > checksums.end && header.parity_shards == 0) {
            return Err(WRONG_LENGTH);
        }
        envelope::verify(&file[..checksums.start], 0, &file[checksums.clone()])?;
        Ok(part(&header, Bytes::from(file).slice(HEADER_BYTES..checksums.start)))
    }

    fn read_part(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let cached = self.envelopes.lock().entries.get(&name).cloned();
        let header = match &cached {
            Some((header, _)) => *header,
            None => Header::parse(name, &self.storage.read(name, 0, HEADER_BYTES)?)?,
        };
        let wanted = locate(&header, span)?;
        let sectors = header.sectors_round(&wanted);
        let (bytes, checksums) = match cached {
            Some((_, checksums)) => (self.read_exactly(name, sectors.clone())?, checksums),
            None => self.read_with_checksums(name, &header, sectors.clone())?,
        };
        envelope::verify(&bytes, sectors.start, &checksums)?;
        Ok(part(&header, bytes.slice(wanted.start - sectors.start..wanted.end - sectors.start)))
    }

    fn read_with_checksums(
        &self,
        name: ObjectName,
        header: &Header,
        sectors: Range<usize>,
    ) -> Result<(Bytes, Bytes), Error> {
        let table = header.checksums();
        let (bytes, checksums) = if sectors.end == table.start {
            let mut bytes = self.read_exactly(name, sectors.start..table.end)?;
            // A copy, or the cache would keep the sectors alive too.
            let checksums = Bytes::copy_from_slice(&bytes.split_off(sectors.len()));
            (bytes, checksums)
        } else {
            (self.read_exactly(name, sectors)?, self.read_exactly(name, table)?)
        };
        self.envelopes.lock().remember(name, *header, checksums.clone());
        Ok((bytes, checksums))
    }

    fn read_exactly(&self, name: ObjectName, range: Range<usize>) -> Result<Bytes, Error> {
        let bytes = self.storage.read(name, range.start as u64, range.len())?;
        (bytes.len() == range.len()).then(|| bytes.into()).ok_or(WRONG_LENGTH)
    }
}

const WRONG_LENGTH: Error = Error::Damaged("the file's length is not what its header says");

fn part(header: &Header, payload: Bytes) -> Part {
    Part { key_generation: header.key_generation, salt: header.salt, payload }
}

/// Where a span of the payload is in the file.
fn locate(header: &Header, span: Span) -> Result<Range<usize>, Error> {
    let size = header.payload_length;
    let (start, end) = match span {
        Span::Whole => (0, size),
        Span::Tail => (size - header.tail_length, size),
        Span::Range { offset, length } => match offset.checked_add(length) {
            Some(end) if end <= size as u64 => (offset as usize, end as usize),
            _ => return Err(Error::BadRequest("the range ends beyond the payload")),
        },
    };
    Ok(HEADER_BYTES + start..HEADER_BYTES + end)
}

/// The headers and sector checksums of the objects read most lately.
struct EnvelopeCache {
    entries: LruCache<ObjectName, (Header, Bytes)>,
    bytes: usize,
    budget: usize,
}

impl EnvelopeCache {
    /// What an entry takes besides its checksums.
    const OVERHEAD: usize = 256;

    fn remember(&mut self, name: ObjectName, header: Header, checksums: Bytes) {
        self.forget(name);
        self.bytes += Self::OVERHEAD + checksums.len();
        self.entries.put(name, (header, checksums));
        while self.bytes > self.budget
            && let Some((&oldest, _)) = self.entries.peek_lru()
        {
            self.forget(oldest);
        }
    }

    fn forget(&mut self, name: ObjectName) {
        if let Some((_, checksums)) = self.entries.pop(&name) {
            self.bytes -= Self::OVERHEAD + checksums.len();
        }
    }
}
