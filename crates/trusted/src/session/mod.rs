//! Sessions: a channel to a client, and the work that its requests ask for, cut into jobs.
//!
//! A session has no thread. The host lends one for a job at a time, so an idle session costs none.

mod caller;
mod download;
mod edit;
mod forget;
mod list;
mod listing;
mod maintain;
mod manage;
mod owner;
mod state;
mod upload;
mod volumes;
mod work;

use alloc::sync::Arc;

use sealstore_boundary::Transport;
use sealstore_format::{Reason, Result};
use sealstore_keys::KeySession;
use sealstore_proto::internal::{Begin, Progress, Rpc, Step};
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

pub(crate) fn begin(instance: &Instance, begin: &Begin) -> Result<Arc<dyn Session>> {
    let transport = match (begin.rpc(), &begin.plain_client[..]) {
        (_, []) => Transport::tls(instance.tls.clone())?,
        (Rpc::Upload | Rpc::Download | Rpc::List | Rpc::Manage, client) => {
            Transport::plain(client)?
        }
        _ => return Err(Reason::NeedsInnerTls.into()),
    };
    Ok(match begin.rpc() {
        Rpc::Upload => State::<Upload>::begin(transport),
        Rpc::Download => State::<Download>::begin(transport),
        Rpc::List => State::<List>::begin(transport),
        Rpc::Manage => State::<Manage>::begin(transport),
        Rpc::Maintain => State::<Maintain>::begin(transport),
        Rpc::Keys => Arc::new(Mutex::new(KeySession::new(transport))),
        Rpc::Unspecified => return Err(Reason::BadHostCall.into()),
    })
}

impl Session for Mutex<KeySession> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let answer =
            |client: &_, request| instance.key_service.answer(instance, client, request, step.now);
        instance.host.wait_for(self).step(step.input, answer)
    }

    fn end(&self, _: &Instance) {}
}
