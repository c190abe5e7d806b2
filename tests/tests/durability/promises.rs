//! What clients have been told, and so what a store must hold after a crash.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sealstore_client::{Policy, Privacy, SnapshotId};

/// A request that has no answer, or has failed, leaves it open whether it happened.
#[derive(Clone, Debug)]
pub(super) struct Possible<T>(Vec<T>);

impl<T: PartialEq> Possible<T> {
    pub(super) fn only(value: T) -> Self {
        Self(vec![value])
    }

    pub(super) fn allow(&mut self, value: T) {
        if !self.allows(&value) {
            self.0.push(value);
        }
    }

    pub(super) fn allows(&self, value: &T) -> bool {
        self.0.contains(value)
    }

    pub(super) fn is(&self, value: T) -> bool {
        self.0 == [value]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Standing {
    Absent,
    Listed,
    Forgotten,
}

#[derive(Clone)]
pub(super) struct Backup {
    pub(super) tenant: &'static str,
    pub(super) data: Arc<Vec<u8>>,
    pub(super) id: Option<SnapshotId>,
    pub(super) standing: Possible<Standing>,
}

/// What the workloads change of a policy.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Terms {
    pub(super) tenants: Vec<String>,
    pub(super) undo_period: Duration,
    privacy: Privacy,
}

impl Terms {
    pub(super) fn of(policy: &Policy) -> Self {
        let tenants = policy.tenants().into_iter().map(|tenant| tenant.name).collect();
        Self { tenants, undo_period: policy.undo_period(), privacy: policy.privacy().unwrap() }
    }
}

#[derive(Clone)]
pub(super) struct Promises {
    /// Each is tagged with its place here.
    pub(super) backups: Vec<Backup>,
    /// `None` stands for the policy that a store starts with.
    pub(super) terms: Possible<Option<Terms>>,
    /// The count of key generations; 0 for a blank store.
    pub(super) generations: Possible<usize>,
}

impl Default for Promises {
    fn default() -> Self {
        Self { backups: Vec::new(), terms: Possible::only(None), generations: Possible::only(0) }
    }
}

/// Promises that clients add to while the disk's watcher reads them.
#[derive(Clone, Default)]
pub(super) struct Ledger(Arc<Mutex<Promises>>);

impl Ledger {
    pub(super) fn new(promises: Promises) -> Self {
        Self(Arc::new(Mutex::new(promises)))
    }

    pub(super) fn with<T>(&self, edit: impl FnOnce(&mut Promises) -> T) -> T {
        edit(&mut self.0.lock().unwrap())
    }

    pub(super) fn promises(&self) -> Promises {
        self.with(|promises| promises.clone())
    }
}
