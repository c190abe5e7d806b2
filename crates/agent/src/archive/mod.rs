//! Reads a snapshot as a tree of files.

mod chooser;
mod diff;
mod entries;
mod extract;
mod fetcher;
mod gap;
mod losses;
mod nodes;
mod positions;
mod recovered;

use std::ops::Range;
use std::path::Path;

use sealstore_client::{Client, Part, Selector, Snapshot};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use crate::event::{Observer, Reporter};
use crate::manifest::{FOOTER_BYTES, NodeRef};
use crate::retry::Backoff;
use crate::{Entry, Error, Event, Kind, Patterns, Report, Result, Retry, TreePath};
pub use diff::{Change, Diff};
pub use entries::Entries;
use entries::Filter;
pub use extract::Extract;
pub(crate) use extract::{Item, Items, ORPHAN, STAND_IN};
use fetcher::Fetcher;
pub(crate) use fetcher::Piece;
pub use gap::Gap;
pub use losses::{Loss, Losses};
use nodes::Nodes;
pub(crate) use positions::Found;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// An open snapshot. Each method fetches only the parts that it needs.
///
/// A stream looks like a tree of one file, which is named after the snapshot. A snapshot opens
/// even if its manifest is damaged; what needs a lost part fails with [`Error::ListingLost`].
pub struct Archive {
    snapshot: Snapshot,
    fetcher: Fetcher,
    nodes: Nodes,
}

impl Archive {
    /// Opens a snapshot by its name, its id or a prefix of that. A lost connection is retried as
    /// [`Retry::default`] says.
    pub async fn open(client: &Client, selector: impl Into<Selector>) -> Result<Self> {
        Self::open_with(client, selector, Retry::default(), |_| {}).await
    }

    /// Likewise, with [`retry`](Self::retry) and [`on_event`](Self::on_event) in force from the
    /// first request on.
    pub async fn open_with(
        client: &Client,
        selector: impl Into<Selector>,
        retry: Retry,
        callback: impl Fn(Event<'_>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let (selector, mut backoff) =
            (selector.into(), Backoff::new(retry, Observer::new(callback)));
        let download = loop {
            match client.download(selector.clone()).await {
                Ok(download) => break download,
                Err(error) => backoff.wait(error.into()).await?,
            }
        };
        backoff.reset();
        let mut snapshot = download.snapshot().clone();
        let mut fetcher = Fetcher::new(client.clone(), download, backoff);
        recovered::find_manifest(&mut snapshot, &mut fetcher).await?;
        let nodes = if snapshot.manifest_size == 0 {
            Nodes::single(stream_entry(&snapshot))
        } else {
            let end = snapshot.size.saturating_add(snapshot.manifest_size);
            match fetcher.fetch(end.saturating_sub(FOOTER_BYTES)..end).await? {
                Some(footer) => {
                    Nodes::new(NodeRef::root(&footer, snapshot.size..end)?, snapshot.size)
                }
                None => Nodes::without_footer(),
            }
        };
        Ok(Self { snapshot, fetcher, nodes })
    }

    /// Sets how a lost connection is retried. Reading goes on from where it stopped.
    pub fn retry(mut self, retry: Retry) -> Self {
        self.fetcher.backoff = Backoff::new(retry, self.fetcher.backoff.observer);
        self
    }

    /// Calls `callback` with the progress, entries and problems of what is read from here on.
    pub fn on_event(mut self, callback: impl Fn(Event<'_>) + Send + Sync + 'static) -> Self {
        self.fetcher.backoff.observer = Observer::new(callback);
        self
    }

    /// The snapshot.
    pub fn snapshot(&self) -> &Snapshot {
        &self.snapshot
    }

    /// The entry at `path`, which is taken as [`TreePath::new`] takes it.
    pub async fn entry(&mut self, path: impl AsRef<Path>) -> Result<Entry> {
        let path = TreePath::new(path);
        self.lookup(&path).await?.map(|(_, entry)| entry).ok_or(Error::NotFound(path))
    }

    /// `path` and all under it, in order. The empty path lists the whole snapshot.
    pub async fn list(&mut self, path: impl AsRef<Path>) -> Result<Entries<'_>> {
        let ordinals = self.existing_subtree(TreePath::new(path)).await?;
        Ok(Entries::new(self, ordinals, Filter::All))
    }

    /// What is directly in the directory `path`; for anything else, just its own entry.
    pub async fn children(&mut self, path: impl AsRef<Path>) -> Result<Entries<'_>> {
        let path = TreePath::new(path);
        let ordinals = self.existing_subtree(path.clone()).await?;
        let filter = match self.lookup(&path).await {
            Ok(Some((_, own))) if !own.is_directory() => Filter::All,
            Ok(_) | Err(Error::ListingLost(_)) => Filter::ChildrenOf(path),
            Err(error) => return Err(error),
        };
        Ok(Entries::new(self, ordinals, filter))
    }

