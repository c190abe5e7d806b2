//! Says which lost chunks are still wanted, and gives one its content back.

use bytes::Bytes;
use sealstore_format::{ChunkId, Encoding, ErrorCode, Fingerprint, Result, Row, require};

use crate::{ledger::Flag, run::RunState};

pub(crate) fn is_unhealed(run: &RunState, id: ChunkId) -> Result<bool> {
    Ok(run.ledger.is_lost(id)? && run.rewriter.record(id).is_none())
}

/// Whether a chunk is lost, and no table says what it was.
pub(crate) fn is_unidentified(run: &RunState, id: ChunkId) -> Result<bool> {
    let Some(home) = run.ledger.home(id)?.filter(|home| home.is_lost) else {
        return Ok(false);
    };
    let container = run.ledger.container(home.container)?;
    Ok(container.is_some_and(|it| it.is_tableless) && run.rewriter.record(id).is_none())
}

/// Stores the content of `duplicate`, or else this `node`, under the id `lost`.
pub(crate) fn adopt(
    run: &mut RunState,
    lost: ChunkId,
    duplicate: ChunkId,
    node: Option<Bytes>,
) -> Result<()> {
    let duplicate = run.reader().record(duplicate)?;
    let (encoding, content) = match node {
        Some(node) => (Encoding::Node, node),
        None => (Encoding::Whole, run.reader().verified(&duplicate)?),
    };
    let (fingerprint, length) = (Fingerprint::of(&content), content.len() as u32);
    let row = Row { id: lost, fingerprint, length, encoding, ..duplicate.row.clone() };
    // A privacy scheme has counted each copy that the host could find, and this is one more.
    let class = duplicate.frame.class;
    require(!class.tags.hides_duplicates() || encoding == Encoding::Node, ErrorCode::Damaged)?;
    run.rewriter.add(&run.cx, class, row, &content)?;
    note_healed(run, lost)
}

/// Notes that the rewriter has been given the content of the lost chunk `id`.
pub(crate) fn note_healed(run: &RunState, id: ChunkId) -> Result<()> {
    run.progress.note(|found| found.healed_chunks += 1);
    run.ledger.with(id, |mark| mark.clear(Flag::Unreadable)).map(drop)
}
