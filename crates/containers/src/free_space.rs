//! Decides whether the disk has room for more, and frees what it can before it says no.

use std::{
    io,
    sync::{Arc, Weak},
};

use crate::{
    Objects,
    access::Access,
    storage::{LocalStorage, Reserve},
};

pub(crate) struct FreeSpace {
    access: Arc<Access>,
    objects: Arc<Objects>,
    /// Only the writer of a folder keeps a reserve.
    reserve: Option<Reserve>,
}

impl FreeSpace {
    pub(crate) fn new(
        access: Arc<Access>,
        objects: Arc<Objects>,
        reserve: Option<Reserve>,
    ) -> Self {
        Self { access, objects, reserve }
    }

    /// Fails as a full disk would while uploads are refused for lack of room. It changes nothing.
    pub(crate) fn check(&self) -> io::Result<()> {
        let Access { environment, files, dir, is_bucket, .. } = &*self.access;
        match &self.reserve {
            Some(reserve) => reserve.check(),
            None if *is_bucket => Ok(()),
            None => {
                LocalStorage::read_only(dir).on(files.clone()).reserve(environment.clone()).check()
            }
        }
    }

    /// Call this before writing anything that must leave the reserve alone. If the disk is down to
    /// its reserve, it first deletes the removed containers that were kept for their stripes.
    pub(crate) fn admit(&self) -> io::Result<()> {
        let admit = || self.reserve.as_ref().map_or(Ok(()), Reserve::admit);
        admit().or_else(|_| {
            if let Err(error) = self.objects.stripes().force_removals() {
                tracing::warn!(%error, "cannot delete the containers that were removed");
            }
            admit()
        })
    }

    pub(crate) fn fit_ballast(&self) {
        if let Some(reserve) = &self.reserve {
            reserve.fit_ballast();
        }
    }

    pub(crate) fn last_room(&self) -> Weak<()> {
        self.reserve.as_ref().map_or_else(Weak::new, Reserve::last_room)
    }
}
