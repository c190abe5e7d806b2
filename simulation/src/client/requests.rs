//! What tenants and upkeep ask of the core, each in a session of its own.

use std::rc::Rc;

use bytes::Bytes;
use sealstore_proto::{
    internal::Rpc,
    v1::{self, ErrorCode, Snapshot, UpkeepReport, UpkeepStage, reply, request, upkeep::Task},
};

use super::{identity::Identity, session::Session};
use crate::{
    site::{
        daemon::Daemon,
        outcome::{Outcome, Stop, count_completed},
    },
    world::{
        tally::Work,
        tasks::{ensure, fail},
        trace::note,
    },
};

/// An identity at a daemon.
#[derive(Clone)]
pub(crate) struct Client<'a> {
    pub(crate) daemon: Rc<Daemon>,
    pub(crate) identity: &'a Identity,
}

impl<'a> Client<'a> {
    pub(crate) fn open(&self, rpc: Rpc) -> Outcome<Session<'a>> {
        Session::open(&self.daemon, self.identity, rpc)
    }

    pub(crate) fn manage(&self, request: request::Kind) -> Outcome<reply::Kind> {
        self.open(Rpc::Manage)?.call(request)
    }

    /// Like the real client, it begins again once if `gc` rewrites the list meanwhile.
    pub(crate) fn snapshots(&self) -> Outcome<Vec<Snapshot>> {
        match self.list_once() {
            Err(Stop::Refused(ErrorCode::Conflict)) => self.list_once(),
            listed => listed,
        }
    }

    fn list_once(&self) -> Outcome<Vec<Snapshot>> {
        let (mut session, mut all) = (self.open(Rpc::List)?, Vec::new());
        session.send(request::Kind::ListSnapshots(v1::ListSnapshots::default()));
        loop {
            let reply::Kind::Snapshots(page) = session.receive()? else { fail!("no listing") };
            all.extend(page.snapshots);
            if page.last {
                return Ok(all);
            }
        }
    }

    pub(crate) fn volumes(&self) -> Outcome<Vec<Snapshot>> {
        match self.manage(request::Kind::ListVolumes(v1::ListVolumes {}))? {
            reply::Kind::Snapshots(page) => Ok(page.snapshots),
            other => fail!("ListVolumes was answered by {other:?}"),
        }
    }

    /// Appends all of a snapshot or a volume to `content`, which keeps what came before a failure.
    pub(crate) fn download(&self, id: &[u8], content: &mut Vec<u8>) -> Outcome<Snapshot> {
        let mut session = self.open(Rpc::Download)?;
        let snapshot = id.iter().map(|byte| format!("{byte:02x}")).collect();
        let select =
            v1::Select { snapshot, by_id: true, takes_repeats: true, ..Default::default() };
        let selected = snapshot_in(session.call(request::Kind::Select(select))?);
        let ranges = vec![v1::Range { offset: 0, length: selected.length }];
        session.send(request::Kind::Read(v1::Read { ranges, min_version: 0 }));
        while (content.len() as u64) < selected.length {
            let reply::Kind::Content(piece) = session.receive()? else { fail!("no content") };
            let mut passed = 0;
            for v1::Repeat { offset, length, pattern } in piece.repeats {
                content.extend_from_slice(&piece.content[passed..offset as usize]);
                let pattern = if pattern.is_empty() { &[0] } else { &pattern[..] };
                content.extend(pattern.iter().cycle().take(length as usize));
                passed = offset as usize;
            }
            content.extend_from_slice(&piece.content[passed..]);
        }
        Ok(selected)
    }

    pub(crate) fn set_forgotten(&self, id: &Bytes, is_forgotten: bool) -> Outcome<()> {
        let forget = v1::Forget { snapshots: vec![id.clone()], ..Default::default() };
        let kind = if is_forgotten { request::Kind::Forget } else { request::Kind::Unforget };
        self.manage(kind(forget)).map(drop)
    }

    /// Runs upkeep to its end, and returns the last report.
    pub(crate) fn upkeep(&self, task: Task) -> Outcome<UpkeepReport> {
        self.run_upkeep(v1::Upkeep { task: Some(task), ..Default::default() })
    }

    /// Like [`Client::upkeep`], for any request.
    pub(crate) fn run_upkeep(&self, upkeep: v1::Upkeep) -> Outcome<UpkeepReport> {
        let mut session = self.open(Rpc::Maintain)?;
        session.send(request::Kind::Upkeep(upkeep));
        loop {
            match session.receive()? {
                reply::Kind::Report(report) if report.stage() == UpkeepStage::Finished => {
                    ensure!(!report.ledger_was_wrong, "a full pass finds the ledger wrong");
                    let counts = matches!(upkeep.task, Some(Task::Collect(_) | Task::Optimize(_)));
                    if counts && !report.was_full_pass {
                        count_completed(Work::UsualPass);
                    }
                    return Ok(report);
                }
                reply::Kind::DamagedObject(object) => {
                    note!("upkeep finds {} {:?}", object.name, object.state());
                }
                _ => {}
            }
        }
    }
}

pub(crate) fn snapshot_in(reply: reply::Kind) -> Snapshot {
    match reply {
        reply::Kind::Snapshot(snapshot) => snapshot,
        other => fail!("a snapshot was due, and not {other:?}"),
    }
}
