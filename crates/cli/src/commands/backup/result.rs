//! What `backup` prints about the files and the snapshot.

use std::{
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use sealstore_agent::{
    Action, Backup, Event, Kind, PathList, ProblemKind, Report, Saved, Totals, escape,
};

use crate::{
    commands::browse,
    context::CommandContext,
    exit::CommandOutcome,
    output::{count, json, logging, progress::ProgressDisplay, size},
};

/// Lists what a backup would save.
pub(super) async fn rehearse(
    context: &CommandContext,
    backup: Backup,
    paths: PathList,
) -> Result<CommandOutcome> {
    let listing = Arc::new(Mutex::new(Some(Ok(context.print.listing()))));
    let (shared, name_problems) = (listing.clone(), ProgressDisplay::default().observer());
    // The event that names a mount comes just before the entry of its mount point.
    let is_at_mount = AtomicBool::new(false);
    let list = move |event: Event<'_>| {
        if matches!(event, Event::Problem(it) if it.kind == ProblemKind::MountLeftOut) {
            is_at_mount.store(true, Ordering::Relaxed);
        }
        let Event::Entry(entry) = event else { return name_problems(event) };
        let is_left_out = is_at_mount.swap(false, Ordering::Relaxed);
        let object = || {
            let mut object = browse::entry_json(entry);
            if is_left_out {
                object["mount_left_out"] = true.into();
            }
            object
        };
        if let Ok(mut slot) = shared.lock()
            && let Some(Ok(listing)) = &mut *slot
            && let Err(error) = listing.item(object, || browse::line(entry, false))
        {
            *slot = Some(Err(error));
        }
    };
    let report = backup.on_event(list).dry_run_list(paths).await?;
    if let Some(listing) = listing.lock().ok().and_then(|mut slot| slot.take()) {
        listing?.finish()?;
    }
    logging::note(format!("Would save {}.", summary(&report)));
    Ok((&report).into())
}

/// Names a file that is new or has changed. An archive has no last backup, so all its files are new.
pub(super) fn name_file(event: &Event<'_>, is_archive: bool) {
    let (word, path) = match *event {
        Event::Entry(entry) if is_archive && entry.kind == Kind::File => ("new", &entry.path),
        Event::Action(Action::New, path) if !is_archive => ("new", path),
        Event::Action(Action::Changed, path) => ("changed", path),
        _ => return,
    };
    logging::notice(format!("{word} {path}"));
}

/// `is_of_paths` says that the input was files on disk.
pub(super) fn print(
    context: &CommandContext,
    Saved { snapshot, report, bytes_sent, is_compared, .. }: &Saved,
    is_of_paths: bool,
    duration: Duration,
) -> Result<()> {
    let Totals { files, files_changed, files_unchanged, bytes_read, .. } = report.totals;
    let files_new = files - files_changed - files_unchanged;
    let mut object = json::with_report(json::snapshot(snapshot), report);
    object["bytes_read"] = bytes_read.into();
    object["bytes_sent"] = (*bytes_sent).into();
    object["files_new"] = files_new.into();
    object["files_changed"] = files_changed.into();
    object["files_unchanged"] = files_unchanged.into();
    object["compared"] = (*is_compared).into();
    object["duration_seconds"] = duration.as_secs_f64().into();
    let content = if snapshot.manifest_size == 0 { size(snapshot.size) } else { summary(report) };
    let changes = match (is_of_paths, is_compared) {
        (false, _) => String::new(),
        (_, true) => {
            format!("; {files_new} new, {files_changed} changed, {files_unchanged} unchanged")
        }
        (_, false) => "; not compared with the last backup, since no cache of it was used".into(),
    };
    let (id, name, sent) = (snapshot.id, escape(&snapshot.name), size(*bytes_sent));
    let line =
        format!("saved {id} as {name}: {content}, {sent} sent{changes}; took {}", span(duration));
    context.print.result(object, line)
}

/// Such as `3 files, 1.5 MiB`.
pub(crate) fn summary(report: &Report) -> String {
    let totals = &report.totals;
    let summary = format!("{}, {}", count(totals.files, "file"), size(totals.bytes));
    match totals.failures {
        0 => summary,
        failures => format!("{summary}, INCOMPLETE with {}", count(failures, "problem")),
    }
}

fn span(duration: Duration) -> String {
    match duration.as_secs() {
        ..60 => format!("{:.1} s", duration.as_secs_f64()),
        seconds @ ..3600 => format!("{} min {} s", seconds / 60, seconds % 60),
        seconds => format!("{} h {} min", seconds / 3600, seconds / 60 % 60),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_is_given_in_fitting_units() {
        let spans = [440, 61_000, 7_380_000].map(Duration::from_millis).map(span);
        assert_eq!(spans, ["0.4 s", "1 min 1 s", "2 h 3 min"]);
    }
}
