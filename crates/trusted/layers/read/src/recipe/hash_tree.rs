//! Reads the hash tree that a client of a client-encrypted store puts behind a snapshot's bytes.
//!
//! The tree lets a client check the core, so nothing here is checked or believed. It is only
//! followed, to find the pages that a client needs. A tree that makes no sense yields too few, and
//! the client then refuses the snapshot.

use alloc::{collections::BTreeSet, sync::Arc, vec, vec::Vec};
use core::ops::Range;

use bytes::Bytes;
use prost::Message;
use sealstore_format::{ErrorCode, Link, Result, unless_damaged};
use sealstore_proto::{limits::PAGE_PREFIX, v1};

use super::cursor::Cursor;
use crate::{chunk_store::ChunkStore, reader::Reader};

/// The most pages for one range. A sound tree needs two paths, each of at most 32 pages.
const MAX_STEPS: usize = 96;
const MAX_GATHERED_BYTES: usize = 1 << 20;
const MAX_SAMPLED_LEAVES: usize = 256;

/// The tree of one signed snapshot, or of one version of a volume.
pub struct HashTree {
    cursor: Cursor,
    /// The part of the recipe that has the pages. The statement follows it.
    pages: Range<u64>,
    statement: Bytes,
    /// The last page that was read at each depth, since the next range is often near.
    path: Vec<Arc<Page>>,
}

struct Page {
    place: Range<u64>,
    encoded: Bytes,
    children: Vec<v1::PageLink>,
}

/// Pages for one reply, each once.
#[derive(Default)]
pub struct GatheredPages {
    ends: BTreeSet<u64>,
    pages: Vec<Bytes>,
    pub(crate) bytes: usize,
}

impl HashTree {
    /// The tree behind the first `length` bytes of `root`, if there is one.
    pub fn open(reader: Reader<'_>, root: Link, length: u64) -> Result<Option<Self>> {
        if root.length <= length {
            return Ok(None);
        }
        let mut cursor = Cursor::new(root);
        let (place, statement) =
            page_before(reader, &mut cursor, root.length)?.ok_or(ErrorCode::Damaged)?;
        Ok(Some(Self { cursor, pages: length..place.start, statement, path: Vec::new() }))
    }

    /// What a client is first told of a snapshot: its statement, or why there is none.
    pub fn introduce(
        chunks: &ChunkStore,
        root: Option<Link>,
        length: u64,
    ) -> Result<v1::Authentication> {
        let read = || {
            let reader = chunks.reader().healing();
            let tree = root.map(|root| unless_damaged(Self::open(reader, root, length)));
            Ok(match tree.transpose()? {
                Some(None) => v1::Authentication { is_lost: true, ..Default::default() },
                Some(Some(Some(tree))) => tree.evidence(GatheredPages::default()),
                Some(Some(None)) | None => evidence_without_statement(reader, root)?,
            })
        };
        chunks.retrying_past_damage(read, |evidence| evidence.is_lost)
    }

    /// What the end of `root` says of its snapshot, for when the log has lost that.
    pub fn statement_at_end(reader: Reader<'_>, root: Link) -> Result<Option<v1::Statement>> {
        let last = unless_damaged(page_before(reader, &mut Cursor::new(root), root.length))?;
        let decode = |(_, bytes)| {
            v1::Statement::decode(v1::SignedStatement::decode(bytes).ok()?.signed?.body).ok()
        };
        Ok(last.flatten().and_then(decode).filter(|statement| statement.length < root.length))
    }

    /// Adds the pages that lead to `range` of the snapshot. Returns where the last leaf ends.
    pub fn gather(
        &mut self,
        reader: Reader<'_>,
        range: &Range<u64>,
        into: &mut GatheredPages,
    ) -> Result<u64> {
        let (mut unread, mut reached) = (vec![(self.pages.end, 0..self.pages.start, 0)], range.end);
        for _ in 0..MAX_STEPS {
            let next = unread.pop().filter(|_| into.bytes < MAX_GATHERED_BYTES);
            let Some((end, covered, depth)) = next else { break };
            let Some(page) = self.page(reader, end, depth)? else { break };
            if into.ends.insert(end) {
                into.bytes += page.encoded.len();
                into.pages.push(page.encoded.clone());
            }
            reached = covered.end;
            // A page follows all pages beneath it, so its children are found from the last back.
            let (mut end, mut covered_end) = (page.place.start, covered.end);
            for child in page.children.iter().rev() {
                let covered = covered_end.saturating_sub(child.length)..covered_end;
                covered_end = covered.start;
                if covered.start < range.end && range.start < covered.end {
                    unread.push((end, covered, depth + 1));
                }
                end = end.saturating_sub(child.stored_bytes);
            }
        }
        Ok(reached)
    }

    /// What a client needs to verify the ranges that pages were `gathered` for.
    pub fn evidence(&self, gathered: GatheredPages) -> v1::Authentication {
        let (statement, pages) = (self.statement.clone(), gathered.pages);
        v1::Authentication { statement, pages, ..Default::default() }
    }

    fn page(&mut self, reader: Reader<'_>, end: u64, depth: usize) -> Result<Option<Arc<Page>>> {
        if let Some(known) = self.path.get(depth).filter(|page| page.place.end == end) {
            return Ok(Some(known.clone()));
        }
        if end <= self.pages.start {
            return Ok(None);
        }
        let Some((place, encoded)) = page_before(reader, &mut self.cursor, end)? else {
            return Ok(None);
        };
        let children = v1::HashPage::decode(encoded.clone()).unwrap_or_default().children;
        let page = Arc::new(Page { place, encoded, children });
        self.path.truncate(depth);
        self.path.push(page.clone());
        Ok(Some(page))
    }
}

/// Stands in for a missing statement with the lock of one of the snapshot's chunks. Only one of the
/// tenant's older agents can have made that, so the snapshot is no server's invention.
fn evidence_without_statement(
    reader: Reader<'_>,
    root: Option<Link>,
) -> Result<v1::Authentication> {
    let mut evidence = v1::Authentication::default();
    let Some(root) = root else { return Ok(evidence) };
    let (mut cursor, mut start) = (Cursor::new(root), 0);
    for _ in 0..MAX_SAMPLED_LEAVES {
        if start >= root.length || evidence.sample.is_some() {
            break;
        }
        let extents = cursor.extents(reader, &(start..root.length))?;
        let lock = extents.iter().find_map(|extent| extent.lock.as_deref());
        evidence.sample = lock.map(|lock| lock.to_wire(Bytes::new()));
        start = extents.last().map_or(root.length, |last| last.range.end);
    }
    Ok(evidence)
}

/// The page that ends at `end`, and its place. There is none if something else is there.
fn page_before(
    reader: Reader<'_>,
    cursor: &mut Cursor,
    end: u64,
) -> Result<Option<(Range<u64>, Bytes)>> {
    let found = cursor.seek(reader, &(end.saturating_sub(1)..end))?.pop();
    let Some(extent) = found.filter(|it| !it.is_hole && it.lock.is_none()) else {
        return Ok(None);
    };
    let bytes = reader.verified(&*extent.chunk.ok_or(ErrorCode::Damaged)?)?;
    // A slice would keep all of its frame alive.
    let page = bytes.strip_prefix(PAGE_PREFIX).map(Bytes::copy_from_slice);
    Ok(page.filter(|_| extent.range.end == end).map(|page| (extent.range, page)))
}
