//! The access policy, as the owner reads and edits it.

use std::{collections::HashMap, fmt, num::NonZeroU64, str::FromStr, time::Duration};

use sealstore_authority::{KeyId, PublicKey, policy, privacy};
use sealstore_common::retention;
use sealstore_proto::v1;

use crate::{Error, Privacy, Result, Rule, random::random_bytes};

/// Something that an identity may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Right {
    /// Make snapshots.
    Write,
    /// List and read the tenant's snapshots.
    Read,
    /// List and forget the tenant's snapshots.
    Delete,
    /// Run upkeep and see totals, with no tenant.
    Maintain,
    /// See totals, with no tenant.
    Monitor,
}

const RIGHTS: [(Right, &str, v1::Right); 5] = [
    (Right::Write, "write", v1::Right::Write),
    (Right::Read, "read", v1::Right::Read),
    (Right::Delete, "delete", v1::Right::Delete),
    (Right::Maintain, "maintain", v1::Right::Maintain),
    (Right::Monitor, "monitor", v1::Right::Monitor),
];

impl Right {
    /// All that a tenant's identity can have.
    pub const TENANT: [Self; 3] = [Self::Write, Self::Read, Self::Delete];
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        RIGHTS.iter().filter(|row| row.0 == *self).try_for_each(|row| f.pad(row.1))
    }
}

impl FromStr for Right {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let row = RIGHTS.iter().find(|row| row.1.eq_ignore_ascii_case(text.trim()));
        row.map(|row| row.0).ok_or_else(|| {
            Error::invalid(format!(
                "{text:?} is no right; choose from write, read, delete, maintain and monitor"
            ))
        })
    }
}

/// A machine or team with snapshots of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tenant {
    /// Its name.
    pub name: String,
    /// The group within which its chunks may be delta-compressed against other tenants'.
    pub sharing_group: Option<String>,
    /// A removed tenant takes no backups. The owner still reads its snapshots.
    pub removed: bool,
    /// The daemon forgets the snapshots that none of these keeps. With none, it keeps all.
    pub retention: Vec<Rule>,
    /// Its snapshots with any of these tags are kept, whatever their name. `a,b` means both tags.
    pub keep_tags: Vec<String>,
    /// The rules that take the place of `retention` for some names.
    pub named_retention: Vec<NamedRetention>,
    /// While it is frozen, retention rules do not apply and its forgotten snapshots are not purged.
    pub frozen: bool,
    /// Its quota and rates.
    pub limits: Limits,
}

/// The retention of a tenant's snapshots of one name.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NamedRetention {
    /// The name of those snapshots.
    pub name: String,
    /// The daemon forgets those that none of these keeps. With none, it keeps all.
    pub rules: Vec<Rule>,
    /// Those with any of these tags are kept, as are those with any of the tenant's.
    pub keep_tags: Vec<String>,
}

impl NamedRetention {
    /// Judges the snapshots called `name` by `rules`, and keeps those with any of `keep_tags`.
    pub fn new(name: &str, rules: &[Rule], keep_tags: &[String]) -> Self {
        Self { name: name.into(), rules: rules.into(), keep_tags: keep_tags.into() }
    }

    fn from_wire(wire: &v1::NamedRetention) -> Self {
        let retention = wire.retention.clone().unwrap_or_default();
        Self::new(&wire.name, &retention::from_wire(&retention), &retention.tags)
    }
}

/// What a tenant may use. The default limits nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most logical bytes in its snapshots. Forgotten ones count until they are purged.
    pub quota_bytes: Option<u64>,
    /// The bytes a second that its identities together may send, on average.
    pub upload_rate: Option<NonZeroU64>,
    /// The bytes a second that its identities together may receive, on average.
    pub download_rate: Option<NonZeroU64>,
}

impl Limits {
    pub(crate) fn from_wire(wire: Option<v1::TenantLimits>) -> Self {
        let v1::TenantLimits { quota_bytes, upload_rate, download_rate } = wire.unwrap_or_default();
        let [upload_rate, download_rate] = [upload_rate, download_rate].map(NonZeroU64::new);
        Self { quota_bytes, upload_rate, download_rate }
    }

