//! Requests with one answer each: forgets, jobs, volumes, totals, the policy and the keys.

use alloc::{vec, vec::Vec};

use sealstore_authority::{Context, encryption};
use sealstore_proto::{
    internal::{Action, AuditEvent},
    v1::{self, Right, reply, request},
};

use super::{Caller, Work, forget};
use crate::{
    ErrorCode, Result, access::Policy, custody::Draft, events, jobs, log::Change, require, volumes,
};

#[derive(Default)]
pub(super) struct Manage {
    request: Option<request::Kind>,
    is_busy: bool,
    draft: Option<Draft>,
}

impl Work for Manage {
    type Job = (request::Kind, Option<Draft>);
    type Done = (reply::Kind, Option<Draft>);

    fn admit(caller: &Caller<'_>) -> Result<()> {
        match caller.access() {
            Err(ErrorCode::Locked) => caller.instance.custody.require_owner(caller.key()),
            access => access.map(drop),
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
        Some((self.request.take()?, self.draft.take()))
    }

    fn run((request, draft): Self::Job, caller: &Caller<'_>) -> Result<Self::Done> {
        let custody = &caller.instance.custody;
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
                custody.require_owner(caller.key())?;
                return Ok((
                    reply::Kind::Policy(custody.store()?.log.policy().signed.clone()),
                    None,
                ));
            }
            request::Kind::ProposeHeader(proposal) => {
                let draft = custody.draft(caller.key(), proposal)?;
                return Ok((reply::Kind::Header(draft.encoded()), Some(draft)));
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
            request::Kind::RetireJob(job) => jobs::retire(caller, &job.name)?,
            request::Kind::SetPolicy(signed) => set_policy(caller, signed)?,
            request::Kind::AdoptHeader(signed) => {
                adopt_header(caller, draft.ok_or(ErrorCode::BadRequest)?, &signed)?
            }
            request::Kind::Unlock(unlock) => {
                custody.unlock(caller.key(), &unlock.keyring)?;
                caller.record([events::event(Action::Recover)]);
                caller.check_witnesses()?;
            }
            _ => return Err(ErrorCode::BadRequest),
        }
        Ok((reply::Kind::Accepted(v1::Accepted {}), None))
    }

    fn finish(&mut self, (reply, draft): Self::Done) -> Vec<reply::Kind> {
        (self.draft, self.is_busy) = (draft, false);
        vec![reply]
    }
}

fn pass(caller: &Caller<'_>) -> Result<v1::Pass> {
    let (store, access) = caller.access()?;
    let tenant = access.tenant_with(&[Right::Write])?.id;
    let terms = store.keys().terms.clone().ok_or(ErrorCode::BadRequest)?;
    Ok(terms.pass(tenant, caller.key(), caller.now))
}

fn adopt_header(caller: &Caller<'_>, draft: Draft, signed: &v1::Signed) -> Result<()> {
    let custody = &caller.instance.custody;
    let before = custody.store().map(|store| store.keys());
    custody.adopt(caller.key(), draft, signed)?;
    let after = custody.store()?.keys();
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
    let custody = &caller.instance.custody;
    custody.require_owner(caller.key())?;
    let (store, policy) = (custody.store()?, Policy::parse(signed)?);
    let writer = store.writer();
    let header = &store.keys().header;
    header
        .owners()
        .check_signed(Context::Policy, &policy.signed)
        .map_err(|_| ErrorCode::MissingRight)?;
    require(policy.body.store == header.store().as_bytes().as_slice(), ErrorCode::BadRequest)?;
    let fits = !store.is_client_encrypted || encryption::check_privacy(&policy.privacy).is_ok();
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
