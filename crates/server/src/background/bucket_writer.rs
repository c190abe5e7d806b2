//! The tasks that only the writer of a bucket has.

use std::{sync::Arc, time::Duration};

use sealstore_containers::Store;
use tokio::time::sleep;

use super::blocking::{DELAY_AFTER_FAILURE, call_store};

const CATALOG_INTERVAL: Duration = Duration::from_secs(2);
const FENCE_INTERVAL: Duration = Duration::from_millis(200);

/// Keeps a recent copy of the catalog in the bucket, so that another machine can open the store
/// without reading the whole log.
pub(crate) async fn keep_catalog_copy(store: &Arc<Store>) {
    loop {
        let copied = call_store(store, "copy the catalog", Store::tend_catalog_copy).await;
        sleep(if copied.is_some() { CATALOG_INTERVAL } else { DELAY_AFTER_FAILURE }).await;
    }
}

/// Resolves once the daemon may no longer write, as when another has taken the bucket's lease.
pub(crate) async fn wait_until_fenced(store: &Store) {
    while !store.is_fenced() {
        sleep(FENCE_INTERVAL).await;
    }
}
