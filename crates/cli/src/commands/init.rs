//! The `init` command, and the same setup for a first local backup.

use anyhow::Result;
use clap::{Args, ValueEnum};
use sealstore_authority::{KeyHeader, encryption, policy};
use sealstore_client::{Encryption, StoreDetails, StoreSetup, StoreState};
use sealstore_server::{BackendKind, Location, Readiness};

use super::{attest, enclave_flags::EnclaveFlags, privacy_flags::PrivacyFlags};
use crate::{
    context::CommandContext,
    exit::usage,
    missing_store,
    options::StoreOrServer,
    output::{logging, shown_store},
};

#[derive(Debug, Args)]
pub(crate) struct InitArgs {
    /// Who encrypts; it cannot be changed later
    #[arg(long, value_enum, default_value_t)]
    mode: EncryptionModeName,
    /// A name or address under which clients will reach the daemon, besides loopback
    #[arg(long, value_name = "NAME")]
    host: Vec<String>,
    #[command(flatten)]
    shield: EnclaveFlags,
    #[command(flatten)]
    privacy: PrivacyFlags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
enum EncryptionModeName {
    /// The daemon's enclave, after it has reduced the data. This stores the least
    #[default]
    EnclaveEncrypted,
    /// Each client, so that no server is sent plaintext; `sealstore encryption` has its settings
    ClientEncrypted,
}

impl InitArgs {
    pub(super) async fn run(mut self, context: &CommandContext) -> Result<()> {
        let place = context.options.place()?;
        if let StoreOrServer::Server(url) = place {
            // The certificate must cover the name that the owner connected to, or their next
            // command would be refused.
            self.host.extend(host_of(url).filter(|host| !self.host.contains(host)));
        }
        let privacy = self.privacy.resolve().map_err(usage)?;
        let mut setup = setup(context, self.host, self.shield)?.privacy(privacy);
        if self.mode == EncryptionModeName::ClientEncrypted {
            encryption::check_privacy(&privacy).map_err(usage)?;
            setup = setup.client_encrypted(Encryption::default());
        }
        if let StoreOrServer::Store(store) = place {
            context.open_or_create(store).await?;
        }
        let store = context.owner_of_any_store().await?.init(setup).await?;
        if let StoreOrServer::Store(location) = place {
            missing_store::known(&context.options).add(location, Some(store.id));
        }
        context.owner_key().await?.advise_making_a_copy();
        let text = format!("created the {} store {}", protection(&store), store.id);
        context.print.result(attest::store_json(&store), text)
    }
}

/// Makes whatever a backup into `location` lacks: the owner's key, the store and the tenant. Where
/// this machine has used a store, only `init` makes another.
pub(super) async fn prepare_for_backup(
    context: &CommandContext,
    location: &Location,
) -> Result<()> {
    let tenant = context.options.tenant.as_deref().filter(|name| *name != policy::LOCAL_TENANT);
    tenant
        .map(policy::check_name)
        .transpose()
        .map_err(|rule| usage(format!("--tenant: {rule}")))?;
    let known = missing_store::known(&context.options);
    if known.has(location) {
        if context.owner().await?.state().await? == StoreState::Blank {
            return Err(missing_store::vanished(location, missing_store::INIT));
        }
    } else if context.open_or_create(location).await?.readiness() == Readiness::Blank {
        let setup = setup(context, Vec::new(), EnclaveFlags::default())?;
        let store = context.owner().await?.init(setup).await?;
        logging::notice(format!(
            "Created a new {} store in {}.",
            protection(&store),
            shown_store(location)
        ));
        context.owner_key().await?.advise_making_a_copy();
    }
    let owner = context.owner().await?;
    let store = owner.attest().await?.store.id;
    // It is common to rotate several disks through one mount point, so this is only a warning.
    if known.knows_only_others(location, store) {
        logging::warning(format!(
            "{} holds another store than this machine has used there; check that the right disk is mounted",
            shown_store(location)
        ));
    }
    known.add(location, Some(store));
    if let Some(name) = tenant
        && owner.policy().await?.tenants().iter().all(|tenant| tenant.name != name)
    {
        owner.edit_policy(|policy| policy.add_tenant(name)).await?;
        logging::notice(format!("Added the new tenant {name}."));
    }
    Ok(())
}

fn setup(
    context: &CommandContext,
    hosts: Vec<String>,
    mut shield: EnclaveFlags,
) -> Result<StoreSetup> {
    KeyHeader::check_hosts(&hosts).map_err(|rule| usage(format!("--host: {rule}")))?;
    let enclave = context.options.settings.enclave.as_deref().map(sealstore_ecall::measure);
    let hardware = enclave.transpose()?.filter(|enclave| enclave.kind == BackendKind::Hardware);
    if shield.measurement.is_empty() {
        shield
            .measurement
            .extend(hardware.map(|it| sealstore_client::Measurement::from(it.measurement)));
    }
    let setup = StoreSetup::default().hosts(hosts);
    match shield.over(None)? {
        Some(_) if hardware.is_none() && context.options.store().is_some() => Err(usage(
            "a shielded store is made inside its enclave; add --enclave FILE, built for hardware",
        )),
        Some(policy) => Ok(setup.shielded(policy)),
        None => Ok(setup),
    }
}

fn protection(store: &StoreDetails) -> &'static str {
    match (store.enclave_policy.is_some(), store.encryption.is_some()) {
        (true, false) => "shielded",
        (false, false) => "unshielded",
        (true, true) => "client-encrypted, shielded",
        (false, true) => "client-encrypted, unshielded",
    }
}

/// The host in `url`, unless every store's certificate covers it.
fn host_of(url: &str) -> Option<String> {
    let authority = url.strip_prefix("https://")?.trim_end_matches('/');
    let host = match authority.strip_prefix('[') {
        Some(address) => address.split(']').next()?,
        None => authority.split(':').next()?,
    };
    Some(host.to_ascii_lowercase()).filter(|host| !["localhost", "127.0.0.1"].contains(&&**host))
}
