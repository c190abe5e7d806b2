//! `accept-rollback`.

use anyhow::Result;

use super::attest;
use crate::{context::Context, output::log};

pub(super) async fn accept(context: &Context) -> Result<()> {
    let store = context.owner().await?.accept_rollback().await?;
    log::notice(
        "Every change to the policy or the keys since the copy was made is undone. Look at `sealstore policy show`, and revoke again what you had revoked. `sealstore status` shows how old each job's last backup now is.",
    );
    let text = format!("clients now accept the store {} as it is", store.id);
    context.print.result(attest::store_json(&store), text)
}
