//! The one way in.

use alloc::{boxed::Box, vec::Vec};

use bytes::Bytes;
use prost::Message;
use sealstore_proto::{
    internal::{CoreReply, CoreRequest, Progress, core_reply::Reply, core_request::Call},
    v1::Failure,
};
use spin::Once;

use crate::{ErrorCode, Platform, Result, host::Host, instance::Instance};

/// The trusted core of one store.
pub struct Core {
    host: Host,
    pub(crate) instance: Once<Instance>,
}

impl Core {
    /// Makes a core, which does nothing until the host opens it.
    pub fn new(platform: Box<dyn Platform>) -> Self {
        Self { host: Host::new(platform), instance: Once::new() }
    }

    /// Answers an encoded `CoreRequest` with an encoded `CoreReply`. Any bytes get an answer, and
    /// any number of threads may call at once.
    pub fn call(&self, request: Vec<u8>) -> Vec<u8> {
        serve(request, |call| self.answer(call))
    }

    fn answer(&self, call: Call) -> Result<Reply> {
        let instance = match &call {
            Call::Open(open) => {
                self.instance.try_call_once(|| Instance::open(self.host.clone(), open))?
            }
            _ => self.instance.get().ok_or(ErrorCode::Restarted)?,
        };
        Ok(match call {
            Call::Open(_) | Call::GetGate(_) => Reply::Gate(instance.custody.gate()),
            Call::Attest(attest) => Reply::Attested(instance.attest(attest)?),
            Call::Begin(begin) => Reply::Session(instance.begin(begin.rpc())?),
            Call::Step(step) => Reply::Progress(instance.step(step)?),
            Call::End(end) => {
                instance.end(end.session);
                Reply::Progress(Progress::default())
            }
            Call::Tend(tend) => {
                Reply::Tended(instance.upkeep.tend(instance.custody.store()?, tend)?)
            }
            Call::Mend(mend) => {
                Reply::Tended(instance.upkeep.mend(instance.custody.store()?, mend.now)?)
            }
            Call::Close(_) => {
                instance.custody.store().map_or(Ok(()), |store| store.save_epoch())?;
                Reply::Progress(Progress::default())
            }
            Call::Follow(_) => Reply::Followed(instance.custody.follow()?),
            Call::GetCounters(_) => {
                let runs = instance.upkeep.last_runs();
                Reply::Counters(instance.custody.store()?.counters_for_host(runs)?)
            }
            Call::DeriveMasked(call) => {
                Reply::Keys(instance.key_service.derive_masked(instance, call)?)
            }
            Call::Precompute(_) => {
                instance.key_service.precompute();
                Reply::Progress(Progress::default())
            }
            Call::Vouch(vouch) => Reply::Warrant(instance.custody.store()?.warrant(vouch)?),
            Call::OpenKeyServer(_) | Call::AttestProver(_) | Call::Prove(_) => {
                return Err(ErrorCode::BadRequest);
            }
        })
    }
}

pub(crate) fn serve(request: Vec<u8>, answer: impl FnOnce(Call) -> Result<Reply>) -> Vec<u8> {
    let call = CoreRequest::decode(Bytes::from(request)).ok().and_then(|request| request.call);
    let reply = call.ok_or(ErrorCode::BadRequest).and_then(answer);
    let reply = reply.unwrap_or_else(|code| Reply::Failure(Failure { code: code.into() }));
    CoreReply { reply: Some(reply) }.encode_to_vec()
}
