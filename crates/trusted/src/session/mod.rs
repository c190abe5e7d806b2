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

use sealstore_boundary::Channel;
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
    let channel = || Channel::new(instance.tls.clone());
    Ok(match rpc {
        Rpc::Upload => Arc::new(State::<Upload>::new(channel()?)),
        Rpc::Download => Arc::new(State::<Download>::new(channel()?)),
        Rpc::List => Arc::new(State::<List>::new(channel()?)),
        Rpc::Manage => Arc::new(State::<Manage>::new(channel()?)),
        Rpc::Maintain => Arc::new(State::<Maintain>::new(channel()?)),
        Rpc::Keys => Arc::new(Mutex::new(KeySession::new(instance.tls.clone())?)),
        Rpc::Unspecified => return Err(ErrorCode::BadRequest),
    })
}

impl Session for Mutex<KeySession> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let answer =
            |client: &_, request| instance.key_service.answer(instance, client, request, step.now);
        instance.host.wait_for(self).step(step.input.clone(), answer)
    }

    fn end(&self, _: &Instance) {}
}
