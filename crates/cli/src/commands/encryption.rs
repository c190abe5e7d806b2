//! The `encryption` command.

use std::{num::NonZeroU32, time::Duration};

use anyhow::Result;
use clap::{ArgGroup, Args, Subcommand, ValueEnum};
use sealstore_agent::escape;
use sealstore_client::{
    Digest, EnclavePolicy, Encryption, Error, KeyServer, Provers, StoreDetails,
};
use serde_json::{Value, json};

use super::enclave_flags::EnclaveFlags;
use crate::{
    context::CommandContext,
    exit::usage,
    key_files,
    output::{joined, json, logging, table},
};

#[derive(Debug, Subcommand)]
pub(crate) enum EncryptionCommand {
    /// Show the settings
    Show,
    /// Change how keys are given out, and how chunks are prepared
    Set(EncryptionSetArgs),
    /// Move the key service to a key server, or back into the daemon
    KeyServer(UseKeyServerArgs),
    /// Say which proof enclaves may skip what other tenants have stored
    Provers(AcceptProversArgs),
    /// Shut revoked identities out of the key server now, and give it the secrets and settings
    Renew,
}

#[derive(Debug, Args)]
#[group(required = true, multiple = true)]
pub(crate) struct EncryptionSetArgs {
    /// For how long a key server may go on serving a revoked identity; at first 3600
    #[arg(long, value_name = "N")]
    renew_seconds: Option<NonZeroU32>,
    /// The keys that each tenant is given a second, one for each new chunk; at first 50000
    #[arg(long, value_name = "N")]
    key_rate: Option<NonZeroU32>,
    /// Give a chunk another key after so many uses, to hide how often it recurs; 0 for never
    #[arg(long, value_name = "N")]
    uses_per_key: Option<u32>,
    /// Compress chunks before they are encrypted. Their lengths then hint at their content
    #[arg(long, value_enum)]
    compress: Option<Switch>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Switch {
    On,
    Off,
}

#[derive(Debug, Args)]
#[command(group(ArgGroup::new("place").required(true).args(["url", "in_daemon"])))]
pub(crate) struct UseKeyServerArgs {
    /// https://HOST:PORT, as all clients reach it
    #[arg(requires = "host_key")]
    url: Option<String>,
    /// The host key that `sealstore key-server` prints
    #[arg(long, value_name = "HEX")]
    host_key: Option<Digest>,
    /// Have the daemon derive the keys again
    #[arg(long, conflicts_with_all = ["host_key", "EnclaveFlags"])]
    in_daemon: bool,
    #[command(flatten)]
    shield: EnclaveFlags,
}

#[derive(Debug, Args)]
pub(crate) struct AcceptProversArgs {
    #[command(flatten)]
    shield: EnclaveFlags,
    /// For tests: accept the simulator too, whose proofs any tenant can forge
    #[arg(long)]
    allow_simulator: bool,
    /// Accept none
    #[arg(long, conflicts_with_all = ["allow_simulator", "EnclaveFlags"])]
    none: bool,
}

impl EncryptionCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        if matches!(self, Self::Show) && key_files::identity(&context.options)?.is_some() {
            return show(context, context.client().await?.attest().await?.store);
        }
        let owner = context.owner().await?;
        let store = owner.attest().await?.store;
        let before = store.encryption.clone().ok_or(Error::NotClientEncrypted)?;
        let mut after = before.clone();
        match self {
            Self::Show => return show(context, store),
            Self::Renew => return show(context, owner.renew_keys().await?),
            Self::Set(set) => set.apply(&mut after),
            Self::KeyServer(given) => after.key_server = given.over(after.key_server)?,
            Self::Provers(given) => after.provers = given.over(after.provers)?,
        }
        let store = owner.set_encryption(&after).await?;
        let keys = |it: &Encryption| {
            let server =
                it.key_server.as_ref().map(|it| (it.host_key, it.enclave_policy.is_some()));
            (server, it.uses_per_key, it.compresses)
        };
        if keys(&before) != keys(&after) {
            logging::note(
                "Chunks now get other keys, so what is read anew is stored anew. All snapshots stay readable.",
            );
        }
        show(context, store)
    }
}

