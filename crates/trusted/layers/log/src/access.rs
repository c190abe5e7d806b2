//! The owner's policy, and what it lets each session do.

use alloc::{collections::BTreeMap, string::String, vec, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::{
    Digest, PublicKey, policy,
    privacy::{self, Privacy},
};
use sealstore_format::{DomainId, ErrorCode, Reason, Result, TenantId, require};
use sealstore_proto::{
    internal::KeyGroup,
    v1::{self, Right},
};

/// The tenant that a session acts for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tenant {
    /// Its id, which never changes.
    pub id: TenantId,
    /// Its sharing group, or else itself. Deltas and frames stay within a domain.
    pub domain: DomainId,
}

/// What a session may do at one moment.
#[derive(Clone)]
pub struct Permissions {
    /// Whether the session's key is one of the owner's.
    pub is_owner: bool,
    /// The tenant that it acts for, if any.
    pub tenant: Option<Tenant>,
    rights: Vec<Right>,
    /// The limits of that tenant.
    pub limits: v1::TenantLimits,
}

impl Permissions {
    /// Whether it has this right.
    pub fn has(&self, right: Right) -> bool {
        self.rights.contains(&right)
    }

    /// Whether it may see the totals of all tenants.
    pub fn oversees(&self) -> bool {
        self.has(Right::Monitor) || self.has(Right::Maintain)
    }

    /// The session's tenant, if it has any of `rights` there.
    pub fn tenant_with(&self, rights: &[Right]) -> Result<Tenant> {
        self.tenant
            .filter(|_| rights.iter().any(|&right| self.has(right)))
            .ok_or(ErrorCode::MissingRight)
    }

    /// The session's tenant, if it may write volumes. That takes the right to read too: overwriting
    /// destroys, which an identity that may only add backups must not be able to do.
    pub fn volume_writer(&self) -> Result<TenantId> {
        self.tenant_with(&[Right::Read])?;
        Ok(self.tenant_with(&[Right::Write])?.id)
    }
}

struct ListedTenant {
    tenant: Tenant,
    removed: bool,
    limits: v1::TenantLimits,
}

/// A policy that has been checked for consistency, and indexed.
pub struct Policy {
    /// The policy as the owner signed it.
    pub signed: v1::Signed,
    /// What it says.
    pub body: v1::Policy,
    /// Its privacy settings.
    pub privacy: Privacy,
    tenants: BTreeMap<String, ListedTenant>,
    /// The place of each tenant in `body`, by its id.
    places: BTreeMap<Bytes, usize>,
    identities: BTreeMap<PublicKey, Permissions>,
}

impl Policy {
    /// Reads a policy whose signature the caller has checked. An empty body is the initial one.
    pub fn parse(signed: v1::Signed) -> Result<Self> {
        let body = match signed.body.is_empty() {
            true => policy::initial(),
            false => v1::Policy::decode(signed.body.clone()).map_err(|_| Reason::BadPolicy)?,
        };
        policy::check(&body).map_err(|_| Reason::BadPolicy)?;
        let (mut tenants, mut by_id) = (BTreeMap::new(), BTreeMap::new());
        for listed in &body.tenants {
            let id = TenantId::try_from(&listed.id)?;
            let group =
                Digest::of(&[b"sealstore sharing group v1", listed.sharing_group.as_bytes()]);
            let group = group.as_bytes().first_chunk().filter(|_| !listed.sharing_group.is_empty());
            let tenant = Tenant { id, domain: DomainId(*group.unwrap_or(&id.0)) };
            let limits = listed.limits.unwrap_or_default();
            let removed = listed.removed;
            tenants.insert(listed.name.clone(), ListedTenant { tenant, removed, limits });
            by_id.insert(&listed.id, (tenant, limits));
        }
        let mut identities = BTreeMap::new();
        for identity in &body.identities {
            let key = PublicKey::try_from(identity.key.as_ref()).map_err(|_| Reason::BadPolicy)?;
            let (tenant, limits) = by_id.get(&identity.tenant).copied().unzip();
            let (rights, limits) = (identity.rights().collect(), limits.unwrap_or_default());
            identities.insert(key, Permissions { is_owner: false, tenant, rights, limits });
        }
        let privacy = privacy::from_wire(body.privacy).map_err(|_| Reason::BadPolicy)?;
        let places = body.tenants.iter().map(|tenant| tenant.id.clone()).zip(0..).collect();
        Ok(Self { signed, body, privacy, tenants, places, identities })
    }

