//! What a serving daemon does unasked. It rests less than the real one, so that short rounds see it.

use std::{
    rc::Rc,
    time::{Duration, SystemTime},
};

use sealstore_containers::{Error, ScrubStep, Store, Wanted};
use sealstore_proto::{
    internal::{Follow, HelpUpkeep, StepRepair, StepUpkeep, core_reply::Reply, core_request::Call},
    v1::{Upkeep, upkeep::Task},
};

use super::{
    daemon::Daemon,
    outcome::{self, Outcome, judge},
};
use crate::world::{
    clock, dice, faults,
    tally::{Fault, Work},
    tasks::{self, ensure, fail},
};

const LONGEST_REST: Duration = Duration::from_secs(10);

/// Starts the daemon's loops, which end with it.
pub(super) fn start(daemon: &Rc<Daemon>, is_bucket: bool) {
    let own = daemon.clone();
    tasks::spawn("self-repair", move || keep_mending(&own).unwrap_or_default());
    let own = daemon.clone();
    tasks::spawn("upkeep's helper", move || keep_helping(&own));
    let own = daemon.clone();
    tasks::spawn("chores", move || keep_tending(&own, is_bucket).unwrap_or_default());
}

/// Runs upkeep as the daemon's schedule does.
pub(crate) fn run_scheduled(daemon: &Daemon, task: Task) -> Outcome<()> {
    let mut start = Some(Upkeep { task: Some(task), ..Default::default() });
    run_steps(daemon, || Call::StepUpkeep(StepUpkeep { start: start.take(), now: clock::now() }))
}

fn keep_mending(daemon: &Rc<Daemon>) -> Outcome<()> {
    let mut rest = Duration::ZERO;
    loop {
        sleep(daemon, rest + Duration::from_millis(dice::range(20..1000)));
        let wanted = on_store(daemon, "watch", Store::watch)?;
        if wanted.is_none_or(|wanted| wanted == Wanted::Nothing) {
            rest = Duration::ZERO;
            continue;
        }
        judge(
            Work::SelfRepair,
            run_steps(daemon, || Call::StepRepair(StepRepair { now: clock::now() })),
        );
        rest = (2 * rest + Duration::from_millis(100)).min(LONGEST_REST);
    }
}

fn keep_helping(daemon: &Rc<Daemon>) {
    while daemon.process.is_alive() {
        sleep(daemon, Duration::from_millis(dice::range(5..300)));
        _ = daemon.call(Call::HelpUpkeep(HelpUpkeep {}));
    }
}

fn keep_tending(daemon: &Rc<Daemon>, is_bucket: bool) -> Outcome<()> {
    loop {
        sleep(daemon, Duration::from_millis(dice::range(10..500)));
        if daemon.on_store(Store::is_fenced)? {
            daemon.process.end();
        }
        match dice::range(0..if is_bucket { 4 } else { 2 }) {
            0 => _ = on_store(daemon, "stripes", Store::tend_stripes)?,
            1 => {
                let now = SystemTime::UNIX_EPOCH + clock::wall();
                if let Some(ScrubStep::Verified { .. }) =
                    on_store(daemon, "scrub", |store| store.scrub(now))?
                {
                    outcome::count_completed(Work::Scrub);
                }
            }
            2 => _ = on_store(daemon, "catalog copy", Store::tend_catalog_copy)?,
            _ => _ = daemon.call(Call::Follow(Follow {})),
        }
    }
}

fn run_steps(daemon: &Daemon, mut next: impl FnMut() -> Call) -> Outcome<()> {
    let _last_room = daemon.last_room();
    loop {
        match daemon.call(next())? {
            Reply::UpkeepStepped(stepped) if stepped.ledger_was_wrong => {
                fail!("a full pass finds the ledger wrong")
            }
            Reply::UpkeepStepped(stepped) if stepped.is_finished => return Ok(()),
            Reply::UpkeepStepped(_) => tasks::pause(),
            _ => fail!("a step of upkeep gave no report"),
        }
    }
}

fn on_store<T>(
    daemon: &Daemon,
    chore: &str,
    call: impl FnOnce(&Store) -> Result<T, Error>,
) -> Outcome<Option<T>> {
    let result = daemon.on_store(call)?;
    if let Err(error) = &result {
        let is_explained = outcome::has_storage_failed()
            || outcome::has_lost_data()
            || faults::has_struck(&[Fault::FullDisk]);
        ensure!(is_explained, "{chore} failed, which no fault explains: {error}");
    }
    Ok(result.ok())
}

fn sleep(daemon: &Rc<Daemon>, span: Duration) {
    let process = daemon.process.clone();
    tasks::sleep_unless(span, move || !process.is_alive());
}
