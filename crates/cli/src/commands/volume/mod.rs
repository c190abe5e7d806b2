//! The `volume` command.

mod serve;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use sealstore_agent::escape;
use sealstore_client::{Description, Error, Part};
use serde_json::{Value, json};

use super::{init, select::SnapshotChoice};
use crate::{
    context::CommandContext,
    exit::usage,
    options::values::{Size, exact},
    output::{self, headed_table, local_time, logging, size},
};

#[derive(Debug, Subcommand)]
pub(crate) enum VolumeCommand {
    /// Create an empty volume, or a clone of a backed-up disk image
    Create(VolumeCreateArgs),
    /// List the tenant's volumes
    List,
    /// Change the size of a volume that is not being served
    Resize(VolumeResizeArgs),
    /// Delete a volume; its content stays as a forgotten snapshot for the undo period
    Delete(VolumeChoice),
    /// Make an ordinary snapshot of all that was flushed
    Snapshot(VolumeSnapshotArgs),
    /// Serve a volume over NBD on this machine, until interrupted
    Serve(serve::VolumeServeArgs),
    /// Take a volume from whoever serves it, who loses what they have not flushed
    Evict(VolumeChoice),
}

#[derive(Debug, Args)]
pub(crate) struct VolumeCreateArgs {
    /// Its name
    volume: String,
    /// Its size, such as 20GiB; for a clone, by default the image's
    #[arg(long, required_unless_present = "from")]
    size: Option<Size>,
    /// Clone this snapshot, copying nothing
    #[arg(long, value_name = "SNAPSHOT")]
    from: Option<String>,
    /// The image, if that snapshot holds several files
    #[arg(long, requires = "from")]
    path: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub(crate) struct VolumeChoice {
    /// The volume's name
    volume: String,
}

#[derive(Debug, Args)]
pub(crate) struct VolumeResizeArgs {
    #[command(flatten)]
    which: VolumeChoice,
    /// The new size, such as 40GiB
    size: Size,
    /// Allow a smaller size, which destroys what lies beyond it
    #[arg(long)]
    shrink: bool,
}

#[derive(Debug, Args)]
pub(crate) struct VolumeSnapshotArgs {
    /// The volume's name
    volume: String,
    /// The snapshot's name; by default the volume's
    #[arg(long)]
    name: Option<String>,
    /// Tag the snapshot
    #[arg(long)]
    tag: Vec<String>,
}

impl VolumeCommand {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        match self {
            Self::Create(create) => create.run(context).await,
            Self::List => list(context).await,
            Self::Resize(resize) => resize.run(context).await,
            Self::Delete(which) => delete(context, &which).await,
            Self::Snapshot(snapshot) => snapshot.run(context).await,
            Self::Evict(which) => evict(context, &which).await,
            Self::Serve(serve) => serve.run(context).await,
        }
    }
}

impl VolumeCreateArgs {
    async fn run(self, context: &CommandContext) -> Result<()> {
        let wanted = self.size.map(|size| size.0.as_u64());
        if wanted == Some(0) {
            return Err(usage("a volume cannot be empty; give a --size such as 20GiB"));
        }
        if let Some(store) = context.options.store().filter(|_| self.from.is_none()) {
            init::prepare_for_backup(context, store).await?;
        }
        let (client, mut parts) = (context.client().await?, Vec::new());
        if let Some(snapshot) = self.from {
            let mut archive =
                SnapshotChoice { snapshot, before: None }.open_with(context, &client).await?;
            if archive.snapshot().damaged {
                return Err(Error::Damaged.into());
            }
            parts = archive.parts(self.path.as_deref()).await?;
        }
        let image = parts.iter().map(Part::size).fold(0, u64::saturating_add);
        let Some(more) = wanted.unwrap_or(image).checked_sub(image) else {
            bail!("the image has {}; give no smaller --size", exact(image));
        };
        parts.push(Part::Zeros(more));
        print(context, "created", &client.create_volume(&self.volume, parts).await?)
    }
}

async fn list(context: &CommandContext) -> Result<()> {
    let volumes = context.client().await?.volumes().await?;
    let row = |volume: &sealstore_client::Volume| {
        let mark = if volume.damaged { " (DAMAGED)" } else { "" };
        let holder = volume.holder.as_ref().map(|holder| escape(holder).to_string());
        let name = format!("{}{mark}", escape(&volume.name));
        [name, size(volume.size), local_time(volume.time), holder.unwrap_or_default()]
    };
    let text = headed_table(["NAME", "SIZE", "CHANGED", "SERVED AT"], volumes.iter().map(row));
    context.print.result(volumes.iter().map(json).collect(), text)
}

impl VolumeResizeArgs {
    async fn run(self, context: &CommandContext) -> Result<()> {
        let (client, wanted) = (context.client().await?, self.size.0.as_u64());
        let volume = client.volume(&self.which.volume).await?;
        let now = volume.size;
        if wanted < now && !self.shrink {
            bail!(
                "the volume has {}; pass --shrink to destroy what lies beyond {}",
                exact(now),
                exact(wanted)
            );
        }
        print(context, "resized", &client.resize_volume(&volume, wanted).await?)
    }
}

async fn evict(context: &CommandContext, which: &VolumeChoice) -> Result<()> {
    let client = context.client().await?;
    print(context, "freed", &client.evict_holder(&client.volume(&which.volume).await?).await?)
}

async fn delete(context: &CommandContext, which: &VolumeChoice) -> Result<()> {
    let client = context.client().await?;
    let volume = client.volume(&which.volume).await?;
    client.delete_volume(&volume).await?;
    print(context, "deleted", &volume)?;
    logging::note(format!(
        "Until the undo period ends, `sealstore unforget {}` brings its content back as a snapshot.",
        volume.id
    ));
    Ok(())
}

impl VolumeSnapshotArgs {
    async fn run(self, context: &CommandContext) -> Result<()> {
        let description =
            Description::new(self.name.as_ref().unwrap_or(&self.volume)).tags(self.tag);
        description.check().map_err(usage)?;
        let client = context.client().await?;
        let made = client.snapshot_volume(&client.volume(&self.volume).await?, description).await?;
        let text = format!("saved {} as {}: {}", made.id, escape(&made.name), size(made.size));
        context.print.result(output::json::snapshot(&made), text)
    }
}

fn print(context: &CommandContext, done: &str, volume: &sealstore_client::Volume) -> Result<()> {
    let text = format!("{done} the volume {}: {}", escape(&volume.name), size(volume.size));
    context.print.result(json(volume), text)
}

fn json(volume: &sealstore_client::Volume) -> Value {
    json!({
        "id": volume.id.to_string(),
        "name": volume.name,
        "size": volume.size,
        "time": output::json::time(volume.time),
        "holder": volume.holder,
        "damaged": volume.damaged,
    })
}
