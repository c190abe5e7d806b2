//! The `identity` command.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::Subcommand;
use sealstore_agent::escape;
use sealstore_client::{Error, Grant, KeyId, Policy, Right};
use serde_json::json;

use crate::{
    context::CommandContext,
    exit::usage,
    key_files::NewFiles,
    output::{headed_table, joined, json, shown},
};

#[derive(Debug, Subcommand)]
pub(crate) enum IdentityCommand {
    /// Add an identity for a tenant, or for upkeep
    Add {
        /// The tenant; none for an identity with the rights maintain or monitor
        #[arg(value_name = "TENANT")]
        name: Option<String>,
        /// The identity file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
        /// Any of write, read and delete; or of maintain and monitor
        #[arg(long, value_delimiter = ',', default_value = "write,read,delete")]
        rights: Vec<Right>,
        /// A note about the identity
        #[arg(long, value_name = "TEXT")]
        label: Option<String>,
    },
    /// List the identities, or with --tenant those of one tenant
    List,
    /// Revoke identities, and end their running sessions
    Revoke {
        /// Ids, as `identity list` and the `id` line of an identity file show them
        #[arg(value_name = "ID", required = true)]
        ids: Vec<KeyId>,
    },
}

/// An identity to be made.
pub(super) struct Enrolment {
    pub tenant: Option<String>,
    /// Whether the tenant is to be made too.
    pub is_new: bool,
    pub rights: Vec<Right>,
    pub label: Option<String>,
    pub out: PathBuf,
}

impl IdentityCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        match self {
            Self::Add { name, out, rights, label } => {
                let needs_tenant = rights.iter().any(|right| Right::TENANT.contains(right));
                let tenant = name.or(context.options.tenant.clone().filter(|_| needs_tenant));
                if needs_tenant && tenant.is_none() {
                    return Err(usage("name the tenant, or pass --rights monitor or maintain"));
                }
                enrol(context, Enrolment { tenant, is_new: false, rights, label, out }).await
            }
            Self::List => list(context).await,
            Self::Revoke { ids } => {
                let revoke = |policy: &mut Policy| ids.iter().try_for_each(|&id| policy.revoke(id));
                context.owner().await?.edit_policy(revoke).await?;
                let text = format!("revoked {}", joined(&ids));
                context.print.result(json!({ "revoked": json::strings(&ids) }), text)
            }
        }
    }
}

pub(super) async fn enrol(context: &CommandContext, enrolment: Enrolment) -> Result<()> {
    let Enrolment { tenant, is_new, mut rights, label, out } = enrolment;
    rights.sort();
    rights.dedup();
    let (owner, tenant) = (context.owner().await?, tenant.as_deref());
    let identity = owner.new_identities(&[(tenant, &rights)]).await?.pop();
    let identity = identity.ok_or_else(|| anyhow!("no identity was made; try again"))?;
    let grant = Grant::new(identity.public_key(), tenant, &rights, &label.unwrap_or_default());
    let edit = |policy: &mut Policy| {
        tenant.filter(|_| is_new).map(|name| policy.add_tenant(name)).transpose()?;
        policy.grant(&grant)
    };
    // The edit is tried on a copy of the policy first, so that a mistake is reported before any
    // file is written.
    edit(&mut owner.policy().await?)?;
    NewFiles::of_identities([(&identity, &*out)])?.settle(owner.edit_policy(edit).await)?;

    let mut object = json::grant(&grant);
    json::set_bytes(&mut object, "file", out.as_os_str().as_encoded_bytes());
    let whose = match tenant {
        Some(name) if is_new => format!("the new tenant {name}"),
        Some(name) => name.into(),
        None => "the whole store".into(),
    };
    let (id, rights) = (grant.key.id(), joined(&rights));
    let text = format!("wrote {}: the identity {id} of {whose}, which may {rights}", shown(&out));
    context.print.result(object, text)
}

async fn list(context: &CommandContext) -> Result<()> {
    let (policy, only) = (context.owner().await?.policy().await?, &context.options.tenant);
    if only.as_ref().is_some_and(|name| policy.tenants().iter().all(|it| it.name != *name)) {
        return Err(Error::UnknownTenant.into());
    }
    let mut grants = policy.grants();
    grants.retain(|grant| only.is_none() || grant.tenant == *only);
    let row = |grant: &Grant| {
        [
            grant.key.id().to_string(),
            grant.tenant.clone().unwrap_or_else(|| "-".into()),
            joined(&grant.rights),
            escape(&grant.label).to_string(),
        ]
    };
    let text = headed_table(["ID", "TENANT", "RIGHTS", "LABEL"], grants.iter().map(row));
    context.print.result(grants.iter().map(json::grant).collect(), text)
}
