//! Finds snapshots that the log has lost, by the roots of their recipes.
//!
//! An upload stores its root last and then ends the segment. So a node that ends its segment, and
//! that no node and no snapshot leads to, was a snapshot's root. Its name, tags and time are gone.

use alloc::{sync::Arc, vec, vec::Vec};

use sealstore_authority::snapshot_id;
use sealstore_format::{
    ChunkId, Encoding, Link, Result, SnapshotId, TenantId, Tier, children_of, unless_damaged,
};
use sealstore_log::{Policy, SnapshotInfo, quota_overhead};
use sealstore_proto::{internal::StoredSnapshot, limits::RECOVERED_TAG, v1};
use sealstore_read::{HashTree, Record, link_to};
use sealstore_write::Space;

use crate::{
    ledger::{Flag, Scan},
    progress::READ_EFFORT,
    run::RunState,
};

/// Finds the root of each lost snapshot. Those of the known ones must have [`Flag::Marked`].
pub(crate) async fn find_roots(run: &mut RunState) -> Result<Vec<(TenantId, Link)>> {
    mark_children(run).await?;
    let mut found = Vec::new();
    for page in 0..run.ledger.pages() {
        for segment in run.ledger.segments(page)? {
            let ordinal = run.ledger.places(segment)?.span().saturating_sub(1);
            let id = ChunkId { segment, ordinal };
            // A volume leaves a root behind at each commit.
            let is_root = |it: &Arc<Record>| {
                it.row.encoding == Encoding::Node && it.frame.class.tier != Tier::Blocks
            };
            if !run.ledger.mark(id)?.has(Flag::Marked)
                && let Some(record) = unless_damaged(run.reader().record(id))?.filter(is_root)
                && let Some(root) = unless_damaged(link_to(run.reader(), &record))?
                && let Some(tenant) = tenant_of(&run.cx.log.policy(), &record)
            {
                found.push((tenant, root));
            }
            run.progress.spend(READ_EFFORT).await;
        }
    }
    Ok(found)
}

async fn mark_children(run: &mut RunState) -> Result<()> {
    let mut scan = Scan::default();
    while let Some((id, _)) = run.ledger.next_container(&mut scan, |each| each.sound > 0)? {
        let table = run.reader().table(id)?;
        for record in table.records().iter().filter(|it| it.row.encoding == Encoding::Node) {
            let node = unless_damaged(run.reader().verified(record))?;
            for child in node.iter().flat_map(|node| children_of(node)) {
                run.ledger.try_set(child, Flag::Marked)?;
            }
            run.progress.spend(record.row.length as usize).await;
        }
        run.progress.spend(READ_EFFORT).await;
    }
    Ok(())
}

/// The tenant that has stored a node. The members of a sharing group cannot be told apart.
fn tenant_of(policy: &Policy, node: &Record) -> Option<TenantId> {
    let mut alone = policy.all_tenants().filter(|tenant| tenant.domain.0 == tenant.id.0);
    let own = alone.find(|&it| Space::of_nodes(policy, it).domain == node.frame.class.domain);
    own.map(|tenant| tenant.id).or_else(|| policy.tenant_for_orphans())
}

/// The snapshot that is made of a lost one's root.
pub(crate) fn describe(run: &RunState, root: Link) -> Result<SnapshotInfo> {
    let signed = match run.cx.log.is_client_encrypted() {
        true => HashTree::statement_at_end(run.reader(), root)?,
        false => None,
    };
    let (id, length) = match &signed {
        Some(signed) => (SnapshotId(snapshot_id::recovered(&signed.id)), signed.length),
        None => (SnapshotId(run.cx.log.host.random()?), root.length),
    };
    let snapshot = v1::Snapshot {
        id: id.into(),
        name: snapshot_id::recovered_name(&id.0),
        tags: vec![RECOVERED_TAG.into()],
        time: run.progress.now,
        length,
        is_signed: signed.is_some(),
        overhead: quota_overhead(length, root.surplus, root.length - length),
        imported: true,
        ..Default::default()
    };
    let root = root.encode().into();
    SnapshotInfo::new(StoredSnapshot { snapshot: Some(snapshot), root, ..Default::default() })
}
