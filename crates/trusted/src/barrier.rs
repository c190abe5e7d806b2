//! Keeps upkeep from taking away what an upload relies on, with no appeal to time.
//!
//! An upload *holds* each chunk before it refers to it. Upkeep first *reserves* the chunks that it
//! would drop or encode anew, then reads all holds and then the log, and spares what they need.
//! One lock orders the two: a hold that came first is seen, and one that comes later is refused.

use alloc::{
    boxed::Box,
    sync::{Arc, Weak},
    vec::Vec,
};

use hashbrown::HashSet;
use spin::Mutex;

use crate::{
    container::Record,
    directory::Version,
    ids::{ChunkId, ObjectId, Run},
    recipe::Link,
    store::Store,
};

#[derive(Clone)]
pub(crate) enum Hold {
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
pub(crate) struct Holds(Mutex<Held>);

#[derive(Default)]
struct Held {
    holds: Vec<Hold>,
    /// How many of them the present run of upkeep has read.
    read: usize,
}

impl Holds {
    pub(crate) fn len(&self) -> usize {
        self.0.lock().holds.len()
    }

    /// The chunks that deltas of this upload build on.
    pub(crate) fn bases(&self) -> Vec<Run> {
        let base = |hold: &Hold| if let Hold::Base(run) = hold { Some(*run) } else { None };
        self.0.lock().holds.iter().filter_map(base).collect()
    }

    /// Holds something that upkeep cannot have reserved.
    pub(crate) fn add(&self, hold: Hold) {
        let Held { holds, read } = &mut *self.0.lock();
        let unread = holds.get_mut(*read..).unwrap_or_default();
        // A delta's base comes between two chunks of one run.
        for earlier in unread.iter_mut().rev().take(2) {
            match (earlier, &hold) {
                (Hold::Chunks(run), Hold::Chunks(next)) if run.end() == next.first => {
                    return run.count += next.count;
                }
                (Hold::Chunks(run), Hold::Chunks(next))
                    if run.end() == next.end() && run.count >= next.count =>
                {
                    return;
                }
                _ => {}
            }
        }
        holds.push(hold);
    }

    /// Swaps all holds for fewer, which lead to the same chunks through what the log now has.
    pub(crate) fn replace(&self, holds: Vec<Hold>) {
        *self.0.lock() = Held { holds, read: 0 };
    }
}

#[derive(Default)]
pub(crate) struct Barrier(Mutex<State>);

#[derive(Default)]
struct State {
    uploads: Vec<Weak<Holds>>,
    reserved: HashSet<ChunkId>,
    /// The reserved chunks are to be dropped, not only encoded anew.
    is_dropping: bool,
    /// Upkeep has failed to append, and its entry may yet land.
    is_abandoned: bool,
}

impl Barrier {
    pub(crate) fn enter(&self, holds: &Arc<Holds>) {
        let uploads = &mut self.0.lock().uploads;
        // A volume's upload enters again after each commit.
        uploads.retain(|upload| upload.strong_count() > 0 && upload.as_ptr() != Arc::as_ptr(holds));
        uploads.push(Arc::downgrade(holds));
    }

    /// Adds to what is reserved. All of that must be for one purpose.
    pub(crate) fn reserve(&self, ids: impl Iterator<Item = ChunkId>, is_dropping: bool) {
        let mut state = self.0.lock();
        state.reserved.extend(ids);
        state.is_dropping = is_dropping;
    }

    pub(crate) fn release(&self) {
        let mut state = self.0.lock();
        if !state.is_abandoned {
            state.reserved = HashSet::new();
        }
    }

    /// Keeps the reservation until the log has grown. Only the log's writer may call this.
    pub(crate) fn abandon(&self) {
        self.0.lock().is_abandoned = true;
    }

    /// The log has grown, so no earlier entry can land any more.
    pub(crate) fn settle(&self) {
        let mut state = self.0.lock();
        if core::mem::take(&mut state.is_abandoned) {
            state.reserved = HashSet::new();
        }
    }

    /// Makes all holds unread, for a new run.
    pub(crate) fn rewind(&self) {
        self.uploads().iter().for_each(|upload| upload.0.lock().read = 0);
    }

    pub(crate) fn unread_holds(&self) -> Vec<Hold> {
        let mut unread = Vec::new();
        for upload in self.uploads() {
            let Held { holds, read } = &mut *upload.0.lock();
            unread.extend(holds.iter().skip(core::mem::replace(read, holds.len())).cloned());
        }
        unread
    }

    fn uploads(&self) -> Vec<Arc<Holds>> {
        self.0.lock().uploads.iter().filter_map(Weak::upgrade).collect()
    }
}

impl Store {
    /// Holds a chunk that existed at `version`, unless it may be gone or going.
    pub(crate) fn hold_chunk(&self, holds: &Holds, version: Version, id: ChunkId) -> bool {
        let state = self.barrier.0.lock();
        let is_going = state.is_dropping && state.reserved.contains(&id);
        let is_held = !is_going && self.directory.version() == version;
        if is_held {
            holds.add(Hold::Chunks(id.into()));
        }
        is_held
    }

    /// Holds a base that was made of `closure` at `version`, unless any of that may change,
    /// or may be damaged.
    pub(crate) fn hold_base(
        &self,
        holds: &Holds,
        version: Version,
        base: Run,
        closure: &[Arc<Record>],
    ) -> bool {
        // A repair that ends after this has recorded its losses, which changes the version.
        if self.suspicion().touches(closure) {
            return false;
        }
        let state = self.barrier.0.lock();
        let is_changing = closure.iter().any(|record| state.reserved.contains(&record.row.id));
        let is_held = !is_changing && self.directory.version() == version;
        if is_held {
            holds.add(Hold::Base(base));
        }
        is_held
    }
}
