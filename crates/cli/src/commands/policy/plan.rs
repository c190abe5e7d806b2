//! What a policy file would change. Nothing here touches the store.

use std::collections::{HashMap, HashSet};

use anyhow::{Result, anyhow, bail};
use sealstore_agent::escape;
use sealstore_authority::{KeyHeader, policy::LOCAL_TENANT};
use sealstore_client::{
    EnclavePolicy, Grant, Limits, OwnerKey, Policy, PublicKey, Right, StoreDetails,
};

use super::{
    file::{EnclaveSection, IdentitySection, PolicyFile, TenantSection},
    retention,
    unmatched::Unmatched,
};
use crate::{
    commands::{
        enclave_flags::EnclaveFlags,
        limit_flags::{self, LimitFlags},
        privacy_flags::PrivacyFlags,
    },
    options::values::TimeSpan,
    output::joined,
};

pub(super) struct PolicyPlan {
    /// The edited policy, still without the new identities.
    pub policy: Policy,
    pub hosts: Option<Vec<String>>,
    pub enclave: Option<EnclavePolicy>,
    pub new_identities: Vec<NewIdentity>,
    file_names: HashSet<String>,
    is_client_encrypted: bool,
    pub changes: Vec<PlannedChange>,
}

pub(super) struct PlannedChange {
    pub text: String,
    /// It takes something away only because the file does not mention it, which may be a slip.
    pub is_by_omission: bool,
}

pub(super) struct NewIdentity {
    /// Its key is a stand-in until the identity is made.
    pub grant: Grant,
    pub file_name: String,
}

impl PolicyPlan {
    pub(super) fn new(file: &PolicyFile, store: &StoreDetails, policy: &Policy) -> Result<Self> {
        if file.store.is_some_and(|id| id.0 != store.id) {
            bail!(
                "it is the policy of another store; check the address, or delete its `store` line"
            );
        }
        let (new_identities, file_names, changes) = Default::default();
        let mut plan = Self {
            policy: policy.clone(),
            hosts: None,
            enclave: None,
            new_identities,
            file_names,
            is_client_encrypted: store.encryption.is_some(),
            changes,
        };
        file.hosts.as_ref().map(|hosts| plan.set_hosts(hosts, &store.hosts)).transpose()?;
        file.enclave.as_ref().map(|it| plan.set_enclave(it, &store.enclave_policy)).transpose()?;
        if let Some(period) = file.undo_period.filter(|&it| it != TimeSpan(policy.undo_period())) {
            plan.policy.set_undo_period(period.0);
            plan.change(format!("let forgotten snapshots be brought back for {period}"));
        }
        if let Some(reveal) = file.reveal_tenant_names
            && Some(reveal) != policy.reveals_tenant_names()
        {
            plan.policy.set_reveals_tenant_names(Some(reveal));
            let by = if reveal { "their names" } else { "aliases" };
            plan.change(format!("show tenants to the operator by {by}"));
        }
        file.privacy.as_ref().map(|privacy| plan.set_privacy(privacy)).transpose()?;
        plan.set_tenants(&file.tenant)?;
        plan.set_identities(file)?;
        Ok(plan)
    }

    fn change(&mut self, text: String) {
        self.changes.push(PlannedChange { text, is_by_omission: false });
    }

    fn omission(&mut self, text: String) {
        self.changes.push(PlannedChange { text, is_by_omission: true });
    }

    fn set_hosts(&mut self, new: &[String], old: &[String]) -> Result<()> {
        KeyHeader::check_hosts(new).map_err(|rule| anyhow!("hosts: {rule}"))?;
        for host in new.iter().filter(|host| !old.contains(host)) {
            self.change(format!("add the host name {}", escape(host)));
            self.hosts = Some(new.into());
        }
        for host in old.iter().filter(|host| !new.contains(host)) {
            self.omission(format!("remove the host name {}", escape(host)));
            self.hosts = Some(new.into());
        }
        Ok(())
    }

