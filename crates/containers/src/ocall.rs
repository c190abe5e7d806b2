//! Answers the trusted core's OCalls: encoded requests in, encoded replies out.
//!
//! `ocall.proto` defines the calls. [`OcallServer`] only decodes each and hands it to the part of
//! the store that it concerns.

mod count_file;
mod counts;
mod indexes;
mod ledger;
mod newest_entry;
mod objects;
mod scratch;
mod wire;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use prost::Message;
use sealstore_proto::{
    Rope,
    internal::{self as proto, HostFailure, host_reply::Reply, host_request::Call},
};

pub(crate) use self::{
    counts::CountCalls, indexes::IndexCalls, ledger::LedgerFiles, objects::ObjectCalls,
    scratch::Scratch,
};
use crate::{Error, access::Access, damage::DamageTracker, free_space::FreeSpace, lease::Lease};

/// How long the core waits when it asks for a pause.
const PAUSE: Duration = Duration::from_micros(200);

pub(crate) struct OcallServer {
    pub(crate) access: Arc<Access>,
    pub(crate) objects: ObjectCalls,
    pub(crate) indexes: IndexCalls,
    pub(crate) counts: CountCalls,
    pub(crate) scratch: Scratch,
    pub(crate) ledger: LedgerFiles,
    pub(crate) damage: Arc<DamageTracker>,
    pub(crate) free_space: Arc<FreeSpace>,
    pub(crate) lease: Option<Arc<Lease>>,
}

impl OcallServer {
    pub(crate) fn serve(&self, request: Rope) -> Rope {
        let reply = match catch_unwind(AssertUnwindSafe(|| self.answer(request))) {
            Ok(Ok(reply)) => reply,
            Ok(Err(error)) => Reply::Failure(report(&error).into()),
            Err(_) => Reply::Failure(HostFailure::Io.into()),
        };
        reply.into()
    }

    fn answer(&self, request: Rope) -> Result<Reply, Error> {
        if self.access.is_closed() {
            return Err(Error::closed());
        }
        let call = proto::HostRequest::decode(request).ok().and_then(|request| request.call);
        let done = |()| Reply::Done(proto::Done {});
        let records = |records| Reply::Records(proto::CatalogRecords { records });
        Ok(match call.ok_or(Error::BadRequest("not a known call"))? {
            Call::Create(call) => done(self.objects.create(&call)?),
            Call::Read(call) => Reply::Parts(self.objects.read(&call)?),
            Call::ReadTables(call) => Reply::Parts(self.objects.read_tables(&call)?),
            Call::List(call) => Reply::Ids(self.objects.list(&call)?),
            Call::Remove(call) => done(self.objects.remove(&call)?),
            Call::Inspect(call) => Reply::Inspection(self.objects.inspect(&call)?),
            Call::Prefetch(call) => done(self.objects.prefetch(&call)?),
            Call::ForgetFrames(_) => {
                self.objects.forget_frames();
                done(())
            }

            Call::GetCursors(_) => Reply::Cursors(self.indexes.cursors()?),
            Call::FindTags(call) => Reply::Hits(self.indexes.find_tags(&call)?),
            Call::UpdateIndex(call) => done(self.indexes.update_tags(&call)?),
            Call::ReadDirectory(call) => Reply::Directory(self.indexes.read_directory(&call)?),
            Call::ListSegments(call) => Reply::Ids(self.indexes.list_segments(&call)?),
            Call::ReadCatalog(call) => records(self.indexes.read_catalog(&call)?),
            Call::UpdateCatalog(call) => done(self.indexes.update_catalog(call)?),
            Call::InspectCaches(call) => {
                let health = wire::health(self.indexes.inspect(call.mends)?).into();
                Reply::Inspection(proto::Inspection { health, ..Default::default() })
            }

            Call::WriteScratch(call) => done(self.scratch.write(call.slot, &call.page)?),
            Call::ReadScratch(call) => records(vec![self.scratch.read(call.slot)?.into()]),
            Call::ReadLedger(call) => records(vec![self.ledger.read(&call)?.into()]),
            Call::WriteLedger(call) => done(self.ledger.write(&call)?),
            Call::SaveLedger(call) => done(self.ledger.save(&call)?),
            Call::ReadCounts(call) => records(self.counts.read(&call)?),
            Call::WriteCounts(call) => done(self.counts.write(&call)?),

            Call::NoteSuspects(call) => done(self.damage.note_suspects(&call)?),
            Call::DismissSuspects(call) => done(self.damage.dismiss_suspects(&call)?),
            Call::FindSuspects(call) => Reply::Suspects(self.damage.find_suspects(call)?),

            Call::CheckRoom(_) => done(self.free_space.check()?),
            Call::Tidy(call) => {
                self.scratch.clear();
                self.ledger.close();
                if !call.changes_nothing {
                    self.free_space.fit_ballast();
                    self.indexes.tidy()?;
                }
                done(())
            }
            Call::Halt(_) => {
                if let Some(lease) = &self.lease {
                    lease.give_up();
                }
                done(())
            }
            Call::Pause(_) => {
                self.access.environment.sleep(PAUSE);
                done(())
            }
            Call::KeepSealed(_) | Call::ReadSealed(_) => {
                return Err(Error::BadRequest("only a key server does that"));
            }
        })
    }
}

/// The code for an error. The core is told nothing else, so an unexpected error is logged here.
fn report(error: &Error) -> HostFailure {
    let failure = match error {
        Error::NotFound => return HostFailure::NotFound,
        Error::AlreadyExists => return HostFailure::AlreadyExists,
        // Damage is logged where it is found, with the name of what is damaged.
        Error::Damaged(_) => return HostFailure::Damaged,
        Error::DiskFull(_) => HostFailure::DiskFull,
        Error::BadRequest(_) => HostFailure::BadRequest,
        Error::NewerFormat => HostFailure::NewerFormat,
        Error::Io(_) | Error::Fenced => HostFailure::Io,
    };
    tracing::error!(error = error as &dyn std::error::Error, "a storage call failed");
    failure
}
