//! One client machine, and what all of them share.

use std::{cell::RefCell, rc::Rc};

use super::{
    data::Generator,
    model::{Item, Kind, Model},
};
use crate::{
    client::{
        identity::{Identity, TENANTS},
        requests::Client,
    },
    site::supervisor::Site,
};

/// No borrow of the model or the generator may last while another task can run.
pub(crate) struct Scene {
    pub(crate) site: Rc<Site>,
    pub(crate) model: RefCell<Model>,
    pub(crate) generator: RefCell<Generator>,
}

impl Scene {
    /// Waits for a daemon.
    pub(crate) fn client<'a>(&self, identity: &'a Identity) -> Client<'a> {
        Client { daemon: self.site.daemon(), identity }
    }

    pub(crate) fn item<T>(&self, place: usize, look: impl FnOnce(&mut Item) -> T) -> T {
        look(&mut self.model.borrow_mut().items[place])
    }
}

/// It backs up under a name of its own, and keeps a volume. Several may belong to one tenant.
pub(crate) struct Worker {
    pub(crate) scene: Rc<Scene>,
    pub(crate) number: usize,
    pub(crate) tenant: usize,
    identity: Identity,
}

impl Worker {
    pub(crate) fn new(scene: Rc<Scene>, number: usize) -> Self {
        let tenant = number % TENANTS;
        Self { scene, number, tenant, identity: Identity::tenant(tenant) }
    }

    pub(crate) fn client(&self) -> Client<'_> {
        self.scene.client(&self.identity)
    }

    /// Its own items that are certain to be listed, oldest first.
    pub(crate) fn promised(&self, kind: Kind) -> Vec<usize> {
        let is_own = |item: &Item| item.worker == self.number && item.kind == kind;
        self.scene.model.borrow().places(|item| is_own(item) && item.is_promised())
    }
}
