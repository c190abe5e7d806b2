//! Explains a store that is missing from where this machine has used it, which most often means
//! that its disk is not mounted.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Error, Result, anyhow};
use sealstore_client::KnownPlaces;
use sealstore_containers::{OpenError, Storage};
use sealstore_server::{DaemonError, Location};

use crate::{
    options::{Options, xdg_folder},
    output::shown_store,
};

pub(crate) const INIT: &str = "run `sealstore init`";

pub(crate) fn known(options: &Options) -> KnownPlaces {
    KnownPlaces::in_home(&options.home)
}

/// The error for a missing store. `remedy` says how to make a new store or copy there anyway.
pub(crate) fn vanished(place: &Location, remedy: &str) -> Error {
    anyhow!("{}; to start anew there, {remedy}", whereabouts(place))
}

/// The error for a missing store, if its address names a time.
fn too_early(place: &Location) -> Option<Error> {
    let present = shown_store(&place.present()?);
    Some(anyhow!(
        "{present} held no store at that time; `sealstore replicate {present} --list` shows its \
         restore points"
    ))
}

fn whereabouts(place: &Location) -> String {
    let advice = match place.folder() {
        Some(_) => "its disk may be unmounted, so mount that and try again",
        None => "check AWS_ENDPOINT_URL, and whether that server's disk is unmounted",
    };
    format!(
        "{} is not a store, though this machine has used one there: {advice}",
        shown_store(place)
    )
}

/// Replaces the usual advice for a missing store, which is to make one. That would be wrong if its
/// disk is only unmounted.
pub(crate) fn explain(options: &Options, error: Error) -> Error {
    let is_missing =
        matches!(error.downcast_ref(), Some(DaemonError::Store(OpenError::NotAStore(_))));
    match options.store() {
        Some(store) if is_missing && store.present().is_some() => too_early(store).unwrap_or(error),
        Some(store) if is_missing && known(options).has(store) => {
            vanished(store, &format!("{INIT}, or add --init to `serve --owner`"))
        }
        _ => error,
    }
}

/// The places that `replicate` knows. It needs no key, and makes no home folder on a machine that
/// has none, so there it keeps them in the XDG state folder.
pub(crate) struct KeylessPlaces {
    /// All of these are searched, and new places are added to the first.
    all: Vec<KnownPlaces>,
    /// The folder of the first.
    pub(crate) folder: Option<PathBuf>,
}

impl KeylessPlaces {
    pub(crate) fn of(options: &Options) -> Self {
        let home = Some(options.home.clone()).filter(|home| home.is_dir());
        let folders = home.into_iter().chain(xdg_folder("XDG_STATE_HOME", ".local/state"));
        let folders = Vec::from_iter(folders);
        let folder = folders.first().cloned();
        Self { all: folders.into_iter().map(KnownPlaces::in_home).collect(), folder }
    }

    pub(crate) fn has(&self, place: &Location) -> bool {
        self.all.iter().any(|known| known.has(place))
    }

    pub(crate) fn add(&self, place: &Location) {
        if let Some(known) = self.all.first() {
            known.add(place, None);
        }
    }

    /// The objects of the store that should be at `place`.
    pub(crate) fn open(&self, place: &Location) -> Result<Arc<dyn Storage>> {
        match place.open_storage() {
            Err(error @ OpenError::NotAStore(_)) if place.present().is_some() => {
                Err(too_early(place).unwrap_or(error.into()))
            }
            Err(OpenError::NotAStore(_)) if self.has(place) => Err(anyhow!(whereabouts(place))),
            opened => Ok(opened.inspect(|_| self.add(place))?),
        }
    }
}
