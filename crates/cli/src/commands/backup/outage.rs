//! Waits for a bucket that is away when a backup opens its store.

use std::time::Duration;

use anyhow::{Error, Result};
use backon::{ExponentialBuilder, Retryable};
use sealstore_containers::OpenError;
use sealstore_server::{DaemonError, Location};

use crate::{context::CommandContext, missing_store, output::progress};

const DEFAULT_RETRIES: u32 = 6;
/// An attempt gives a server that has never answered only seconds. With these delays the default
/// retries last for over four minutes.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(5))
    .with_max_delay(Duration::from_secs(80));

/// Calls `open` again while the bucket does not answer. If this machine has never used the store,
/// the address may be mistyped, so that fails at once unless `--retries` is given.
pub(super) async fn outlast(
    context: &CommandContext,
    store: &Location,
    open: impl AsyncFn() -> Result<()>,
) -> Result<()> {
    let is_known = missing_store::known(&context.options).has(store);
    let retries = context.options.retries.unwrap_or(if is_known { DEFAULT_RETRIES } else { 0 });
    (|| open())
        .retry(BACKOFF.with_max_times(retries as usize))
        .when(is_outage)
        .notify(|error, delay| progress::retrying(error.as_ref(), delay))
        .await
}

fn is_outage(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(DaemonError::Store(OpenError::Unreachable(_))))
        || matches!(error.downcast_ref(), Some(OpenError::Unreachable(_)))
        || matches!(error.downcast_ref(), Some(sealstore_client::Error::BucketUnreachable(_)))
}
