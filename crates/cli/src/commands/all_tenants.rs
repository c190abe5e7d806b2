//! `--all-tenants`, with which the owner looks at every tenant's snapshots.

use anyhow::Result;
use clap::Args;
use sealstore_agent::escape;
use sealstore_client::Client;
use serde_json::Value;

use crate::{
    context::CommandContext,
    exit::usage,
    key_files,
    output::{count, logging},
};

/// A note names this many tenants.
const MAX_NAMED: usize = 5;
/// The tenant that the owner acts for when nothing names one.
const OWN_TENANT: &str = "local";

#[derive(Debug, Args)]
pub(super) struct TenantScope {
    /// Cover the snapshots of every tenant; only the owner may
    #[arg(long)]
    pub all_tenants: bool,
}

impl TenantScope {
    /// The tenants to go through. Without the option that is one, which has no name here.
    pub(super) async fn names(&self, context: &CommandContext) -> Result<Vec<Option<String>>> {
        if !self.all_tenants {
            return Ok(vec![None]);
        }
        if key_files::identity(&context.options)?.is_some() {
            return Err(usage(
                "--all-tenants needs the owner's key; pass --owner-key FILE in place of the identity",
            ));
        }
        let mut tenants = context.owner().await?.policy().await?.tenants();
        tenants.retain(|tenant| !tenant.removed);
        tenants.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(tenants.into_iter().map(|tenant| Some(tenant.name)).collect())
    }

    /// Points to `--all-tenants` if that would show more, and returns whether it did.
    pub(super) async fn mention_others(&self, context: &CommandContext, client: &Client) -> bool {
        !self.all_tenants
            && mention_others(context, client, "--all-tenants, or --tenant NAME").await
    }
}

/// Tells an owner who is shown one tenant that others have snapshots too, and returns whether
/// it did. It is only advice, so a failure to find out is no error.
pub(super) async fn mention_others(
    context: &CommandContext,
    client: &Client,
    options: &str,
) -> bool {
    let is_owner = matches!(key_files::identity(&context.options), Ok(None));
    if !is_owner || logging::is_quiet() {
        return false;
    }
    let own = context.options.tenant.as_deref().unwrap_or(OWN_TENANT);
    let mut others =
        client.status_without_jobs().await.map(|status| status.tenants).unwrap_or_default();
    others.retain(|tenant| tenant.name != own && tenant.snapshots > 0);
    if others.is_empty() {
        return false;
    }
    let mut names: Vec<_> =
        others.iter().take(MAX_NAMED).map(|it| escape(&it.name).to_string()).collect();
    names.extend((others.len() > MAX_NAMED).then(|| "...".into()));
    logging::note(format!(
        "This covers only the tenant {}. Others have {} ({}): pass {options}.",
        escape(own),
        count(others.iter().map(|tenant| tenant.snapshots).sum(), "snapshot"),
        names.join(", "),
    ));
    true
}

/// A client for one of the tenants that [`TenantScope::names`] gave.
pub(super) async fn client(context: &CommandContext, tenant: Option<&str>) -> Result<Client> {
    match tenant {
        Some(name) => context.client_of(name).await,
        None => context.client().await,
    }
}

/// Adds the tenant, if there is one, to a snapshot's JSON.
pub(super) fn with_tenant(mut snapshot: Value, tenant: Option<&str>) -> Value {
    if let Some(name) = tenant {
        snapshot["tenant"] = name.into();
    }
    snapshot
}
