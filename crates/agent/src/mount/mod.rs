//! Snapshots as a read-only FUSE file system.

mod catalog;
mod follower;
mod handler;
mod inodes;
#[cfg(test)]
mod tests;
mod view;

use std::path::{Path, PathBuf};
use std::pin::Pin;

use fuser::{Config, MountOption, Session, SessionUnmounter};
use sealstore_client::{Client, Snapshot};

use crate::{Archive, Error, Result, worker};
use handler::FuseHandler;
use view::InodeView;

/// A mounted file system, which only the user who mounted it can enter. Dropping it unmounts it.
///
/// It is served through the runtime that made it, so do not block all of that runtime's threads
/// on reading it.
pub struct Mount {
    unmounter: SessionUnmounter,
    served: Option<Pin<Box<dyn Future<Output = Result<()>> + Send>>>,
    dir: PathBuf,
}

impl Archive {
    /// Mounts this snapshot's tree on the directory `dir`.
    pub async fn mount(self, dir: impl AsRef<Path>) -> Result<Mount> {
        Mount::start(InodeView::of_one(self), dir.as_ref().to_owned()).await
    }
}

impl Mount {
    /// Mounts `snapshots` on `dir`, each as a directory called `TIME_ID_NAME`, with the time in
    /// UTC. A snapshot is opened when it is first entered.
    pub async fn all(
        client: &Client,
        snapshots: Vec<Snapshot>,
        dir: impl AsRef<Path>,
    ) -> Result<Self> {
        Self::start(InodeView::of_many(client.clone(), &snapshots), dir.as_ref().to_owned()).await
    }

    /// Like [`Mount::all`], but new snapshots show up and forgotten ones go. It also has the links
    /// `latest`, `names/NAME/latest` and `tags/TAG/latest`.
    ///
    /// The snapshots are listed again when somebody looks at them, at most once a second. `choose`
    /// gets each listing, oldest first, and returns those to show in that order. If it returns
    /// `None`, as [`Result::ok`] does for a listing that has failed, the mount stays as it is.
    pub async fn follow(
        client: &Client,
        dir: impl AsRef<Path>,
        choose: impl FnMut(Result<Vec<Snapshot>>) -> Option<Vec<Snapshot>> + Send + 'static,
    ) -> Result<Self> {
        let view = InodeView::following(client.clone(), Box::new(choose)).await?;
        Self::start(view, dir.as_ref().to_owned()).await
    }

    async fn start(view: InodeView, dir: PathBuf) -> Result<Self> {
        let mut config = Config::default();
        let name = MountOption::FSName("sealstore".to_owned());
        config.mount_options = vec![MountOption::RO, MountOption::NoSuid, MountOption::NoDev, name];
        let handler = FuseHandler::new(view, tokio::runtime::Handle::current());
        let path = dir.clone();
        let mut session = worker::spawn(move || {
            Session::new(handler, &path, &config)
                .map_err(|cause| Error::local("mount with FUSE on", &path, cause))
        })
        .await?;
        let (unmounter, path) = (session.unmount_callable(), dir.clone());
        let serve = move || session.run().map_err(|cause| Error::local("serve", &path, cause));
        Ok(Self { unmounter, served: Some(Box::pin(worker::spawn(serve))), dir })
    }

    /// Waits until something else, such as `fusermount -u`, unmounts it. It is safe to cancel.
    pub async fn unmounted(&mut self) -> Result<()> {
        let Some(served) = &mut self.served else { return Ok(()) };
        let result = served.await;
        self.served = None;
        result
    }

    /// Unmounts, and unlike dropping says whether that worked.
    pub fn unmount(mut self) -> Result<()> {
        self.unmounter.unmount().map_err(|cause| Error::local("unmount", &self.dir, cause))
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        let _ = self.unmounter.unmount();
    }
}

impl std::fmt::Debug for Mount {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mount").field("dir", &self.dir).finish_non_exhaustive()
    }
}
