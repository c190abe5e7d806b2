//! Looks for the containers that an inventory expects, and notes those that are missing.

use std::{cmp::Ordering, io};

use super::{
    expected::{Expected, Presence},
    inventory::{Inventory, Occasion},
    suspects::Suspect,
};
use crate::{Error, ObjectId, ObjectKind, ObjectName, Objects};

const COMPARED_AT_ONCE: usize = 1 << 18;
/// About so many containers of a folder, picked at random, are also checked for their length.
const MEASURED: u64 = 256;
/// At a glance or before a deletion, a header that gave the length once is read again for only so
/// many of those.
const FEW_REREAD: u64 = 16;
/// Before a deletion and in a daemon's watch, up to this many headers that have never been read are read too.
const FIRST_READS: u64 = 4096;

/// One pass that looks for expected containers in the storage's listing.
pub(super) struct Comparison<'a> {
    inventory: &'a Inventory<'a>,
    /// Roughly how many containers it will look for.
    pub(super) expected: u64,
    /// The last log entry that has been read.
    followed: u64,
    /// The containers that log entries have retired since the inventory began.
    retired_since: Vec<ObjectId>,
    /// What is left of [`FIRST_READS`].
    first_reads: u64,
    random: fastrand::Rng,
}

impl<'a> Comparison<'a> {
    pub(super) fn new(inventory: &'a Inventory<'a>, expected: u64, followed: u64) -> Self {
        let random = inventory.access.environment.generator();
        Self {
            inventory,
            expected,
            followed,
            retired_since: Vec::new(),
            first_reads: FIRST_READS,
            random,
        }
    }

    /// Looks for `containers`, which are all that the log names in a range of ids, greatest first.
    /// `visit` gets each as it is to be remembered, and whether that is news.
    pub(super) fn run(
        &mut self,
        mut containers: impl Iterator<Item = io::Result<Expected>>,
        mut visit: impl FnMut(Expected, bool),
    ) -> Result<(), Error> {
        loop {
            let batch = containers.by_ref().take(COMPARED_AT_ONCE);
            let batch = batch.collect::<io::Result<Vec<_>>>()?;
            let Some(first) = batch.first() else { return Ok(()) };
            let mut listing = Listing {
                objects: self.inventory.objects,
                page: Vec::new(),
                below: Some(first.id.0.checked_add(1).map(ObjectId)),
                limit: batch.len(),
            };
            for known in batch {
                let found = self.judge(known, listing.has(known.id)?)?;
                visit(found, found != known);
            }
        }
    }

    fn judge(&mut self, mut container: Expected, is_listed: bool) -> Result<Expected, Error> {
        let Expected { id, presence: known, .. } = container;
        let Inventory { objects, suspects, .. } = self.inventory;
        let name = ObjectName::container(id);
        let found = match is_listed {
            false => Presence::Gone,
            true if self.is_short(&mut container) => Presence::Short,
            true => Presence::Whole,
        };
        let is_noted = match found.cmp(&known) {
            Ordering::Less => suspects.note(Suspect::Healable),
            Ordering::Greater if !self.was_retired(id)? => {
                tracing::warn!("container {:032x} is missing or cut short", id.0);
                objects.reader().forget(name);
                suspects.note(Suspect::Container(id))
            }
            _ => false,
        };
        // Unless the note is durable, the next inventory has to find the same again.
        Ok(Expected { presence: if is_noted { found } else { known }, ..container })
    }

    /// Whether a container that is listed turns out to be cut short, or to have lost its header.
    fn is_short(&mut self, container: &mut Expected) -> bool {
        let Inventory { objects, access, occasion, .. } = self.inventory;
        let (name, draw) = (ObjectName::container(container.id), self.random.u64(..=self.expected));
        if container.presence == Presence::Whole {
            let rereads_few = matches!(occasion, Occasion::Glance | Occasion::Deleting);
            match container.length {
                _ if access.is_bucket => return false,
                None if *occasion >= Occasion::Deleting && self.first_reads > 0 => {
                    self.first_reads -= 1
                }
                _ if draw > MEASURED => return false,
                Some(length) if rereads_few && draw > FEW_REREAD => {
                    return objects.file_size(name).is_ok_and(|it| it < Some(length.into()));
                }
                _ => {}
            }
        }
        objects.is_truncated(name, &mut container.length)
    }

    /// Whether a missing container was deleted on purpose. The entry that retires a container is
    /// durable before the deletion, so if there is one, it can be read by now.
    fn was_retired(&mut self, id: ObjectId) -> Result<bool, Error> {
        loop {
            match self.inventory.summary(self.followed + 1) {
                Ok(summary) => self.retired_since.extend(summary.retired()),
                Err(Error::NotFound) => return Ok(self.retired_since.contains(&id)),
                Err(error) => return Err(error),
            }
            self.followed += 1;
        }
    }
}

/// The containers that the storage has, from some id down.
struct Listing<'a> {
    objects: &'a Objects,
    /// The greatest id comes last.
    page: Vec<ObjectId>,
    /// Where the next page starts. It is absent after the last page.
    below: Option<Option<ObjectId>>,
    /// The length of the next page. The first is just enough if the log names all that is there.
    limit: usize,
}

impl Listing<'_> {
    /// Ids must be asked for in descending order.
    fn has(&mut self, id: ObjectId) -> Result<bool, Error> {
        loop {
            while self.page.pop_if(|listed| *listed > id).is_some() {}
            let (None, Some(below)) = (self.page.last(), self.below) else {
                return Ok(self.page.last() == Some(&id));
            };
            self.page = self.objects.list(ObjectKind::Container, below, self.limit)?;
            self.below = self.page.get(self.limit - 1).map(|&last| Some(last));
            self.limit = (2 * self.limit).min(COMPARED_AT_ONCE);
            self.page.reverse();
        }
    }
}
