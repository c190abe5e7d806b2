//! The commands. Each file holds the options of one, or of one family, and what it does.

mod attest;
mod backup;
mod browse;
mod check;
mod encryption;
mod extract;
mod forget;
mod identity;
mod init;
mod keep;
mod key;
mod key_server;
mod leakage;
mod limits;
#[cfg(feature = "mount")]
mod mount;
mod policy;
mod privacy;
mod recheck;
mod recover;
mod replicate;
mod retain;
mod retire;
mod rollback;
mod select;
mod serve;
mod shield;
mod shortfall;
mod snapshots;
mod source;
mod stats;
mod status;
mod tenant;
mod tools;
mod unforget;
mod upkeep;
mod volume;

use anyhow::Result;
use clap::Subcommand;

use crate::{
    context::{Context, Need},
    exit::Outcome,
    interrupt,
};

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Create a store
    Init(init::Init),
    /// Back up files, standard input or a command's output
    Backup(backup::Backup),
    /// List snapshots, oldest first
    Snapshots(snapshots::Snapshots),
    /// Write a stream, or one file, to standard output
    Cat(extract::Cat),
    /// Restore a snapshot under a folder
    Restore(extract::Restore),
    /// Write a snapshot as a tar archive
    Export(extract::Export),
    /// List the files in a snapshot
    Ls(browse::Ls),
    /// Show what changed between two snapshots
    Diff(browse::Diff),
    /// Find files by name in all snapshots
    Find(browse::Find),
    /// Mount snapshots read-only, until interrupted
    #[cfg(feature = "mount")]
    Mount(mount::Mount),
    /// Create, snapshot and serve block volumes
    #[command(subcommand)]
    Volume(volume::Volume),
    /// Forget snapshots, by name or by retention rules
    Forget(forget::Forget),
    /// Bring forgotten snapshots back
    Unforget(unforget::Unforget),
    /// Apply the policy's retention rules, and free what no snapshot needs
    Gc(upkeep::Gc),
    /// Shrink the store, and lay the newest snapshots out for quick restores
    Optimize(upkeep::Optimize),
    /// Read and verify the store, and name what is damaged
    Check(check::Check),
    /// Mend what parity and later backups can, and record what is lost
    Repair,
    /// Show how much is stored, and what reduction saved
    Stats,
    /// Show whether each job has a recent, complete snapshot, and how upkeep went
    Status(status::Status),
    /// Tell `status` to expect no more backups of a job
    Retire(retire::Retire),
    /// Add, list, freeze and remove tenants, and set their retention and limits
    #[command(subcommand)]
    Tenant(tenant::Tenant),
    /// Add, list and revoke identities
    #[command(subcommand)]
    Identity(identity::Identity),
    /// Show or apply the whole policy as one file
    #[command(subcommand)]
    Policy(policy::Policy),
    /// Manage the owner's keys, and rotate the store's
    #[command(subcommand)]
    Key(key::Key),
    /// Show and set how the clients of a client-encrypted store get their keys
    #[command(subcommand)]
    Encryption(encryption::Encryption),
    /// Show what the daemon can prove about itself
    Attest,
    /// Make a store usable on a new machine or under a new enclave
    Recover(recover::Recover),
    /// Tell all clients to go on with a store that has been put back from an older copy
    AcceptRollback,
    /// Bring a second copy of --store up to date; it needs no key
    Replicate(replicate::Replicate),
    /// Measure what each privacy scheme would save of your data, and let the host learn
    Leakage(leakage::Leakage),
    /// Run the daemon
    Serve(serve::Serve),
    /// Run the key service of a client-encrypted store, apart from its daemon
    KeyServer(key_server::KeyServer),
    /// Examine a signed enclave
    #[command(subcommand)]
    Enclave(tools::Enclave),
    /// Print a shell's completion script
    Completions(tools::Completions),
    /// Print the manual page
    Man(tools::Man),
}

impl Command {
    pub(crate) fn is_daemon(&self) -> bool {
        matches!(self, Self::Serve(_) | Self::KeyServer(_))
    }

    pub(crate) fn need(&self) -> Need {
        match self {
            Self::Snapshots(_)
            | Self::Cat(_)
            | Self::Restore(_)
            | Self::Export(_)
            | Self::Ls(_)
            | Self::Diff(_)
            | Self::Find(_)
            | Self::Stats
            | Self::Status(_)
            | Self::Attest => Need::Reading,
            #[cfg(feature = "mount")]
            Self::Mount(_) => Need::Reading,
            Self::Tenant(tenant::Tenant::List)
            | Self::Volume(volume::Volume::List)
            | Self::Identity(identity::Identity::List)
            | Self::Policy(policy::Policy::Show)
            | Self::Encryption(encryption::Encryption::Show)
            | Self::Key(key::Key::List | key::Key::Verify) => Need::Reading,
            Self::Recover(command) if command.only_seals() => Need::Sealing,
            Self::Check(_) => Need::Checking,
            Self::Backup(_) => Need::Storing,
            Self::Volume(volume::Volume::Serve(_)) => Need::Serving,
            Self::Gc(_) | Self::Optimize(_) | Self::Repair => Need::Reducing,
            _ => Need::Writing,
        }
    }

    /// A signal is how these are meant to end, so they see to it themselves.
    pub(crate) fn ends_on_signal(&self) -> bool {
        match self {
            Self::Serve(_) | Self::KeyServer(_) | Self::Volume(volume::Volume::Serve(_)) => true,
            #[cfg(feature = "mount")]
            Self::Mount(_) => true,
            _ => false,
        }
    }

    /// `definition` builds the whole command line, which `completions` and `man` describe.
    pub(crate) async fn run(
        self,
        context: &Context,
        definition: fn() -> clap::Command,
    ) -> Result<Outcome> {
        let ends_on_signal = self.ends_on_signal();
        let work = self.dispatch(context, definition);
        if ends_on_signal { work.await } else { interrupt::cancels(work).await }
    }

    async fn dispatch(
        self,
        context: &Context,
        definition: fn() -> clap::Command,
    ) -> Result<Outcome> {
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
            Self::Repair => return check::repair(context).await,
            Self::Check(command) => command.run(context).await,
            Self::Init(command) => command.run(context).await,
            Self::Snapshots(command) => command.run(context).await,
            Self::Volume(command) => command.run(context).await,
            Self::Forget(command) => command.run(context).await,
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
            Self::Enclave(command) => command.run(context),
            Self::Completions(command) => command.run(definition()),
            Self::Man(command) => command.run(definition()),
        }
        .map(|()| Outcome::Done)
    }
}