    fn to_wire(self) -> Option<v1::TenantLimits> {
        (self != Self::default()).then(|| v1::TenantLimits {
            quota_bytes: self.quota_bytes,
            upload_rate: self.upload_rate.map_or(0, NonZeroU64::get),
            download_rate: self.download_rate.map_or(0, NonZeroU64::get),
        })
    }
}

/// What the policy grants one identity.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Grant {
    /// The identity's key.
    pub key: PublicKey,
    /// Its tenant; `None` for upkeep.
    pub tenant: Option<String>,
    /// Its rights.
    pub rights: Vec<Right>,
    /// A note for people.
    pub label: String,
}

impl Grant {
    /// Grants `rights` to the identity with `key`.
    pub fn new(key: PublicKey, tenant: Option<&str>, rights: &[Right], label: &str) -> Self {
        Self { key, tenant: tenant.map(Into::into), rights: rights.into(), label: label.into() }
    }
}

/// Who may do what in a store. Edits take effect through [`Owner::set_policy`](crate::Owner::set_policy).
#[derive(Clone, PartialEq)]
pub struct Policy(pub(crate) v1::Policy, Places);

/// Where the tenants and identities are in a policy, so that an edit need not go through all.
#[derive(Clone, PartialEq)]
struct Places {
    tenants: HashMap<String, usize>,
    identities: HashMap<KeyId, usize>,
}

impl fmt::Debug for Policy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Policy").field(&self.0).finish()
    }
}

impl Policy {
    pub(crate) fn from_wire(wire: v1::Policy) -> Self {
        let tenants = wire.tenants.iter().map(|tenant| tenant.name.clone()).zip(0..).collect();
        let identities = wire.identities.iter().zip(0..);
        let identities = identities.filter_map(|(it, place)| Some((key_id(it)?, place))).collect();
        Self(wire, Places { tenants, identities })
    }

    /// How many policies the store has had.
    pub fn version(&self) -> u64 {
        self.0.version
    }

    /// The tenants, removed ones too.
    pub fn tenants(&self) -> Vec<Tenant> {
        let tenant = |tenant: &v1::Tenant| Tenant {
            name: tenant.name.clone(),
            sharing_group: Some(tenant.sharing_group.clone()).filter(|group| !group.is_empty()),
            removed: tenant.removed,
            retention: tenant.retention.iter().flat_map(retention::from_wire).collect(),
            keep_tags: tenant.retention.iter().flat_map(|it| it.tags.clone()).collect(),
            named_retention: tenant.named_retention.iter().map(NamedRetention::from_wire).collect(),
            frozen: tenant.frozen,
            limits: Limits::from_wire(tenant.limits),
        };
        self.0.tenants.iter().map(tenant).collect()
    }

    /// The identities.
    pub fn grants(&self) -> Vec<Grant> {
        let tenants: HashMap<_, _> = self.0.tenants.iter().map(|it| (&it.id, it)).collect();
        let grant = |identity: &v1::Identity| {
            let tenant = tenants.get(&identity.tenant);
            let rights = RIGHTS.iter().filter(|row| identity.rights.contains(&row.2.into()));
            Some(Grant {
                key: PublicKey::try_from(&identity.key[..]).ok()?,
                tenant: tenant.map(|tenant| tenant.name.clone()),
                rights: rights.map(|row| row.0).collect(),
                label: identity.label.clone(),
            })
        };
        self.0.identities.iter().filter_map(grant).collect()
    }

    /// Adds a tenant with a name that the store has never had.
    pub fn add_tenant(&mut self, name: &str) -> Result<()> {
        check_name(name)?;
        if let Ok(tenant) = self.tenant(name) {
            return Err(Error::invalid(if tenant.removed {
                format!(
                    "the removed tenant {name:?} keeps that name for its snapshots; choose another, or reinstate it"
                )
            } else {
                format!("the tenant {name:?} exists; give it another identity")
            }));
        }
        policy::check_size(self.0.tenants.len() + 1, 0)?;
        let id = random_bytes::<16>()?.to_vec().into();
        self.1.tenants.insert(name.into(), self.0.tenants.len());
        self.0.tenants.push(v1::Tenant { id, name: name.into(), ..Default::default() });
        Ok(())
    }

