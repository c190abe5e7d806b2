//! `tenant`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Subcommand;
use sealstore_client::Right;
use serde_json::json;

use super::identity::{self, Enrolment};
use crate::{
    context::Context,
    output::{headed_table, log},
};

#[derive(Debug, Subcommand)]
pub(crate) enum Tenant {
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
    /// Revoke a tenant's identities and stop its backups; its snapshots stay
    Remove {
        /// The tenant
        name: String,
    },
}

impl Tenant {
    pub(super) async fn run(self, context: &Context) -> Result<()> {
        match self {
            Self::Add { name, out, rights, label } => {
                let enrolment = Enrolment { tenant: Some(name), is_new: true, rights, label, out };
                identity::enrol(context, enrolment).await
            }
            Self::List => list(context).await,
            Self::Remove { name } => {
                context.owner().await?.edit_policy(|policy| policy.remove_tenant(&name)).await?;
                let text = format!("removed the tenant {name}");
                context.print.result(json!({ "name": name, "removed": true }), text)?;
                log::note(format!(
                    "Its snapshots stay; the owner reaches them with --tenant {name}."
                ));
                Ok(())
            }
        }
    }
}

async fn list(context: &Context) -> Result<()> {
    let policy = context.owner().await?.policy().await?;
    let grants = policy.grants();
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for sealstore_client::Tenant { name, sharing_group, removed, .. } in policy.tenants() {
        let identities = grants.iter().filter(|it| it.tenant.as_ref() == Some(&name)).count();
        objects.push(json!({
            "name": name,
            "identities": identities,
            "sharing_group": sharing_group,
            "removed": removed,
        }));
        let state = if removed { "removed" } else { "active" };
        rows.push([name, state.into(), identities.to_string(), sharing_group.unwrap_or_default()]);
    }
    let text = headed_table(["NAME", "STATE", "IDENTITIES", "SHARING GROUP"], rows);
    context.print.result(objects.into(), text)
}
