//! The `replicate` command.

mod limiter;
mod lock_end;
mod report;

use std::{
    env,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Result, anyhow, bail};
use clap::{Args, builder::TypedValueParser, value_parser};
use sealstore_containers::{
    Error, Location, Storage, commit_marker::RestorePoints, copies::CopyNotes,
};
use sealstore_replication::{Copied, Replica, ReplicaError};
use serde_json::json;
use tokio::task::spawn_blocking;

use self::{limiter::UploadLimiter, lock_end::LockEnd, report::point_json};
use crate::{
    advice,
    context::CommandContext,
    exit::{CommandOutcome, usage},
    missing_store::{self, KeylessPlaces},
    options::values::{self, TimeSpan},
    output::{json::time, local_time, logging, progress::ProgressDisplay, shown_store},
};

#[derive(Debug, Args)]
pub(crate) struct ReplicateArgs {
    /// Where the copy is: a folder, or s3://BUCKET/PREFIX [env: if any TARGET_AWS_* is set, those
    /// replace the AWS_* variables for it]
    target: PathBuf,
    /// Delete what the copy has not needed for this long, such as 30d; by default nothing is
    #[arg(long, value_name = "SPAN")]
    delete_after: Option<TimeSpan>,
    /// Keep the copy under S3 Object Lock for at least this long, such as 30d; it cannot be undone
    #[arg(long, value_name = "SPAN", value_parser = lock_span)]
    #[arg(conflicts_with_all = ["list", "rewind"])]
    lock: Option<TimeSpan>,
    /// Read a share of the copy back in each run, so as to cover it in this time; 0d for none
    #[arg(long, value_name = "SPAN", default_value = "90d")]
    #[arg(conflicts_with_all = ["verify", "list", "rewind"])]
    verify_every: TimeSpan,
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
    /// Copy nothing, and have the store's status no longer expect this copy
    #[arg(long, conflicts_with_all = ["delete_after", "lock", "verify_every", "verify", "jobs"])]
    #[arg(conflicts_with_all = ["init", "list", "rewind"])]
    retire: bool,
}

fn lock_span(text: &str) -> Result<TimeSpan, String> {
    let span: TimeSpan = text.parse()?;
    if span.0.is_zero() || span.0 > Replica::LONGEST_LOCK {
        return Err(ReplicaError::BadLockSpan.to_string());
    }
    Ok(span)
}

fn jobs() -> impl TypedValueParser<Value = NonZeroUsize> {
    value_parser!(u8).range(1..=64).try_map(|jobs| NonZeroUsize::try_from(usize::from(jobs)))
}

