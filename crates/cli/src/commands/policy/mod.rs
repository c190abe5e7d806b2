//! The `policy` command.

mod file;
mod plan;
mod retention;
mod unmatched;

use std::{
    fs::DirBuilder,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow, bail};
use clap::{Args, Subcommand};
use sealstore_client::Owner;
use serde_json::json;

use self::{file::PolicyFile, plan::PolicyPlan};
use crate::{
    advice,
    context::CommandContext,
    exit::usage,
    key_files::NewFiles,
    output::{count, logging, shown},
    toml_file::read_toml,
};

#[derive(Debug, Subcommand)]
pub(crate) enum PolicyCommand {
    /// Print the tenants, identities, host names, privacy scheme and accepted enclaves as TOML
    Show,
    /// Make the store's policy what a file says, and list what changes
    Apply(ApplyArgs),
}

#[derive(Debug, Args)]
pub(crate) struct ApplyArgs {
    /// A file like the one that `policy show` prints
    file: PathBuf,
    /// Where to write the identities that the file lists without a key
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
    /// Remove what the file leaves out, such as tenants, identities and kept tags
    #[arg(long)]
    allow_removals: bool,
    /// List what would change, and change nothing
    #[arg(long, short = 'n')]
    dry_run: bool,
}

impl PolicyCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let Self::Apply(apply) = self else {
            let owner = context.owner().await?;
            let file = PolicyFile::of(&owner.attest().await?.store, &owner.policy().await?);
            return context.print.result(serde_json::to_value(&file)?, file.to_toml());
        };
        apply.run(context).await
    }
}

impl ApplyArgs {
    async fn run(self, context: &CommandContext) -> Result<()> {
        let (file, name): (PolicyFile, _) = (read_toml(&self.file)?, shown(&self.file));
        let owner = context.owner().await?;
        let (store, policy) = (owner.attest().await?.store, owner.policy().await?);
        let plan = PolicyPlan::new(&file, &store, &policy)
            .map_err(|error| error.context(name.to_string()))?;
        let changes: Vec<_> = plan.changes.iter().map(|change| change.text.clone()).collect();
        let is_stale = file.revision.is_some_and(|it| it != file::revision(&store, &policy));
        match self.objection(&plan, is_stale) {
            Ok(()) if self.dry_run => {}
            Ok(()) => self.carry_out(&owner, plan, &policy).await?,
            Err(objection) if self.dry_run => logging::warning(advice::explain(&*objection)),
            Err(objection) => return Err(objection),
        }
        let object = json!({ "dry_run": self.dry_run, "changes": changes });
        context.print.result(object, changes.join("\n"))?;
        let done = if self.dry_run { "Would make" } else { "Made" };
        logging::note(format!("{done} {}.", count(changes.len() as u64, "change")));
        Ok(())
    }

    fn objection(&self, plan: &PolicyPlan, is_stale: bool) -> Result<()> {
        let name = shown(&self.file);
        if is_stale && !plan.changes.is_empty() {
            bail!(
                "the store has changed since {name} was made; start again from `sealstore policy show`, or delete the `revision` line to overrule that"
            );
        }
        let mut omissions = plan.changes.iter().filter(|change| change.is_by_omission);
        if let Some(first) = omissions.next().filter(|_| !self.allow_removals) {
            let more = match omissions.count() {
                0 => String::new(),
                more => format!(" and {more} more"),
            };
            bail!(
                "by leaving it out, {name} would {}{more}; check with --dry-run, and pass --allow-removals if you mean it",
                first.text
            );
        }
        for identity in &plan.new_identities {
            let path = self.out_dir()?.join(&identity.file_name);
            if path.symlink_metadata().is_ok() {
                bail!("{} exists and may hold a key; choose another --out-dir", shown(&path));
            }
        }
        Ok(())
    }

    fn out_dir(&self) -> Result<&Path> {
        let missing = || usage("the file lists new identities; pass --out-dir DIR to hold them");
        self.out_dir.as_deref().ok_or_else(missing)
    }

    async fn carry_out(
        &self,
        owner: &Owner,
        mut plan: PolicyPlan,
        before: &sealstore_client::Policy,
    ) -> Result<()> {
        let mut paths = Vec::new();
        if !plan.new_identities.is_empty() {
            let folder = self.out_dir()?;
            DirBuilder::new().recursive(true).mode(0o700).create(folder).map_err(|error| {
                anyhow!("cannot make {}: {error}; choose another --out-dir", shown(folder))
            })?;
            paths.extend(plan.new_identities.iter().map(|new| folder.join(&new.file_name)));
        }
        // The enclave policy is applied first, so that new identities pin the store as shielded.
        if let Some(enclave) = &plan.enclave {
            owner.set_enclave_policy(enclave).await?;
            logging::note("The accepted enclaves are set.");
        }
        if let Some(hosts) = &plan.hosts {
            owner.set_hosts(hosts).await?;
            logging::note("The host names are set.");
        }
        let grants = plan.new_identities.iter().map(|new| &new.grant);
        let wanted: Vec<_> = grants.map(|it| (it.tenant.as_deref(), &it.rights[..])).collect();
        let identities = owner.new_identities(&wanted).await?;
        for (new, identity) in plan.new_identities.iter_mut().zip(&identities) {
            new.grant.key = identity.public_key();
            plan.policy.grant(&new.grant)?;
        }
        if plan.policy == *before
            && !owner.client().await?.status_without_jobs().await?.is_policy_outdated
        {
            return Ok(());
        }
        let files = NewFiles::of_identities(identities.iter().zip(paths.iter().map(|it| &**it)))?;
        files.settle(owner.set_policy(&plan.policy).await)
    }
}
