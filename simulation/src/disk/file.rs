//! The bytes of one file: those that readers see, and those that a power cut would leave.

use std::{io, ops::Range, sync::Arc};

use rand::Rng;

const SECTOR_BYTES: usize = 512;
const EIO: i32 = 5;

/// The error that Linux gives for a sector that it cannot read or write.
pub(crate) fn media_error() -> io::Error {
    io::Error::from_raw_os_error(EIO)
}

#[derive(Clone, Default)]
pub(super) struct File {
    visible: Arc<Vec<u8>>,
    durable: Arc<Vec<u8>>,
    /// The first offset that has changed since the last sync.
    dirty_from: Option<usize>,
    unreadable: Option<Range<usize>>,
    /// Only a file with a name counts as taking room.
    pub(super) has_name: bool,
}

impl File {
    pub(super) fn len(&self) -> usize {
        self.visible.len()
    }

    pub(super) fn is_synced(&self) -> bool {
        self.dirty_from.is_none()
    }

    pub(super) fn read(&self, offset: u64, length: usize) -> io::Result<&[u8]> {
        let start = self.len().min(offset as usize);
        let end = self.len().min(start.saturating_add(length));
        match &self.unreadable {
            Some(bad) if bad.start < end && start < bad.end => Err(media_error()),
            _ => Ok(&self.visible[start..end]),
        }
    }

    pub(super) fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.soil(offset.min(self.len()));
        let visible = Arc::make_mut(&mut self.visible);
        visible.resize(visible.len().max(offset), 0);
        let (over, beyond) = bytes.split_at(bytes.len().min(visible.len() - offset));
        visible[offset..][..over.len()].copy_from_slice(over);
        visible.extend_from_slice(beyond);
    }

    pub(super) fn truncate(&mut self) {
        self.soil(0);
        (self.visible, self.unreadable) = (Arc::default(), None);
    }

    pub(super) fn sync(&mut self) {
        match self.dirty_from.take() {
            None => {}
            Some(0) => self.durable = self.visible.clone(),
            Some(from) => {
                let durable = Arc::make_mut(&mut self.durable);
                durable.resize(from, 0);
                durable.extend_from_slice(&self.visible[from..]);
            }
        }
    }

    /// As Linux does when a sync fails: the pages count as clean, and no later sync saves them.
    pub(super) fn drop_unsynced(&mut self) {
        self.dirty_from = None;
        Arc::make_mut(&mut self.durable).resize(self.visible.len(), 0);
    }

    /// Its length may have been saved and its sectors not, or the reverse.
    pub(super) fn after_power_cut(&self, rng: &mut impl Rng, chance: f64) -> Self {
        let mut bytes = self.durable.clone();
        if let Some(from) = self.dirty_from {
            let (old, new) = (bytes.len(), self.len());
            let length = match rng.random_bool(chance) {
                true => new,
                false if rng.random() => old,
                false => rng.random_range(old.min(new)..=old.max(new)),
            };
            let bytes = Arc::make_mut(&mut bytes);
            bytes.resize(length, 0);
            for start in (from..length.min(new)).step_by(SECTOR_BYTES) {
                let sector = start..length.min(new).min(start + SECTOR_BYTES);
                if rng.random_bool(chance) {
                    bytes[sector.clone()].copy_from_slice(&self.visible[sector]);
                }
            }
        }
        Self { visible: bytes.clone(), durable: bytes, dirty_from: None, ..self.clone() }
    }

    /// Changes the bytes behind the file system's back. Their number must stay the same.
    pub(super) fn rot(&mut self, range: Range<usize>) {
        for bytes in [&mut self.visible, &mut self.durable] {
            let spoiled = Arc::make_mut(bytes).iter_mut().take(range.end).skip(range.start);
            spoiled.for_each(|byte| *byte ^= 0x5a);
        }
    }

    pub(super) fn make_unreadable(&mut self, range: Range<usize>) {
        self.unreadable = Some(range);
    }

    fn soil(&mut self, offset: usize) {
        self.dirty_from = Some(self.dirty_from.map_or(offset, |from| from.min(offset)));
    }
}
