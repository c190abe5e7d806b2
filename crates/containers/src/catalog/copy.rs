//! A copy of the catalog in a bucket, which saves a new machine from reading the whole log.
//!
//! Its records are encrypted, and the trusted core checks its cursor as it does any catalog's.

use std::{
    io::{BufWriter, Read, Write},
    path::Path,
};

use bytes::Bytes;

use super::{CURSOR_KEY, Catalog, RECORD_PREFIX, SEGMENT_PREFIX, table::PAGE_ENTRIES};
use crate::{
    Error, LogSummary, NewObject, ObjectId, ObjectKind, ObjectName, Objects, Span,
    encoding::Fields,
    environment::{Changes, Sequential},
};

const PART_BYTES: usize = 2 << 20;
const PARTS_AT_ONCE: usize = 16;
/// The id of a part is a log entry's number (64 bits), a random number (32) and the part's own
/// number (32). The part with this number is written last, and holds the count of the others.
const HEAD: u32 = u32::MAX;
/// Each log entry pays for copying this many records.
const RECORDS_AN_ENTRY: u64 = 1024;
const MAX_LISTED: usize = 1 << 16;
const MALFORMED: Error = Error::Damaged("the catalog's copy is malformed");

fn name(copy: u128, part: u32) -> ObjectName {
    ObjectName { kind: ObjectKind::CatalogCopy, id: ObjectId(copy << 32 | u128::from(part)) }
}

/// The first log entry that was needed as of the entry `sequence`, if that can be read.
fn base_at(objects: &Objects, sequence: u64) -> Option<u64> {
    let entry = objects.read(ObjectName::numbered(ObjectKind::LogEntry, sequence), Span::Whole);
    Some(LogSummary::parse(sequence, &entry.ok()?)?.base())
}

impl Catalog {
    /// Stores a copy, made after the log entry `sequence`, and removes the earlier ones. A
    /// large catalog is copied only once the log has grown in proportion to it, or has been
    /// shortened past the last copy.
    pub(crate) fn save_copy(&self, objects: &Objects, sequence: u64) -> Result<(), Error> {
        let interval = self.layers.read().older.entries() / RECORDS_AN_ENTRY;
        if interval > 0
            && let [newest] = objects.list(ObjectKind::CatalogCopy, None, 1)?[..]
            && newest.0 as u32 == HEAD
            && let copied = (newest.0 >> 64) as u64
            && sequence.checked_sub(copied).is_some_and(|age| age < interval)
            && base_at(objects, sequence).is_some_and(|base| base <= copied)
        {
            return Ok(());
        }
        // The copy goes through a file, so that updates do not wait for the network.
        let folder = self.dir.as_deref().and_then(Path::parent);
        let (environment, files) =
            (&self.databases.environment, self.databases.environment.files());
        let mut file =
            Sequential::new(files.create_unnamed(folder.unwrap_or(&files.temporary_root()))?);
        let (mut writer, table) = (BufWriter::new(&mut file), self.layers.read());
        for entry in table.content() {
            let (key, value) = entry?;
            let lengths = [key.len(), value.len()].map(|length| (length as u32).to_le_bytes());
            writer.write_all(&[lengths.as_flattened(), &key, &value].concat())?;
        }
        let cursor = table.cursor()?;
        drop(table);
        writer.flush()?;
        drop(writer);
        let mut file = file.rewound();
        if cursor.is_empty() {
            return Ok(());
        }

        let (copy, mut count) =
            (u128::from(sequence) << 32 | u128::from(environment.random() as u32), 0u32);
        let put = |part, payload: &[&[u8]]| {
            let name = name(copy, part);
            objects.create(&NewObject { name, key_generation: 0, salt: [0; 32], payload, tail: 0 })
        };
        let mut bytes = Vec::new();
        while (&mut file).take((PART_BYTES * PARTS_AT_ONCE) as u64).read_to_end(&mut bytes)? > 0 {
            let parts: Vec<_> = (count..).zip(bytes.chunks(PART_BYTES)).collect();
            self.databases
                .environment
                .try_map(objects.width(), &parts, |&(part, bytes)| put(part, &[bytes]))?;
            count += parts.len() as u32;
            bytes.clear();
        }
        put(HEAD, &[&count.to_le_bytes(), &cursor])?;
        let kind = ObjectKind::CatalogCopy;
        let earlier = objects.list(kind, Some(name(copy, 0).id), MAX_LISTED)?.into_iter();
        objects.remove_all(&earlier.map(|id| ObjectName { kind, id }).collect::<Vec<_>>())
    }

    /// Fills an empty catalog from the newest copy, if there is one. After an error the cursor is
    /// still empty.
    pub(crate) fn load_copy(&self, objects: &Objects) -> Result<(), Error> {
        let listed = objects.list(ObjectKind::CatalogCopy, None, MAX_LISTED)?;
        let Some(copy) = listed.iter().find(|id| id.0 as u32 == HEAD).map(|id| id.0 >> 32) else {
            return Ok(());
        };
        let read =
            |&part: &u32| Ok::<_, Error>(objects.read(name(copy, part), Span::Whole)?.payload);
        let head = read(&HEAD)?;
        let count = Fields(&head).u32().ok_or(MALFORMED)?;
        let mut table = self.layers.write();
        self.empty(&mut table);
        let mut unread = Vec::new();
        for first in (0..count).step_by(PARTS_AT_ONCE) {
            let parts: Vec<_> = (first..count).take(PARTS_AT_ONCE).collect();
            for part in self.databases.environment.try_map(objects.width(), &parts, read)? {
                unread.extend_from_slice(&part);
            }
            let mut rest = Bytes::from(unread);
            loop {
                let entries = std::iter::from_fn(|| split_entry(&mut rest));
                let changes: Changes = entries.take(PAGE_ENTRIES).collect();
                if changes.is_empty() {
                    break;
                }
                if !changes
                    .keys()
                    .all(|key| key.starts_with(RECORD_PREFIX) || key.starts_with(SEGMENT_PREFIX))
                {
                    return Err(MALFORMED);
                }
                self.apply(&mut table, changes)?;
            }
            unread = rest.into();
        }
        if !unread.is_empty() {
            return Err(MALFORMED);
        }
        table.apply([(CURSOR_KEY.into(), Some(head.slice(4..)))].into())
    }
}

/// Takes the first entry off, if all of it is there.
fn split_entry(bytes: &mut Bytes) -> Option<(Vec<u8>, Option<Bytes>)> {
    let mut fields = Fields(bytes);
    let (key_length, value_length) = (fields.u32()? as usize, fields.u32()? as usize);
    let (key, rest) = fields.0.split_at_checked(key_length)?;
    let (value, rest) = rest.split_at_checked(value_length)?;
    let entry = (key.to_vec(), Some(bytes.slice_ref(value)));
    *bytes = bytes.slice_ref(rest);
    Some(entry)
}
