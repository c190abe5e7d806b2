//! The `accept-rollback` command.

use anyhow::{Result, anyhow};
use sealstore_client::Error;

use super::attest;
use crate::{context::CommandContext, output::logging};

pub(super) async fn accept(context: &CommandContext) -> Result<()> {
    let accepted =
        async { Ok::<_, anyhow::Error>(context.owner().await?.accept_rollback().await?) };
    let store = accepted.await.map_err(|error| match error.downcast_ref() {
        Some(Error::RolledBack) => anyhow!(
            "this copy is from before a change of the store's keys or of its accepted enclaves, so exposed keys and refused machines would come back for every client; see what it has with `sealstore attest --allow-stale`, and if you mean it, add --accept-rollback and then repeat those changes"
        ),
        _ => error,
    })?;
    logging::notice(
        "Every change to the policy since the copy was made is undone. Look at `sealstore policy show`, and revoke again what you had revoked. `sealstore status` shows how old each job's last backup now is. If owner keys were changed since the copy, each client that saw that still needs --accept-rollback once.",
    );
    let text = format!("signed that the store {} goes on as it is", store.id);
    context.print.result(attest::store_json(&store), text)
}
