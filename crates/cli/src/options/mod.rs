//! The options that all commands share. A flag beats the environment, which beats the config file.

mod backup_settings;
mod config;
mod daemon_flags;
mod scope;
mod span;
pub(crate) mod values;

use std::{
    env,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use clap::Args;
use sealstore_client::{Digest, OwnerKey};
use sealstore_server::{Location, Settings};

pub(crate) use self::{
    backup_settings::BackupSettings,
    scope::{CommandLine, is_honoured},
};
use self::{config::Config, daemon_flags::DaemonFlags, values::Rate};
use crate::{exit::usage, output::logging::DaemonLog};

#[derive(Debug, Args)]
#[command(next_help_heading = "Common options", next_display_order = 100)]
pub(crate) struct Flags {
    /// Use the store in this folder or at s3://BUCKET/PREFIX, as its owner [env: SEALSTORE_STORE]
    #[arg(long, global = true, value_name = "DIR")]
    store: Option<PathBuf>,
    /// Use the daemon at https://HOST:PORT [env: SEALSTORE_SERVER]
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// Who to be at --server; by default the owner [env: SEALSTORE_IDENTITY]
    #[arg(long, global = true, value_name = "FILE")]
    identity: Option<PathBuf>,
    /// The owner's key; by default $SEALSTORE_HOME/owner.key [env: SEALSTORE_OWNER_KEY]
    #[arg(long, global = true, value_name = "FILE")]
    owner_key: Option<PathBuf>,
    /// The tenant that the owner acts for; by default `local`, or all of them for `status`,
    /// `stats` and `check` [env: SEALSTORE_TENANT]
    #[arg(long, global = true, value_name = "NAME")]
    tenant: Option<String>,
    /// Accept a daemon whose operator can read your data [env: SEALSTORE_ALLOW_UNSHIELDED]
    #[arg(long, global = true)]
    allow_unshielded: bool,
    /// Print the result as JSON
    #[arg(long, global = true)]
    json: bool,
    /// Print no progress bar and no notes
    #[arg(long, short, global = true)]
    pub quiet: bool,
    /// The config file; by default $SEALSTORE_HOME/config.toml [env: SEALSTORE_CONFIG]
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    config: Option<PathBuf>,
    /// Read the owner key's passphrase from this file's first line [env: SEALSTORE_PASSPHRASE_FILE,
    /// or the passphrase itself in SEALSTORE_PASSPHRASE]
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    passphrase_file: Option<PathBuf>,
    /// Send at most this much a second, such as 5MiB [env: SEALSTORE_LIMIT_UPLOAD]
    #[arg(long, global = true, value_name = "RATE", hide_short_help = true)]
    limit_upload: Option<Rate>,
    /// How often to try again after losing the daemon; by default 6. If given, it also holds for
    /// the first connection, as it always does for a restore from a daemon reached before
    #[arg(long, global = true, value_name = "N", hide_short_help = true)]
    retries: Option<u32>,
    /// Where backups keep their incremental cache, and a bucket its indexes and frames [env: SEALSTORE_CACHE_DIR]
    #[arg(long, global = true, value_name = "DIR", hide_short_help = true)]
    cache_dir: Option<PathBuf>,
    /// For a client-encrypted store: prove with this signed enclave what need not be sent
    #[arg(long, global = true, value_name = "FILE", hide_short_help = true)]
    proof_enclave: Option<PathBuf>,
    /// For a client-encrypted store: ask for keys on the speculative channel instead of in TLS
    #[arg(long, global = true, hide_short_help = true)]
    speculative_keys: bool,
    /// The key that a blank or locked unshielded daemon printed when it started
    #[arg(long, global = true, value_name = "HEX", hide_short_help = true)]
    daemon_key: Option<Digest>,
    /// Have this client go on with a store that its owner has put back from an older copy
    #[arg(long, global = true, hide_short_help = true)]
    accept_rollback: bool,
    /// Read a copy that lags behind what this client has seen of the store, and keep that in mind
    #[arg(long, global = true, hide_short_help = true)]
    allow_stale: bool,
    /// Read --store with only the owner's key and no enclave. This machine then sees its keys
    #[arg(long, global = true, hide_short_help = true)]
    open_unshielded: bool,
    /// Write to the bucket at once, and stop any daemon or command that is writing to it
    #[arg(long, global = true, hide_short_help = true)]
    take_over: bool,
    #[command(flatten)]
    daemon: DaemonFlags,
    #[arg(skip)]
    pub line: CommandLine,
}

/// Where the store is.
#[derive(Debug)]
pub(crate) enum StoreOrServer {
    Store(Location),
    Server(String),
}

#[derive(Debug)]
pub(crate) struct Options {
    place: Option<StoreOrServer>,
    pub home: PathBuf,
    pub identity: Option<PathBuf>,
    pub owner_key: Option<PathBuf>,
    pub passphrase_file: Option<PathBuf>,
    /// A command that covers all tenants has one only if the command line names it.
    pub tenant: Option<String>,
    pub allow_unshielded: bool,
    pub accept_rollback: bool,
    pub allow_stale: bool,
    pub open_unshielded: bool,
    pub takes_over: bool,
    pub daemon_key: Option<Digest>,
    pub limit_upload: Option<Rate>,
    pub retries: Option<u32>,
    pub cache_dir: Option<PathBuf>,
    pub proof_enclave: Option<PathBuf>,
    pub speculative_keys: bool,
    /// An option that was typed, and that only a client-encrypted store honours.
    pub for_client_encryption: Option<&'static str>,
    pub json: bool,
    pub settings: Settings,
    pub listen: Option<String>,
    pub metrics: Option<String>,
    pub log: DaemonLog,
    pub backup: BackupSettings,
}

impl Options {
    pub(crate) fn resolve(flags: Flags) -> Result<Self> {
        let own_home = path_variable("SEALSTORE_HOME");
        let default_cache = match &own_home {
            Some(home) => Some(home.join("cache")),
            None => xdg_folder("XDG_CACHE_HOME", ".cache"),
        };
        let home = own_home.or_else(|| xdg_folder("XDG_CONFIG_HOME", ".config"));
        let home = home.ok_or_else(|| anyhow!("no home folder is known; set $SEALSTORE_HOME"))?;
        let file = match flags.config.or_else(|| path_variable("SEALSTORE_CONFIG")) {
            Some(path) => Config::read(&path)?,
            None => Config::read_if_present(&home.join("config.toml"))?,
        };
        let given = Config {
            store: flags.store,
            server: flags.server,
            identity: flags.identity,
            owner_key: flags.owner_key,
            passphrase_file: flags.passphrase_file,
            tenant: flags.tenant,
            allow_unshielded: flags.allow_unshielded.then_some(true),
            limit_upload: flags.limit_upload,
            retries: flags.retries,
            cache_dir: flags.cache_dir,
            proof_enclave: flags.proof_enclave,
            speculative_keys: flags.speculative_keys.then_some(true),
            daemon: flags.daemon,
            ..Config::default()
        };
        let all = given.over(Config::from_environment()?).over(file);
        let place = match (all.store, all.server) {
            (Some(_), Some(_)) => return Err(usage("give either --store or --server, not both")),
            (Some(store), None) => {
                Some(StoreOrServer::Store(Location::from_path(&store).map_err(usage)?))
            }
            (None, server) => server.map(StoreOrServer::Server),
        };
        let line = flags.line;
        line.check(place.as_ref())?;
        let is_bucket = matches!(place, Some(StoreOrServer::Store(Location::Bucket(_))));
        let defaults = if is_bucket { Settings::for_bucket() } else { Settings::default() };
        Ok(Self {
            place,
            takes_over: flags.take_over,
            home,
            identity: all.identity,
            owner_key: all.owner_key,
            passphrase_file: all.passphrase_file,
            tenant: all.tenant.filter(|_| line.has("tenant") || line.takes_default_tenant()),
            allow_unshielded: all.allow_unshielded.unwrap_or(false),
            accept_rollback: flags.accept_rollback,
            allow_stale: flags.allow_stale,
            open_unshielded: flags.open_unshielded,
            daemon_key: flags.daemon_key,
            limit_upload: all.limit_upload,
            retries: all.retries,
            cache_dir: all.cache_dir.or(default_cache),
            proof_enclave: all.proof_enclave,
            speculative_keys: all.speculative_keys.unwrap_or(false),
            for_client_encryption: ["proof-enclave", "speculative-keys"]
                .into_iter()
                .find(|option| line.has(option)),
            json: flags.json,
            listen: all.daemon.listen.clone(),
            metrics: all.daemon.metrics.clone(),
            log: DaemonLog {
                format: all.daemon.log_format.unwrap_or_default(),
                level: all.daemon.log_level.filter(|_| !flags.quiet),
            },
            settings: all.daemon.into_settings(defaults),
            backup: all.backup,
        })
    }

    pub(crate) fn place(&self) -> Result<&StoreOrServer> {
        let unsaid = || usage("say where the store is, with --store DIR or --server URL");
        self.place.as_ref().ok_or_else(unsaid)
    }

    /// The store, if this process opens it itself.
    pub(crate) fn store(&self) -> Option<&Location> {
        match &self.place {
            Some(StoreOrServer::Store(store)) => Some(store),
            _ => None,
        }
    }

    /// The store's folder, if it is on this machine.
    pub(crate) fn folder(&self) -> Option<&Path> {
        self.store()?.folder()
    }

    /// Where the owner's key is when no option names it.
    pub(crate) fn home_key(&self) -> PathBuf {
        self.home.join(OwnerKey::FILE_NAME)
    }
}

/// An empty variable counts as unset.
pub(crate) fn path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(Into::into)
}

pub(crate) fn xdg_folder(variable: &str, under_home: &str) -> Option<PathBuf> {
    let base = path_variable(variable).filter(|folder| folder.is_absolute());
    Some(base.or_else(|| Some(env::home_dir()?.join(under_home)))?.join("sealstore"))
}
