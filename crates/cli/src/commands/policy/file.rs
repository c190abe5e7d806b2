//! The policy as a TOML file.

use std::{collections::HashMap, fmt::Display, num::NonZeroU32, str::FromStr};

use sealstore_attestation::TcbStatus;
use sealstore_client::{
    Advisory, Grant, Measurement, NamedRetention, PlatformId, Policy, PublicKey, Right,
    StoreDetails, StoreId,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

use crate::{
    commands::{keep_flags::KeepFlags, limit_flags::LimitFlags, privacy_flags::PrivacyFlags},
    options::values::{RateLimit, SizeLimit, TimeSpan},
    output::json,
};

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct PolicyFile {
    /// Keeps the file from being applied to another store.
    pub store: Option<Text<StoreId>>,
    /// Keeps an old file from undoing later changes, such as a revocation.
    pub revision: Option<String>,
    pub hosts: Option<Vec<String>>,
    pub undo_period: Option<TimeSpan>,
    pub reveal_tenant_names: Option<bool>,
    pub privacy: Option<PrivacyFlags>,
    pub enclave: Option<EnclaveSection>,
    pub tenant: Vec<TenantSection>,
    pub upkeep: Vec<IdentitySection>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct EnclaveSection {
    pub measurements: Vec<Text<Measurement>>,
    pub min_security_version: Option<u16>,
    pub platforms: Option<Vec<Text<PlatformId>>>,
    pub min_tcb_evaluation: Option<NonZeroU32>,
    pub tcb_statuses: Option<Vec<Text<TcbStatus>>>,
    pub advisories: Option<Vec<Text<Advisory>>>,
    pub max_collateral_age_days: Option<u32>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub(super) struct TenantSection {
    pub name: String,
    pub sharing_group: Option<String>,
    #[serde(default)]
    pub removed: bool,
    #[serde(default)]
    pub frozen: bool,
    pub quota: Option<SizeLimit>,
    pub upload_rate: Option<RateLimit>,
    pub download_rate: Option<RateLimit>,
    #[serde(default)]
    pub retention: KeepFlags,
    #[serde(default)]
    pub retention_for: Vec<NameSection>,
    #[serde(default)]
    pub identity: Vec<IdentitySection>,
}

/// The rules for the snapshots of one name. With none, all are kept.
#[derive(Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NameSection {
    pub name: String,
    #[serde(default)]
    pub retention: KeepFlags,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct IdentitySection {
    pub key: Option<Text<PublicKey>>,
    pub rights: Option<Vec<Text<Right>>>,
    pub label: String,
}

/// A value that the file spells as the command line does.
#[derive(Clone, Copy, Debug)]
pub(super) struct Text<T>(pub T);

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map(Self).map_err(de::Error::custom)
    }
}

impl<T: Display> Serialize for Text<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&self.0)
    }
}

pub(super) fn revision(store: &StoreDetails, policy: &Policy) -> String {
    format!("{}.{}", store.header_serial, policy.version())
}

impl PolicyFile {
    pub(super) fn of(store: &StoreDetails, policy: &Policy) -> Self {
        let mut identities = HashMap::<_, Vec<_>>::new();
        for Grant { key, tenant, rights, label, .. } in policy.grants() {
            let (key, rights) = (Some(Text(key)), Some(texts(&rights)));
            identities.entry(tenant).or_default().push(IdentitySection { key, rights, label });
        }
        let upkeep = identities.remove(&None).unwrap_or_default();
        let named = |it: NamedRetention| NameSection {
            retention: KeepFlags::of(&it.rules, &it.keep_tags),
            name: it.name,
        };
        let tenant = |tenant: sealstore_client::Tenant| {
            let LimitFlags { quota, upload_rate, download_rate } = LimitFlags::of(tenant.limits);
            TenantSection {
                identity: identities.remove(&Some(tenant.name.clone())).unwrap_or_default(),
                name: tenant.name,
                sharing_group: tenant.sharing_group,
                removed: tenant.removed,
                frozen: tenant.frozen,
                quota,
                upload_rate,
                download_rate,
                retention: KeepFlags::of(&tenant.retention, &tenant.keep_tags),
                retention_for: tenant.named_retention.into_iter().map(named).collect(),
            }
        };
        Self {
            store: Some(Text(store.id)),
            revision: Some(revision(store, policy)),
            hosts: Some(store.hosts.clone()),
            undo_period: Some(TimeSpan(policy.undo_period())),
            reveal_tenant_names: policy.reveals_tenant_names(),
            privacy: policy.privacy().ok().map(PrivacyFlags::of),
            enclave: store.enclave_policy.as_ref().map(|policy| EnclaveSection {
                measurements: texts(policy.measurements()),
                min_security_version: Some(policy.min_security_version()),
                platforms: Some(texts(policy.platforms())).filter(|it| !it.is_empty()),
                min_tcb_evaluation: NonZeroU32::new(policy.min_tcb_evaluation()),
                tcb_statuses: Some(texts(policy.tcb_statuses())),
                advisories: Some(texts(policy.advisories())),
                max_collateral_age_days: Some(policy.max_collateral_age_days()),
            }),
            tenant: policy.tenants().into_iter().map(tenant).collect(),
            upkeep,
        }
    }

