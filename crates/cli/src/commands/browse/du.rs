//! The `du` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Args, builder::RangedU64ValueParser};
use sealstore_agent::{Usage, escape};
use serde_json::{Value, json};

use super::{entry::spelled, open_at};
use crate::{
    commands::{select::SnapshotChoice, shortfall},
    context::CommandContext,
    exit::CommandOutcome,
    output::{headed_table, json, logging, size},
};

#[derive(Debug, Args)]
pub(crate) struct DuArgs {
    #[command(flatten)]
    which: SnapshotChoice,
    /// Show only this path and what is under it
    path: Option<PathBuf>,
    /// Show this many levels of folders; 0 for just the total
    #[arg(long, value_name = "N", default_value_t = 1, alias = "max-depth")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(..=Usage::MAX_DEPTH as u64))]
    depth: usize,
}

impl DuArgs {
    pub(crate) async fn run(self, context: &CommandContext) -> Result<CommandOutcome> {
        let (mut archive, path) = open_at(&self.which, self.path, context).await?;
        let mut outcome = shortfall::name_all("", &archive.unsaved_at(&path).await?);
        let usage = Usage::of(&mut archive, path, self.depth, |gap| {
            logging::warning(format!("not counted: {gap}"));
            outcome = CommandOutcome::Partial;
        });
        let (usage, mut all) = (usage.await?, Vec::new());
        flatten(&usage, &mut all);
        let row = |it: &&Usage| {
            let slash = if it.is_directory && !it.path.is_root() { "/" } else { "" };
            [
                format!("{:>10}", size(it.bytes)),
                format!("{:>4.0}%", 100.0 * it.bytes as f64 / usage.bytes.max(1) as f64),
                format!("{:>9}", it.files),
                format!("{}{slash}", escape(spelled(&it.path))),
            ]
        };
        let text = headed_table(["      SIZE", "SHARE", "    FILES", "PATH"], all.iter().map(row));
        context.print.result(all.iter().copied().map(object).collect(), text).map(|()| outcome)
    }
}

/// Lists each folder before what is in it.
fn flatten<'a>(usage: &'a Usage, all: &mut Vec<&'a Usage>) {
    all.push(usage);
    usage.children.iter().for_each(|child| flatten(child, all));
}

fn object(usage: &Usage) -> Value {
    let mut object =
        json!({ "bytes": usage.bytes, "files": usage.files, "directory": usage.is_directory });
    json::set_bytes(&mut object, "path", spelled(&usage.path));
    object
}
