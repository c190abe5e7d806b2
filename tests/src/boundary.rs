//! Stands where the operator does: on both sides of the trusted core.

use std::sync::{Arc, Mutex, Weak};

use prost::Message;
use sealstore_attestation::testing::{MockAuthority, MockEnclave};
use sealstore_ecall::{
    Backend, BackendKind, CallError, EvidenceError, Host, InProcess, MachineKey, Role,
};
use sealstore_proto::{
    internal::{
        CoreReply, CoreRequest, GetCounters, HostReply, HostRequest, StepUpkeep, core_reply,
        core_request, host_request,
    },
    v1::{Claims, ErrorCode, Evidence, Upkeep, evidence, upkeep::Task},
};
use sealstore_server::DaemonOptions;

/// Changes the host's reply to a call.
pub type Tamper = Box<dyn FnMut(&host_request::Call, &mut Vec<u8>) + Send>;

/// Records, and may alter, all that crosses the boundary. Its clients use the inner TLS, as they
/// would with an enclave.
#[derive(Clone, Default)]
pub struct Tap {
    recorded: Arc<Mutex<Vec<Vec<u8>>>>,
    tamper: Arc<Mutex<Option<Tamper>>>,
    panicked: Arc<Mutex<bool>>,
    lose_core: Arc<Mutex<bool>>,
    core: Arc<Mutex<Option<Weak<dyn Backend>>>>,
    clock_offset: Arc<Mutex<i64>>,
    is_deaf: bool,
}

struct Tapped<T>(Tap, T);

impl Tap {
    /// One that records nothing, for tests with much data.
    pub fn deaf() -> Self {
        Self { is_deaf: true, ..Self::default() }
    }

    pub fn install(&self, options: DaemonOptions) -> DaemonOptions {
        let tap = self.clone();
        options.backend(move |host| {
            let core = InProcess::new(
                Arc::new(Tapped(tap.clone(), host)),
                MachineKey::from_bytes([1; 32]),
            );
            let backend: Arc<dyn Backend> = Arc::new(Tapped(tap.clone(), core));
            *tap.core.lock().unwrap() = Some(Arc::downgrade(&backend));
            backend
        })
    }

    /// Takes one step of upkeep as the host's schedule would, by a clock that is `days` ahead.
    /// Returns whether that was the last.
    pub fn step_upkeep(&self, start: Option<Task>, days: i64) -> Result<bool, ErrorCode> {
        let start = start.map(|task| Upkeep { task: Some(task), ..Default::default() });
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64 + days * 24 * 3600;
        match self.ask_core(core_request::Call::StepUpkeep(StepUpkeep { start, now })) {
            Some(core_reply::Reply::UpkeepStepped(tended)) => Ok(tended.is_finished),
            Some(core_reply::Reply::Failure(failure)) => Err(failure.code()),
            other => panic!("{other:?}"),
        }
    }

    /// Whether the core asks the host not to hold `gc` back.
    pub fn is_gc_behind(&self) -> bool {
        match self.ask_core(core_request::Call::GetCounters(GetCounters { only_for_upkeep: true }))
        {
            Some(core_reply::Reply::Counters(counters)) => counters.is_gc_behind,
            other => panic!("{other:?}"),
        }
    }

    fn ask_core(&self, call: core_request::Call) -> Option<core_reply::Reply> {
        let core = self.core.lock().unwrap().as_ref().and_then(Weak::upgrade).unwrap();
        let reply = core.call(CoreRequest { call: Some(call) }.encode_to_vec()).unwrap();
        CoreReply::decode(&reply[..]).unwrap().reply
    }

    /// Takes steps until the run that is under way has ended.
    pub fn tend_to_the_end(&self) -> Result<(), ErrorCode> {
        while !self.step_upkeep(None, 0)? {}
        Ok(())
    }

    /// Has the core see a clock that is so many seconds ahead of the real one, or behind it.
    pub fn set_clock(&self, offset: i64) {
        *self.clock_offset.lock().unwrap() = offset;
    }

    /// `request`, with the time in it moved as [`Self::set_clock`] has asked.
    fn with_clock(&self, request: Vec<u8>) -> Vec<u8> {
        let offset = *self.clock_offset.lock().unwrap();
        if offset == 0 {
            return request;
        }
        let mut request = CoreRequest::decode(&request[..]).unwrap();
        match &mut request.call {
            Some(core_request::Call::Step(step)) => step.now += offset,
            Some(core_request::Call::StepUpkeep(tend)) => tend.now += offset,
            Some(core_request::Call::StepRepair(mend)) => mend.now += offset,
            _ => {}
        }
        request.encode_to_vec()
    }

    pub fn tamper(&self, tamper: Option<Tamper>) {
        *self.tamper.lock().unwrap() = tamper;
    }