    /// The entries that `patterns` match. A pattern with no leading `/` matches at any depth.
    pub async fn find(&mut self, patterns: &Patterns) -> Result<Entries<'_>> {
        let ordinals = self.subtree(&patterns.scope()).await?;
        Ok(Entries::new(self, ordinals, Filter::Matching(patterns.selector()?)))
    }

    /// Writes the file at `path` to `out`. A stream or a snapshot of one file needs no path.
    ///
    /// It stops with an error at damage, and all that it wrote before is right.
    pub async fn cat(
        &mut self,
        path: Option<&Path>,
        mut out: impl AsyncWrite + Unpin,
    ) -> Result<Report> {
        let entry = self.file(path).await?;
        let mut reporter = self.reporter();
        let copied = self.copy_out(&entry, 0..entry.size, &mut out, &mut reporter).await;
        copied.and(out.flush().await.map_err(Error::Output))?;
        reporter.entry(&entry);
        Ok(reporter.finish())
    }

    /// The part of a regular file's content that lies in `range`.
    pub async fn read(&mut self, entry: &Entry, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy_out(entry, range, &mut bytes, &mut Reporter::new(Observer::default())).await?;
        Ok(bytes)
    }

    /// What makes a volume a clone of the file at `path`. A stream or a snapshot of one file needs
    /// no path.
    pub async fn parts(&mut self, path: Option<&Path>) -> Result<Vec<Part>> {
        let entry = self.file(path).await?;
        let (mut parts, mut position, mut offset) = (Vec::new(), 0, entry.content.offset);
        for extent in entry.extents() {
            let end = offset.saturating_add(extent.end - extent.start);
            parts.push(Part::Zeros(extent.start - position));
            parts.push(Part::Shared(self.snapshot.id, offset..end));
            (position, offset) = (extent.end, end);
        }
        parts.push(Part::Zeros(entry.size - position));
        Ok(parts)
    }

    async fn file(&mut self, path: Option<&Path>) -> Result<Entry> {
        let entry = match path {
            Some(path) => self.entry(path).await?,
            None => self.only_file().await?,
        };
        if entry.kind == Kind::File { Ok(entry) } else { Err(Error::NotAFile(entry.path)) }
    }

    async fn copy_out(
        &mut self,
        entry: &Entry,
        range: Range<u64>,
        out: &mut (impl AsyncWrite + Unpin),
        reporter: &mut Reporter,
    ) -> Result<()> {
        if entry.kind != Kind::File {
            return Err(Error::NotAFile(entry.path.clone()));
        }
        let end = range.end.min(entry.size);
        let mut position = range.start.min(end);
        // Each wanted extent, and where it is stored.
        let mut parts = Vec::new();
        let mut offset = entry.content.offset;
        for extent in entry.extents() {
            let part = extent.start.max(position)..extent.end.min(end);
            if !part.is_empty() {
                let stored = offset + (part.start - extent.start);
                parts.push((part.start, stored..stored + (part.end - part.start)));
            }
            offset += extent.end - extent.start;
        }
        self.fetcher.start(parts.iter().map(|(_, stored)| stored.clone()));
        for (start, stored) in parts {
            write_zeros(out, start - position).await?;
            position = start + (stored.end - stored.start);
            let mut left = stored.end - stored.start;
            while left > 0 {
                let Piece::Content(piece) = self.fetcher.next_piece().await? else {
                    let (path, offset) = (entry.path.clone(), position - left);
                    return Err(Error::ContentLost { path, offset });
                };
                out.write_all(&piece).await.map_err(Error::Output)?;
                left -= piece.len() as u64;
                reporter.report.totals.bytes += piece.len() as u64;
                reporter.progress();
            }
        }
        write_zeros(out, end - position).await
    }

    async fn only_file(&mut self) -> Result<Entry> {
        let mut only = None;
        let mut entries = self.list("").await?;
        while let Some(entry) = entries.next().await? {
            if entry.kind == Kind::File && only.replace(entry).is_some() {
                return Err(Error::PathNeeded);
            }
        }
        only.ok_or(Error::PathNeeded)
    }

    async fn existing_subtree(&mut self, path: TreePath) -> Result<Range<u64>> {
        let ordinals = self.subtree(&path).await?;
        if ordinals.is_empty() { Err(Error::NotFound(path)) } else { Ok(ordinals) }
    }

    pub(crate) fn reporter(&self) -> Reporter {
        Reporter::new(self.fetcher.backoff.observer.clone())
    }
}

impl std::fmt::Debug for Archive {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Archive").field("snapshot", &self.snapshot).finish_non_exhaustive()
    }
}

async fn write_zeros(out: &mut (impl AsyncWrite + Unpin), mut len: u64) -> Result<()> {
    while len > 0 {
        let zeros = &ZEROS[..len.min(ZEROS.len() as u64) as usize];
        out.write_all(zeros).await.map_err(Error::Output)?;
        len -= zeros.len() as u64;
    }
    Ok(())
}

/// The file that a stream stands for: private to whoever reads it, since it may be a database.
fn stream_entry(snapshot: &Snapshot) -> Entry {
    let path = TreePath::default().join(file_name(&snapshot.name).as_bytes());
    Entry {
        uid: rustix::process::geteuid().as_raw(),
        gid: rustix::process::getegid().as_raw(),
        mtime: snapshot.time.into(),
        size: snapshot.size,
        ..Entry::new(path, Kind::File, 0o600)
    }
}

/// A snapshot's name as one harmless file name.
pub(crate) fn file_name(name: &str) -> String {
    let mut safe = name.replace(|c: char| c == '/' || c.is_control(), "_");
    safe.truncate(safe.floor_char_boundary(200));
    if matches!(safe.as_str(), "" | "." | "..") { "stream".to_owned() } else { safe }
}
