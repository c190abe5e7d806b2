//! Reads only the sectors asked for, and turns to redundancy when that fails.

use std::ops::Range;

use bytes::Bytes;

use super::{Objects, far::RECORD_BYTES};
use crate::{
    Error, ObjectKind, ObjectName,
    envelope::{self, HEADER_BYTES, Header, Restored, SECTOR_BYTES},
};

/// The memory for containers that reads have healed, or tried to.
const HEALED_BYTES: usize = 32 << 20;
const MAX_HEALED: usize = 64;

/// Which bytes of a payload to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Span {
    /// All of it.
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

impl Part {
    pub(crate) fn new(header: &Header, payload: Bytes) -> Self {
        Self { key_generation: header.key_generation, salt: header.salt, payload }
    }
}

impl Objects {
    /// Reads part of a payload. Damage to sectors outside the span does not fail it, and damage
    /// that redundancy covers is healed in memory, with a warning. Nothing is written.
    pub fn read(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let read = match (span, name.kind, &self.far) {
            (Span::Whole, ObjectKind::LogEntry, Some(far)) => self.read_entry(far, name),
            (Span::Whole, _, far) => {
                let ahead = far
                    .as_ref()
                    .and_then(|far| far.opening.lock().take_part(self.environment.now(), name));
                ahead.map_or_else(|| self.read_whole(name), Ok)
            }
            (_, ObjectKind::Container, Some(far)) => far.containers.read(name.id, span),
            _ => self.read_part(name, span),
        };
        let cause = match read {
            Err(cause) if cause.is_loss() => cause,
            read => return read,
        };
        self.headers.lock().pop(&name);
        self.read_healing(name, span, &cause).inspect_err(|error| {
            // A damaged object is read again and again, by repairs too.
            if matches!(error, Error::Damaged(_)) && self.reported.lock().put(name, ()).is_none() {
                tracing::warn!(object = %name, %cause, "an object is damaged");
            }
        })
    }

    /// Lets the disk start on a part of an object that has been read from lately.
    pub(crate) fn will_read(&self, name: ObjectName, span: Span) {
        let header = self.headers.lock().get(&name).copied();
        if let Some(header) = header
            && let Ok(wanted) = locate(&header, span)
        {
            let sectors = header.bytes_holding(&wanted);
            self.storage.will_read(name, sectors.start as u64, sectors.len());
        }
    }

    pub(super) fn read_whole(&self, name: ObjectName) -> Result<Part, Error> {
        // Most log entries fit in this first read.
        let first = if self.far.is_some() { RECORD_BYTES } else { SECTOR_BYTES };
        let mut read = self.storage.read(name, 0, first)?;
        let header = Header::parse(name, &read)?;
        let all = 0..header.payload_length;
        let length = header.bytes_holding(&all).end;
        if length > first {
            read = self.storage.read(name, 0, length)?;
        }
        Ok(Part::new(&header, envelope::extract(&header, &all, read)?))
    }

    fn read_part(&self, name: ObjectName, span: Span) -> Result<Part, Error> {
        let cached = self.headers.lock().get(&name).copied();
        let header = match cached {
            Some(header) => header,
            None => Header::parse(name, &self.storage.read(name, 0, HEADER_BYTES)?)?,
        };
        if cached.is_none() {
            self.headers.lock().put(name, header);
        }
        let wanted = locate(&header, span)?;
        let sectors = header.bytes_holding(&wanted);
        let read = self.storage.read(name, sectors.start as u64, sectors.len())?;
        Ok(Part::new(&header, envelope::extract(&header, &wanted, read)?))
    }

    fn read_healing(&self, name: ObjectName, span: Span, cause: &Error) -> Result<Part, Error> {
        let cached = self.healed.lock().iter().find(|it| it.header.name == name).cloned();
        let object = match cached {
            Some(object) => object,
            None => {
                let object = self.gather(name)?.into_best()?;
                if object.is_whole() {
                    let advice = "a read healed an object in memory; unless a daemon serves the store, run `sealstore repair`";
                    self.note_worn(name);
                    tracing::warn!(object = %name, %cause, "{advice}");
                }
                self.keep_healed(&object);
                object
            }
        };
        Ok(Part::new(&object.header, object.get(locate(&object.header, span)?)?))
    }

    fn keep_healed(&self, object: &Restored) {
        // Other kinds are read once, and whole.
        if object.header.name.kind == ObjectKind::Container {
            let (mut healed, mut bytes) = (self.healed.lock(), 0);
            healed.insert(0, object.clone());
            healed.truncate(MAX_HEALED);
            healed.retain(|object| {
                bytes += object.payload.len();
                bytes <= HEALED_BYTES
            });
        }
    }
}

/// Where a span is in the payload.
pub(super) fn locate(header: &Header, span: Span) -> Result<Range<usize>, Error> {
    let size = header.payload_length;
    match span {
        Span::Whole => Ok(0..size),
        Span::Tail => Ok(size - header.tail_length..size),
        Span::Range { offset, length } => match offset.checked_add(length) {
            Some(end) if end <= size as u64 => Ok(offset as usize..end as usize),
            _ => Err(Error::BadRequest("the range ends beyond the payload")),
        },
    }
}
