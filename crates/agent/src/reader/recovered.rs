//! Tells a tree from a stream, in a snapshot that a repair has found without its description.

use sealstore_client::Snapshot;

use super::fetcher::Fetcher;
use crate::Result;
use crate::manifest::{FOOTER_BYTES, NodeRef};

/// If a recovered `snapshot` ends in a manifest, this restores its content and manifest sizes.
pub(crate) async fn find_manifest(snapshot: &mut Snapshot, fetcher: &mut Fetcher) -> Result<()> {
    let end = snapshot.size;
    if snapshot.is_recovered()
        && snapshot.manifest_size == 0
        && let Some(footer_start) = end.checked_sub(FOOTER_BYTES)
        && let Some(footer) = fetcher.fetch(footer_start..end).await?
        && let Ok(root) = NodeRef::root(&footer, 0..end)
        && let Some(bytes) = fetcher.fetch(root.range.clone()).await?
        && let Ok(start) = root.manifest_start(&bytes)
    {
        (snapshot.size, snapshot.manifest_size) = (start, end - start);
    }
    Ok(())
}
