//! The `recover` command.

use anyhow::{Result, anyhow};
use clap::Args;
use sealstore_client::{Error, OwnerKey, StoreState};

use super::{attest, enclave_flags::EnclaveFlags};
use crate::{
    context::CommandContext,
    exit::usage,
    output::{joined, logging, shown},
};

#[derive(Debug, Args)]
pub(crate) struct RecoverArgs {
    #[command(flatten)]
    shield: EnclaveFlags,
    /// Copy the owner's key to $SEALSTORE_HOME, where commands with --store look for it. Whoever
    /// runs this machine can then read and delete all backups
    #[arg(long)]
    keep_key: bool,
}

impl RecoverArgs {
    pub(super) fn only_seals(&self) -> bool {
        self.shield == EnclaveFlags::default()
    }

    pub(super) async fn run(mut self, context: &CommandContext) -> Result<()> {
        if context.options.open_unshielded {
            return Err(usage("--open-unshielded needs no recovery; pass it to `restore` itself"));
        }
        let reach = async {
            let owner = context.owner().await?;
            Ok((owner.state().await? == StoreState::Locked, owner))
        };
        let (was_locked, owner) = reach.await.map_err(|error| {
            explain_rollback(error, "it is from before a change of its keys or of its accepted enclaves, which you would have to repeat")
        })?;
        let old = owner.verify_key().await?.enclave_policy;
        let mut others: Vec<_> = old.iter().flat_map(|old| old.platforms().clone()).collect();
        others
            .retain(|old| !self.shield.platform.is_empty() && !self.shield.platform.contains(old));
        // The other platforms stay accepted. This machine may be a standby, and dropping the one
        // that serves would stop all backups.
        self.shield.platform.extend(&others);
        // The core can tell that its log lags only once it has the keys.
        let store = owner.recover(self.shield.over(old)?).await.map_err(|error| {
            explain_rollback(error.into(), "it is unlocked now, but lacks backups or revocations")
        })?;
        if !others.is_empty() {
            logging::notice(format!(
                "The policy still accepts the platform {}. Drop any that is gone with `sealstore policy apply`.",
                joined(others)
            ));
        }
        if self.keep_key {
            keep_key(context).await?;
        } else if context.options.store().is_some() && !context.options.home_key().exists() {
            logging::note(
                "The owner's key was not copied here, and `serve` does not need it. Other commands with --store need --owner-key FILE, or a `recover --keep-key`.",
            );
        }
        let text = match was_locked {
            true => format!("recovered the store {}", store.id),
            false => format!("the store {} was not locked", store.id),
        };
        context.print.result(attest::store_json(&store), text)
    }
}

/// Replaces the usual advice to run `accept-rollback`, which cannot work until the store is
/// recovered.
fn explain_rollback(error: anyhow::Error, finding: &str) -> anyhow::Error {
    match error.downcast_ref() {
        Some(Error::RolledBack) => anyhow!(
            "THE STORE HAS GONE BACK to an older state: {finding}; if this is a copy that is to take over, run this again with --accept-rollback, and then `sealstore accept-rollback` for the agents"
        ),
        _ => error,
    }
}

/// Commands with `--store` act as the owner, so they need the key where they look for it.
async fn keep_key(context: &CommandContext) -> Result<()> {
    let (file, home_key) = (context.owner_key().await?, context.options.home_key());
    if home_key.symlink_metadata().is_err() {
        sealstore_server::create_home(&context.options.home)?;
        file.save_as(&home_key)?;
        logging::notice(format!(
            "Copied the owner's key to {}, for commands with --store. `serve` does not need it.",
            shown(&home_key)
        ));
    } else if OwnerKey::load(&home_key, None).is_ok_and(|other| other.id() != file.key.id()) {
        logging::notice(format!(
            "{} is another key and was left alone, so go on passing --owner-key with this store.",
            shown(&home_key)
        ));
    }
    Ok(())
}
