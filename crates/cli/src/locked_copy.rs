//! Explains damage in a locked copy, which most likely is a restore point that a thief has added.

use std::error::Error;

use anyhow::{Result, anyhow};
use sealstore_agent::Error as AgentError;
use sealstore_client::Error as ClientError;
use sealstore_replication::ReplicaError;
use sealstore_server::DaemonError;
use tokio::task::spawn_blocking;

use crate::options::Options;

/// Replaces the usual advice for damage, which is to repair it. Nothing can change a locked copy.
pub(crate) async fn explain<T>(options: &Options, outcome: Result<T>) -> Result<T> {
    let (Err(error), Some(store)) = (&outcome, options.store()) else { return outcome };
    if store.folder().is_some() || !error.chain().any(is_damage) {
        return outcome;
    }
    let copy = store.present().unwrap_or_else(|| store.clone());
    let asked = copy.clone();
    if !matches!(spawn_blocking(move || asked.is_locked_copy()).await, Ok(Ok(true))) {
        return outcome;
    }
    Err(anyhow!(
        "the restore point that the locked copy shows is damaged or forged: run `sealstore replicate {copy} --list`, and give --store the address of an earlier one"
    ))
}

fn is_damage(error: &(dyn Error + 'static)) -> bool {
    let of_client = match error.downcast_ref() {
        Some(AgentError::Client(error)) => Some(error),
        _ => error.downcast_ref(),
    };
    let of_daemon = match of_client {
        Some(ClientError::Embedded(error)) => Some(&**error),
        _ => error.downcast_ref(),
    };
    matches!(of_client, Some(ClientError::Damaged | ClientError::LogDamaged))
        || matches!(of_daemon, Some(DaemonError::Damaged | DaemonError::LogDamaged))
        || matches!(error.downcast_ref(), Some(ReplicaError::SourceDamaged(_)))
        // `check` words its findings itself.
        || error.to_string().starts_with("the store is damaged")
}
