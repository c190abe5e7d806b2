//! A tenant's view of a store.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use futures_util::TryStreamExt;
use sealstore_authority::{Digest, StoreId, retention};
use sealstore_proto::{
    internal::Rpc,
    limits::{DEFAULT_MAX_AGE_SECONDS, MAX_LIST_ITEMS, MAX_NAME_BYTES},
    v1::{self, reply, request},
};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{
    Attestation, Check, ConnectOptions, Description, Download, Error, Gc, Identity, KeySource,
    Optimize, Repair, Result, Selector, Snapshot, SnapshotId, SnapshotQuery, Snapshots, Stats,
    Status, StreamBackup, StreamRestore, TagEdit, Upload,
    clock::unix_seconds,
    connection::{Connection, TrustAnchor},
    transport::link::Link,
};

/// A connection to a store, acting for one tenant. Clones share it, and may work in parallel.
#[derive(Clone)]
pub struct Client {
    pub(crate) connection: Arc<Connection>,
    pub(crate) store: StoreId,
    pub(crate) is_client_encrypted: bool,
}

impl Client {
    /// Connects to the daemon at `url` (`https://HOST:PORT`) and attests it. Every later
    /// operation attests again, and reconnects if need be.
    pub async fn connect(url: &str, identity: &Identity, options: ConnectOptions) -> Result<Self> {
        let link = Link::remote(url, &identity.key, Some(&identity.outer_ca))?;
        let anchor = TrustAnchor::Identity(identity.pin.clone());
        Self::attested(Arc::new(Connection::new(link, &identity.key, anchor, options)?)).await
    }

    pub(crate) async fn attested(connection: Arc<Connection>) -> Result<Self> {
        let (_, header) = connection.attest_ready().await?;
        let is_client_encrypted = header.client_encryption().is_some();
        Ok(Self { connection, store: header.store(), is_client_encrypted })
    }

