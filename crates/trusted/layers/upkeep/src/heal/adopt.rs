//! Says which lost chunks are still wanted, and gives one its content back.

use bytes::Bytes;
use sealstore_format::{ChunkId, Encoding, ErrorCode, Fingerprint, Result, Row, require};

use crate::{ledger::Flag, run::UpkeepRun};

pub(crate) fn is_unhealed(run: &UpkeepRun, id: ChunkId) -> Result<bool> {
    Ok(run.ledger.is_lost(id)? && run.rewriter.record(id).is_none())
}

/// Whether a chunk is lost, and no table says what it was.
pub(crate) fn is_nameless(run: &UpkeepRun, id: ChunkId) -> Result<bool> {
    let Some(home) = run.ledger.home(id)?.filter(|home| home.is_lost) else {
        return Ok(false);
    };
    let container = run.ledger.container(home.container)?;
    Ok(container.is_some_and(|it| it.is_tableless) && run.rewriter.record(id).is_none())
}

/// Stores the content of `twin`, or else this `node`, under the id `lost`.
pub(crate) fn adopt(
    run: &mut UpkeepRun,
    lost: ChunkId,
    twin: ChunkId,
    node: Option<Bytes>,
) -> Result<()> {
    let twin = run.reader().record(twin)?;
    let (encoding, content) = match node {
        Some(node) => (Encoding::Node, node),
        None => (Encoding::Whole, run.reader().verified(&twin)?),
    };
    let row = Row {
        id: lost,
        fingerprint: Fingerprint::of(&content),
        length: content.len() as u32,
        encoding,
        ..twin.row.clone()
    };
    // A privacy scheme has counted each copy that the host could find, and this is one more.
    let class = twin.frame.class;
    require(!class.tags.hides_duplicates() || encoding == Encoding::Node, ErrorCode::Damaged)?;
    run.rewriter.add(&run.cx, class, row, &content)?;
    note_healed(run, lost)
}

/// The rewriter has been given the chunk `id` again.
pub(crate) fn note_healed(run: &UpkeepRun, id: ChunkId) -> Result<()> {
    run.pace.note(|found| found.healed_chunks += 1);
    run.ledger.with(id, |mark| mark.clear(Flag::Unreadable)).map(drop)
}
