//! The calls into the trusted core, as typed methods. They block, so run them on a worker thread.

use std::sync::{
    Arc, Mutex, PoisonError, Weak,
    atomic::{AtomicU64, Ordering},
};

use bytes::Bytes;
use prost::Message;
use sealstore_authority::PublicKey;
use sealstore_ecall::{Backend, CallError};
use sealstore_proto::{
    internal::{
        self, Attested, Counters, OpenMode, Progress, Rpc, Step, StepUpkeep, UpkeepStepped,
        core_reply::Reply, core_request::Call,
    },
    v1::{ErrorCode, KeysReply, MaskedRequest, Upkeep, Warrant},
};
use tokio::sync::watch;

use crate::{
    audit_log::AuditLog,
    bucket_watch::BucketWatch,
    clock::unix_time,
    error::Failure,
    host_view::{HostView, TlsRole},
};

/// The calls that pass on what a client has sent fail with a [`Failure`], which has the reason too.
pub(crate) type Result<T, E = ErrorCode> = std::result::Result<T, E>;

pub(crate) struct Ecalls {
    backend: Arc<dyn Backend>,
    /// The call that opened the core, which is repeated if the enclave is lost.
    open: Call,
    role: TlsRole,
    audit: AuditLog,
    view: watch::Sender<HostView>,
    /// Held during a refresh, so that an older view cannot overwrite a newer one.
    refreshing: Mutex<()>,
    calls: AtomicU64,
    /// Upkeep may use the store's reserved space, since it has to write before it can free
    /// anything.
    disk_reserve: Weak<()>,
    bucket: Option<BucketWatch>,
}

impl Ecalls {
    pub(crate) fn open(
        backend: Arc<dyn Backend>,
        open: Call,
        role: TlsRole,
        audit: AuditLog,
    ) -> Result<Self> {
        let view = watch::Sender::new(read_view(&*backend, open.clone(), &role, None)?);
        Ok(Self {
            backend,
            open,
            role,
            audit,
            view,
            refreshing: Mutex::new(()),
            calls: AtomicU64::new(0),
            disk_reserve: Weak::new(),
            bucket: None,
        })
    }

    /// Lets upkeep write into the space that the store holds back for a full disk.
    pub(crate) fn with_disk_reserve(self, disk_reserve: Weak<()>) -> Self {
        Self { disk_reserve, ..self }
    }

    /// Lets sessions say when they fail because of the store's bucket, if it is in one.
    pub(crate) fn with_bucket(self, bucket: Option<BucketWatch>) -> Self {
        Self { bucket, ..self }
    }

    pub(crate) fn bucket(&self) -> Option<&BucketWatch> {
        self.bucket.as_ref()
    }

    /// Whether the core follows the log in a bucket that another process writes.
    pub(crate) fn follows_bucket(&self) -> bool {
        matches!(&self.open, Call::Open(open) if open.is_remote && open.mode() == OpenMode::ReadOnly)
    }

    /// The store may use its reserved space for as long as the result is kept.
    pub(crate) fn unlock_disk_reserve(&self) -> Option<Arc<()>> {
        self.disk_reserve.upgrade()
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn audit_log(&self) -> &AuditLog {
        &self.audit
    }

    /// How many ECalls have been made.
    pub(crate) fn count(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }

    /// The latest view. An ECall may have to replace it, so do not keep this for long.
    pub(crate) fn view(&self) -> watch::Ref<'_, HostView> {
        self.view.borrow()
    }

    pub(crate) fn watch_view(&self) -> watch::Receiver<HostView> {
        self.view.subscribe()
    }

    pub(crate) fn attest(&self, nonce: Bytes, target: Bytes) -> Result<Attested, Failure> {
        let request = Call::Attest(internal::Attest { nonce, target });
        let Reply::Attested(attested) = self.call_reopening(request)? else {
            return Err(ErrorCode::Internal.into());
        };
        // A client that finds a new TLS key in the key header reconnects at once, so the outer TLS
        // must have that key before this reply leaves.
        if attested.view_version.is_some_and(|version| version != self.view.borrow().version) {
            self.refresh_view(Call::GetHostView(internal::GetHostView {}))?;
        }
        Ok(attested)
    }

    pub(crate) fn begin(&self, rpc: Rpc, plain_client: Option<PublicKey>) -> Result<u64, Failure> {
        let plain_client =
            plain_client.map(|key| Bytes::copy_from_slice(key.as_bytes())).unwrap_or_default();
        match self.call_reopening(Call::Begin(internal::Begin { rpc: rpc.into(), plain_client }))? {
            Reply::Session(session) => Ok(session),
            _ => Err(ErrorCode::Internal.into()),
        }
    }

    pub(crate) fn step(&self, step: Step) -> Result<Progress> {
        let Reply::Progress(progress) = self.call(Call::Step(step))? else {
            return Err(ErrorCode::Internal);
        };
        self.audit.write(&progress.events);
        // The view is refreshed before the owner hears of success, so that a new identity works at
        // once.
        if progress.view_version != self.view.borrow().version {
            self.refresh_view(Call::GetHostView(internal::GetHostView {}))?;
        }
        Ok(progress)
    }

    pub(crate) fn end(&self, session: u64) -> Result<()> {
        Ok(self.call(Call::End(internal::End { session })).map(drop)?)
    }

    pub(crate) fn close(&self) -> Result<()> {
        Ok(self.call(Call::Close(internal::Close {})).map(drop)?)
    }

