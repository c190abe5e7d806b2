//! Lists a tenant's snapshots, a page a job.

use alloc::{vec, vec::Vec};

use sealstore_authority::tags;
use sealstore_format::{Reason, Result};
use sealstore_proto::v1::{self, Right, reply, request};

use super::{caller::Caller, listing::Listing, work::Work};

/// An identity that may only forget snapshots still has to know which there are.
const RIGHTS: [Right; 2] = [Right::Read, Right::Delete];

#[derive(Default)]
pub(crate) struct List {
    is_listing: bool,
    wanted: v1::ListSnapshots,
    /// The job that waits; its listing is absent before the first page.
    next: Option<Option<Listing>>,
}

impl Work for List {
    type Job = (Option<Listing>, v1::ListSnapshots);
    type Done = (Listing, Vec<v1::Snapshot>);

    fn admit(caller: &Caller<'_>) -> Result<Self> {
        caller.refuse_plain_owner()?;
        caller.tenant_with(&RIGHTS).map(|_| Self::default())
    }

    fn has_room(&self) -> bool {
        !self.is_listing
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        let request::Kind::ListSnapshots(list) = request else {
            return Err(Reason::Unexpected.into());
        };
        (self.is_listing, self.wanted, self.next) = (true, list, Some(None));
        Ok(())
    }

    fn runnable(&self) -> usize {
        self.next.is_some().into()
    }

    fn take_job(&mut self) -> Option<Self::Job> {
        Some((self.next.take()?, self.wanted.clone()))
    }

    fn run((listing, wanted): Self::Job, caller: &Caller<'_>) -> Result<Self::Done> {
        let (store, tenant) = caller.tenant_with(&RIGHTS)?;
        let mut listing = listing.map_or_else(|| Listing::new(&store.log, tenant, &wanted), Ok)?;
        let (policy, now) = (store.log.policy(), store.log.moment_at(caller.now));
        let mut page = listing.next_page(&store.log)?;
        page.retain(|info| !info.is_partial && info.forgotten_at.is_some() == wanted.forgotten);
        page.retain(|info| info.snapshot.is_journal == wanted.journals);
        let may_read = caller.access()?.1.has(Right::Read);
        let rules = policy.tenant(&tenant.0);
        let listed = page.into_iter().map(|info| v1::Snapshot {
            undo_until: info.forgotten_at.map(|then| then.after(policy.undo_seconds(), now)),
            added_bytes: info.snapshot.added_bytes.filter(|_| may_read),
            is_replaced: info.is_replaced,
            has_kept_tag: rules.is_some_and(|rules| tags::is_kept(rules, &info.snapshot)),
            // With these, a page might not fit in a message.
            first_tags: None,
            ..info.snapshot
        });
        Ok((listing, listed.collect()))
    }

    fn finish(&mut self, (listing, snapshots): Self::Done) -> Vec<reply::Kind> {
        self.is_listing = !listing.has_ended();
        let window_end = listing.window_end();
        self.next = self.is_listing.then_some(Some(listing));
        let page =
            v1::SnapshotPage { snapshots, last: !self.is_listing, quota_room: None, window_end };
        vec![reply::Kind::Snapshots(page)]
    }
}