    /// Revokes a tenant's identities and stops its backups. Its snapshots stay.
    pub fn remove_tenant(&mut self, name: &str) -> Result<()> {
        if name == policy::LOCAL_TENANT {
            return Err(Error::invalid(
                "the tenant \"local\" is the owner's own and cannot be removed",
            ));
        }
        self.tenant(name)?.removed = true;
        self.revoke_all(name)
    }

    /// Revokes all identities of a tenant.
    pub fn revoke_all(&mut self, tenant: &str) -> Result<()> {
        let id = self.tenant(tenant)?.id.clone();
        let own = self.0.identities.iter().filter(|identity| identity.tenant == id);
        own.filter_map(key_id).collect::<Vec<_>>().into_iter().try_for_each(|id| self.revoke(id))
    }

    /// While a tenant is frozen, upkeep neither forgets nor purges any of its snapshots. After a
    /// break-in, [revoke its identities](Self::revoke_all) too.
    pub fn set_frozen(&mut self, tenant: &str, frozen: bool) -> Result<()> {
        self.tenant(tenant)?.frozen = frozen;
        Ok(())
    }

    /// Has garbage collection forget the tenant's snapshots that none of `rules` keeps. Each name
    /// is judged on its own, with periods in UTC. An empty list keeps every snapshot.
    pub fn set_retention(&mut self, tenant: &str, rules: &[Rule]) -> Result<()> {
        self.change_retention(tenant, |tenant| {
            let tags = tenant.retention.take().unwrap_or_default().tags;
            retention_to_wire(rules, &tags).map(|wire| tenant.retention = wire)
        })
    }

    /// Has no rule of the policy forget the tenant's snapshots that have any of `tags`, where `a,b`
    /// means both a and b. This forgets nothing by itself.
    pub fn set_keep_tags(&mut self, tenant: &str, tags: &[String]) -> Result<()> {
        self.change_retention(tenant, |tenant| {
            let rules = retention::from_wire(&tenant.retention.take().unwrap_or_default());
            retention_to_wire(&rules, tags).map(|wire| tenant.retention = wire)
        })
    }

    /// Gives these names, and no others, rules of their own in the place of the tenant's.
    pub fn set_named_retention(&mut self, tenant: &str, named: &[NamedRetention]) -> Result<()> {
        let to_wire = |it: &NamedRetention| {
            let retention = retention_to_wire(&it.rules, &it.keep_tags)?;
            Ok(v1::NamedRetention { name: it.name.clone(), retention })
        };
        self.change_retention(tenant, |tenant| {
            tenant.named_retention = named.iter().map(to_wire).collect::<Result<_>>()?;
            tenant.named_retention.sort_by(|one, other| one.name.cmp(&other.name));
            Ok(())
        })
    }

    /// Applies `change` to a tenant, unless it fails or leads to rules that are not allowed.
    fn change_retention(
        &mut self,
        tenant: &str,
        change: impl FnOnce(&mut v1::Tenant) -> Result<()>,
    ) -> Result<()> {
        let tenant = self.tenant(tenant)?;
        let mut changed = tenant.clone();
        change(&mut changed)?;
        policy::check_retention(&changed)?;
        *tenant = changed;
        let needs_flag = policy::tenant_has_names_or_tags(tenant);
        self.0.knows_names_and_tags |= needs_flag;
        Ok(())
    }

    /// Sets a tenant's quota and rates. A quota below what it holds deletes nothing, and stops
    /// its backups.
    pub fn set_limits(&mut self, tenant: &str, limits: Limits) -> Result<()> {
        self.tenant(tenant)?.limits = limits.to_wire();
        Ok(())
    }

    /// Whether metrics and the audit log name tenants. With `None`, they do only while the store
    /// is unshielded.
    pub fn reveals_tenant_names(&self) -> Option<bool> {
        self.0.reveals_tenant_names
    }

    /// Lets the operator know the tenants' names, or gives it only their aliases.
    pub fn set_reveals_tenant_names(&mut self, reveals: Option<bool>) {
        self.0.reveals_tenant_names = reveals;
    }

    /// How much the host may learn from deduplication. It fails for a scheme of a later version.
    pub fn privacy(&self) -> Result<Privacy> {
        Ok(privacy::from_wire(self.0.privacy)?)
    }