impl EncryptionSetArgs {
    fn apply(self, settings: &mut Encryption) {
        settings.renewal_period = self
            .renew_seconds
            .map_or(settings.renewal_period, |it| Duration::from_secs(it.get().into()));
        settings.keys_per_second = self.key_rate.unwrap_or(settings.keys_per_second);
        settings.uses_per_key = self.uses_per_key.map_or(settings.uses_per_key, NonZeroU32::new);
        settings.compresses = self.compress.map_or(settings.compresses, |it| it == Switch::On);
    }
}

impl UseKeyServerArgs {
    fn over(self, before: Option<KeyServer>) -> Result<Option<KeyServer>> {
        let Some((url, host_key)) = self.url.zip(self.host_key) else { return Ok(None) };
        // The same key server keeps its enclave policy, so that changing only its address cannot
        // leave it unshielded.
        let known = before.filter(|it| it.host_key == host_key).and_then(|it| it.enclave_policy);
        let mut server = KeyServer::new(url, host_key);
        server.enclave_policy = self.shield.over(known.clone())?.or(known);
        Ok(Some(server))
    }
}

impl AcceptProversArgs {
    fn over(self, before: Option<Provers>) -> Result<Option<Provers>> {
        if self.none {
            return Ok(None);
        }
        let known = before.map(|it| it.enclave_policy);
        let policy = self.shield.over(known.clone())?.or(known);
        let mut provers =
            Provers::new(policy.ok_or_else(|| {
                usage("name the enclaves with --measurement HEX, or pass --none")
            })?);
        provers.allows_simulator = self.allow_simulator;
        Ok(Some(provers))
    }
}

fn show(context: &CommandContext, store: StoreDetails) -> Result<()> {
    let settings = store.encryption.ok_or(Error::NotClientEncrypted)?;
    context.print.result(settings_json(&settings), text(&settings))
}

fn text(settings: &Encryption) -> String {
    let service = match &settings.key_server {
        None => "in the daemon".into(),
        Some(KeyServer { url, enclave_policy: None, .. }) => format!("{}, unshielded", escape(url)),
        Some(KeyServer { url, enclave_policy: Some(policy), .. }) => {
            let platforms = match policy.platforms() {
                none if none.is_empty() => "any platform, until `encryption renew` pins one".into(),
                some => joined(some),
            };
            format!("{}, shielded by {} on {platforms}", escape(url), joined(policy.measurements()))
        }
    };
    let provers = settings.provers.as_ref().map_or("none".into(), |provers| {
        let simulator = if provers.allows_simulator {
            "; also simulated ones, which prove nothing"
        } else {
            ""
        };
        format!("{}{simulator}", joined(provers.enclave_policy.measurements()))
    });
    let rows = [
        ("key service", service),
        ("renew every", format!("{} seconds", settings.renewal_period.as_secs())),
        ("key rate", format!("{} a second for each tenant", settings.keys_per_second)),
        (
            "uses per key",
            settings.uses_per_key.map_or("any number".into(), |uses| uses.to_string()),
        ),
        ("compress", if settings.compresses { "on" } else { "off" }.into()),
        ("proof enclaves", provers),
    ];
    table(rows.map(|(name, value)| [name.into(), value]))
}

fn settings_json(settings: &Encryption) -> Value {
    let measurements = |policy: Option<&EnclavePolicy>| {
        json::strings(policy.into_iter().flat_map(|it| it.measurements()))
    };
    json!({
        "key_server": settings.key_server.as_ref().map(|server| json!({
            "url": server.url,
            "host_key": server.host_key.to_string(),
            "measurements": measurements(server.enclave_policy.as_ref()),
            "platforms": json::strings(server.enclave_policy.iter().flat_map(|it| it.platforms())),
        })),
        "renew_seconds": settings.renewal_period.as_secs(),
        "key_rate": settings.keys_per_second,
        "uses_per_key": settings.uses_per_key,
        "compress": settings.compresses,
        "provers": settings.provers.as_ref().map(|provers| json!({
            "measurements": measurements(Some(&provers.enclave_policy)),
            "allow_simulator": provers.allows_simulator,
        })),
    })
}
