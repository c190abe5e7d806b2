//! Damage that something has met, and that no repair has dealt with yet.
//!
//! The log records a loss only once a repair has worked out all that follows from it. Until then
//! the place is a *suspect*: the host keeps a note of it, and uploads stay away from it.

use alloc::{collections::BTreeSet, sync::Arc};

use sealstore_proto::{internal, limits::MAX_SUSPECTS};
use spin::Mutex;

use crate::{container::Record, ids::ObjectId, store::Store};

/// What is suspected at one moment.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Suspicion {
    pub(crate) containers: BTreeSet<ObjectId>,
    /// There were too many containers to name.
    pub(crate) everything: bool,
    /// A log entry or the key header.
    pub(crate) records: bool,
    /// Lost chunks may be back. That is no damage, but it is work for a repair too.
    pub(crate) healable: bool,
    /// The log was longer once. Unless the whole store has gone back, entries were lost at its end.
    pub(crate) lost_end: bool,
}

impl Suspicion {
    pub(crate) fn covers(&self, container: ObjectId) -> bool {
        self.everything || self.containers.contains(&container)
    }

    /// Whether any of these chunks lies in a suspect.
    pub(crate) fn touches(&self, records: &[Arc<Record>]) -> bool {
        records.iter().filter_map(|it| it.frame.place()).any(|place| self.covers(place.container))
    }

    pub(crate) fn has_containers(&self) -> bool {
        self.everything || !self.containers.is_empty()
    }

    pub(crate) fn has_damage(&self) -> bool {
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

#[derive(Default)]
pub(crate) struct Suspects(Mutex<State>);

#[derive(Default)]
struct State {
    now: Arc<Suspicion>,
    /// How often containers have been added.
    finds: u64,
    dismissals: u64,
    has_doubted_end: bool,
}

impl State {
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

/// Stays the same until more damage to chunks is known.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Known(u64, u64);

impl Store {
    pub(crate) fn suspicion(&self) -> Arc<Suspicion> {
        self.suspects.0.lock().now.clone()
    }

    /// Ask for this before [`Store::suspicion`], so that nothing found in between is missed.
    pub(crate) fn known_damage(&self) -> Known {
        Known(self.suspects.0.lock().finds, self.log.losses())
    }

    pub(crate) fn suspect_container(&self, id: ObjectId) {
        // A reader that is behind may be looking for what the writer has moved and deleted.
        let may_have_moved = || self.is_follower && self.is_behind_writer();
        if !self.suspicion().covers(id) && !may_have_moved() {
            self.suspect(&Suspicion { containers: [id].into(), ..Default::default() });
        }
    }

    pub(crate) fn suspect_records(&self) {
        // A reader may only have fallen behind a writer that has shortened the log.
        if !self.is_read_only {
            self.suspect(&Suspicion { records: true, ..Default::default() });
        }
    }

    /// Something shows a state that this log has lost.
    pub(crate) fn suspect_end(&self) {
        // Only once, since a client can show the same witness again and again.
        if !core::mem::replace(&mut self.suspects.0.lock().has_doubted_end, true) {
            self.suspect(&Suspicion { lost_end: true, ..Default::default() });
        }
    }

    /// Whether more may be damaged or missing than the log says.
    pub(crate) fn has_unrepaired_damage(&self) -> bool {
        self.look_for_damage(true).has_damage() || self.log.keeps_strays()
    }

    pub(crate) fn suspect(&self, found: &Suspicion) {
        let is_news = self.suspects.0.lock().add(found);
        if is_news && !self.is_rescue() {
            // If the host cannot keep the note, this core still does.
            self.host.note_suspects(found.to_wire()).ok();
        }
    }

    /// Learns what the host and other processes have found. If it `takes_census`, the host first looks
    /// for missing objects where that is due.
    pub(crate) fn look_for_damage(&self, takes_census: bool) -> Arc<Suspicion> {
        self.find_suspects(takes_census, false)
    }

    /// Likewise, with a census that is due sooner.
    pub(crate) fn look_before_deleting(&self) -> Arc<Suspicion> {
        self.find_suspects(true, true)
    }

    fn find_suspects(&self, takes_census: bool, is_for_deleting: bool) -> Arc<Suspicion> {
        let head = self.log.head().sequence;
        let call = internal::FindSuspects { takes_census, is_for_deleting, head };
        let before = self.suspects.0.lock().dismissals;
        let found = (!self.is_rescue()).then(|| self.host.find_suspects(call).ok());
        let mut state = self.suspects.0.lock();
        match found.flatten().as_ref().map(Suspicion::from_wire) {
            // Only the writer repairs, so a reader takes the host's word for what is left.
            Some(found) if self.is_read_only => state.now = Arc::new(found),
            Some(found) if state.dismissals == before => _ = state.add(&found),
            // The answer may name what a repair has dismissed since.
            Some(_) => {
                drop(state);
                return self.look_for_damage(false);
            }
            None => {}
        }
        state.now.clone()
    }

    /// The log now has all that follows from these.
    pub(crate) fn dismiss(&self, done: &Suspicion) {
        if *done != Suspicion::default() {
            self.host.dismiss_suspects(done.to_wire()).ok();
            let mut state = self.suspects.0.lock();
            Arc::make_mut(&mut state.now).remove(done);
            state.dismissals += 1;
        }
    }

    /// A rescue leaves the store exactly as it is.
    fn is_rescue(&self) -> bool {
        self.is_read_only && !self.is_follower
    }
}