    /// Backs up all that `reader` yields. Await the result to run it. If the reader fails, or
    /// the future is dropped, there is no snapshot.
    ///
    /// This keeps no cache, so it sends every byte. `sealstore_agent::Backup` sends only what has
    /// changed.
    pub fn backup<'a, R>(
        &self,
        description: impl Into<Description>,
        reader: R,
    ) -> StreamBackup<'a, R>
    where
        R: AsyncRead + Unpin + Send + 'a,
    {
        StreamBackup::new(self.connection.clone(), description.into(), reader)
    }

    /// Writes a stream to `writer`. Await the result to run it. A tree is [refused](Error::IsTree).
    pub fn restore<'a, W>(&self, snapshot: impl Into<Selector>, writer: W) -> StreamRestore<'a, W>
    where
        W: AsyncWrite + Unpin + Send + 'a,
    {
        StreamRestore::new(self.connection.clone(), snapshot.into(), writer)
    }

    /// Starts a snapshot that the caller builds chunk by chunk.
    pub async fn upload(&self) -> Result<Upload> {
        Upload::start(&self.connection).await
    }

    /// Opens a snapshot, to read it like a file or to fetch ranges of it.
    pub async fn download(&self, snapshot: impl Into<Selector>) -> Result<Download> {
        Download::start(&self.connection, snapshot.into()).await
    }

    /// The tenant's snapshots, oldest first. That is the order in which they arrived, whatever the
    /// clock did, except that an import goes where its date puts it.
    pub async fn snapshots(&self) -> Result<Vec<Snapshot>> {
        self.list(Default::default()).await.map(oldest_first)
    }

    /// The tenant's snapshots as they come from the daemon, starting with the latest to arrive.
    /// Unlike [`Client::snapshots`], this fetches little more than is taken.
    ///
    /// If its session is lost, as after a long pause, it goes on in another and repeats nothing. A
    /// snapshot that has arrived meanwhile then comes out of its order.
    pub fn list_snapshots(&self) -> Snapshots {
        Snapshots::new(self.clone(), Default::default())
    }

    /// Whether `query` finds any snapshot.
    pub async fn has_snapshot(&self, query: SnapshotQuery) -> Result<bool> {
        Ok(Snapshots::new(self.clone(), query).try_next().await?.is_some())
    }

    /// The snapshots that `query` asks for, in the order of [`Client::snapshots`]. The daemon
    /// finds them without reading the others.
    pub async fn snapshots_matching(&self, query: &SnapshotQuery) -> Result<Vec<Snapshot>> {
        let mut listed = self.list(query.to_wire()).await?;
        listed.retain(|snapshot| query.takes(snapshot));
        Ok(oldest_first(listed))
    }

    /// The snapshots in the order in which they arrived, imports included. Retention rules
    /// need this order.
    pub async fn arrivals(&self) -> Result<Vec<Snapshot>> {
        Ok(self.list(Default::default()).await?.into_iter().rev().collect())
    }

    /// The tenant's forgotten snapshots that can still be brought back, oldest first.
    pub async fn forgotten_snapshots(&self) -> Result<Vec<Snapshot>> {
        self.list(v1::ListSnapshots { forgotten: true, ..Default::default() })
            .await
            .map(oldest_first)
    }

    /// Lists the snapshots, starting with the latest to arrive.
    pub(crate) async fn list(&self, which: v1::ListSnapshots) -> Result<Vec<Snapshot>> {
        match self.list_once(which.clone()).await {
            // Garbage collection rewrote the snapshot list during the listing. It does that at most
            // once in a run, so one retry is enough.
            Err(Error::Conflict) => self.list_once(which).await,
            listed => listed,
        }
    }

    async fn list_once(&self, which: v1::ListSnapshots) -> Result<Vec<Snapshot>> {
        let mut session = self.connection.session(Rpc::List).await?;
        session.queue(request::Kind::ListSnapshots(which))?;
        let mut snapshots = Vec::new();
        loop {
            let reply::Kind::Snapshots(page) = session.receive().await? else {
                return Err(Error::unexpected_reply());
            };
            for snapshot in page.snapshots {
                snapshots.push(Snapshot::from_wire(snapshot)?);
            }
            if page.last {
                return Ok(snapshots);
            }
        }
    }

    /// Removes snapshots from the tenant's history. They can be brought back until garbage
    /// collection runs after the undo period. Each batch of 4,096 is removed atomically, and
    /// one with a [pinned](Client::pin) snapshot is refused.
    pub async fn forget(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.set_forgotten(snapshots, request::Kind::Forget).await
    }

    /// Forgets snapshots that retention rules have chosen. It fails with [`Error::Conflict`] if
    /// one has meanwhile become the latest of its name, or the newest that is complete, or has a
    /// tag that the policy keeps.
    pub async fn expire(&self, snapshots: &[SnapshotId]) -> Result<()> {
        let by_rule = |forget| request::Kind::Forget(v1::Forget { by_rule: true, ..forget });
        self.set_forgotten(snapshots, by_rule).await
    }

    /// Brings forgotten snapshots back. Each batch of 4,096 is brought back atomically.
    pub async fn unforget(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.set_forgotten(snapshots, request::Kind::Unforget).await
    }

    /// Edits the tags of listed snapshots. It takes the right to delete, since tags decide what
    /// retention rules forget. Each batch of 4,096 is changed atomically.
    ///
    /// A writer's signature goes on covering the tags that a snapshot was made with, and not these.
    pub async fn edit_tags(&self, snapshots: &[SnapshotId], edit: &TagEdit) -> Result<()> {
        edit.check()?;
        let request =
            |snapshots| request::Kind::EditTags(v1::EditTags { snapshots, ..edit.0.clone() });
        self.change_snapshots(snapshots, request).await
    }

    /// Pins listed snapshots, so that no rule and no [`Client::forget`] removes them. It takes the
    /// right to delete. Each batch of 4,096 is pinned atomically.
    pub async fn pin(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.change_snapshots(snapshots, |snapshots| set_pinned(snapshots, true)).await
    }

    /// Takes pins away. It takes the right to delete, and for the owner's pins the owner's key.
    pub async fn unpin(&self, snapshots: &[SnapshotId]) -> Result<()> {
        self.change_snapshots(snapshots, |snapshots| set_pinned(snapshots, false)).await
    }

    /// Sends the request that `change` makes of each batch of ids.
    async fn change_snapshots(
        &self,
        snapshots: &[SnapshotId],
        change: impl Fn(Vec<Bytes>) -> request::Kind,
    ) -> Result<()> {
        let mut session = self.connection.session(Rpc::Manage).await?;
        for batch in snapshots.chunks(MAX_LIST_ITEMS) {
            session.change(change(batch.iter().map(|id| id.to_wire()).collect())).await?;
        }
        Ok(())
    }

    async fn set_forgotten(
        &self,
        snapshots: &[SnapshotId],
        change: fn(v1::Forget) -> request::Kind,
    ) -> Result<()> {
        let request = |snapshots| {
            let client_time = Some(unix_seconds(SystemTime::now()));
            change(v1::Forget { snapshots, by_rule: false, client_time })
        };
        self.change_snapshots(snapshots, request).await
    }

    /// Says that no more backups are expected of a job, until another arrives. `name` is the job's,
    /// or that of one of its snapshots. The snapshots are kept. It takes the right to delete.
    pub async fn retire(&self, name: &str) -> Result<()> {
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            return Err(Error::invalid("a job's name is 1 to 4,096 bytes long"));
        }
        let mut session = self.connection.session(Rpc::Manage).await?;
        session.change(request::Kind::RetireJob(v1::RetireJob { name: name.into() })).await
    }

    /// Applies the policy's retention rules, and frees what no snapshot of any tenant needs. It
    /// takes the right to maintain. Await the result to run it; dropping it stops it safely.
    pub fn gc<'a>(&self) -> Gc<'a> {
        Gc::new(self.connection.clone())
    }

    /// Makes the store smaller, and its newest snapshots quicker to restore. It takes the right
    /// to maintain. Await the result to run it; dropping it stops it safely.
    pub fn optimize<'a>(&self) -> Optimize<'a> {
        Optimize::new(self.connection.clone())
    }

    /// Reads and verifies the store, or without the right to maintain, the tenant's snapshots.
    /// Await the result to run it. Damage is no error, but is in the report.
    pub fn check<'a>(&self) -> Check<'a> {
        Check::new(self.connection.clone())
    }

    /// Checks the store, mends what parity and later backups can, and records what is lost. It
    /// takes the right to maintain. Await the result to run it; dropping it stops it safely.
    pub fn repair<'a>(&self) -> Repair<'a> {
        Repair::new(self.connection.clone())
    }

    /// The totals that this identity may see.
    pub async fn stats(&self) -> Result<Stats> {
        let mut session = self.connection.session(Rpc::Manage).await?;
        match session.call(request::Kind::GetStats(v1::GetStats {})).await? {
            reply::Kind::Stats(stats) => Ok(Stats::from_wire(stats)),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// How each tenant's jobs are doing, and how upkeep went, as far as this identity may see. A job
    /// is late once its last complete snapshot is 26 hours old.
    pub async fn status(&self) -> Result<Status> {
        self.status_with(Duration::from_secs(DEFAULT_MAX_AGE_SECONDS)).await
    }

    /// Like [`Client::status`], but a job is late once its last complete snapshot is `max_age` old.
    pub async fn status_with(&self, max_age: Duration) -> Result<Status> {
        let max_age_seconds = Some(max_age.as_secs());
        self.get_status(v1::GetStatus { max_age_seconds, omits_jobs: false }).await
    }

    /// Like [`Client::status`], but quick however many snapshots there are. It says nothing of the
    /// tenants' jobs, so it cannot show that all is well.
    pub async fn status_without_jobs(&self) -> Result<Status> {
        self.get_status(v1::GetStatus { max_age_seconds: None, omits_jobs: true }).await
    }

    async fn get_status(&self, request: v1::GetStatus) -> Result<Status> {
        let mut session = self.connection.session(Rpc::Manage).await?;
        match session.call(request::Kind::GetStatus(request)).await? {
            reply::Kind::Status(status) => {
                Ok(Status::from_wire(status, self.connection.has_gone_back()))
            }
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Attests the daemon, and returns what was proved.
    pub async fn attest(&self) -> Result<Attestation> {
        self.connection.attestation().await
    }

    /// Gives direct access to the key service, for sealstore's own tests and benchmarks.
    #[doc(hidden)]
    pub fn key_source(&self) -> Result<KeySource> {
        KeySource::new(self.connection.clone())
    }

    /// The store's id.
    pub fn store(&self) -> StoreId {
        self.store
    }

    /// Hex digits that stand for this store and tenant, to name a local cache with.
    pub fn cache_key(&self) -> String {
        let key = Digest::of(&[self.store.as_bytes(), self.connection.tenant().as_bytes()]);
        format!("{key:.32}")
    }

    /// Stops an embedded daemon and releases its store. Does nothing to a remote one.
    pub async fn close(self) -> Result<()> {
        self.connection.link.close().await
    }
}

fn oldest_first(latest_first: Vec<Snapshot>) -> Vec<Snapshot> {
    let arrivals: Vec<_> = latest_first.iter().map(Into::into).collect();
    let mut slots: Vec<_> = latest_first.into_iter().map(Some).collect();
    let places = retention::newest_first(&arrivals).into_iter().rev();
    places.filter_map(|place| slots[place].take()).collect()
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("store", &self.store).finish_non_exhaustive()
    }
}

fn set_pinned(snapshots: Vec<Bytes>, pinned: bool) -> request::Kind {
    request::Kind::SetPinned(v1::SetPinned { snapshots, pinned })
}
