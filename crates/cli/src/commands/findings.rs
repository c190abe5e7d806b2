//! What a check or a repair has found. There may be millions of findings, and they can be printed
//! only once it has ended, so they wait in a file.

use std::{
    io::{self, BufWriter, Write},
    mem,
    ops::Range,
};

use anyhow::Result;
use sealstore_agent::{Archive, Loss, escape};
use sealstore_client::{Damage, DamagedSnapshot, SnapshotId};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::snapshots::short_id;
use crate::{
    advice,
    context::CommandContext,
    output::{cannot_print, json, local_time, logging, size, spool::Spool, stdout::Stdout},
};

#[derive(Default)]
pub(super) struct Findings {
    objects: Spool<FoundObject>,
    snapshots: Spool<FoundSnapshot>,
    has_overflowed: bool,
}

#[derive(Deserialize, Serialize)]
struct FoundObject {
    name: String,
    state: String,
}

/// A damaged snapshot as it is printed, and what it takes to name its damaged files.
#[derive(Deserialize, Serialize)]
struct FoundSnapshot {
    text: String,
    json: Value,
    tenant: String,
    short_id: String,
    /// A stream has no list of files, so there are none to name.
    id_of_tree: Option<String>,
    lost: Vec<Range<u64>>,
}

impl Findings {
    pub(super) fn add(&mut self, damage: Damage) {
        let (kept, text) = match damage {
            Damage::Object(object) => {
                let found = FoundObject { name: object.name, state: object.state.to_string() };
                (self.objects.push(&found), found.text())
            }
            Damage::Snapshot(damaged) => {
                let found = FoundSnapshot::new(damaged);
                (self.snapshots.push(&found), found.text)
            }
            _ => return,
        };
        // A repair has to go on, and what it has found must not be lost.
        if let Err(error) = kept {
            if !mem::replace(&mut self.has_overflowed, true) {
                logging::warning(format!(
                    "$TMPDIR cannot take all findings ({error}), so these are not in the result:"
                ));
            }
            logging::warning(text);
        }
    }

    pub(super) async fn print_text(self, context: &CommandContext) -> Result<()> {
        let mut out = BufWriter::new(Stdout);
        for object in self.objects.into_items()? {
            writeln!(out, "{}", object?.text()).map_err(cannot_print)?;
        }
        for snapshot in self.snapshots.into_items()? {
            let snapshot = snapshot?;
            writeln!(out, "{}", snapshot.text).and_then(|()| out.flush()).map_err(cannot_print)?;
            let print = |loss| match loss {
                Loss::File { entry, missing } => {
                    writeln!(out, "  {}: {} lost", entry.path, total(&missing))
                }
                Loss::Listing(gap) => writeln!(out, "  {gap}"),
                _ => Ok(()),
            };
            snapshot.name_files(context, print).await?;
        }
        out.flush().map_err(cannot_print)
    }

    /// Prints the fields of `totals` and the findings as one object.
    pub(super) async fn print_json(self, context: &CommandContext, totals: &Value) -> Result<()> {
        let mut out = JsonWriter { out: BufWriter::new(Stdout), needs_comma: false };
        out.open(totals, "objects").map_err(cannot_print)?;
        for object in self.objects.into_items()? {
            out.item(&serde_json::to_value(object?)?).map_err(cannot_print)?;
        }
        out.raw("],\"snapshots\":[", false).map_err(cannot_print)?;
        for snapshot in self.snapshots.into_items()? {
            // There are no more gaps than lost ranges, but there may be any number of files.
            let (snapshot, mut gaps) = (snapshot?, Vec::new());
            out.open(&snapshot.json, "files").map_err(cannot_print)?;
            let print = |loss| {
                match loss {
                    Loss::File { entry, missing } => {
                        let mut file = json!({ "lost": pairs(&missing) });
                        json::set_bytes(&mut file, "path", entry.path.as_bytes());
                        out.item(&file)?;
                    }
                    Loss::Listing(gap) => gaps.push(gap.to_string()),
                    _ => {}
                }
                Ok(())
            };
            snapshot.name_files(context, print).await?;
            let end = format!("],\"gaps\":{}}}", json::encode(&gaps.into()));
            out.raw(&end, true).map_err(cannot_print)?;
        }
        out.raw("]}\n", false).and_then(|()| out.out.flush()).map_err(cannot_print)
    }

