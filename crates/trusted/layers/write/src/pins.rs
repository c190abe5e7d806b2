//! Keeps upkeep from taking away what an upload relies on, with no appeal to time.
//!
//! An upload *pins* each chunk before it refers to it. Upkeep first *reserves* the chunks that it
//! would drop or encode anew, then reads all pins and then the log, and spares what they need. One
//! lock orders the two: a pin that came first is seen, and one that comes later is refused.

use alloc::{
    boxed::Box,
    sync::{Arc, Weak},
    vec::Vec,
};

use hashbrown::HashSet;
use sealstore_format::{ChunkId, Link, ObjectId, Run};
use sealstore_log::{Log, Version};
use sealstore_read::Record;
use spin::{Mutex, MutexGuard};

/// One thing that an upload relies on.
#[derive(Clone)]
pub enum Pin {
    /// Chunks that a recipe refers to.
    Chunks(Run),
    /// Chunks that a delta builds on, which must not become any deeper.
    Base(Run),
    /// A recipe node that the log has, and all beneath it.
    Tree(Box<Link>),
    /// A container that the log may not have yet.
    Container(ObjectId),
}

/// All that one upload relies on.
#[derive(Default)]
pub struct UploadPins(Mutex<PinList>);

#[derive(Default)]
struct PinList {
    pins: Vec<Pin>,
    /// How many of them the present run of upkeep has read.
    read: usize,
}

impl UploadPins {
    /// How many there are.
    pub fn count(&self) -> usize {
        self.0.lock().pins.len()
    }

    /// The chunks that deltas of this upload build on.
    pub fn bases(&self) -> Vec<Run> {
        let base = |pin: &Pin| if let Pin::Base(run) = pin { Some(*run) } else { None };
        self.0.lock().pins.iter().filter_map(base).collect()
    }

    /// Pins something that upkeep cannot have reserved.
    pub fn add(&self, pin: Pin) {
        let PinList { pins, read } = &mut *self.0.lock();
        let unread = pins.get_mut(*read..).unwrap_or_default();
        // A delta's base comes between two chunks of one run.
        for earlier in unread.iter_mut().rev().take(2) {
            match (earlier, &pin) {
                (Pin::Chunks(run), Pin::Chunks(next)) if run.end() == next.first => {
                    return run.count += next.count;
                }
                (Pin::Chunks(run), Pin::Chunks(next))
                    if run.end() == next.end() && run.count >= next.count =>
                {
                    return;
                }
                _ => {}
            }
        }
        pins.push(pin);
    }

    /// Swaps all pins for fewer, which lead to the same chunks through what the log now has.
    pub fn replace(&self, pins: Vec<Pin>) {
        *self.0.lock() = PinList { pins, read: 0 };
    }
}

/// The pins of all uploads, and what upkeep has reserved.
pub struct PinTable {
    log: Arc<Log>,
    state: Mutex<PinState>,
}

#[derive(Default)]
struct PinState {
    uploads: Vec<Weak<UploadPins>>,
    reserved: HashSet<ChunkId>,
    /// The reserved chunks are to be dropped, not only encoded anew.
    is_dropping: bool,
    /// The value of [`Log::applied`] when the reservation was abandoned.
    abandoned_at: Option<u64>,
}

impl PinTable {
    /// A table with nothing pinned or reserved.
    pub fn new(log: Arc<Log>) -> Self {
        Self { log, state: Mutex::default() }
    }

    fn state(&self) -> MutexGuard<'_, PinState> {
        let mut state = self.state.lock();
        // Once the log has grown, the entry that failed has either taken effect or never will.
        if state.abandoned_at.take_if(|at| *at != self.log.applied()).is_some() {
            state.reserved = HashSet::new();
        }
        state
    }

    /// Shows an upload's pins to upkeep, for as long as they live.
    pub fn enter(&self, pins: &Arc<UploadPins>) {
        let uploads = &mut self.state().uploads;
        // A volume's upload enters again after each commit.
        uploads.retain(|upload| upload.strong_count() > 0 && upload.as_ptr() != Arc::as_ptr(pins));
        uploads.push(Arc::downgrade(pins));
    }

    /// Adds to what is reserved. All of that must be for one purpose.
    pub fn reserve(&self, ids: impl Iterator<Item = ChunkId>, is_dropping: bool) {
        let mut state = self.state();
        state.reserved.extend(ids);
        state.is_dropping = is_dropping;
    }

    /// Ends the reservation, unless it has been abandoned.
    pub fn release(&self) {
        let mut state = self.state();
        if state.abandoned_at.is_none() {
            state.reserved = HashSet::new();
        }
    }

    /// Keeps the reservation until the log has grown, since an append that failed may yet land.
    /// Only the log's writer may call this.
    pub fn abandon(&self) {
        self.state().abandoned_at = Some(self.log.applied());
    }

    /// Makes all pins unread, for a new upkeep run.
    pub fn rewind(&self) {
        self.uploads().iter().for_each(|upload| upload.0.lock().read = 0);
    }

    /// The pins that this upkeep run has not read yet, which then count as read.
    pub fn unread_pins(&self) -> Vec<Pin> {
        let mut unread = Vec::new();
        for upload in self.uploads() {
            let PinList { pins, read } = &mut *upload.0.lock();
            unread.extend(pins.iter().skip(core::mem::replace(read, pins.len())).cloned());
        }
        unread
    }

    fn uploads(&self) -> Vec<Arc<UploadPins>> {
        self.state().uploads.iter().filter_map(Weak::upgrade).collect()
    }

    /// Pins a chunk that existed at `version`, unless it may be gone or going.
    pub fn pin_chunk(&self, pins: &UploadPins, version: Version, id: ChunkId) -> bool {
        let state = self.state();
        let is_going = state.is_dropping && state.reserved.contains(&id);
        let is_pinned = !is_going && self.log.directory.version() == version;
        if is_pinned {
            pins.add(Pin::Chunks(id.into()));
        }
        is_pinned
    }

    /// Pins a base that was made of `closure` at `version`, unless that may change or be damaged.
    pub fn pin_base(
        &self,
        pins: &UploadPins,
        version: Version,
        base: Run,
        closure: &[Arc<Record>],
    ) -> bool {
        // A repair that ends after this has recorded its losses, which changes the version.
        let suspicion = self.log.suspects.current();
        if closure.iter().any(|record| record.is_in(&suspicion)) {
            return false;
        }
        let state = self.state();
        let is_changing = closure.iter().any(|record| state.reserved.contains(&record.row.id));
        let is_pinned = !is_changing && self.log.directory.version() == version;
        if is_pinned {
            pins.add(Pin::Base(base));
        }
        is_pinned
    }
}
