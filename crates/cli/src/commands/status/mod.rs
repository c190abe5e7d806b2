//! The `status` command.

mod copies;
mod store_summary;
mod tenants;

use anyhow::{Result, bail};
use clap::Args;
use serde_json::{Value, json};

use self::tenants::Tenants;
use crate::{context::CommandContext, options::values::TimeSpan, output::json};

#[derive(Debug, Args)]
pub(crate) struct StatusArgs {
    /// A job is late once its last complete snapshot is this old
    #[arg(long, value_name = "SPAN", default_value = "26h")]
    max_age: TimeSpan,
    /// A copy is late once its last good update is this old; by default as --max-age
    #[arg(long, value_name = "SPAN")]
    max_copy_age: Option<TimeSpan>,
    /// Exit with 1 if there is any problem
    #[arg(long)]
    strict: bool,
    /// List every job, and not only those with a problem
    #[arg(long)]
    all_jobs: bool,
}

impl StatusArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let mut status = context.client().await?.status_with(self.max_age.0).await?;
        status.max_copy_age = self.max_copy_age.unwrap_or(self.max_age).0;
        if let Some(name) = &context.options.tenant {
            narrow(&mut status, name)?;
        }
        let tenants = Tenants::new(&status, self.max_age);
        let mut problems = tenants.problems();
        problems.extend(store_summary::problems(&status));

        let headlines: Vec<_> = problems.iter().map(|it| format!("PROBLEM: {it}")).collect();
        let parts = [
            if problems.is_empty() { tenants.all_clear() } else { headlines.join("\n") },
            tenants.table(),
            tenants.job_table(self.all_jobs),
            copies::table(&status),
            store_summary::text(&status, context.daemon().await.is_some()),
        ];
        let text = parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>();
        let object = json!({
            "ok": problems.is_empty(),
            "problems": problems,
            "time": json::time(status.now),
            "max_age_seconds": self.max_age.0.as_secs(),
            "tenants": tenants.json(),
            "has_unrepaired_damage": status.has_unrepaired_damage,
            "upkeep": status.upkeep.iter().map(store_summary::run_json).collect::<Value>(),
            "copies": copies::json(&status),
            "snapshots": status.stats.snapshots,
            "logical_bytes": status.stats.logical_bytes,
            "stored_bytes": store_summary::stored_bytes(&status),
            "deferred_bytes": status.stats.store.map(|store| store.deferred_bytes),
        });
        context.print.result(object, text.join("\n\n"))?;
        if self.strict && !problems.is_empty() {
            bail!(problems.join("; "));
        }
        Ok(())
    }
}

/// Leaves one tenant's row and totals. Upkeep stays, since its failures concern every tenant.
fn narrow(status: &mut sealstore_client::Status, name: &str) -> Result<()> {
    status.tenants.retain(|tenant| tenant.name == name);
    let Some(tenant) = status.tenants.first() else {
        bail!("that tenant is removed or unused, so no backups are expected of it");
    };
    let stats = &mut status.stats;
    (stats.snapshots, stats.logical_bytes) = (tenant.snapshots, tenant.logical_bytes);
    stats.store = None;
    Ok(())
}
