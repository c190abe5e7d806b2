//! The `replicate` command.

use std::{
    env,
    num::NonZeroUsize,
    path::PathBuf,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use clap::{Args, builder::TypedValueParser, value_parser};
use sealstore_containers::{Error, Location};
use sealstore_replication::{Copied, Replica, ReplicaError, RestorePoint};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::{
    context::CommandContext,
    exit::{CommandOutcome, usage},
    missing_store::{self, KeylessPlaces},
    options::values::{self, Rate, TimeSpan},
    output::{
        count, headed_table, json::time, local_time, logging, progress::ProgressDisplay, size,
    },
};

#[derive(Debug, Args)]
pub(crate) struct ReplicateArgs {
    /// Where the copy is: a folder, or s3://BUCKET/PREFIX [env: if any TARGET_AWS_* is set, those
    /// replace the AWS_* variables for it]
    target: PathBuf,
    /// Delete what the copy has not needed for this long, such as 30d; by default nothing is
    #[arg(long, value_name = "SPAN")]
    delete_after: Option<TimeSpan>,
    /// Also read all of the copy, and write again what is missing or damaged there
    #[arg(long)]
    verify: bool,
    /// How many objects to have in flight, from 1 to 64; each takes about 15 MiB
    #[arg(long, value_name = "N", default_value_t = Replica::DEFAULT_JOBS, value_parser = jobs())]
    jobs: NonZeroUsize,
    /// Make a new copy even where this machine has used a store or a copy that is gone
    #[arg(long, conflicts_with_all = ["list", "rewind"])]
    init: bool,
    /// Copy nothing, and list the copy's restore points
    #[arg(long, conflicts_with_all = ["delete_after", "verify", "jobs"])]
    list: bool,
    /// Copy nothing, and make the copy show its last restore point before this time
    #[arg(long, value_name = "TIME", value_parser = values::time)]
    #[arg(conflicts_with_all = ["delete_after", "verify", "list"])]
    rewind: Option<SystemTime>,
    /// With --rewind: delete the later restore points, so that the copy can be updated or served
    #[arg(long, requires = "rewind")]
    discard_later: bool,
}

fn jobs() -> impl TypedValueParser<Value = NonZeroUsize> {
    value_parser!(u8).range(1..=64).try_map(|jobs| NonZeroUsize::try_from(usize::from(jobs)))
}

impl ReplicateArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let target = with_own_variables(Location::from_path(&self.target).map_err(usage)?);
        let known = KeylessPlaces::of(&context.options);
        if self.list {
            return list(context, known, target).await.map(|()| CommandOutcome::Done);
        }
        if let Some(time) = self.rewind {
            return self.rewind(context, known, target, time).await.map(|()| CommandOutcome::Done);
        }
        let source = context.options.store().cloned();
        let source = source.ok_or_else(|| usage("say what to copy, with --store DIR"))?;
        let progress = ProgressDisplay::start("copying", None);
        let (count, pace) =
            (progress.counter(), context.options.limit_upload.map(UploadLimiter::new));
        let advance = move |bytes| {
            count(bytes);
            if let Some(pace) = &pace {
                pace.sleep_after(bytes);
            }
        };
        let (copied, deleted) =
            spawn_blocking(move || self.update(&known, &source, &target, &advance)).await??;
        drop(progress);
        report(context, &copied, deleted)
    }

    fn update(
        &self,
        known: &KeylessPlaces,
        source: &Location,
        target: &Location,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<(Copied, u64)> {
        if source.contains(target) || target.contains(source) {
            return Err(usage("the copy must be apart from the store; choose another target"));
        }
        // The source is opened first, so that a mistyped one leaves no new target behind.
        let source = known.open(source)?;
        if !self.init && known.has(target) && !target.has_store()? {
            return Err(missing_store::vanished(target, "add --init"));
        }
        let replica = Replica::open(target)?.jobs(self.jobs);
        let update = || match self.verify {
            true => replica.verify_and_update(source.clone(), progress),
            false => replica.update(source.clone(), progress),
        };
        let horizon = || self.delete_after.and_then(|span| SystemTime::now().checked_sub(span.0));
        let delete = || horizon().map_or(Ok(0), |time| replica.delete_replaced(time));
        let (copied, deleted) = match update() {
            // The deletions that are due may free enough room on a full target, so they still run.
            Err(full @ ReplicaError::Target(Error::DiskFull(_))) => match delete()? {
                0 => return Err(full.into()),
                deleted => (update()?, deleted),
            },
            copied => (copied?, 0),
        };
        known.add(target);
        Ok((copied, deleted + delete()?))
    }

    async fn rewind(
        self,
        context: &CommandContext,
        known: KeylessPlaces,
        target: Location,
        time: SystemTime,
    ) -> Result<()> {
        let rewind = move || {
            // This checks that the copy exists, because opening it as a replica would create it.
            known.open(&target)?;
            let replica = Replica::open(&target)?.jobs(self.jobs);
            let point = replica.rewind(time)?;
            self.discard_later.then(|| replica.discard_later()).transpose()?;
            anyhow::Ok((point, replica.points()?.last() != Some(&point)))
        };
        let (point, has_later) = spawn_blocking(rewind).await??;
        let text = format!("the copy shows its restore point of {}", local_time(point.time()));
        context.print.result(point_json(&point, true), text)?;
        if has_later {
            logging::note(
                "It can only be read until it goes forward again, or you add --discard-later.",
            );
        }
        Ok(())
    }
}

