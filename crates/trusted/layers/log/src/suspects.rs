//! Damage that something has met, and that no repair has dealt with yet.
//!
//! The log records a loss only once a repair has worked out all that follows from it. Until then
//! the place is a *suspect*: the host keeps a note of it, and uploads stay away from it.

use alloc::{collections::BTreeSet, sync::Arc};

use sealstore_boundary::Host;
use sealstore_format::ObjectId;
use sealstore_proto::{
    internal::{self, OpenMode},
    limits::MAX_SUSPECTS,
};
use spin::Mutex;

/// What is suspected at one moment.
#[derive(Clone, Default, PartialEq)]
pub struct Suspicion {
    /// The containers that could not be read.
    pub containers: BTreeSet<ObjectId>,
    /// All containers are suspect, since there were too many to name.
    pub everything: bool,
    /// A log entry or the key header is suspect.
    pub records: bool,
    /// Lost chunks may be back. That is no damage, but it is work for a repair too.
    pub healable: bool,
    /// The log was longer once. Unless the whole store has gone back, entries were lost at its end.
    pub lost_end: bool,
}

impl Suspicion {
    /// Whether this container is suspect.
    pub fn covers(&self, container: ObjectId) -> bool {
        self.everything || self.containers.contains(&container)
    }

    /// Whether any container is suspect.
    pub fn has_containers(&self) -> bool {
        self.everything || !self.containers.is_empty()
    }

    /// Whether anything is suspected of being damaged or lost.
    pub fn has_damage(&self) -> bool {
        self.has_containers() || self.records || self.lost_end
    }

    fn includes(&self, other: &Self) -> bool {
        let flags = |it: &Self| [it.everything, it.records, it.healable, it.lost_end];
        other.containers.iter().all(|&id| self.covers(id))
            && flags(self).into_iter().zip(flags(other)).all(|(own, other)| own || !other)
    }

    fn add(&mut self, other: &Self) {
        for &id in &other.containers {
            match self.containers.len() < MAX_SUSPECTS {
                true => _ = self.containers.insert(id),
                false => self.everything |= !self.containers.contains(&id),
            }
        }
        self.everything |= other.everything;
        self.records |= other.records;
        self.healable |= other.healable;
        self.lost_end |= other.lost_end;
    }

    fn remove(&mut self, other: &Self) {
        self.containers.retain(|id| !other.containers.contains(id));
        self.everything &= !other.everything;
        self.records &= !other.records;
        self.healable &= !other.healable;
        self.lost_end &= !other.lost_end;
    }

    fn from_wire(wire: &internal::Suspects) -> Self {
        let internal::Suspects { everything, records, healable, lost_end, .. } = *wire;
        let ids = wire.containers.iter().take(MAX_SUSPECTS).filter_map(|id| id.try_into().ok());
        Self { containers: ids.collect(), everything, records, healable, lost_end }
    }

    fn to_wire(&self) -> internal::Suspects {
        let Self { everything, records, healable, lost_end, .. } = *self;
        let containers = self.containers.iter().map(|&id| id.into()).collect();
        internal::Suspects { containers, everything, records, healable, lost_end }
    }
}

/// The suspects of one store.
pub struct Suspects {
    host: Host,
    mode: OpenMode,
    state: Mutex<SuspectState>,
}

#[derive(Default)]
struct SuspectState {
    now: Arc<Suspicion>,
    /// How often containers have been added.
    finds: u64,
    dismissals: u64,
    has_doubted_end: bool,
}

impl SuspectState {
    /// Returns whether any of it was news.
    fn add(&mut self, found: &Suspicion) -> bool {
        let is_news = !self.now.includes(found);
        if is_news {
            self.finds += u64::from(found.has_containers());
            Arc::make_mut(&mut self.now).add(found);
        }
        is_news
    }
}

impl Suspects {
    pub(crate) fn new(host: Host, mode: OpenMode) -> Self {
        Self { host, mode, state: Mutex::default() }
    }

    pub(crate) fn finds(&self) -> u64 {
        self.state.lock().finds
    }

    /// What is suspected now.
    pub fn current(&self) -> Arc<Suspicion> {
        self.state.lock().now.clone()
    }

    /// Notes that a log entry or the key header could not be read.
    pub fn add_records(&self) {
        // A follower may only have fallen behind a writer that has shortened the log.
        if !is_read_only(self.mode) {
            self.add(&Suspicion { records: true, ..Default::default() });
        }
    }

    /// Notes that a client or the catalog has seen a later state than this log has.
    pub(crate) fn add_lost_end(&self) {
        // This counts only once, since a client can show the same witness again and again.
        if !core::mem::replace(&mut self.state.lock().has_doubted_end, true) {
            self.add(&Suspicion { lost_end: true, ..Default::default() });
        }
    }

    /// Notes what was `found`, here and with the host.
    pub fn add(&self, found: &Suspicion) {
        let is_news = self.state.lock().add(found);
        if is_news && !self.is_rescue() {
            // If the host cannot keep the note, this core still does.
            self.host.note_suspects(found.to_wire()).ok();
        }
    }

    /// Takes in the host's notes. `head` gives the number of the log's last entry.
    pub(crate) fn refresh(
        &self,
        head: impl Fn() -> u64,
        takes_inventory: bool,
        is_for_deleting: bool,
    ) -> Arc<Suspicion> {
        let call = internal::FindSuspects { takes_inventory, is_for_deleting, head: head() };
        let before = self.state.lock().dismissals;
        let found = (!self.is_rescue()).then(|| self.host.find_suspects(call).ok());
        let mut state = self.state.lock();
        match found.flatten().as_ref().map(Suspicion::from_wire) {
            // Only the writer repairs, so a follower takes the host's word for what is left.
            Some(found) if is_read_only(self.mode) => state.now = Arc::new(found),
            Some(found) if state.dismissals == before => _ = state.add(&found),
            // The answer may name what a repair has dismissed since.
            Some(_) => {
                drop(state);
                return self.refresh(head, false, false);
            }
            None => {}
        }
        state.now.clone()
    }

    /// Drops suspects that a repair has dealt with, so that the log has all that follows from them.
    pub fn dismiss(&self, done: &Suspicion) {
        if *done != Suspicion::default() {
            self.host.dismiss_suspects(done.to_wire()).ok();
            let mut state = self.state.lock();
            Arc::make_mut(&mut state.now).remove(done);
            state.dismissals += 1;
        }
    }

    /// A rescue leaves the store exactly as it is.
    fn is_rescue(&self) -> bool {
        self.mode == OpenMode::Rescue
    }
}

pub(crate) fn is_read_only(mode: OpenMode) -> bool {
    matches!(mode, OpenMode::Rescue | OpenMode::ReadOnly)
}