impl ReplicateArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        // The name that `status` gives retires a copy too, since its variables may be gone by then.
        let named = self.target.to_str().filter(|it| self.retire && it.starts_with("s3://"));
        let named = named.and_then(|name| Some((name, name.split_once(" at ")?.0)));
        let place = named.map_or(&*self.target, |(_, place)| Path::new(place));
        let target = with_own_variables(Location::from_path(place).map_err(usage)?);
        let known = KeylessPlaces::of(&context.options);
        if self.list {
            return report::list(context, known, target).await.map(|()| CommandOutcome::Done);
        }
        if let Some(time) = self.rewind {
            return self.rewind(context, known, target, time).await.map(|()| CommandOutcome::Done);
        }
        if self.lock.is_some() && target.folder().is_some() {
            return Err(usage("--lock needs a bucket with Object Lock; a folder cannot be locked"));
        }
        let source = context.options.store().cloned();
        if source.is_none() && self.lock.is_some() {
            return self.renew(context, known, target).await.map(|()| CommandOutcome::Done);
        }
        let source = source.ok_or_else(|| usage("say what to copy, with --store DIR"))?;
        if self.retire {
            let name = named.map_or_else(|| name_of(&target), |(name, _)| name.into());
            return retire(context, known, source, target, name)
                .await
                .map(|()| CommandOutcome::Done);
        }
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
        report::update(context, &copied, deleted)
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
        let source = known.open(source).inspect_err(|_| self.renew_in_passing(known, target))?;
        if !self.init && known.has(target) && !target.has_store()? {
            return Err(missing_store::vanished(target, "add --init"));
        }
        let may_be_swapped = RestorePoints(&*source).is_copy().is_ok_and(|is_copy| is_copy)
            && target.is_copy().is_ok_and(|is_copy| !is_copy);
        let lock_end = LockEnd::of(known, &name_of(target));
        let replica = lock_end.tell(self.configure(Replica::open(target)?));
        let update = || {
            let copied = match self.verify {
                true => replica.verify_and_update(source.clone(), progress),
                false => replica.update(source.clone(), progress),
            };
            lock_end.save(&replica);
            if !copied.as_ref().is_ok_and(is_good) {
                note_lock(&replica, Some(&*source), target);
            }
            copied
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
        if may_be_swapped {
            logging::warning(format!(
                "the source is itself a copy, and {} was in use as a store. If you have swapped \
                 the two, nothing is lost: the next command that writes there makes it a store again",
                shown_store(target)
            ));
        }
        if is_good(&copied) {
            replica.note(&copied)?;
            tell_source(&*source, target, &copied);
        }
        Ok((copied, deleted + delete()?))
    }

    fn configure(&self, replica: Replica) -> Replica {
        let replica = replica.jobs(self.jobs);
        let replica = self.lock.iter().fold(replica, |replica, span| replica.lock(span.0));
        let period = Some(self.verify_every.0).filter(|period| !period.is_zero());
        period.into_iter().fold(replica, Replica::verify_every)
    }

    /// A lock matters most when the source is gone, so a run that fails on that still renews it.
    fn renew_in_passing(&self, known: &KeylessPlaces, target: &Location) {
        let renew = || {
            let lock_end = LockEnd::of(known, &name_of(target));
            let replica = lock_end.tell(self.configure(Replica::open_to_renew(target)?));
            renew_lock(&replica, &lock_end, target)
        };
        if target.is_locked_copy().is_ok_and(|is_locked| is_locked)
            && let Err(error) = renew()
        {
            logging::warning(format!("the lock was not renewed: {}", advice::explain(&*error)));
        }
    }

    /// With no source, only the lock is seen to.
    async fn renew(
        self,
        context: &CommandContext,
        known: KeylessPlaces,
        target: Location,
    ) -> Result<()> {
        if self.delete_after.is_some() || self.verify || self.init {
            return Err(usage("say what to copy, with --store DIR; --lock alone renews the lock"));
        }
        let renew = move || {
            let replica = if target.is_locked_copy()? {
                Replica::open_to_renew(&target)?
            } else {
                known.open(&target)?;
                Replica::open(&target)?
            };
            // The replica is not told of the last renewal, so it always renews.
            let lock_end = LockEnd::of(&known, &name_of(&target));
            let end = renew_lock(&self.configure(replica), &lock_end, &target)?;
            end.ok_or_else(|| {
                anyhow!("it has no restore point to lock; say what to copy, with --store")
            })
        };
        let end = spawn_blocking(renew).await??;
        let text = format!("copied nothing; the copy is locked until {}", local_time(end));
        context.print.result(json!({ "locked_until": time(end) }), text)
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
            if let Some(points) = target.locked_points()? {
                let point = points.into_iter().rev().find(|point| point.time() < time);
                let then = point.and_then(|point| target.at(point.time()));
                bail!(
                    "{}, or a thief could do so too: read that restore point with `--store {}`",
                    ReplicaError::Locked,
                    then.ok_or(ReplicaError::NoSuchPoint)?
                );
            }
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

/// The name by which the source's status knows a copy. Two servers may have one bucket name.
fn name_of(target: &Location) -> String {
    let server = target.server().map(|server| format!(" at {server}"));
    format!("{}{}", target.resolved(), server.unwrap_or_default())
}

fn is_good(copied: &Copied) -> bool {
    copied.damaged_containers.is_empty()
}

fn renew_lock(replica: &Replica, end: &LockEnd, target: &Location) -> Result<Option<SystemTime>> {
    let until = replica.renew_lock()?;
    end.save(replica);
    note_lock(replica, None, target);
    Ok(until)
}

/// Keeps `status` from saying that a lock has ended which was renewed with no good update. The run
/// has a result of its own to report, so a failure here is passed over.
fn note_lock(replica: &Replica, source: Option<&dyn Storage>, target: &Location) {
    replica.note_lock().ok();
    if let Some((source, end)) = source.zip(replica.lock_end()) {
        CopyNotes(source).record_lock(&name_of(target), end).ok();
    }
}

/// Read-only access to the source is a good setup, so the run is good whether or not this works.
fn tell_source(source: &dyn Storage, target: &Location, copied: &Copied) {
    if let Err(error) = copied.note_in(source, &name_of(target)) {
        logging::note(format!(
            "The store's status and metrics will not show this run. For that, let it write under copies/ in the store ({}).",
            advice::explain(&error)
        ));
    }
}

async fn retire(
    context: &CommandContext,
    known: KeylessPlaces,
    source: Location,
    target: Location,
    name: String,
) -> Result<()> {
    let shown = shown_store(&target);
    let text = format!("the store no longer expects a copy at {shown}");
    let object = json!({ "retired": name });
    let retire = move || {
        let source = known.open(&source)?;
        if !CopyNotes(&*source).has(&name)? {
            bail!("the store knows of no copy at {shown}; `sealstore status` names its copies");
        }
        Ok(CopyNotes(&*source).remove(&name)?)
    };
    spawn_blocking(retire).await??;
    context.print.result(object, text)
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
            let has_key = own.iter().any(|(name, _)| name == "AWS_ACCESS_KEY_ID");
            if !has_key && env::var_os("AWS_ACCESS_KEY_ID").is_some() {
                logging::note(
                    "TARGET_AWS_ACCESS_KEY_ID is not set. With any TARGET_AWS_* variable, the copy uses none of the AWS_* ones.",
                );
            }
            Location::Bucket(bucket.with_variables(own))
        }
        (target, _) => target,
    }
}
