//! Builds and signs the hash tree of an upload to a client-encrypted store.
//!
//! The entries for a copied range come from the earlier snapshot's signed tree. So the writer signs
//! the content that it meant to copy, whatever the daemon does, and it needs no right to read.

use std::{
    collections::{HashMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use bytes::Bytes;
use sealstore_authority::{Digest, SigningKey, snapshot_id};
use sealstore_proto::{
    limits::{MAX_PAGES, MAX_PATHS},
    v1::{self, HashPage, PageEntry, reply, request},
};

use super::sender::RequestSender;
use crate::{
    Error, Result, SnapshotId,
    encryption::{
        hash_tree::{
            Pages, Subtree,
            builder::{TreeBuilder, TreeOutput},
        },
        statement::{Authenticator, KnownSnapshots, check_version},
    },
};

/// This many cached pages take about 20 MiB.
const MAX_KEPT_PAGES: usize = 4096;

/// An earlier snapshot, as the daemon showed it when it was first asked.
struct CopySource {
    encoded: Bytes,
    /// Its verified statement, or `None` if it is unsigned.
    statement: Option<v1::Statement>,
    sample: Option<v1::SealedPart>,
    volume_version: u64,
}

pub(super) struct TreeSigner {
    signing_key: SigningKey,
    known_snapshots: Arc<KnownSnapshots>,
    authenticator: Authenticator,
    id_seed: Digest,
    commits: u64,
    builder: TreeBuilder,
    sources: HashMap<SnapshotId, CopySource>,
    pages: Pages,
    /// Where the next copies start and end. Their pages are asked for together.
    cuts: VecDeque<(SnapshotId, u64)>,
}

impl TreeSigner {
    pub(super) fn new(
        signing_key: SigningKey,
        known_snapshots: Arc<KnownSnapshots>,
        authenticator: Authenticator,
        id_seed: Digest,
    ) -> Self {
        let (builder, sources, pages, cuts) = Default::default();
        Self {
            signing_key,
            known_snapshots,
            authenticator,
            id_seed,
            commits: 0,
            builder,
            sources,
            pages,
            cuts,
        }
    }

    pub(super) fn add_chunk(&mut self, tag: Digest, length: u32) {
        let tag = tag.as_bytes().to_vec().into();
        self.builder.push(PageEntry { tag, length: length.into(), ..Default::default() });
    }

    pub(super) fn add_zeros(&mut self, length: u64) {
        self.builder.push(PageEntry { length, ..Default::default() });
    }

    /// Announces the copies that come next, so that their pages can be fetched in one request.
    pub(super) fn expect<'a>(
        &mut self,
        copies: impl Iterator<Item = (SnapshotId, &'a [v1::Range])>,
    ) {
        self.cuts.clear();
        for (id, ranges) in copies {
            let ends = |it: &v1::Range| [(id, it.offset), (id, it.offset + it.length - 1)];
            self.cuts.extend(ranges.iter().flat_map(ends));
        }
    }

    /// The statement that the writer of `source` has signed, if any. It fails with
    /// [`Error::Damaged`] if the store has lost that.
    pub(super) async fn statement_of(
        &mut self,
        source: SnapshotId,
        sender: &mut RequestSender,
    ) -> Result<Option<&v1::Statement>> {
        if !self.sources.contains_key(&source) {
            self.fetch(source, None, sender).await?;
        }
        Ok(self.sources.get(&source).and_then(|source| source.statement.as_ref()))
    }

    /// Asks anew for the statement of a journal that has grown. All that was copied from it so far
    /// must have been added.
    pub(super) async fn renew(
        &mut self,
        journal: SnapshotId,
        sender: &mut RequestSender,
    ) -> Result<()> {
        // Shared pages are named by their places in the tree of the earlier version.
        self.send_pages(sender).await?;
        self.sources.remove(&journal);
        self.cuts.clear();
        self.fetch(journal, None, sender).await
    }

    /// Checks that a source with no statement can really come from an agent that did not sign.
    pub(super) fn accept_unsigned(&self, source: SnapshotId) -> Result<()> {
        self.authenticator
            .accept_unsigned(self.sources.get(&source).and_then(|it| it.sample.as_ref()))
    }

    /// Adds `ranges` of `source` to the tree, and returns the request that copies their bytes.
    pub(super) async fn add_copy(
        &mut self,
        id: SnapshotId,
        ranges: Vec<v1::Range>,
        sender: &mut RequestSender,
    ) -> Result<v1::Copy> {
        self.statement_of(id, sender).await?;
        let source = self.sources.get(&id).ok_or_else(Error::unexpected_reply)?;
        let root = source.statement.as_ref().map(|it| it.root.clone().unwrap_or_default());
        if root.is_none() {
            self.accept_unsigned(id)?;
        }
        for &v1::Range { offset, length } in &ranges {
            match &root {
                Some(root) => self.splice(id, root, offset..offset + length, sender).await?,
                None => {
                    self.builder.push(PageEntry { length, is_unsigned: true, ..Default::default() })
                }
            }
        }
        Ok(self.copy_of(id, ranges))
    }

    /// Sends the pages that are finished.
    pub(super) async fn send_pages(&mut self, sender: &mut RequestSender) -> Result<()> {
        let mut outputs = self.builder.take_output().into_iter().peekable();
        while let Some(output) = outputs.next() {
            let request = match output {
                TreeOutput::Shared(id, Range { start, end }) => {
                    let ranges = vec![v1::Range { offset: start, length: end - start }];
                    request::Kind::Copy(v1::Copy { of_tree: true, ..self.copy_of(id, ranges) })
                }
                TreeOutput::Page(first) => {
                    let mut pages = vec![first];
                    while let Some(TreeOutput::Page(next)) = outputs
                        .next_if(|it| matches!(it, TreeOutput::Page(_)) && pages.len() < MAX_PAGES)
                    {
                        pages.push(next);
                    }
                    request::Kind::Pages(v1::Pages { pages })
                }
            };
            sender.add(request).await?;
        }
        Ok(())
    }

    /// Signs all that was added, as the next commit, and returns the commit's id too. A volume's
    /// statement already has an id; a snapshot gets a new one.
    pub(super) fn sign(&mut self, mut statement: v1::Statement) -> Result<(v1::TreeEnd, Bytes)> {
        if statement.id.is_empty() {
            statement.id = snapshot_id::signed(&self.id_seed, self.commits).to_vec().into();
            self.commits += 1;
        } else {
            // The version comes from the daemon. If it could have the same one signed twice, it
            // could later pass the older statement off as the newest.
            let id =
                statement.id[..].try_into().map(SnapshotId::from_bytes).map_err(Error::protocol)?;
            if self.known_snapshots.version(id) >= Some(statement.version) {
                return Err(Error::Conflict);
            }
        }
        let (id, (root, pages)) = (statement.id.clone(), self.builder.end());
        let statement = v1::Statement { root, ..statement };
        let statement = self.authenticator.sign(statement, &self.signing_key)?;
        Ok((v1::TreeEnd { pages, statement }, id))
    }

    /// Notes a commit that has succeeded. After a volume's commit, the next tree starts empty.
    pub(super) fn committed(&mut self, id: SnapshotId, version: u64) {
        self.known_snapshots.add(id, version);
        if version > 0 {
            (self.builder, self.sources) = Default::default();
        }
    }

    fn copy_of(&self, id: SnapshotId, ranges: Vec<v1::Range>) -> v1::Copy {
        let version = self.sources.get(&id).map_or(0, |source| source.volume_version);
        v1::Copy { snapshot: id.to_wire(), ranges, of_tree: false, version }
    }

    async fn splice(
        &mut self,
        id: SnapshotId,
        root: &v1::PageLink,
        mut range: Range<u64>,
        sender: &mut RequestSender,
    ) -> Result<()> {
        if range.end > root.length {
            return Err(Error::OutOfRange);
        }
        let mut at = Subtree::root(root.clone());
        while !range.is_empty() {
            // The last page of each level may be short, so it is never shared.
            let is_inside = at.start == range.start && at.end() <= range.end.min(root.length - 1);
            if is_inside && at.link.length > 0 && self.builder.can_share(at.link.level) {
                range.start = at.end();
                self.builder.share(id, at);
            } else {
                let page = self.page(id, &at.link, range.start, sender).await?;
                if at.link.level > 0 {
                    at = at.child(&page, range.start).ok_or(Error::Damaged)?;
                    continue;
                }
                let before = range.start;
                for entry in at.entries(&page, before) {
                    let length = entry.length.min(range.end - range.start);
                    range.start += length;
                    self.builder.push(PageEntry { length, ..entry });
                }
                if range.start == before {
                    return Err(Error::Damaged);
                }
            }
            at = Subtree::root(root.clone());
        }
        Ok(())
    }

    async fn page(
        &mut self,
        id: SnapshotId,
        link: &v1::PageLink,
        offset: u64,
        sender: &mut RequestSender,
    ) -> Result<Arc<HashPage>> {
        if self.pages.get(link).is_none() {
            self.fetch(id, Some(offset), sender).await?;
        }
        self.pages.get(link).cloned().ok_or(Error::Damaged)
    }

    /// Asks for the statement of a source, and for the pages that lead to `offset` and to the next cuts.
    async fn fetch(
        &mut self,
        id: SnapshotId,
        offset: Option<u64>,
        sender: &mut RequestSender,
    ) -> Result<()> {
        let mut offsets = Vec::from_iter(offset);
        self.cuts.retain(|&(source, cut)| {
            let is_taken = source == id && offsets.len() < MAX_PATHS;
            offsets.extend(is_taken.then_some(cut));
            !is_taken
        });
        let known = self.known_snapshots.version(id);
        let request = request::Kind::GetPaths(v1::GetPaths { snapshot: id.to_wire(), offsets });
        let reply::Kind::Authentication(evidence) = sender.call(request).await? else {
            return Err(Error::unexpected_reply());
        };
        if evidence.is_lost {
            return Err(Error::Damaged);
        }
        if self.pages.len() > MAX_KEPT_PAGES {
            self.pages = Pages::default();
        }
        self.pages.add(evidence.pages);
        if let Some(source) = self.sources.get(&id) {
            // A volume has been written to meanwhile.
            return (source.encoded == evidence.statement).then_some(()).ok_or(Error::Conflict);
        }
        let encoded = Bytes::copy_from_slice(&evidence.statement);
        let statement = (!encoded.is_empty())
            .then(|| self.authenticator.verify(encoded.clone()))
            .transpose()?;
        let is_its_own = |it: &v1::Statement| {
            it.id == id.to_wire() || snapshot_id::recovered(&it.id) == id.to_bytes()
        };
        if !statement.iter().all(is_its_own) {
            return Err(Error::Forged("it is not the one that was asked for"));
        }
        check_version(statement.as_ref(), known)?;
        statement.iter().for_each(|it| self.known_snapshots.add(id, it.version));
        let v1::Authentication { sample, volume_version, .. } = evidence;
        self.sources.insert(id, CopySource { encoded, statement, sample, volume_version });
        Ok(())
    }
}