    pub(crate) fn derive_masked(&self, request: MaskedRequest) -> Result<KeysReply, Failure> {
        let call = internal::DeriveMasked { request: Some(request), now: unix_time() };
        match self.call_reopening(Call::DeriveMasked(call))? {
            Reply::Keys(reply) => Ok(reply),
            _ => Err(ErrorCode::Internal.into()),
        }
    }

    pub(crate) fn precompute(&self) -> Result<()> {
        Ok(self.call(Call::Precompute(internal::Precompute {})).map(drop)?)
    }

    pub(crate) fn vouch(&self, vouch: internal::Vouch) -> Result<Warrant, Failure> {
        match self.call_reopening(Call::Vouch(vouch))? {
            Reply::Warrant(warrant) => Ok(warrant),
            _ => Err(ErrorCode::Internal.into()),
        }
    }

    pub(crate) fn counters(&self) -> Result<Counters> {
        self.get_counters(false)
    }

    /// How many commits volumes and journals have had since the core was opened.
    pub(crate) fn volume_commits(&self) -> Result<u64> {
        Ok(self.get_counters(true)?.volume_commits)
    }

    /// Whether the store grows faster than the `gc` that is running frees it.
    pub(crate) fn is_gc_behind(&self) -> bool {
        self.get_counters(true).is_ok_and(|counters| counters.is_gc_behind)
    }

    fn get_counters(&self, only_for_upkeep: bool) -> Result<Counters> {
        match self.call_reopening(Call::GetCounters(internal::GetCounters { only_for_upkeep }))? {
            Reply::Counters(counters) => Ok(counters),
            _ => Err(ErrorCode::Internal),
        }
    }

    /// Reads what the store's writer has added to the log, or adds a little to an index that lags.
    /// Returns whether the index still lags.
    pub(crate) fn follow_log(&self) -> Result<bool> {
        let Reply::Followed(followed) = self.call_reopening(Call::Follow(internal::Follow {}))?
        else {
            return Err(ErrorCode::Internal);
        };
        if followed.view_version != self.view.borrow().version {
            self.refresh_view(Call::GetHostView(internal::GetHostView {}))?;
        }
        Ok(followed.is_behind)
    }

    /// Takes one step of scheduled upkeep. The first step of a run passes its task as `start`.
    pub(crate) fn step_scheduled_upkeep(&self, start: Option<Upkeep>) -> Result<UpkeepStepped> {
        self.step_upkeep(Call::StepUpkeep(StepUpkeep { start, now: unix_time() }))
    }

    /// Takes one step of repairing the objects that are suspected of damage.
    pub(crate) fn step_repair(&self) -> Result<UpkeepStepped> {
        self.step_upkeep(Call::StepRepair(internal::StepRepair { now: unix_time() }))
    }

    /// Does whatever work waits beside a step of upkeep.
    pub(crate) fn help_upkeep(&self) -> Result<()> {
        Ok(self.call(Call::HelpUpkeep(internal::HelpUpkeep {})).map(drop)?)
    }

    fn step_upkeep(&self, call: Call) -> Result<UpkeepStepped> {
        let _reserve = self.unlock_disk_reserve();
        match self.call_reopening(call)? {
            Reply::UpkeepStepped(step) => {
                self.audit.write(&step.events);
                Ok(step)
            }
            _ => Err(ErrorCode::Internal),
        }
    }

    fn call(&self, request: Call) -> Result<Reply, Failure> {
        self.calls.fetch_add(1, Ordering::Relaxed);
        call(&*self.backend, request)
    }

    /// Opens the core again and retries if the enclave was lost. A session dies with its enclave,
    /// so this is only for calls that belong to none.
    fn call_reopening(&self, request: Call) -> Result<Reply, Failure> {
        match self.call(request.clone()) {
            Err(Failure { code: ErrorCode::Restarted, .. }) => {
                tracing::warn!("the trusted core was restarted; opening the store again");
                self.refresh_view(self.open.clone())?;
                self.call(request)
            }
            reply => reply,
        }
    }

    fn refresh_view(&self, request: Call) -> Result<()> {
        let _refreshing = self.refreshing.lock().unwrap_or_else(PoisonError::into_inner);
        let view = read_view(&*self.backend, request, &self.role, Some(&self.view.borrow()))?;
        self.view.send_replace(view);
        Ok(())
    }
}

fn read_view(
    backend: &dyn Backend,
    request: Call,
    role: &TlsRole,
    earlier: Option<&HostView>,
) -> Result<HostView> {
    match call(backend, request)? {
        Reply::HostView(message) => {
            HostView::new(&message, role, earlier).map_err(|_| ErrorCode::Internal)
        }
        _ => Err(ErrorCode::Internal),
    }
}

fn call(backend: &dyn Backend, call: Call) -> Result<Reply, Failure> {
    let reply = backend.call_vectored(call.into()).map_err(|error| {
        tracing::error!(message = &error as &dyn std::error::Error);
        if matches!(error, CallError::Lost | CallError::Restart(_)) {
            ErrorCode::Restarted
        } else {
            ErrorCode::Internal
        }
    })?;
    match internal::CoreReply::decode(reply).ok().and_then(|reply| reply.reply) {
        Some(Reply::Failure(failure)) => Err(failure.into()),
        reply => reply.ok_or(ErrorCode::Internal.into()),
    }
}