    /// Checks that this policy may follow `current`.
    pub fn check_follows(&self, current: &Self) -> Result<()> {
        let is_next = self.body.version.checked_sub(1) == Some(current.body.version);
        require(is_next, ErrorCode::Conflict)?;
        // A tenant that vanished would take the only way to its snapshots with it.
        let stays = |(name, old): (&String, &ListedTenant)| {
            self.tenants.get(name).is_some_and(|new| new.tenant.id == old.tenant.id)
        };
        require(current.tenants.iter().all(stays), Reason::BadPolicy)
    }

    /// For how long a forgotten snapshot can be brought back.
    pub fn undo_seconds(&self) -> u64 {
        policy::undo_seconds(&self.body)
    }

    /// The identities' keys, those of one tenant together. The order tells nothing of the tenants.
    pub fn key_groups(&self) -> Vec<KeyGroup> {
        let (mut groups, mut places) = (Vec::<KeyGroup>::new(), BTreeMap::new());
        for (key, access) in &self.identities {
            let key = Bytes::copy_from_slice(key.as_bytes());
            let v1::TenantLimits { upload_rate, download_rate, .. } = access.limits;
            let place = access.tenant.map(|it| *places.entry(it.id.0).or_insert(groups.len()));
            match place.and_then(|place| groups.get_mut(place)) {
                Some(group) => group.keys.push(key),
                None => groups.push(KeyGroup {
                    keys: vec![key],
                    upload_rate,
                    download_rate,
                    is_owner: false,
                }),
            }
        }
        groups
    }

    /// The tenant with this id, which may have been removed.
    pub fn tenant(&self, id: &[u8]) -> Option<&v1::Tenant> {
        self.body.tenants.get(*self.places.get(id)?)
    }

    /// Every tenant, removed ones too.
    pub fn all_tenants(&self) -> impl Iterator<Item = Tenant> {
        self.tenants.values().map(|listed| listed.tenant)
    }

    /// The tenant that gets snapshots whose own is not known, unless others could then read them.
    pub fn tenant_for_orphans(&self) -> Option<TenantId> {
        let local = policy::LOCAL_TENANT_ID;
        let is_shared = self.body.identities.iter().any(|it| it.tenant == local.as_slice());
        (!is_shared).then_some(TenantId(local))
    }

    /// All that the host may be told of who `tenant` is.
    pub fn label(&self, tenant: &v1::Tenant, is_shielded: bool) -> String {
        match policy::reveals_tenant_names(&self.body, is_shielded) {
            true => tenant.name.clone(),
            false => policy::alias(tenant),
        }
    }

    pub(crate) fn owner_access(&self, tenant: &str) -> Result<Permissions> {
        let name = if tenant.is_empty() { policy::LOCAL_TENANT } else { tenant };
        let listed = self.tenants.get(name).ok_or(ErrorCode::UnknownTenant)?;
        let mut rights = vec![Right::Read, Right::Delete, Right::Maintain, Right::Monitor];
        rights.extend((!listed.removed).then_some(Right::Write));
        Ok(Permissions {
            is_owner: true,
            tenant: Some(listed.tenant),
            rights,
            limits: listed.limits,
        })
    }

    pub(crate) fn identity_access(&self, key: &PublicKey, tenant: &str) -> Result<Permissions> {
        let access = self.identities.get(key).ok_or(ErrorCode::UnknownIdentity)?;
        // The answer is the same whether or not another tenant has that name.
        let is_own = |listed: &ListedTenant| Some(listed.tenant) == access.tenant;
        let is_allowed = tenant.is_empty() || self.tenants.get(tenant).is_some_and(is_own);
        require(is_allowed, ErrorCode::MissingRight)?;
        Ok(access.clone())
    }
}
