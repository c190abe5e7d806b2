//! An upload as a session. `sealstore-upload` does the work.

use alloc::vec::Vec;

use sealstore_format::{ErrorCode, ObjectId, Result, require};
use sealstore_log::Permissions;
use sealstore_proto::{
    internal::AuditEvent,
    limits,
    v1::{Right, reply, request},
};
use sealstore_upload::{Encryption, Pipeline, UploadDone, UploadJob, UploadKind, Uploader};

use super::{caller::Caller, work::Work};

#[derive(Default)]
pub(crate) struct Upload {
    encryption: Encryption,
    /// Absent until the first request has said what kind of upload this is.
    pipeline: Option<Pipeline>,
}

impl Work for Upload {
    type Job = UploadJob;
    type Done = UploadDone;
    const MAX_REQUEST_BYTES: usize = limits::MAX_UPLOAD_REQUEST_BYTES;

    fn admit(caller: &Caller<'_>) -> Result<Self> {
        let (store, access) = caller.access()?;
        access.tenant_with(&[Right::Write])?;
        require(!store.log.is_read_only(), ErrorCode::ReadOnly)?;
        // After a crash, nothing that a log with a gap has taken would open without its owner.
        require(!store.log.look_for_damage(true).records, store.log.failure())?;
        let encryption = match store.log.is_client_encrypted() {
            true => Encryption::ByClient { id_seed: caller.id_seed() },
            false => Encryption::ByCore,
        };
        Ok(Self { encryption, pipeline: None })
    }

    fn has_room(&self) -> bool {
        self.pipeline.as_ref().is_none_or(Pipeline::has_room)
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        let new = || Pipeline::new(UploadKind::new(&request, self.encryption));
        self.pipeline.get_or_insert_with(new).accept(request)
    }

    fn runnable(&self) -> usize {
        self.pipeline.as_ref().map_or(0, Pipeline::runnable)
    }

    fn take_job(&mut self) -> Option<UploadJob> {
        self.pipeline.as_mut()?.take_job()
    }

    fn run(job: UploadJob, caller: &Caller<'_>) -> Result<UploadDone> {
        job.run(&caller.instance.key_manager.store()?.uploads, caller)
    }

    fn finish(&mut self, done: UploadDone) -> Vec<reply::Kind> {
        Vec::from_iter(self.pipeline.as_mut().and_then(|pipeline| pipeline.finish(done)))
    }

    fn holds_memory(&self) -> bool {
        self.pipeline.as_ref().is_some_and(Pipeline::holds_memory)
    }

    fn park(&mut self) {
        self.pipeline.iter_mut().for_each(Pipeline::park);
    }

    fn kept_bytes(&self) -> usize {
        self.pipeline.as_ref().map_or(0, Pipeline::kept_bytes)
    }

    fn into_garbage(self) -> Vec<ObjectId> {
        self.pipeline.map(Pipeline::into_garbage).unwrap_or_default()
    }
}

impl Uploader for Caller<'_> {
    fn access(&self) -> Result<Permissions> {
        Ok(Caller::access(self)?.1)
    }

    fn now(&self) -> i64 {
        self.now
    }

    fn record(&self, event: AuditEvent) {
        Caller::record(self, [event]);
    }
}
