//! What `replicate` prints.

use anyhow::Result;
use sealstore_containers::Location;
use sealstore_replication::{Copied, Replica, RestorePoint};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::{
    context::CommandContext,
    exit::CommandOutcome,
    missing_store::KeylessPlaces,
    output::{count, headed_table, json::time, local_time, logging, size},
};

pub(super) fn update(
    context: &CommandContext,
    copied: &Copied,
    deleted: u64,
) -> Result<CommandOutcome> {
    let damaged: Vec<_> =
        copied.damaged_containers.iter().map(|id| format!("{:032x}", id.0)).collect();
    for id in &damaged {
        logging::warning(format!(
            "the source has lost data in container {id}, and so has the copy"
        ));
    }
    let mut text = format!("copied {} ({})", count(copied.objects, "object"), size(copied.bytes));
    let (verified, mended) = (copied.verified_objects, copied.mended_objects);
    for (number, done) in [(verified, "verified"), (mended, "mended"), (deleted, "deleted")] {
        text.extend((number > 0).then(|| format!(", {done} {number}")));
    }
    let object = json!({
        "copied_objects": copied.objects,
        "copied_bytes": copied.bytes,
        "verified_objects": copied.verified_objects,
        "locked_until": copied.locked_until.map(time),
        "mended_objects": copied.mended_objects,
        "deleted_objects": deleted,
        "damaged_containers": damaged,
        "point": point_json(&copied.point, true),
    });
    let entry = copied.point.log_entry();
    text += &format!("; the copy is at log entry {entry}");
    text.extend(copied.locked_until.map(|end| format!(", and locked until {}", local_time(end))));
    context.print.result(object, text)?;
    Ok(if damaged.is_empty() { CommandOutcome::Done } else { CommandOutcome::Partial })
}

pub(super) async fn list(
    context: &CommandContext,
    known: KeylessPlaces,
    target: Location,
) -> Result<()> {
    let read = move || {
        let replica = Replica::new(known.open(&target)?);
        anyhow::Ok(match target.locked_points()? {
            Some(points) => (replica.point()?, points, Some(target)),
            None => (replica.point()?, replica.points()?, None),
        })
    };
    let (shown, points, locked) = spawn_blocking(read).await??;
    if points.is_empty() {
        logging::note("It has no restore points: no run has ended, or it is in use as a store.");
    }
    if locked.is_none() && points.len() > 1 {
        logging::note("To go back to a point, give --rewind a time after it and before the next.");
    }
    let is_shown = |point: &RestorePoint| Some(*point) == shown;
    let address = |point: &RestorePoint| Some(locked.as_ref()?.at(point.time())?.to_string());
    let row = |point: &RestorePoint| {
        let mark = if is_shown(point) { "shown" } else { "" };
        [
            local_time(point.time()),
            point.log_entry().to_string(),
            address(point).unwrap_or_default(),
            mark.into(),
        ]
    };
    let object = |point: &RestorePoint| {
        let mut object = point_json(point, is_shown(point));
        address(point).into_iter().for_each(|address| object["store"] = address.into());
        object
    };
    let rows = points.iter().map(row);
    let table = match locked {
        Some(_) => headed_table(["TIME", "LOG ENTRY", "READ IT WITH --store", ""], rows),
        None => headed_table(["TIME", "LOG ENTRY", ""], rows.map(|[a, b, _, mark]| [a, b, mark])),
    };
    context.print.result(points.iter().map(object).collect(), table)
}

pub(super) fn point_json(point: &RestorePoint, is_shown: bool) -> Value {
    json!({ "time": time(point.time()), "log_entry": point.log_entry(), "shown": is_shown })
}