    fn set_enclave(&mut self, wanted: &EnclaveSection, old: &Option<EnclavePolicy>) -> Result<()> {
        if wanted.measurements.is_empty()
            || wanted.platforms.as_ref().is_some_and(Vec::is_empty)
            || wanted.tcb_statuses.as_ref().is_some_and(Vec::is_empty)
        {
            bail!(
                "[enclave] would accept nothing; list a measurement, a platform and a TCB status"
            );
        }
        let shield = EnclaveFlags {
            measurement: wanted.measurements.iter().map(|it| it.0).collect(),
            min_security_version: wanted.min_security_version,
            platform: wanted.platforms.iter().flatten().map(|it| it.0).collect(),
            min_tcb_evaluation: wanted.min_tcb_evaluation,
            advisory: Vec::new(),
            tcb_status: wanted.tcb_statuses.iter().flatten().map(|it| it.0).collect(),
            max_collateral_age_days: wanted.max_collateral_age_days,
        };
        let Some(mut new) = shield.over(old.clone())? else { return Ok(()) };
        // Unlike `--advisory`, the file can give an empty list, which accepts no advisory.
        if let Some(advisories) = &wanted.advisories {
            new = new.with_advisories(advisories.iter().map(|it| it.0.clone()));
        }
        let least = old.as_ref().map_or(0, EnclavePolicy::min_tcb_evaluation);
        if new.min_tcb_evaluation() < least {
            bail!("min-tcb-evaluation is {least} and can only rise; put that number back");
        }
        let accepted = old.as_ref().map(|old| old.measurements().clone()).unwrap_or_default();
        if old.is_none() {
            self.change("shield the store, for good".into());
        }
        for added in new.measurements().difference(&accepted) {
            self.change(format!("accept the enclave {added}"));
        }
        for dropped in accepted.difference(new.measurements()) {
            self.omission(format!("drop the enclave {dropped}"));
        }
        let pinned = old.as_ref().map(|old| old.platforms().clone()).unwrap_or_default();
        for added in new.platforms().difference(&pinned) {
            self.change(format!("accept the platform {added}"));
        }
        for dropped in pinned.difference(new.platforms()) {
            self.omission(format!("drop the platform {dropped}"));
        }
        if old.as_ref().map(rules) != Some(rules(&new)) {
            self.change(format!("require {}", rules(&new)));
        }
        self.enclave = Some(new).filter(|new| Some(new) != old.as_ref());
        Ok(())
    }

    fn set_privacy(&mut self, wanted: &PrivacyFlags) -> Result<()> {
        if wanted.scheme.is_none() {
            bail!("[privacy] names no scheme; add a line such as scheme = \"exact\"");
        }
        let new = wanted.resolve().map_err(|error| anyhow!("[privacy]: {error}"))?;
        if self.is_client_encrypted {
            sealstore_authority::encryption::check_privacy(&new)?;
        }
        let [from, to] = [self.policy.privacy()?, new].map(|it| PrivacyFlags::of(it).describe());
        if from != to {
            self.policy.set_privacy(new)?;
            self.change(format!("change the privacy of new backups from `{from}` to `{to}`"));
        }
        Ok(())
    }

    fn set_tenants(&mut self, wanted: &[TenantSection]) -> Result<()> {
        let (present, mut names) = (self.policy.tenants(), HashSet::new());
        let by_name: HashMap<_, _> = present.iter().map(|old| (&old.name, old)).collect();
        for tenant in wanted {
            let TenantSection { name, sharing_group, removed, .. } = tenant;
            if !names.insert(name) {
                bail!("the tenant {} is listed twice; merge the two", escape(name));
            }
            if *removed && !tenant.identity.is_empty() {
                bail!("the tenant {} is removed; delete its identities too", escape(name));
            }
            let old = by_name.get(name).copied();
            if old.is_none() {
                self.policy.add_tenant(name)?;
                self.change(format!("add the tenant {name}"));
            }
            match (old.is_some_and(|old| old.removed), removed) {
                (false, true) => {
                    self.policy.remove_tenant(name)?;
                    self.change(format!("remove the tenant {name}"));
                }
                (true, false) => {
                    self.policy.reinstate_tenant(name)?;
                    self.change(format!("reinstate the tenant {name}, with its snapshots"));
                }
                _ => {}
            }
            if old.and_then(|old| old.sharing_group.as_ref()) != sharing_group.as_ref() {
                self.policy.set_sharing_group(name, sharing_group.as_deref())?;
                self.change(match sharing_group {
                    Some(group) => format!("put {name} in the sharing group {group}"),
                    None => format!("take {name} out of its sharing group"),
                });
            }
            self.set_upkeep(tenant, old)?;
            self.set_limits(tenant, old.map(|old| old.limits).unwrap_or_default())?;
        }
        for old in present.iter().filter(|old| !old.removed && old.name != LOCAL_TENANT) {
            if !names.contains(&old.name) {
                self.policy.remove_tenant(&old.name)?;
                self.omission(format!("remove the tenant {}", old.name));
            }
        }
        Ok(())
    }

    fn set_upkeep(
        &mut self,
        wanted: &TenantSection,
        old: Option<&sealstore_client::Tenant>,
    ) -> Result<()> {
        let name = &wanted.name;
        let changes = retention::apply(&mut self.policy, wanted, old);
        self.changes.extend(changes.map_err(|error| anyhow!(error).context(name.clone()))?);
        self.policy.set_frozen(name, wanted.frozen)?;
        match (old.is_some_and(|old| old.frozen), wanted.frozen) {
            (false, true) => self.change(format!("freeze the tenant {name}")),
            (true, false) => self.omission(format!("thaw the tenant {name}")),
            _ => {}
        }
        Ok(())
    }

    fn set_limits(&mut self, wanted: &TenantSection, old: Limits) -> Result<()> {
        let &TenantSection { ref name, quota, upload_rate, download_rate, .. } = wanted;
        let given = LimitFlags { quota, upload_rate, download_rate };
        let new = given.over(Limits::default());
        if new != old {
            self.policy.set_limits(name, new)?;
            let text = format!("set the limits of {name} to {}", limit_flags::describe(new));
            self.changes.push(PlannedChange { text, is_by_omission: new != given.over(old) });
        }
        Ok(())
    }