    /// A run that fails has no result, but what it has found may be the reason.
    pub(super) async fn print_before_failure(mut self, context: &CommandContext) -> Result<()> {
        for object in mem::take(&mut self.objects).into_items()? {
            logging::warning(object?.text());
        }
        if !context.print.is_json {
            return self.print_text(context).await;
        }
        for snapshot in self.snapshots.into_items()? {
            logging::warning(snapshot?.text);
        }
        Ok(())
    }
}

/// Writes objects whose arrays are too long to be held.
struct JsonWriter {
    out: BufWriter<Stdout>,
    needs_comma: bool,
}

impl JsonWriter {
    fn item(&mut self, value: &Value) -> io::Result<()> {
        let comma = if self.needs_comma { "," } else { "" };
        self.raw(&format!("{comma}{}", json::encode(value)), true)
    }

    /// Writes the fields of `object`, which has some, and begins an array as one more.
    fn open(&mut self, object: &Value, array: &str) -> io::Result<()> {
        let (comma, mut fields) = (if self.needs_comma { "," } else { "" }, json::encode(object));
        fields.pop();
        self.raw(&format!("{comma}{fields},\"{array}\":["), false)
    }

    fn raw(&mut self, text: &str, ends_item: bool) -> io::Result<()> {
        self.needs_comma = ends_item;
        self.out.write_all(text.as_bytes())
    }
}

impl FoundObject {
    fn text(&self) -> String {
        format!("{}: {}", escape(&self.name), self.state)
    }
}

impl FoundSnapshot {
    fn new(damaged: DamagedSnapshot) -> Self {
        let DamagedSnapshot { tenant, snapshot, lost, has_more, is_journal, is_volume, .. } =
            damaged;
        let mut text = format!(
            "{} {} ({}, {}, tenant {}): {}{} lost",
            match (is_journal, is_volume) {
                (true, _) => "bucket",
                (false, true) => "volume",
                (false, false) => "snapshot",
            },
            short_id(&snapshot),
            escape(&snapshot.name),
            local_time(snapshot.time),
            escape(&tenant),
            if has_more { "at least " } else { "" },
            total(&lost),
        );
        if is_journal {
            text += "\n  `sealstore objects salvage --dry-run` names the objects that are lost";
        }
        let mut json = json::snapshot(&snapshot);
        json["is_bucket"] = is_journal.into();
        json["tenant"] = tenant.as_str().into();
        json["damaged"] = true.into();
        json["is_volume"] = (is_volume && !is_journal).into();
        json["lost"] = pairs(&lost);
        json["has_more"] = has_more.into();
        let id_of_tree = (snapshot.manifest_size > 0).then(|| snapshot.id.to_string());
        Self { text, json, tenant, short_id: short_id(&snapshot), id_of_tree, lost }
    }

    /// Calls `print` with each of its losses. Only a failure to print is an error.
    async fn name_files(
        &self,
        context: &CommandContext,
        mut print: impl FnMut(Loss) -> io::Result<()>,
    ) -> Result<()> {
        let Some(id) = &self.id_of_tree else { return Ok(()) };
        let mut printed = Ok(());
        let named = async {
            let (client, id) = (context.client_of(&self.tenant).await?, id.parse::<SnapshotId>()?);
            let mut archive = Archive::open(&client, id).await?;
            let mut losses = archive.damaged_files(&self.lost);
            while printed.is_ok()
                && let Some(loss) = losses.next().await?
            {
                printed = print(loss);
            }
            anyhow::Ok(())
        };
        if let Err(error) = named.await {
            let error = advice::explain(&*error);
            logging::warning(format!("cannot name the files of {}: {error}", self.short_id));
        }
        printed.map_err(cannot_print)
    }
}

fn total(ranges: &[Range<u64>]) -> String {
    size(ranges.iter().map(|range| range.end - range.start).sum())
}

fn pairs(ranges: &[Range<u64>]) -> Value {
    ranges.iter().map(|range| json!([range.start, range.end])).collect()
}