    /// Sets the privacy scheme for what is backed up from now on. What is stored stays as it is,
    /// and a new scheme shares nothing with it.
    pub fn set_privacy(&mut self, privacy: Privacy) -> Result<()> {
        privacy.check()?;
        self.0.privacy = privacy::to_wire(&privacy);
        Ok(())
    }

    /// For how long a forgotten snapshot can be brought back.
    pub fn undo_period(&self) -> Duration {
        Duration::from_secs(policy::undo_seconds(&self.0))
    }

    /// Sets the undo period, also for snapshots that are forgotten already.
    pub fn set_undo_period(&mut self, period: Duration) {
        self.0.undo_seconds = Some(period.as_secs());
    }

    /// Lets a removed tenant have identities again, which then reach its old snapshots.
    pub fn reinstate_tenant(&mut self, name: &str) -> Result<()> {
        self.tenant(name)?.removed = false;
        Ok(())
    }

    /// Puts a tenant in a sharing group, or in none. With the operator's help, a tenant can guess
    /// at the data of others in its group.
    pub fn set_sharing_group(&mut self, name: &str, group: Option<&str>) -> Result<()> {
        group.map(check_name).transpose()?;
        self.tenant(name)?.sharing_group = group.unwrap_or_default().into();
        Ok(())
    }

    /// Adds an identity, or replaces what an identity with that key was granted.
    pub fn grant(&mut self, grant: &Grant) -> Result<()> {
        let tenant = grant.tenant.as_deref().map(|name| self.tenant(name)).transpose()?;
        let rights = RIGHTS.iter().filter(|row| grant.rights.contains(&row.0));
        let identity = v1::Identity {
            key: grant.key.as_bytes().to_vec().into(),
            tenant: tenant.as_ref().map(|tenant| tenant.id.clone()).unwrap_or_default(),
            rights: rights.map(|row| row.2.into()).collect(),
            label: grant.label.clone(),
            credential: None,
        };
        policy::check_identity(&identity, tenant.as_deref())?;
        let identities = &mut self.0.identities;
        match self.1.identities.get(&grant.key.id()).map(|&place| &mut identities[place]) {
            Some(known) if known.key != identity.key => {
                return Err(Error::invalid("another identity has the same id; make a new one"));
            }
            // Keep the credential. It is checked, and reissued if need be, when the policy is
            // signed.
            Some(known) => {
                *known = v1::Identity { credential: known.credential.take(), ..identity }
            }
            None => {
                policy::check_size(0, identities.len() + 1)?;
                self.1.identities.insert(grant.key.id(), identities.len());
                identities.push(identity);
            }
        }
        Ok(())
    }

    /// Removes an identity. Its running sessions end too.
    pub fn revoke(&mut self, id: KeyId) -> Result<()> {
        let unknown =
            || Error::invalid(format!("no identity has the id {id}; the policy lists them all"));
        let place = self.1.identities.remove(&id).ok_or_else(unknown)?;
        self.0.identities.remove(place);
        if place < self.0.identities.len() {
            self.1.identities.values_mut().for_each(|other| *other -= usize::from(*other > place));
        }
        Ok(())
    }

    fn tenant(&mut self, name: &str) -> Result<&mut v1::Tenant> {
        Ok(&mut self.0.tenants[*self.1.tenants.get(name).ok_or(Error::UnknownTenant)?])
    }
}

fn key_id(identity: &v1::Identity) -> Option<KeyId> {
    PublicKey::try_from(&identity.key[..]).ok().map(|key| key.id())
}

fn retention_to_wire(rules: &[Rule], tags: &[String]) -> Result<Option<v1::Retention>> {
    if !rules.is_empty() && rules.iter().all(|rule| rule.keeps_nothing()) {
        return Err(Error::invalid("these rules would keep nothing; give one a count above 0"));
    }
    let wire = v1::Retention { tags: tags.into(), ..retention::to_wire(rules) };
    Ok((!rules.is_empty() || !tags.is_empty()).then_some(wire))
}

fn check_name(name: &str) -> Result<()> {
    policy::check_name(name)
        .map_err(|rule| Error::invalid(format!("{name:?} cannot be used: {rule}")))
}