    fn set_identities(&mut self, file: &PolicyFile) -> Result<()> {
        let of_tenants = file.tenant.iter().flat_map(|tenant| {
            tenant.identity.iter().map(|identity| (Some(&*tenant.name), identity))
        });
        let mut wanted: Vec<_> =
            of_tenants.chain(file.upkeep.iter().map(|it| (None, it))).collect();
        // Identities with a key are matched first. One without a key then matches the identity that
        // an earlier run made for it, so applying a file twice changes nothing.
        wanted.sort_by_key(|(_, identity)| identity.key.is_none());
        let (mut unmatched, mut keys) = (Unmatched::new(self.policy.grants()), HashSet::new());
        for (tenant, identity) in wanted {
            let old = unmatched.take(tenant, identity);
            let key = identity.key.map(|key| key.0).or(old.as_ref().map(|old| old.key));
            if let Some(key) = key.filter(|&key| !keys.insert(key)) {
                bail!("the identity {} is listed twice; delete one `key` line", key.id());
            }
            self.set_identity(tenant, identity, key, old).map_err(|error| {
                anyhow!(error).context(format!("an identity of {}", tenant.unwrap_or("upkeep")))
            })?;
        }
        for old in unmatched.rest() {
            self.policy.revoke(old.key.id())?;
            self.omission(format!("revoke the identity {} of {}", old.key.id(), describe(&old)));
        }
        Ok(())
    }

    fn set_identity(
        &mut self,
        tenant: Option<&str>,
        identity: &IdentitySection,
        key: Option<PublicKey>,
        old: Option<Grant>,
    ) -> Result<()> {
        let mut rights: Vec<_> = match (&identity.rights, &old, tenant) {
            (Some(rights), _, _) => rights.iter().map(|right| right.0).collect(),
            // If the `rights` line is missing, the old rights stay, so that deleting it cannot
            // widen them.
            (None, Some(old), _) => old.rights.clone(),
            (None, None, Some(_)) => Right::TENANT.into(),
            (None, None, None) => vec![Right::Monitor],
        };
        rights.sort();
        rights.dedup();
        let Some(key) = key else {
            let stand_in = OwnerKey::generate()?.public_key();
            let grant = Grant::new(stand_in, tenant, &rights, &identity.label);
            // This checks the grant, and leaves the policy as it was.
            self.policy.grant(&grant)?;
            self.policy.revoke(stand_in.id())?;
            let file_name = file_name(&grant);
            if !self.file_names.insert(file_name.clone()) {
                bail!("two would be written to {file_name}; give each a label of its own");
            }
            self.change(format!("make {file_name} for {}", describe(&grant)));
            self.new_identities.push(NewIdentity { grant, file_name });
            return Ok(());
        };
        let grant = Grant::new(key, tenant, &rights, &identity.label);
        let (id, new) = (key.id(), describe(&grant));
        self.change(match old {
            Some(old) if old == grant => return Ok(()),
            // If a tenant's heading is deleted, its identities fall under the tenant above.
            // Accepting that would give one tenant's snapshots to another's machine.
            Some(old) if old.tenant != grant.tenant => {
                bail!("{id} belongs to {}; move it back, and make a new one", describe(&old))
            }
            Some(old) if self.is_client_encrypted && rights.contains(&Right::Read) && !old.rights.contains(&Right::Read) => {
                bail!("the file of {id} may lack the key to read; list a new identity with that right instead")
            }
            Some(old) => format!("change the identity {id} from {} to {new}", describe(&old)),
            None => format!("admit the identity {id} for {new}"),
        });
        Ok(self.policy.grant(&grant)?)
    }
}

fn rules(policy: &EnclavePolicy) -> String {
    let or_advisories = match policy.advisories() {
        none if none.is_empty() => String::new(),
        some => format!(" or only the advisories {}", joined(some)),
    };
    format!(
        "security version {} or above, TCB evaluation {} or above, TCB status {}{or_advisories}, and collateral at most {} days old",
        policy.min_security_version(),
        policy.min_tcb_evaluation(),
        joined(policy.tcb_statuses()),
        policy.max_collateral_age_days()
    )
}

/// Such as `web1 (write,read; nightly)`.
fn describe(grant: &Grant) -> String {
    let (tenant, rights) = (grant.tenant.as_deref().unwrap_or("upkeep"), joined(&grant.rights));
    match &*grant.label {
        "" => format!("{tenant} ({rights})"),
        label => format!("{tenant} ({rights}; {})", escape(label)),
    }
}

/// `TENANT.identity`, or `TENANT.LABEL.identity` with the label made harmless.
fn file_name(grant: &Grant) -> String {
    let tenant = grant.tenant.as_deref().unwrap_or("upkeep");
    let label = grant.label.replace(|c: char| !c.is_alphanumeric() && !"._-@".contains(c), "_");
    match &label[..label.floor_char_boundary(100)] {
        "" => format!("{tenant}.identity"),
        label => format!("{tenant}.{label}.identity"),
    }
}
