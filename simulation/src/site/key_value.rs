//! Stands in for sled under the catalog: a map in memory, with its changes in one simulated file.

use std::{collections::BTreeMap, io, path::Path, sync::Arc};

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use sealstore_containers::environment::{
    Changes, FileSystem, KeyValue, KeyValueError, OpenFile, OpenMode,
};

use super::process::Process;
use crate::world::{dice, tally::Fault, tasks, trace::note};

/// In the place of a value's length, it says that the key is removed.
const REMOVED: u32 = u32::MAX;

pub(super) struct SimulatedKeyValue {
    process: Arc<Process>,
    file: Box<dyn OpenFile>,
    entries: Mutex<BTreeMap<Vec<u8>, Bytes>>,
}

impl SimulatedKeyValue {
    pub(super) fn open(
        files: &dyn FileSystem,
        process: Arc<Process>,
        folder: &Path,
    ) -> Result<Self, KeyValueError> {
        let path = folder.join("db");
        let opened = files.create_folders(folder).and_then(|()| {
            Ok((files.open(&path, OpenMode::Create)?, files.read(&path, 0, usize::MAX)?))
        });
        let (file, saved) = opened.map_err(KeyValueError::Io)?;
        let store = Self { process, file, entries: Mutex::default() };
        store.begin("open")?;
        store.absorb(decode(saved.into()).ok_or(KeyValueError::Damaged)?);
        Ok(store)
    }

    fn begin(&self, call: &str) -> Result<(), KeyValueError> {
        tasks::count_step();
        if self.process.is_alive() && !self.process.suffers(Fault::CatalogFailure, call) {
            note!("catalog {call}");
            Ok(())
        } else if dice::chance(0.5) {
            Err(KeyValueError::Damaged)
        } else {
            Err(KeyValueError::Io(io::ErrorKind::TimedOut.into()))
        }
    }

    fn absorb(&self, changes: Changes) {
        let mut entries = self.entries.lock();
        for (key, value) in changes {
            match value {
                Some(value) => entries.insert(key, value),
                None => entries.remove(&key),
            };
        }
    }
}

impl KeyValue for SimulatedKeyValue {
    fn get(&self, keys: Vec<Vec<u8>>) -> Result<Vec<Option<Bytes>>, KeyValueError> {
        self.begin("get")?;
        let entries = self.entries.lock();
        Ok(keys.iter().map(|key| entries.get(key).cloned()).collect())
    }

    fn range(
        &self,
        start: Vec<u8>,
        end: Option<Vec<u8>>,
        limit: usize,
    ) -> Result<Vec<(Vec<u8>, Bytes)>, KeyValueError> {
        self.begin("range")?;
        let entries = self.entries.lock();
        let found = entries.range(start..).take(limit);
        let found = found.take_while(|(key, _)| end.as_ref().is_none_or(|end| *key < end));
        Ok(found.map(|(key, value)| (key.clone(), value.clone())).collect())
    }

    fn apply(&self, changes: Changes) -> Result<(), KeyValueError> {
        self.begin("apply")?;
        let end = self.file.metadata().map_err(KeyValueError::Io)?.length;
        self.file.write_all_at(&encode(&changes), end).map_err(KeyValueError::Io)?;
        self.absorb(changes);
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<(), KeyValueError> {
        self.begin("close")?;
        self.file.sync().map_err(KeyValueError::Io)
    }
}

fn encode(changes: &Changes) -> Vec<u8> {
    let mut encoded = Vec::new();
    for (key, value) in changes {
        encoded.put_u32(key.len() as u32);
        encoded.put_u32(value.as_ref().map_or(REMOVED, |value| value.len() as u32));
        encoded.put_slice(key);
        encoded.put_slice(value.as_deref().unwrap_or_default());
    }
    encoded
}

/// It has no checksums, so it is left to the catalog to notice damage.
fn decode(mut saved: Bytes) -> Option<Changes> {
    let mut changes = Changes::new();
    while !saved.is_empty() {
        let (key, value) = (saved.try_get_u32().ok()?, saved.try_get_u32().ok()?);
        let mut take = |length| (length <= saved.len()).then(|| saved.split_to(length));
        let key = take(key as usize)?;
        changes
            .insert(key.into(), if value == REMOVED { None } else { Some(take(value as usize)?) });
    }
    Some(changes)
}
