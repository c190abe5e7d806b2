//! Requests with one answer each: forgets, jobs, volumes, totals, the policy and the keys.

use alloc::{vec, vec::Vec};

use sealstore_authority::{Context, encryption};
use sealstore_format::{ErrorCode, Result, require};
use sealstore_keys::ProposedHeader;
use sealstore_log::{Change, Policy};
use sealstore_proto::{
    internal::{Action, AuditEvent},
    v1::{self, Right, reply, request},
};

use super::{caller::Caller, forget, volumes, work::Work};
use crate::events;

#[derive(Default)]
pub(crate) struct Manage {
    request: Option<request::Kind>,
    is_busy: bool,
    proposed: Option<ProposedHeader>,
}

impl Work for Manage {
    type Job = (request::Kind, Option<ProposedHeader>);
    type Done = (reply::Kind, Option<ProposedHeader>);

    fn admit(caller: &Caller<'_>) -> Result<Self> {
        match caller.access() {
            Err(ErrorCode::Locked) => {
                caller.instance.key_manager.require_owner(caller.key()).map(|()| Self::default())
            }
            access => access.map(|_| Self::default()),
        }
    }

    fn has_room(&self) -> bool {
        !self.is_busy
    }

    fn accept(&mut self, request: request::Kind) -> Result<()> {
        (self.request, self.is_busy) = (Some(request), true);
        Ok(())
    }

    fn runnable(&self) -> usize {
        self.request.is_some().into()
    }

    fn take_job(&mut self) -> Option<Self::Job> {
        Some((self.request.take()?, self.proposed.take()))
    }

    fn run((request, proposed): Self::Job, caller: &Caller<'_>) -> Result<Self::Done> {
        let key_manager = &caller.instance.key_manager;
        match request {
            request::Kind::GetStats(_) => {
                let (store, access) = caller.access()?;
                return Ok((reply::Kind::Stats(store.stats(&access)?), None));
            }
            request::Kind::GetStatus(request) => {
                let ((store, access), runs) =
                    (caller.access()?, caller.instance.upkeep.last_runs());
                let status = store.status(&access, request, runs, caller.now)?;
                return Ok((reply::Kind::Status(status), None));
            }
            request::Kind::GetPolicy(_) => {
                key_manager.require_owner(caller.key())?;
                return Ok((
                    reply::Kind::Policy(key_manager.store()?.log.policy().signed.clone()),
                    None,
                ));
            }
            request::Kind::ProposeHeader(proposal) => {
                let proposed = key_manager.propose(caller.key(), proposal)?;
                return Ok((reply::Kind::Header(proposed.encoded()), Some(proposed)));
            }
            request::Kind::GetPass(_) => return Ok((reply::Kind::Pass(pass(caller)?), None)),
            request::Kind::ListVolumes(_) => {
                return Ok((reply::Kind::Snapshots(volumes::list(caller)?), None));
            }
            request::Kind::ClaimVolume(claim) => {
                return Ok((reply::Kind::Snapshot(volumes::claim(caller, claim)?), None));
            }
            request::Kind::MapVolume(map) => {
                return Ok((reply::Kind::VolumeMap(volumes::map(caller, map)?), None));
            }
            request::Kind::DeleteVolume(delete) => volumes::delete(caller, delete)?,
            request::Kind::Forget(forget) => forget::set_forgotten(caller, forget, true)?,
            request::Kind::Unforget(forget) => forget::set_forgotten(caller, forget, false)?,
            request::Kind::RetireJob(job) => forget::retire(caller, &job.name)?,
            request::Kind::SetPolicy(signed) => set_policy(caller, signed)?,
            request::Kind::AdoptHeader(signed) => {
                adopt_header(caller, proposed.ok_or(ErrorCode::BadRequest)?, &signed)?
            }
            request::Kind::Unlock(unlock) => {
                key_manager.unlock(caller.key(), &unlock.keyring)?;
                caller.record([events::event(Action::Recover)]);
                caller.check_witnesses()?;
            }
            _ => return Err(ErrorCode::BadRequest),
        }
        Ok((reply::Kind::Accepted(v1::Accepted {}), None))
    }

    fn finish(&mut self, (reply, proposed): Self::Done) -> Vec<reply::Kind> {
        (self.proposed, self.is_busy) = (proposed, false);
        vec![reply]
    }
}

fn pass(caller: &Caller<'_>) -> Result<v1::Pass> {
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Write])?.id;
    let terms = store.log.keys().service_secrets.clone().ok_or(ErrorCode::BadRequest)?;
    Ok(terms.pass(tenant, caller.key(), caller.now))
}

fn adopt_header(caller: &Caller<'_>, proposed: ProposedHeader, signed: &v1::Signed) -> Result<()> {
    let key_manager = &caller.instance.key_manager;
    let before = key_manager.store().map(|store| store.log.keys());
    key_manager.adopt(caller.key(), proposed, signed)?;
    let after = key_manager.store()?.log.keys();
    let details = before.map(|it| events::header_changes(it.header.body(), after.header.body()));
    caller.record([AuditEvent {
        by_owner: true,
        version: after.header.body().serial,
        details: details.unwrap_or_default(),
        ..events::event(Action::SetKeys)
    }]);
    Ok(())
}

fn set_policy(caller: &Caller<'_>, signed: v1::Signed) -> Result<()> {
    let key_manager = &caller.instance.key_manager;
    key_manager.require_owner(caller.key())?;
    let (store, policy) = (key_manager.store()?, Policy::parse(signed)?);
    let writer = store.log.writer();
    let header = &store.log.keys().header;
    header
        .owners()
        .check_signed(Context::Policy, &policy.signed)
        .map_err(|_| ErrorCode::MissingRight)?;
    require(policy.body.store == header.store().as_bytes().as_slice(), ErrorCode::BadRequest)?;
    let fits =
        !store.log.is_client_encrypted() || encryption::check_privacy(&policy.privacy).is_ok();
    // A client that does not know credentials would drop them, and stop every backup.
    let lacks_credential = |it: &v1::Identity| !it.tenant.is_empty() && it.credential.is_none();
    let has_credentials = !header.client_encryption().is_some_and(encryption::needs_credentials)
        || !policy.body.identities.iter().any(lacks_credential);
    require(fits && has_credentials, ErrorCode::BadRequest)?;
    policy.check_follows(&store.log.policy())?;
    let events = events::policy_events(&store.log.policy(), &policy, header.is_shielded());
    writer.append(Change { policy: Some(policy.signed), ..Default::default() })?;
    caller.record(events);
    Ok(())
}
