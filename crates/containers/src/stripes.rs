//! Stripes: parity across containers, which makes up for whole files that are lost.
//!
//! The host keeps them by itself, as objects of the kind `Stripe`. They are never needed to open a
//! store or to acknowledge a backup.

mod format;
mod rebuild;
mod removals;
mod renew;
mod setting;

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Instant,
};

use parking_lot::Mutex;

pub use self::setting::Striping;
use self::{rebuild::Holders, removals::Removals, renew::Scope};
use crate::{Error, ObjectId, Objects};

/// Beyond this many containers waiting, a survey finds them instead.
const MAX_QUEUED: usize = 1 << 16;
/// Surveys in the background rest this many times as long as they take.
const SURVEY_REST: u32 = 50;

/// Fails if stripes must not take more of the disk.
pub(crate) type CheckRoom<'a> = &'a dyn Fn() -> io::Result<()>;

#[derive(Default)]
pub(crate) struct Stripes {
    /// Read when it is first needed.
    setting: Mutex<Option<Striping>>,
    /// Nobody has asked for the stripes. Then only surveys make them: those group containers by
    /// size, which keeps the parity small, and they leave backups their speed.
    is_by_default: AtomicBool,
    /// New containers that are in no stripe yet.
    queue: Mutex<Vec<ObjectId>>,
    /// Whether the stripes are known to lack nothing but the queue.
    is_surveyed: AtomicBool,
    /// Whether this opening has given the stripes anything to do.
    was_changed: AtomicBool,
    /// Whether that happened since they were last tended.
    is_busy: AtomicBool,
    is_hurried: AtomicBool,
    /// Held while stripes are made or deleted. It has the earliest time for the next survey.
    renewing: Mutex<Option<Instant>>,
    removals: Removals,
    /// Held throughout a rebuild, which takes the memory of a whole stripe.
    holders: Mutex<Holders>,
}

impl Stripes {
    pub(crate) fn queue(&self, container: ObjectId) {
        let mut queue = self.queue.lock();
        if queue.len() >= MAX_QUEUED {
            queue.clear();
            self.want_survey();
        }
        queue.push(container);
        self.note_change();
    }

    pub(crate) fn want_survey(&self) {
        self.is_surveyed.store(false, SeqCst);
        self.note_change();
    }

    /// Takes over what an earlier opening knew when it closed.
    pub(crate) fn assume_complete(&self) {
        self.is_surveyed.store(true, SeqCst);
    }

    /// Ends any long work on the stripes, now and from now on.
    pub(crate) fn hurry(&self) {
        self.is_hurried.store(true, SeqCst);
    }

    fn note_change(&self) {
        self.was_changed.store(true, SeqCst);
        self.is_busy.store(true, SeqCst);
    }
}

impl Objects {
    /// Looks at every stripe and container, and brings the stripes up to date.
    pub(crate) fn survey_stripes(&self, room: CheckRoom) -> Result<(), Error> {
        let _renewing = self.stripes.renewing.lock();
        self.renew_stripes(Scope::Survey, room)
    }

    /// Does what is due: full stripes while the store is busy, and the rest once it is quiet.
    pub(crate) fn tend_stripes(&self, room: CheckRoom) -> Result<(), Error> {
        let mut next_survey = self.stripes.renewing.lock();
        let start = self.environment.now();
        if self.stripes.is_hurried.load(SeqCst) {
            Ok(())
        } else if self.stripes.is_busy.swap(false, SeqCst) {
            self.renew_stripes(Scope::FullStripes, room)
        } else if self.stripes.is_surveyed.load(SeqCst) || next_survey.is_some_and(|at| at > start)
        {
            self.renew_stripes(Scope::Queue, room)
        } else {
            let renewed = self.renew_stripes(Scope::Survey, room);
            *next_survey =
                Some(self.environment.now() + self.environment.since(start) * SURVEY_REST);
            renewed
        }
    }

    /// Covers what this opening wrote. Says whether there are stripes and they lack nothing.
    pub(crate) fn finish_stripes(&self, room: CheckRoom) -> Result<bool, Error> {
        let Stripes { renewing, was_changed, is_surveyed, is_hurried, .. } = &self.stripes;
        let _renewing = renewing.lock();
        if was_changed.load(SeqCst) {
            let surveys = !is_surveyed.load(SeqCst) && !is_hurried.load(SeqCst);
            self.renew_stripes(if surveys { Scope::Survey } else { Scope::Queue }, room)?;
        }
        self.stripes.hurry();
        Ok(is_surveyed.load(SeqCst) && self.striping()? != Striping::Off)
    }
}
