//! The one way into the store's enclave: it hands each ECall to whatever answers it.

use alloc::boxed::Box;

use sealstore_boundary::{Host, Platform, Sessions, serve};
use sealstore_format::{ErrorCode, Reason, Result};
use sealstore_proto::Rope;
use sealstore_proto::internal::{Counters, Open, Progress, core_reply::Reply, core_request::Call};
use spin::Once;

use crate::{
    instance::Instance,
    session::{self, Session},
    settings::Settings,
};

/// The trusted core of one store.
pub struct Core {
    pub(crate) host: Host,
    pub(crate) opened: Once<(Instance, Sessions<dyn Session>)>,
}

impl Core {
    /// Makes a core, which does nothing until the host opens it.
    pub fn new(platform: Box<dyn Platform>) -> Self {
        Self { host: Host::new(platform), opened: Once::new() }
    }

    /// Answers an encoded `CoreRequest` with an encoded `CoreReply`. Any bytes get an answer, and
    /// any number of threads may call at once.
    pub fn call(&self, request: Rope) -> Rope {
        serve(request, |call| self.answer(call))
    }

    fn open(&self, open: &Open) -> Result<(Instance, Sessions<dyn Session>)> {
        let settings = Settings::new(open)?;
        let sessions = Sessions::new(&self.host, settings.max_sessions)?;
        Ok((Instance::open(self.host.clone(), open, settings)?, sessions))
    }

    fn answer(&self, call: Call) -> Result<Reply> {
        let (instance, sessions) = match &call {
            Call::Open(open) => self.opened.try_call_once(|| self.open(open))?,
            _ => self.opened.get().ok_or(ErrorCode::Restarted)?,
        };
        let store = || instance.key_manager.store();
        Ok(match call {
            Call::Open(_) | Call::GetHostView(_) => Reply::HostView(instance.key_manager.view()),
            Call::Attest(attest) => Reply::Attested(instance.attest(attest)?),
            Call::Begin(begin) => Reply::Session(sessions.add(session::begin(instance, &begin)?)?),
            Call::Step(step) => {
                let progress = sessions.get(step.session)?.step(instance, step);
                let view_version = instance.key_manager.view_version();
                Reply::Progress(Progress { view_version, ..progress })
            }
            Call::End(end) => {
                sessions.remove(end.session).inspect(|session| session.end(instance));
                Reply::Progress(Progress::default())
            }
            Call::StepUpkeep(step) => Reply::UpkeepStepped(store()?.upkeep.step_scheduled(step)?),
            Call::StepRepair(step) => Reply::UpkeepStepped(store()?.upkeep.step_repair(step.now)?),
            Call::HelpUpkeep(_) => {
                store()?.upkeep.help();
                Reply::Progress(Progress::default())
            }
            Call::Close(_) => {
                store().map_or(Ok(()), |store| store.uploads.epochs.save())?;
                Reply::Progress(Progress::default())
            }
            Call::Follow(_) => Reply::Followed(instance.key_manager.follow()?),
            Call::GetCounters(call) if call.only_for_upkeep => {
                let volume_commits = store()?.uploads.counters().volume_commits;
                let is_gc_behind = store()?.upkeep.is_gc_behind();
                Reply::Counters(Counters { volume_commits, is_gc_behind, ..Default::default() })
            }
            Call::GetCounters(_) => Reply::Counters(store()?.counters_for_host()?),
            Call::DeriveMasked(call) => {
                Reply::Keys(instance.key_service.derive_masked(instance, call)?)
            }
            Call::Precompute(_) => {
                instance.key_service.precompute();
                Reply::Progress(Progress::default())
            }
            Call::Vouch(vouch) => {
                Reply::Warrant(store()?.log.keys().warrant(&instance.host, vouch)?)
            }
            Call::OpenKeyServer(_) | Call::AttestProver(_) | Call::Prove(_) => {
                return Err(Reason::BadHostCall.into());
            }
        })
    }
}
