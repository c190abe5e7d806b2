//! The commands. Each file holds the options of one, or of one family, and what it does.

mod all_tenants;
mod attest;
mod backup;
mod browse;
mod check;
mod enclave_flags;
mod encryption;
mod extract;
mod findings;
mod forget;
mod gateway;
mod identity;
mod import;
mod init;
mod keep_flags;
mod key;
mod key_server;
mod leakage;
mod limit_flags;
mod listening;
#[cfg(feature = "mount")]
mod mount;
mod objects;
mod pin;
mod policy;
mod privacy_flags;
mod recheck;
mod recover;
mod replicate;
mod retain;
mod retire;
mod rewrite;
mod rollback;
mod select;
mod serve;
mod shortfall;
mod snapshots;
mod socket_file;
mod stats;
mod status;
mod subfolder;
mod tag;
mod tenant;
mod tools;
mod unforget;
mod upkeep;
mod volume;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    context::{CommandContext, StoreNeed},
    exit::CommandOutcome,
    interrupt,
};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Create a store
    Init(init::InitArgs),
    /// Back up files, standard input or a command's output
    Backup(backup::BackupArgs),
    /// List snapshots, oldest first
    Snapshots(snapshots::SnapshotsArgs),
    /// Write a stream, or one file, to standard output
    Cat(extract::CatArgs),
    /// Restore a snapshot under a folder
    Restore(extract::RestoreArgs),
    /// Write a snapshot as a tar archive
    Export(extract::ExportArgs),
    /// List the files in a snapshot
    Ls(browse::LsArgs),
    /// Show what changed between two snapshots, or in a folder since a snapshot
    Diff(browse::DiffArgs),
    /// Find files by name in all snapshots
    Find(browse::FindArgs),
    /// Show what takes the space in a snapshot
    Du(browse::DuArgs),
    /// Mount snapshots read-only, until interrupted
    #[cfg(feature = "mount")]
    Mount(mount::MountArgs),
    /// Create, snapshot and serve block volumes
    #[command(subcommand)]
    Volume(volume::VolumeCommand),
    /// List the S3 gateway's objects, and bring deleted ones back
    #[command(subcommand)]
    Objects(objects::ObjectsCommand),
    /// Forget snapshots, by name or by retention rules
    Forget(forget::ForgetArgs),
    /// Add, remove or set the tags of snapshots
    Tag(tag::TagArgs),
    /// Protect snapshots from every rule, and from `forget`
    Pin(pin::PinArgs),
    /// Let pinned snapshots be forgotten again
    Unpin(pin::UnpinArgs),
    /// Bring in the snapshots of another backup program
    #[command(subcommand)]
    Import(import::ImportCommand),
    /// Remove files from snapshots, such as a secret that was saved by mistake
    Rewrite(rewrite::RewriteArgs),
    /// Bring forgotten snapshots back
    Unforget(unforget::UnforgetArgs),
    /// Apply the policy's retention rules, and free what no snapshot needs
    Gc(upkeep::GcArgs),
    /// Shrink the store, and lay the newest snapshots out for quick restores
    Optimize(upkeep::OptimizeArgs),
    /// Read and verify the store, and name what is damaged
    Check(check::CheckArgs),
    /// Mend what parity and later backups can, and record what is lost
    Repair,
    /// Show how much is stored, and what reduction saved
    Stats,
    /// Show whether each job has a recent, complete snapshot, and how upkeep went
    Status(status::StatusArgs),
    /// Tell `status` to expect no more backups of a job
    Retire(retire::RetireArgs),
    /// Add, list, freeze and remove tenants, and set their retention and limits
    #[command(subcommand)]
    Tenant(tenant::TenantCommand),
    /// Add, list and revoke identities
    #[command(subcommand)]
    Identity(identity::IdentityCommand),
    /// Show or apply the whole policy as one file
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Manage the owner's keys, and rotate the store's
    #[command(subcommand)]
    Key(key::KeyCommand),
    /// Show and set how the clients of a client-encrypted store get their keys
    #[command(subcommand)]
    Encryption(encryption::EncryptionCommand),
    /// Show what the daemon can prove about itself
    Attest,
    /// Make a store usable on a new machine or under a new enclave
    Recover(recover::RecoverArgs),
    /// Tell all clients to go on with a store that has been put back from an older copy
    AcceptRollback,
    /// Bring a second copy of --store up to date; it needs no key
    Replicate(replicate::ReplicateArgs),
    /// Compare the privacy schemes on your data: the space saved, and what the host learns
    Leakage(leakage::LeakageArgs),
    /// Run the daemon
    Serve(serve::ServeArgs),
    /// Serve a store to programs on this machine, over plain gRPC or S3
    Gateway(gateway::GatewayArgs),
    /// Run the key service of a client-encrypted store, apart from its daemon
    KeyServer(key_server::KeyServerArgs),
    /// Examine a signed enclave
    #[command(subcommand)]
    Enclave(tools::EnclaveCommand),
    /// Print a shell's completion script
    Completions(tools::CompletionsArgs),
    /// Print the manual page
    Man(tools::ManArgs),
}

