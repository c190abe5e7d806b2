//! Whether a store has stripes, and how wide. It is an object, so that it lasts and has parity.

use std::sync::atomic::Ordering::SeqCst;

use super::format::{self, SETTING, STRIPES};
use crate::{Error, ObjectKind, Objects};

/// How a store's containers are protected against the loss of whole files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Striping {
    /// They are not.
    Off,
    /// Of each stripe's files, any `parity` may be lost. It costs about `parity / containers` in
    /// space, and a rebuild reads `containers` files.
    On {
        /// The containers in a stripe, from 1 to [`MAX_CONTAINERS`](Self::MAX_CONTAINERS).
        containers: u8,
        /// The parity objects in a stripe, from 1 to [`MAX_PARITY`](Self::MAX_PARITY).
        parity: u8,
    },
}

impl Striping {
    /// The most containers in a stripe. Making or using one holds them all in memory.
    pub const MAX_CONTAINERS: u8 = 32;
    /// The most parity objects in a stripe.
    pub const MAX_PARITY: u8 = 8;

    /// What upkeep gives a large folder that has no setting. It costs about 3%.
    pub(super) const DEFAULT: Self = Self::On { containers: 32, parity: 1 };

    pub(super) fn encode(self) -> [u8; 2] {
        match self {
            Self::Off => [0, 0],
            Self::On { containers, parity } => [containers, parity],
        }
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [0, 0] => Some(Self::Off),
            [containers @ 1..=Self::MAX_CONTAINERS, parity @ 1..=Self::MAX_PARITY] => {
                Some(Self::On { containers, parity })
            }
            _ => None,
        }
    }
}

impl Objects {
    /// How the containers are striped.
    pub fn striping(&self) -> Result<Striping, Error> {
        let mut setting = self.stripes.setting.lock();
        match *setting {
            Some(striping) => Ok(striping),
            None => Ok(*setting.insert(self.find_striping()?)),
        }
    }

    /// If the setting is lost, the stripes tell it.
    fn find_striping(&self) -> Result<Striping, Error> {
        if let Some(stored) = self.stored_striping()? {
            return Ok(stored);
        }
        let mut stripes = self.stripes_in(STRIPES).peekable();
        if stripes.peek().is_none() {
            // A survey would have nothing to discard.
            self.stripes.assume_complete();
        }
        for stripe in stripes {
            if let Some(description) = self.describe(&stripe?)? {
                self.stripes.is_by_default.store(description.striping == Striping::DEFAULT, SeqCst);
                return Ok(description.striping);
            }
        }
        Ok(Striping::Off)
    }

    fn stored_striping(&self) -> Result<Option<Striping>, Error> {
        let stored = self.load_whole(format::name(SETTING))?;
        Ok(stored.and_then(|object| Striping::decode(&object.payload)))
    }

    /// Changes the setting for good. The stripes follow at the next survey.
    pub(crate) fn set_striping(&self, striping: Striping) -> Result<(), Error> {
        if Striping::decode(&striping.encode()) != Some(striping) {
            return Err(Error::BadRequest("a stripe cannot have that shape"));
        }
        let before = self.striping()?;
        if before == Striping::Off && striping != before {
            // Removals were not noted meanwhile, so what is left would take them for losses.
            self.discard_all_stripes()?;
        }
        // Also if it changes nothing yet, since it keeps the default away.
        self.store_striping(striping)?;
        if self.stripes.is_by_default.swap(false, SeqCst) || striping != before {
            *self.stripes.setting.lock() = Some(striping);
            self.stripes.want_survey();
        }
        Ok(())
    }

    /// Turns the default on, if there is no setting and the containers come to more than `bytes`.
    pub(crate) fn stripe_by_default_above(&self, bytes: u64) -> Result<(), Error> {
        if self.striping()? != Striping::Off || self.stored_striping()?.is_some() {
            return Ok(());
        }
        let mut total = 0u64;
        for id in self.list(ObjectKind::Container, None, usize::MAX)? {
            total = total.saturating_add(self.file_size(format::container(id))?.unwrap_or(0));
            if total > bytes {
                self.discard_all_stripes()?;
                self.stripes.is_by_default.store(true, SeqCst);
                *self.stripes.setting.lock() = Some(Striping::DEFAULT);
                break;
            }
        }
        Ok(())
    }

    /// Writes the setting, unless that is what is stored.
    pub(super) fn store_striping(&self, striping: Striping) -> Result<(), Error> {
        if self.stored_striping()? == Some(striping) {
            return Ok(());
        }
        self.overwrite(&format::object(SETTING, &[&striping.encode()], 0))
    }
}
