//! Journals: named strings of bytes that can only grow. `sealstore-objects` keeps a bucket in one.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use futures_util::FutureExt;
use sealstore_proto::{
    internal::Rpc,
    limits::check_volume_name,
    v1::{self, reply, request},
};

use crate::{Client, Error, Result, Snapshot, SnapshotId, Upload, transport::session::Session};

/// A client-encrypted upload keeps the read key that it began with. It is not used again past this
/// age, so that it stops using a key that a revoked reader has.
pub(crate) const MAX_ENCRYPTED_UPLOAD_AGE: Duration = Duration::from_secs(60);

/// A journal, as it was when it was listed or changed.
///
/// The store refuses any commit that would alter what a journal holds. To drop bytes, a writer
/// [replaces](JournalWriter::replace) it, and the old one can be read for the undo period.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Journal {
    /// Its id, by which it can be read and copied from like a snapshot.
    pub id: SnapshotId,
    /// Its name, which no other journal of the tenant has.
    pub name: String,
    /// Its bytes.
    pub size: u64,
    /// When it was made, or the first of those that it has replaced, by the server's clock.
    pub created: SystemTime,
    /// Whether a repair has found that part of it is lost.
    pub damaged: bool,
    /// In a listing: what is left of the tenant's quota, if it has one.
    pub quota_room: Option<u64>,
    version: u64,
}

/// What the store is to know of a commit to a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Appended {
    /// It completes a backup, and so keeps the tenant from being late.
    Backup,
    /// It only records a deletion, so it may exceed the quota a little.
    Deletion,
    /// Neither.
    Other,
}

impl Journal {
    fn from_wire(mut wire: v1::Snapshot) -> Result<Self> {
        let state = wire.volume.take().ok_or_else(Error::unexpected_reply)?;
        let since_1970 = Duration::from_secs(state.created.try_into().unwrap_or_default());
        let created = UNIX_EPOCH.checked_add(since_1970).ok_or_else(Error::unexpected_reply)?;
        let Snapshot { id, name, size, damaged, .. } = Snapshot::from_wire(wire)?;
        Ok(Self { id, name, size, created, damaged, quota_room: None, version: state.version })
    }

    fn deletion(&self) -> v1::DeleteVolume {
        v1::DeleteVolume { id: self.id.to_wire(), version: self.version }
    }
}

/// Lists and deletes a tenant's journals. It keeps its session, so that asking again is quick.
pub struct Journals {
    client: Client,
    session: Option<Session>,
}

impl Journals {
    /// The journals of the client's tenant.
    pub fn new(client: Client) -> Self {
        Self { client, session: None }
    }

    /// The journals as they are now, by name.
    pub async fn list(&mut self) -> Result<Vec<Journal>> {
        let request = request::Kind::ListJournals(v1::ListVolumes {});
        let reply::Kind::Snapshots(page) = self.call(request).await? else {
            return Err(Error::unexpected_reply());
        };
        let all = page.snapshots.into_iter().map(Journal::from_wire);
        let all = all.map(|it| it.map(|it| Journal { quota_room: page.quota_room, ..it }));
        let mut all = all.collect::<Result<Vec<_>>>()?;
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// The last content of the journals that were deleted or replaced within the undo period, the
    /// earliest first.
    pub async fn former(&self) -> Result<Vec<Snapshot>> {
        let mut all = self
            .client
            .list(v1::ListSnapshots { forgotten: true, journals: true, ..Default::default() })
            .await?;
        all.reverse();
        Ok(all)
    }

    /// Deletes a journal, unless it has changed since. It takes the right to delete.
    pub async fn delete(&mut self, journal: &Journal) -> Result<()> {
        match self.call(request::Kind::DeleteVolume(journal.deletion())).await? {
            reply::Kind::Accepted(_) => Ok(()),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// The session is put back only with its answer, so a call that is cancelled leaves no reply
    /// for the next one to mistake for its own.
    async fn call(&mut self, request: request::Kind) -> Result<reply::Kind> {
        let mut session = match self.session.take() {
            Some(session) => session,
            None => self.client.connection.session(Rpc::Manage).await?,
        };
        let reply = session.call(request).await?;
        self.session = Some(session);
        Ok(reply)
    }
}

/// Makes commits of journals, one after another. It takes the rights to read and write.
///
/// Each commit is durable when it returns, and leaves the writer empty for the next. One that was
/// built on a journal that has changed since fails with [`Error::Conflict`].
pub struct JournalWriter {
    upload: Upload,
    opened: Instant,
}

impl JournalWriter {
    /// Starts a session.
    pub async fn open(client: &Client) -> Result<Self> {
        let mut upload = client.upload().await?;
        upload.begin(request::Kind::BeginJournal(v1::BeginJournal {})).await?;
        Ok(Self { upload, opened: Instant::now() })
    }

    /// Whether it is fit for another commit, as far as can be told without asking the daemon.
    pub fn is_usable(&mut self) -> bool {
        let is_too_old =
            self.upload.is_client_encrypted() && self.opened.elapsed() >= MAX_ENCRYPTED_UPLOAD_AGE;
        !is_too_old && self.upload.failed().now_or_never().is_none()
    }

    /// Takes the chunks and the copies of the next commit.
    pub fn upload(&mut self) -> &mut Upload {
        &mut self.upload
    }

    /// Begins the next version of `journal` with all that it holds.
    pub async fn extend(&mut self, journal: &Journal) -> Result<()> {
        self.upload.check_volume(journal.id, &journal.name, journal.size).await?;
        self.upload.copy(journal.id, 0..journal.size).await
    }

    /// Lets the next copies reach what `journal` has gained since this commit first copied from it.
    pub async fn catch_up_with(&mut self, journal: &Journal) -> Result<()> {
        self.upload.renew_source(journal.id).await
    }

    /// Commits the next version of the journal that was [extended](Self::extend).
    pub async fn append(&mut self, journal: &Journal, what: Appended) -> Result<Journal> {
        let (is_backup, uses_slack) = (what == Appended::Backup, what == Appended::Deletion);
        let (id, version) = (journal.id.to_wire(), journal.version);
        self.commit(
            &journal.name,
            v1::CommitVolume { id, version, uses_slack, is_backup, ..Default::default() },
        )
        .await
    }

    /// Commits a new journal.
    pub async fn create(&mut self, name: &str) -> Result<Journal> {
        check_volume_name(name).map_err(Error::invalid)?;
        self.commit(name, v1::CommitVolume { name: name.into(), ..Default::default() }).await
    }

    /// Commits a new journal in the place of `old`. It takes the right to delete too.
    pub async fn replace(&mut self, old: &Journal) -> Result<Journal> {
        let (name, replaces) = (old.name.clone(), Some(old.deletion()));
        let commit = v1::CommitVolume { name, replaces, uses_slack: true, ..Default::default() };
        self.commit(&old.name, commit).await
    }

    async fn commit(&mut self, name: &str, commit: v1::CommitVolume) -> Result<Journal> {
        Journal::from_wire(self.upload.commit_volume(name, commit).await?)
    }
}