impl Command {
    pub(crate) fn is_daemon(&self) -> bool {
        matches!(self, Self::Serve(_) | Self::KeyServer(_))
    }

    pub(crate) fn need(&self) -> StoreNeed {
        match self {
            Self::Snapshots(_)
            | Self::Cat(_)
            | Self::Restore(_)
            | Self::Export(_)
            | Self::Ls(_)
            | Self::Diff(_)
            | Self::Find(_)
            | Self::Du(_)
            | Self::Stats
            | Self::Status(_)
            | Self::Attest => StoreNeed::Reading,
            #[cfg(feature = "mount")]
            Self::Mount(_) => StoreNeed::Reading,
            Self::Tenant(tenant::TenantCommand::List)
            | Self::Volume(volume::VolumeCommand::List)
            | Self::Identity(identity::IdentityCommand::List)
            | Self::Policy(policy::PolicyCommand::Show)
            | Self::Encryption(encryption::EncryptionCommand::Show)
            | Self::Key(key::KeyCommand::List | key::KeyCommand::Verify) => StoreNeed::Reading,
            Self::Recover(command) if command.only_seals() => StoreNeed::Sealing,
            Self::Objects(command) if command.only_reads() => StoreNeed::Reading,
            Self::Check(_) => StoreNeed::Checking,
            Self::Backup(_) | Self::Import(_) | Self::Rewrite(_) => StoreNeed::Storing,
            Self::Gateway(_) | Self::Volume(volume::VolumeCommand::Serve(_)) => StoreNeed::Serving,
            Self::Gc(_) | Self::Optimize(_) | Self::Repair => StoreNeed::Reducing,
            _ => StoreNeed::Writing,
        }
    }

    /// These commands run until a signal comes, so they handle it themselves instead of being
    /// cancelled.
    pub(crate) fn ends_on_signal(&self) -> bool {
        match self {
            Self::Serve(_)
            | Self::KeyServer(_)
            | Self::Gateway(_)
            | Self::Volume(volume::VolumeCommand::Serve(_)) => true,
            #[cfg(feature = "mount")]
            Self::Mount(_) => true,
            _ => false,
        }
    }

    /// `definition` builds the whole command line, which `completions` and `man` describe.
    pub(crate) async fn run(
        self,
        context: &CommandContext,
        definition: fn() -> clap::Command,
    ) -> Result<CommandOutcome> {
        let handles_signals =
            self.ends_on_signal() || matches!(self, Self::Backup(_) | Self::Restore(_));
        let work = self.dispatch(context, definition);
        if handles_signals { work.await } else { interrupt::cancels(work).await }
    }

    async fn dispatch(
        self,
        context: &CommandContext,
        definition: fn() -> clap::Command,
    ) -> Result<CommandOutcome> {
        match self {
            Self::Backup(command) => return command.run(context).await,
            Self::Restore(command) => return command.run(context).await,
            Self::Export(command) => return command.run(context).await,
            Self::Cat(command) => return command.run(context).await,
            #[cfg(feature = "mount")]
            Self::Mount(command) => return command.run(context).await,
            Self::Ls(command) => return command.run(context).await,
            Self::Diff(command) => return command.run(context).await,
            Self::Find(command) => return command.run(context).await,
            Self::Replicate(command) => return command.run(context).await,
            Self::Import(command) => return command.run(context).await,
            Self::Tag(command) => return command.run(context).await,
            Self::Pin(command) => return command.run(context).await,
            Self::Unpin(command) => return command.run(context).await,
            Self::Forget(command) => return command.run(context).await,
            Self::Du(command) => return command.run(context).await,
            Self::Rewrite(command) => return command.run(context).await,
            Self::Objects(command) => return command.run(context).await,
            Self::Repair => return check::repair(context).await,
            Self::Check(command) => command.run(context).await,
            Self::Init(command) => command.run(context).await,
            Self::Snapshots(command) => command.run(context).await,
            Self::Volume(command) => command.run(context).await,
            Self::Unforget(command) => command.run(context).await,
            Self::Gc(command) => return command.run(context).await,
            Self::Optimize(command) => command.run(context).await,
            Self::Stats => stats::run(context).await,
            Self::Status(command) => command.run(context).await,
            Self::Retire(command) => command.run(context).await,
            Self::Tenant(command) => command.run(context).await,
            Self::Identity(command) => command.run(context).await,
            Self::Policy(command) => command.run(context).await,
            Self::Key(command) => command.run(context).await,
            Self::Encryption(command) => command.run(context).await,
            Self::KeyServer(command) => command.run(context).await,
            Self::Attest => attest::run(context).await,
            Self::Recover(command) => command.run(context).await,
            Self::AcceptRollback => rollback::accept(context).await,
            Self::Leakage(command) => command.run(context).await,
            Self::Serve(command) => command.run(context).await,
            Self::Gateway(command) => command.run(context).await,
            Self::Enclave(command) => command.run(context),
            Self::Completions(command) => command.run(definition()),
            Self::Man(command) => command.run(definition()),
        }
        .map(|()| CommandOutcome::Done)
    }
}
