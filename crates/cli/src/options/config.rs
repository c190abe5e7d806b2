//! One layer of options: the flags, the environment or the config file.

use std::{
    env,
    fmt::Display,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use merge::Merge;
use sealstore_server::Location;
use serde::Deserialize;

use super::{BackupSettings, DaemonFlags, path_variable, values::Rate};
use crate::{exit::usage, output::shown, toml_file::read_toml_and_status};

#[derive(Debug, Default, Deserialize, Merge)]
#[merge(strategy = merge::option::overwrite_none)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct Config {
    pub store: Option<PathBuf>,
    pub server: Option<String>,
    pub identity: Option<PathBuf>,
    pub owner_key: Option<PathBuf>,
    pub passphrase_file: Option<PathBuf>,
    pub tenant: Option<String>,
    pub allow_unshielded: Option<bool>,
    pub limit_upload: Option<Rate>,
    pub retries: Option<u32>,
    pub cache_dir: Option<PathBuf>,
    pub proof_enclave: Option<PathBuf>,
    pub speculative_keys: Option<bool>,
    #[merge(strategy = Merge::merge)]
    pub daemon: DaemonFlags,
    /// Only the config file sets this, and `backup` adds its own flags to it.
    #[merge(strategy = take_lower)]
    pub backup: BackupSettings,
}

impl Config {
    pub(super) fn read_if_present(path: &Path) -> Result<Self> {
        if path.symlink_metadata().is_ok() { Self::read(path) } else { Ok(Self::default()) }
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let (mut config, status) = read_toml_and_status::<Self>(path)?;
        let is_owned = [0, rustix::process::geteuid().as_raw()].contains(&status.uid());
        let is_trusted = is_owned && status.mode() & 0o022 == 0;
        config.backup.untrusted_file = (!is_trusted).then(|| path.into());
        let Self {
            store,
            identity,
            owner_key,
            passphrase_file,
            cache_dir,
            proof_enclave,
            daemon,
            backup,
            ..
        } = &mut config;
        let DaemonFlags { enclave, audit_log, .. } = daemon;
        // Only a folder is resolved against the file's path. A URL is left for the caller to use or
        // refuse.
        let is_folder = |path: &Path| {
            path.as_os_str().is_empty()
                || path.starts_with("~")
                || matches!(Location::from_path(path), Ok(Location::Folder(_)))
        };
        let store = if store.as_deref().is_some_and(is_folder) { store } else { &mut None };
        // The base is made absolute, so that a colon in its name does not make a store look remote.
        let base = std::path::absolute(path)?;
        let paths = [
            store,
            identity,
            owner_key,
            passphrase_file,
            cache_dir,
            proof_enclave,
            enclave,
            audit_log,
        ];
        let pattern_files = backup.exclude_file.iter_mut().chain(&mut backup.iexclude_file);
        for named in paths.into_iter().flatten().chain(pattern_files) {
            *named = match (named.strip_prefix("~"), env::home_dir()) {
                _ if named.as_os_str().is_empty() => {
                    bail!("{}: a path is empty; fill it in, or remove its line", shown(path))
                }
                (Ok(rest), Some(home)) => home.join(rest),
                _ => base.with_file_name(&named),
            };
        }
        // An empty name would select the owner's own tenant, which is unlikely to be meant.
        if config.tenant.as_deref() == Some("") {
            bail!("{}: `tenant` is empty; fill it in, or remove its line", shown(path));
        }
        if config.store.is_some() && config.server.is_some() {
            bail!("{}: set either `store` or `server`, not both", shown(path));
        }
        Ok(config)
    }

    pub(super) fn from_environment() -> Result<Self> {
        Ok(Self {
            store: path_variable("SEALSTORE_STORE"),
            server: variable("SEALSTORE_SERVER", str::parse)?,
            identity: path_variable("SEALSTORE_IDENTITY"),
            owner_key: path_variable("SEALSTORE_OWNER_KEY"),
            passphrase_file: path_variable("SEALSTORE_PASSPHRASE_FILE"),
            tenant: variable("SEALSTORE_TENANT", str::parse)?,
            allow_unshielded: variable("SEALSTORE_ALLOW_UNSHIELDED", yes_or_no)?,
            limit_upload: variable("SEALSTORE_LIMIT_UPLOAD", str::parse)?,
            cache_dir: path_variable("SEALSTORE_CACHE_DIR"),
            ..Self::default()
        })
    }

    /// Fills this layer's gaps from `lower`. Where the store is and who the user is are each one
    /// choice, so `--store` beats a configured server, and `--identity` a configured owner key.
    pub(super) fn over(mut self, mut lower: Self) -> Self {
        if self.store.is_some() || self.server.is_some() {
            (lower.store, lower.server) = (None, None);
        }
        if self.store.is_some() {
            lower.identity = None;
        }
        if self.identity.is_some() || self.owner_key.is_some() {
            (lower.identity, lower.owner_key) = (None, None);
        }
        self.merge(lower);
        self
    }
}

fn take_lower<T>(upper: &mut T, lower: T) {
    *upper = lower;
}

fn variable<T, E: Display>(name: &str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>> {
    let value = path_variable(name).map(|value| parse(&value.to_string_lossy()));
    value.transpose().map_err(|problem| usage(format!("${name} cannot be used: {problem}")))
}

fn yes_or_no(text: &str) -> Result<bool, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "yes" => Ok(true),
        "0" | "false" | "no" => Ok(false),
        _ => Err("set it to 1 or 0"),
    }
}

#[cfg(test)]
mod tests {
    use sealstore_server::Settings;

    use super::*;

    fn documented() -> String {
        let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/configuration.md");
        let page = std::fs::read_to_string(page).unwrap();
        page.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0.into()
    }

    #[test]
    fn every_setting_is_documented() {
        let example = documented().replace("\n#", "\n");
        toml::from_str::<Config>(&example).unwrap();
        let example: toml::Table = example.parse().unwrap();
        let tables =
            example.iter().filter_map(|(name, it)| Some((format!("[{name}]"), it.as_table()?)));
        for (heading, table) in tables.chain([(String::new(), &example)]) {
            // The refusal of an unknown key lists the known ones.
            let refusal = toml::from_str::<Config>(&format!("{heading}\nx = 1")).unwrap_err();
            let known: Vec<_> = refusal.message().split('`').skip(3).step_by(2).collect();
            let missing: Vec<_> = known.iter().filter(|key| !table.contains_key(**key)).collect();
            assert!(
                known.len() > 1 && missing.is_empty(),
                "docs/reference/configuration.md lacks {missing:?}"
            );
        }
    }

    #[test]
    fn the_documented_defaults_are_the_defaults() {
        let settings = toml::from_str::<Config>(&documented())
            .unwrap()
            .daemon
            .into_settings(Settings::default());
        assert_eq!(format!("{settings:#?}"), format!("{:#?}", Settings::default()));
    }
}
