//! Sessions: a TLS channel, and the work that its requests ask for, cut into jobs.
//!
//! A session has no thread. The host lends one for a job at a time, so an idle session costs none.

mod caller;
mod download;
mod forget;
mod list;
mod maintain;
mod manage;
mod owner;
mod state;
mod upload;
mod volumes;
mod work;

use alloc::sync::Arc;

use sealstore_format::{ErrorCode, Result};
use sealstore_keys::KeySession;
use sealstore_proto::internal::{Progress, Rpc, Step};
use spin::Mutex;

use self::{
    download::Download, list::List, maintain::Maintain, manage::Manage, state::State,
    upload::Upload,
};
use crate::instance::Instance;

/// A session of any kind.
pub(crate) trait Session: Send + Sync {
    fn step(&self, instance: &Instance, step: Step) -> Progress;
    fn end(&self, instance: &Instance);
}

pub(crate) fn begin(instance: &Instance, rpc: Rpc) -> Result<Arc<dyn Session>> {
    match rpc {
        Rpc::Upload => State::<Upload>::begin(instance),
        Rpc::Download => State::<Download>::begin(instance),
        Rpc::List => State::<List>::begin(instance),
        Rpc::Manage => State::<Manage>::begin(instance),
        Rpc::Maintain => State::<Maintain>::begin(instance),
        Rpc::Keys => Ok(Arc::new(Mutex::new(KeySession::new(instance.tls.clone())?))),
        Rpc::Unspecified => Err(ErrorCode::BadRequest),
    }
}

impl Session for Mutex<KeySession> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let answer =
            |client: &_, request| instance.key_service.answer(instance, client, request, step.now);
        instance.host.wait_for(self).step(step.input.clone(), answer)
    }

    fn end(&self, _: &Instance) {}
}