    /// Every message so far, in both directions of both kinds of call.
    pub fn take_recording(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.recorded.lock().unwrap())
    }

    /// The daemon survives a panic in an in-process core; an enclave would not.
    pub fn has_panicked(&self) -> bool {
        *self.panicked.lock().unwrap()
    }

    /// Makes the next call to a [`PretendEnclave`] lose its core.
    pub fn lose_core(&self) {
        *self.lose_core.lock().unwrap() = true;
    }

    fn record(&self, message: &[u8]) {
        self.recorded.lock().unwrap().extend((!self.is_deaf).then(|| message.to_vec()));
    }
}

/// Takes the offer of plain sessions out of a core's claims.
fn without_plain_sessions(reply: Vec<u8>) -> Vec<u8> {
    let Some(core_reply::Reply::Attested(mut attested)) =
        CoreReply::decode(&reply[..]).unwrap().reply
    else {
        return reply;
    };
    let claims = Claims { has_plain_sessions: false, ..Claims::decode(attested.claims).unwrap() };
    attested.claims = claims.encode_to_vec().into();
    CoreReply { reply: Some(core_reply::Reply::Attested(attested)) }.encode_to_vec()
}

/// Edits an encoded reply.
pub fn edit_reply(
    encoded: &mut Vec<u8>,
    edit: impl FnOnce(&mut sealstore_proto::internal::host_reply::Reply),
) {
    let mut reply = HostReply::decode(&encoded[..]).unwrap();
    edit(reply.reply.as_mut().unwrap());
    *encoded = reply.encode_to_vec();
}

impl Host for Tapped<Arc<dyn Host>> {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        self.0.record(&request);
        let call = HostRequest::decode(&request[..]).unwrap().call.unwrap();
        let mut reply = self.1.call(request);
        if let Some(tamper) = &mut *self.0.tamper.lock().unwrap() {
            tamper(&call, &mut reply);
        }
        self.0.record(&reply);
        reply
    }
}

impl Backend for Tapped<InProcess> {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        let request = self.0.with_clock(request);
        self.0.record(&request);
        let reply = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| self.1.call(request)));
        *self.0.panicked.lock().unwrap() |= reply.is_err();
        reply
            .unwrap_or(Err(CallError::Lost))
            .map(without_plain_sessions)
            .inspect(|reply| self.0.record(reply))
    }

    fn kind(&self) -> BackendKind {
        self.1.kind()
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        self.1.quoting_target()
    }

    fn evidence(&self, report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        self.1.evidence(report)
    }
}

/// The in-process core, quoted by a mock authority and sealing to its made-up measurement. It
/// lets the client's shielded path run where there is no hardware, and protects nothing.
pub struct PretendEnclave {
    core: Mutex<Arc<InProcess>>,
    host: Arc<dyn Host>,
    authority: Arc<MockAuthority>,
    enclave: MockEnclave,
    role: Role,
    seed: u8,
    tap: Tap,
}

impl PretendEnclave {
    /// `seed` is both the measurement and the sealing key.
    pub fn install(
        options: DaemonOptions,
        authority: &Arc<MockAuthority>,
        seed: u8,
        tap: &Tap,
    ) -> DaemonOptions {
        let (authority, tap) = (authority.clone(), tap.clone());
        options.backend(move |host| Arc::new(Self::new(Role::Store, host, authority, seed, tap)))
    }

    pub fn new(
        role: Role,
        host: Arc<dyn Host>,
        authority: Arc<MockAuthority>,
        seed: u8,
        tap: Tap,
    ) -> Self {
        let enclave =
            MockEnclave { measurement: [seed; 32].into(), security_version: 1, debug: false };
        let host: Arc<dyn Host> = Arc::new(Tapped(tap.clone(), host));
        Self {
            core: Mutex::new(Self::start(role, &host, seed)),
            host,
            authority,
            enclave,
            role,
            seed,
            tap,
        }
    }

    fn start(role: Role, host: &Arc<dyn Host>, seed: u8) -> Arc<InProcess> {
        Arc::new(InProcess::in_role(role, host.clone(), MachineKey::from_bytes([seed; 32])))
    }
}

impl Backend for PretendEnclave {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        if std::mem::take(&mut *self.tap.lose_core.lock().unwrap()) {
            *self.core.lock().unwrap() = Self::start(self.role, &self.host, self.seed);
            return Err(CallError::Lost);
        }
        let core = self.core.lock().unwrap().clone();
        let mut reply = CoreReply::decode(&core.call(request)?[..]).unwrap();
        let attested = match &mut reply.reply {
            Some(core_reply::Reply::Attested(attested)) => Some(attested),
            Some(core_reply::Reply::AttestedProver(made)) => made.attested.as_mut(),
            _ => None,
        };
        if let Some(attested) = attested {
            attested.report = sealstore_authority::report_data(&attested.claims).to_vec().into();
        }
        Ok(reply.encode_to_vec())
    }

    fn kind(&self) -> BackendKind {
        BackendKind::InProcess
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        Ok(Vec::new())
    }

    fn evidence(&self, report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        let quote = self.authority.evidence(&self.enclave, &report.try_into().unwrap());
        Ok(Evidence { kind: Some(evidence::Kind::Dcap(quote)) })
    }
}
