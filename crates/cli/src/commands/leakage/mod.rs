//! The `leakage` command.

mod plot;
mod replay;

use std::{fs, io::Read, num::NonZeroUsize, path::PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::{Args, ValueEnum};
use sealstore_client::{Method, Scheme};
use sealstore_leakage::View;
use serde_json::{Value, json};

use self::replay::{Replayed, replay};
use super::privacy_flags::{PrivacyFlags, SchemeName};
use crate::{
    context::CommandContext,
    exit::usage,
    output::{headed_table, logging, shown},
};

/// The δ for which (α, δ)-privacy is shown.
const DELTAS: [u64; 3] = [0, 10, 100];
/// How many epochs a replay has, unless their length is given.
const EPOCHS: u64 = 4;

#[derive(Debug, Args)]
pub(crate) struct LeakageArgs {
    /// Files or folders. Each is replayed as one backup, into scratch stores under $TMPDIR
    #[arg(value_name = "FILE", required = true)]
    paths: Vec<PathBuf>,
    /// Deal the backups to this many tenants in turn; by default each has its own
    #[arg(long, value_name = "N")]
    tenants: Option<NonZeroUsize>,
    /// Where to draw the results
    #[arg(long, value_name = "FILE", default_value = "leakage.svg")]
    plot: PathBuf,
    #[command(flatten)]
    privacy: PrivacyFlags,
}

/// The results for one thing that the host can observe, under one privacy scheme.
struct Observation {
    name: String,
    settings: Option<PrivacyFlags>,
    /// The share of the data's bytes that need not be stored.
    saving: Option<f64>,
    view: View,
}

impl LeakageArgs {
    pub(super) async fn run(mut self, context: &CommandContext) -> Result<()> {
        let names = self.check()?;
        let (tenants, mut rows) = (self.tenants.map_or(usize::MAX, usize::from), Vec::new());
        for name in names {
            let privacy = self.privacy.under(name)?;
            let Replayed { saving, recording } =
                replay(context, &self.paths, tenants, privacy).await?;
            let view = recording.tags();
            if rows.is_empty() {
                let (name, view) = ("(the data)".into(), view.unprotected());
                rows.push(Observation { name, settings: None, saving: None, view });
                self.privacy.epoch_chunks.get_or_insert(recording.references().div_ceil(EPOCHS));
            }
            let settings = Some(PrivacyFlags::of(privacy));
            rows.push(Observation { name: name.text(), settings, saving: Some(saving), view });
            if let Scheme::Counted { method: Method::FrequencyHiding { access, .. }, .. } =
                privacy.scheme
            {
                let row = |view| Observation {
                    name: "(its table)".into(),
                    settings: None,
                    saving: None,
                    view,
                };
                rows.extend(recording.table(access).map(row));
            }
        }
        let headings =
            ["SCHEME", "SAVING", "MOST", "KL", "1/α, δ=0", "δ=10", "δ=100", "IDENTIFIED"];
        let text = headed_table(headings, rows.iter().map(Observation::cells));
        context.print.result(rows.iter().map(Observation::json).collect(), text)?;
        fs::write(&self.plot, plot::draw(&rows)).map_err(|error| {
            anyhow!("cannot write {}: {error}; choose another --plot", shown(&self.plot))
        })?;
        for settings in rows.iter().filter_map(|row| row.settings.as_ref()) {
            if settings.given().len() > 1 {
                logging::note(format!("Replayed {}.", settings.describe()));
            }
        }
        logging::note(format!("Drew {}.", shown(&self.plot)));
        Ok(())
    }

    /// Refuses what would fail only after a long replay. Returns the schemes, the default first.
    fn check(&self) -> Result<Vec<SchemeName>> {
        if self.privacy.epoch_time.is_some() {
            return Err(usage("a replay is too short for --epoch-time; use --epoch-chunks"));
        }
        let mut names = SchemeName::value_variants().to_vec();
        names.retain(|&it| {
            it == SchemeName::Exact || self.privacy.scheme.is_none_or(|one| one == it)
        });
        let all: Result<Vec<_>> = names.iter().map(|&name| self.privacy.under(name)).collect();
        if let Some(key) = self.privacy.stray(&all.map_err(usage)?) {
            return Err(usage(format!("no scheme that is replayed uses --{key}; leave it out")));
        }
        for path in &self.paths {
            let kind = path
                .metadata()
                .map_err(|error| anyhow!("cannot read {}: {error}; check the path", shown(path)))?;
            if !kind.is_file() && !kind.is_dir() {
                bail!("{} cannot be read once for each scheme; save it to a file", shown(path));
            }
        }
        if self.plot.metadata().is_ok_and(|it| it.is_dir() || it.len() > 0) {
            let mut start = [0; plot::START.len()];
            let read = fs::File::open(&self.plot).and_then(|mut file| file.read_exact(&mut start));
            if read.is_err() || start != plot::START.as_bytes() {
                bail!("{} exists and is no earlier plot; choose another --plot", shown(&self.plot));
            }
        }
        Ok(names)
    }
}

impl Observation {
    fn most_seen(&self) -> u64 {
        self.view.frequencies().next().unwrap_or(0)
    }

    fn identified_share(&self) -> f64 {
        self.view.identified() / self.view.chunks() as f64
    }

    fn cells(&self) -> [String; 8] {
        let [same, near, far] = DELTAS.map(|delta| self.view.crowd(delta).to_string());
        [
            self.name.clone(),
            self.saving.map(|saving| format!("{:.1}%", 100.0 * saving)).unwrap_or_default(),
            self.most_seen().to_string(),
            format!("{:.3}", self.view.divergence()),
            same,
            near,
            far,
            format!("{:.1} ({:.4}%)", self.view.identified(), 100.0 * self.identified_share()),
        ]
    }

    fn json(&self) -> Value {
        let crowd = |delta| json!({ "delta": delta, "inverse_alpha": self.view.crowd(delta) });
        json!({
            "name": self.name,
            "settings": self.settings,
            "saving": self.saving,
            "most_seen": self.most_seen(),
            "kl_bits": self.view.divergence(),
            "privacy": DELTAS.map(crowd),
            "identified_chunks": self.view.identified(),
            "identified_share": self.identified_share(),
        })
    }
}
