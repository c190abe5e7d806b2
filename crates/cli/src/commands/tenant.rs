//! The `tenant` command.

use std::{collections::HashMap, path::PathBuf};

use anyhow::Result;
use clap::Subcommand;
use sealstore_client::{Error, Limits, Right};
use serde_json::json;

use super::{
    identity::{self, Enrolment},
    keep_flags::{self, KeepFlags},
    limit_flags::{self, LimitFlags, with_limits},
    retain::RetainArgs,
};
use crate::{
    context::CommandContext,
    output::{headed_table, logging, size},
};

#[derive(Debug, Subcommand)]
pub(crate) enum TenantCommand {
    /// Add a tenant and its first identity
    Add {
        /// Letters, digits and . _ - @
        name: String,
        /// The identity file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// What the identity may do
        #[arg(long, value_delimiter = ',', default_value = "write,read,delete")]
        rights: Vec<Right>,
        /// A note about the identity
        #[arg(long, value_name = "TEXT")]
        label: Option<String>,
    },
    /// List the tenants
    List,
    /// Set the rules by which gc forgets a tenant's snapshots; what is not given stays as it is
    ///
    /// A count of 0 drops that rule. Periods are in UTC.
    Retain(RetainArgs),
    /// Set a tenant's quota and rates; what is not given stays as it is
    Limit {
        /// The tenant
        name: String,
        #[command(flatten)]
        limits: LimitFlags,
    },
    /// After a break-in: revoke a tenant's identities, and keep gc away from its snapshots
    Freeze {
        /// The tenant
        name: String,
    },
    /// Let retention and the undo period apply to a frozen tenant again
    Thaw {
        /// The tenant
        name: String,
    },
    /// Revoke a tenant's identities and stop its backups; its snapshots stay
    Remove {
        /// The tenant
        name: String,
    },
}

impl TenantCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        match self {
            Self::Add { name, out, rights, label } => {
                let enrolment = Enrolment { tenant: Some(name), is_new: true, rights, label, out };
                identity::enrol(context, enrolment).await
            }
            Self::List => list(context).await,
            Self::Retain(command) => command.run(context).await,
            Self::Limit { name, limits } => limit(context, &name, &limits).await,
            Self::Freeze { name } => set_frozen(context, &name, true).await,
            Self::Thaw { name } => set_frozen(context, &name, false).await,
            Self::Remove { name } => {
                context.owner().await?.edit_policy(|policy| policy.remove_tenant(&name)).await?;
                let text = format!("removed the tenant {name}");
                context.print.result(json!({ "name": name, "removed": true }), text)?;
                logging::note(format!(
                    "Its snapshots stay; the owner reaches them with --tenant {name}, and `sealstore forget --tenant {name} --all` forgets them."
                ));
                Ok(())
            }
        }
    }
}

async fn limit(context: &CommandContext, name: &str, flags: &LimitFlags) -> Result<()> {
    let (owner, mut set) = (context.owner().await?, Limits::default());
    let edit = |policy: &mut sealstore_client::Policy| {
        let tenant = policy.tenants().into_iter().find(|tenant| tenant.name == name);
        set = flags.over(tenant.ok_or(Error::UnknownTenant)?.limits);
        policy.set_limits(name, set)
    };
    owner.edit_policy(edit).await?;
    let text = format!("the limits of the tenant {name}: {}", limit_flags::describe(set));
    context.print.result(with_limits(json!({ "name": name }), set), text)?;
    let tenants = owner.client().await?.status().await?.tenants;
    let used = tenants.iter().find(|tenant| tenant.name == name).map(|it| it.quota_used_bytes);
    if let Some((used, _)) = used.zip(set.quota_bytes).filter(|(used, quota)| used >= quota) {
        logging::warning(format!("it holds {} already, so its next backup will fail", size(used)));
    }
    Ok(())
}

async fn set_frozen(context: &CommandContext, name: &str, frozen: bool) -> Result<()> {
    let edit = |policy: &mut sealstore_client::Policy| {
        policy.set_frozen(name, frozen)?;
        if frozen { policy.revoke_all(name) } else { Ok(()) }
    };
    context.owner().await?.edit_policy(edit).await?;
    let text = format!("{} the tenant {name}", if frozen { "froze" } else { "thawed" });
    context.print.result(json!({ "name": name, "frozen": frozen }), text)?;
    logging::note(match frozen {
        true => format!(
            "Its identities are revoked. `snapshots --forgotten --tenant {name}` shows any snapshots that were forgotten."
        ),
        false => "The next gc purges its forgotten snapshots whose undo period is over.".into(),
    });
    Ok(())
}

async fn list(context: &CommandContext) -> Result<()> {
    let policy = context.owner().await?.policy().await?;
    let mut counts = HashMap::<_, usize>::new();
    for tenant in policy.grants().into_iter().filter_map(|grant| grant.tenant) {
        *counts.entry(tenant).or_default() += 1;
    }
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for tenant in policy.tenants() {
        let (keeps, named) =
            (keep_flags::describe_tenant(&tenant), keep_flags::named_as_json(&tenant));
        let sealstore_client::Tenant {
            name,
            sharing_group,
            removed,
            retention,
            keep_tags,
            frozen,
            limits,
            ..
        } = tenant;
        let identities = counts.get(&name).copied().unwrap_or(0);
        let object = json!({
            "name": name,
            "identities": identities,
            "sharing_group": sharing_group,
            "removed": removed,
            "frozen": frozen,
            "retention": KeepFlags::of(&retention, &keep_tags).given(),
            "retention_for": named,
        });
        objects.push(with_limits(object, limits));
        let state = match (removed, frozen) {
            (false, false) => "active",
            (false, true) => "frozen",
            (true, false) => "removed",
            (true, true) => "removed, frozen",
        };
        let group = sharing_group.unwrap_or_default();
        rows.push([
            name,
            state.into(),
            identities.to_string(),
            keeps,
            limit_flags::describe(limits),
            group,
        ]);
    }
    let text =
        headed_table(["NAME", "STATE", "IDENTITIES", "KEEPS", "LIMITS", "SHARING GROUP"], rows);
    context.print.result(objects.into(), text)
}
