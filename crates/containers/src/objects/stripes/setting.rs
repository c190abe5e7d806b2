//! The store's [`Striping`]. It is kept in an object, so that it lasts and has parity of its own.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use parking_lot::Mutex;

use super::{
    backlog::Backlog,
    files::StripeFiles,
    format::{self, SETTING, STRIPES},
};
use crate::{Error, Striping, objects::files::ObjectFiles};

pub(super) struct Setting {
    objects: Arc<ObjectFiles>,
    files: Arc<StripeFiles>,
    backlog: Arc<Backlog>,
    /// It is read from the storage when it is first needed.
    current: Mutex<Option<Striping>>,
    is_default: AtomicBool,
}

impl Setting {
    pub(super) fn new(
        objects: Arc<ObjectFiles>,
        files: Arc<StripeFiles>,
        backlog: Arc<Backlog>,
    ) -> Self {
        Self {
            objects,
            files,
            backlog,
            current: Mutex::default(),
            is_default: AtomicBool::new(false),
        }
    }

    pub(super) fn get(&self) -> Result<Striping, Error> {
        let mut current = self.current.lock();
        match *current {
            Some(striping) => Ok(striping),
            None => Ok(*current.insert(self.find()?)),
        }
    }

    /// Whether the store has stripes because it has grown large, and not because anyone asked.
    pub(super) fn is_default(&self) -> bool {
        self.is_default.load(SeqCst)
    }

    pub(super) fn choose(&self, striping: Striping) {
        self.is_default.store(false, SeqCst);
        *self.current.lock() = Some(striping);
    }

    pub(super) fn use_default(&self) {
        self.is_default.store(true, SeqCst);
        *self.current.lock() = Some(Striping::DEFAULT);
    }

    pub(super) fn stored(&self) -> Result<Option<Striping>, Error> {
        let stored = self.objects.load_whole(format::name(SETTING))?;
        Ok(stored.and_then(|object| Striping::decode(&object.payload)))
    }

    /// Writes the setting, unless it is stored already.
    pub(super) fn store(&self, striping: Striping) -> Result<(), Error> {
        if self.stored()? == Some(striping) {
            return Ok(());
        }
        self.objects.overwrite(&format::object(SETTING, &[&striping.encode()], 0))
    }

    /// If no setting is stored, any stripe tells which one it was made under.
    fn find(&self) -> Result<Striping, Error> {
        if let Some(stored) = self.stored()? {
            return Ok(stored);
        }
        let mut stripes = self.files.stripes_in(STRIPES).peekable();
        if stripes.peek().is_none() {
            // Striping is off and there are no stripes to discard, so a scan would do nothing.
            self.backlog.set_scanned(true);
        }
        for stripe in stripes {
            if let Some(description) = self.files.describe(&stripe?)? {
                self.is_default.store(description.striping == Striping::DEFAULT, SeqCst);
                return Ok(description.striping);
            }
        }
        Ok(Striping::Off)
    }
}