/// Keeps a run to `--limit-upload` on average. Each object still goes at full speed.
struct UploadLimiter {
    rate: Rate,
    /// The time at which the bytes so far would have been sent, at exactly that rate.
    due: Mutex<Instant>,
}

impl UploadLimiter {
    fn new(rate: Rate) -> Self {
        Self { rate, due: Mutex::new(Instant::now()) }
    }

    fn sleep_after(&self, bytes: u64) {
        // The lock is held during the sleep, so that the other jobs wait too.
        let mut due = self.due.lock().unwrap_or_else(PoisonError::into_inner);
        let cost = Duration::from_secs_f64(bytes as f64 / self.rate.0.get() as f64);
        let now = Instant::now();
        *due = now.max(*due + cost);
        thread::sleep(*due - now);
    }
}

/// Applies the `TARGET_AWS_*` variables, which let the copy be on another server or under other
/// credentials than the store.
fn with_own_variables(target: Location) -> Location {
    let own = env::vars_os().filter_map(|(name, value)| {
        let name = name.to_str()?.strip_prefix("TARGET_").filter(|it| it.starts_with("AWS_"))?;
        Some((name.to_owned(), value.into_string().ok().filter(|it| !it.is_empty())?))
    });
    match (target, own.collect::<Vec<_>>()) {
        (Location::Bucket(bucket), own) if !own.is_empty() => {
            Location::Bucket(bucket.with_variables(own))
        }
        (target, _) => target,
    }
}

fn report(context: &CommandContext, copied: &Copied, deleted: u64) -> Result<CommandOutcome> {
    let damaged: Vec<_> =
        copied.damaged_containers.iter().map(|id| format!("{:032x}", id.0)).collect();
    for id in &damaged {
        logging::warning(format!(
            "the source has lost data in container {id}, and so has the copy"
        ));
    }
    let mut text = format!("copied {} ({})", count(copied.objects, "object"), size(copied.bytes));
    for (number, done) in [(copied.mended_objects, "mended"), (deleted, "deleted")] {
        text.extend((number > 0).then(|| format!(", {done} {number}")));
    }
    let object = json!({
        "copied_objects": copied.objects,
        "copied_bytes": copied.bytes,
        "mended_objects": copied.mended_objects,
        "deleted_objects": deleted,
        "damaged_containers": damaged,
        "point": point_json(&copied.point, true),
    });
    let entry = copied.point.log_entry();
    context.print.result(object, format!("{text}; the copy is at log entry {entry}"))?;
    Ok(if damaged.is_empty() { CommandOutcome::Done } else { CommandOutcome::Partial })
}

async fn list(context: &CommandContext, known: KeylessPlaces, target: Location) -> Result<()> {
    let read = move || {
        let replica = Replica::new(known.open(&target)?);
        anyhow::Ok((replica.point()?, replica.points()?))
    };
    let (shown, points) = spawn_blocking(read).await??;
    if points.is_empty() {
        logging::note("It has no restore points: no run has ended, or it is in use as a store.");
    }
    let is_shown = |point: &RestorePoint| Some(*point) == shown;
    let row = |point: &RestorePoint| {
        let mark = if is_shown(point) { "shown" } else { "" };
        [local_time(point.time()), point.log_entry().to_string(), mark.into()]
    };
    let all = points.iter().map(|point| point_json(point, is_shown(point))).collect();
    context.print.result(all, headed_table(["TIME", "LOG ENTRY", ""], points.iter().map(row)))
}

fn point_json(point: &RestorePoint, is_shown: bool) -> Value {
    json!({ "time": time(point.time()), "log_entry": point.log_entry(), "shown": is_shown })
}