    /// The TOML is written by hand, so that it can have comments and a label is always one escaped
    /// line.
    pub(super) fn to_toml(&self) -> String {
        let mut toml =
            Toml("# A sealstore policy. Edit it, then run `sealstore policy apply`.".into());
        toml.set("store", self.store).set("revision", &self.revision).set("hosts", &self.hosts);
        toml.set("undo-period", self.undo_period)
            .set("reveal-tenant-names", self.reveal_tenant_names);
        if let Some(privacy) = &self.privacy {
            toml.table("[privacy]");
            privacy.given().into_iter().for_each(|(key, value)| _ = toml.set(&key, value));
        }
        if let Some(enclave) = &self.enclave {
            toml.table("[enclave]")
                .set("measurements", &enclave.measurements)
                .set("min-security-version", enclave.min_security_version)
                .set("platforms", &enclave.platforms)
                .set("min-tcb-evaluation", enclave.min_tcb_evaluation)
                .set("tcb-statuses", &enclave.tcb_statuses)
                .set("advisories", &enclave.advisories)
                .set("max-collateral-age-days", enclave.max_collateral_age_days);
        }
        for tenant in &self.tenant {
            toml.table("[[tenant]]")
                .set("name", &tenant.name)
                .set("sharing-group", &tenant.sharing_group)
                .set("removed", tenant.removed.then_some(true))
                .set("frozen", tenant.frozen.then_some(true))
                .set("quota", tenant.quota)
                .set("upload-rate", tenant.upload_rate)
                .set("download-rate", tenant.download_rate)
                .retention(&tenant.retention);
            for NameSection { name, retention } in &tenant.retention_for {
                toml.table("[[tenant.retention-for]]").set("name", name).retention(retention);
            }
            toml.identities("tenant.identity", &tenant.identity);
        }
        toml.identities("upkeep", &self.upkeep);
        toml.0
    }
}

fn texts<'a, T: Clone + 'a>(items: impl IntoIterator<Item = &'a T>) -> Vec<Text<T>> {
    items.into_iter().cloned().map(Text).collect()
}

struct Toml(String);

impl Toml {
    fn table(&mut self, heading: &str) -> &mut Self {
        self.0 += &format!("\n\n{heading}");
        self
    }

    /// Strings, numbers, booleans and arrays of them are spelled in TOML as in JSON.
    fn set(&mut self, key: &str, value: impl Serialize) -> &mut Self {
        match serde_json::to_value(value) {
            Ok(Value::Null) | Err(_) => {}
            Ok(value) => self.0 += &format!("\n{key} = {}", json::encode(&value)),
        }
        self
    }

    fn retention(&mut self, rules: &KeepFlags) {
        for (rule, value) in rules.given() {
            self.set(&format!("retention.{rule}"), value);
        }
    }

    fn identities(&mut self, table: &str, identities: &[IdentitySection]) {
        for IdentitySection { key, rights, label } in identities {
            let id = key.map(|key| format!(" # {}", key.0.id())).unwrap_or_default();
            self.table(&format!("[[{table}]]{id}"))
                .set("label", Some(label).filter(|label| !label.is_empty()))
                .set("rights", rights)
                .set("key", key);
        }
    }
}
