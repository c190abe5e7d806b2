//! Matches the identities that a policy file lists with those that the store has.

use std::collections::{HashMap, VecDeque};

use sealstore_client::{Grant, PublicKey};

use super::file::IdentitySection;

/// The store's identities that nothing in the file has matched yet.
pub(super) struct Unmatched {
    grants: Vec<Option<Grant>>,
    by_key: HashMap<PublicKey, usize>,
    by_tenant_and_label: HashMap<(Option<String>, String), VecDeque<usize>>,
}

impl Unmatched {
    pub(super) fn new(grants: Vec<Grant>) -> Self {
        let (mut by_key, mut by_tenant_and_label) =
            (HashMap::new(), HashMap::<_, VecDeque<_>>::new());
        for (place, Grant { key, tenant, label, .. }) in grants.iter().enumerate() {
            by_key.insert(*key, place);
            by_tenant_and_label
                .entry((tenant.clone(), label.clone()))
                .or_default()
                .push_back(place);
        }
        Self { grants: grants.into_iter().map(Some).collect(), by_key, by_tenant_and_label }
    }

    /// Takes the identity with this one's key, or if it has none, the first with its label.
    pub(super) fn take(&mut self, tenant: Option<&str>, listed: &IdentitySection) -> Option<Grant> {
        if let Some(key) = listed.key {
            return self.grants[*self.by_key.get(&key.0)?].take();
        }
        let places =
            self.by_tenant_and_label.get_mut(&(tenant.map(Into::into), listed.label.clone()))?;
        std::iter::from_fn(|| places.pop_front()).find_map(|place| self.grants[place].take())
    }

    pub(super) fn rest(self) -> impl Iterator<Item = Grant> {
        self.grants.into_iter().flatten()
    }
}
