//! The chunk table at the end of a container.

use alloc::vec::Vec;

use sealstore_counting::CopyId;
use sealstore_proto::limits::MAX_CHUNK_BYTES;
use sealstore_similarity::Sketch;

use crate::{
    ErrorCode, Result,
    chunk::{Encoding, FrameClass, MAX_BASE_CHUNKS, Row, Tier},
    codec::Codec,
    ids::{ChunkId, DomainId, Fingerprint, Generation, MAX_SEGMENT_CHUNKS, RealmId},
    label::TagDomain,
    require,
    wire::{Parser, WireWriter},
};

/// The number under which a container's table is encrypted; its frames count up from 0.
pub const TABLE_PART: u32 = u32::MAX;
const MAX_FRAME_BYTES: u32 = 4 << 20;
/// The most rows in a table, and so the most frames.
const MAX_ROWS: usize = u16::MAX as usize;

// A row's flags: its encoding in the low bits, and whether it has a sketch.
const WHOLE: u8 = 0;
const DELTA: u8 = 1;
const NODE: u8 = 2;
const HAS_SKETCH: u8 = 4;

/// What a table says of one frame. The frames lie back to back, and so do the chunks in each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FrameRows {
    /// What its chunks have in common.
    pub class: FrameClass,
    /// How it is compressed.
    pub codec: Codec,
    /// The bytes that it takes in its container.
    pub stored_length: u32,
    /// How many of those only hide its length.
    pub padding: u32,
    /// Its chunks, in order.
    pub rows: Vec<Row>,
}

/// The plaintext of the table of a container that has these frames.
pub fn encode_table(frames: &[FrameRows]) -> Vec<u8> {
    let (mut out, mut last) = (WireWriter::default(), None::<ChunkId>);
    let has_privacy = frames.iter().any(|it| it.class.tags != TagDomain::Store || it.padding > 0);
    out.number(has_privacy);
    out.count(frames.len());
    for frame in frames {
        out.id(frame.class.domain.0);
        out.number(frame.class.origin.0);
        out.number(frame.class.tier as u8);
        out.number(frame.codec as u8);
        out.number(frame.stored_length);
        if has_privacy {
            encode_privacy(frame, &mut out);
        }
        out.count(frame.rows.len());
        for row in &frame.rows {
            let before = last.replace(row.id).filter(|last| last.segment == row.id.segment);
            let step = before.map_or(0, |before| row.id.ordinal.saturating_sub(before.ordinal));
            out.number(step);
            if step == 0 {
                out.chunk_id(row.id);
            }
            encode_row(row, &mut out);
            if matches!(frame.class.tags, TagDomain::Counted(_)) {
                out.bytes(&row.copy.0.to_le_bytes());
            }
        }
    }
    out.finish()
}

/// The host sees a table's length, so the padding has a fixed width, as a row's copy does.
fn encode_privacy(frame: &FrameRows, out: &mut WireWriter) {
    out.bytes(&frame.padding.to_le_bytes());
    let (kind, realm) = match frame.class.tags {
        TagDomain::Store => (0u8, None),
        TagDomain::Apart(realm) => (1, Some(realm)),
        TagDomain::Counted(realm) => (2, Some(realm)),
        TagDomain::Untagged => (3, None),
    };
    out.number(kind);
    realm.into_iter().for_each(|realm| out.id(realm.0));
}

fn decode_privacy(parser: &mut Parser<'_>) -> Result<(u32, TagDomain)> {
    let padding = u32::from_le_bytes(parser.bytes()?);
    let tags = match parser.number(u64::MAX)? {
        0 => TagDomain::Store,
        1 => TagDomain::Apart(RealmId(parser.id()?)),
        2 => TagDomain::Counted(RealmId(parser.id()?)),
        3 => TagDomain::Untagged,
        _ => return Err(ErrorCode::NewerFormat),
    };
    Ok((padding, tags))
}

fn encode_row(row: &Row, out: &mut WireWriter) {
    let kind = match row.encoding {
        Encoding::Whole => WHOLE,
        Encoding::Delta { .. } => DELTA,
        Encoding::Node => NODE,
    };
    out.number(kind | if row.sketch.is_some() { HAS_SKETCH } else { 0 });
    out.number(row.length);
    out.bytes(&row.fingerprint.0);
    if let Some(base) = row.encoding.base() {
        out.number(row.encoded_length);
        out.run(base);
    }
    if let Some(sketch) = row.sketch {
        out.bytes(&sketch.to_bytes());
    }
}

/// Reads the plaintext of a table. Every count and length in it is checked against a limit.
pub fn decode_table(table: &[u8]) -> Result<Vec<FrameRows>> {
    let mut parser = Parser::new(table);
    let layout = parser.number(u64::MAX)?;
    require(layout <= 1, ErrorCode::NewerFormat)?;
    let (mut frames, mut room, mut last) = (Vec::new(), MAX_ROWS, None::<ChunkId>);
    for _ in 0..parser.number(MAX_ROWS)? {
        let (domain, origin) = (DomainId(parser.id()?), Generation(parser.number(u32::MAX)?));
        let tier =
            [Tier::Fresh, Tier::Newest, Tier::Older, Tier::Blocks].get(parser.number(usize::MAX)?);
        let tier = *tier.ok_or(ErrorCode::NewerFormat)?;
        let codec = Codec::from_number(parser.number(u8::MAX)?)?;
        let stored_length = parser.number(2 * MAX_FRAME_BYTES)?;
        let (padding, tags) =
            if layout == 1 { decode_privacy(&mut parser)? } else { (0, TagDomain::Store) };
        // A row takes more than its fingerprint, which bounds what a count can make it allocate.
        let count = parser.number(room.min(table.len() / size_of::<Fingerprint>()))?;
        let (mut rows, mut length) = (Vec::with_capacity(count), 0);
        for _ in 0..count {
            let id = match (parser.number(MAX_SEGMENT_CHUNKS)?, last) {
                (0, _) => parser.chunk_id()?,
                (step, Some(last)) => ChunkId { ordinal: last.ordinal + step, ..last },
                (_, None) => return Err(ErrorCode::Damaged),
            };
            let mut row = decode_row(id, &mut parser)?;
            if matches!(tags, TagDomain::Counted(_)) {
                row.copy = CopyId(u32::from_le_bytes(parser.bytes()?));
            }
            (last, length, room) = (Some(id), length + row.encoded_length, room - 1);
            let is_within = id.ordinal < MAX_SEGMENT_CHUNKS && length <= MAX_FRAME_BYTES;
            require(is_within, ErrorCode::Damaged)?;
            rows.push(row);
        }
        let class = FrameClass { domain, tags, origin, tier };
        frames.push(FrameRows { class, codec, stored_length, padding, rows });
    }
    parser.finish().map(|()| frames)
}

fn decode_row(id: ChunkId, parser: &mut Parser<'_>) -> Result<Row> {
    let flags = parser.number(NODE | HAS_SKETCH)?;
    let length = parser.number(MAX_CHUNK_BYTES as u32)?;
    require(length > 0, ErrorCode::Damaged)?;
    let fingerprint = Fingerprint(parser.bytes()?);
    let (encoded_length, encoding) = match flags & !HAS_SKETCH {
        WHOLE => (length, Encoding::Whole),
        NODE => (length, Encoding::Node),
        DELTA => (parser.number(length)?, Encoding::Delta { base: parser.run(MAX_BASE_CHUNKS)? }),
        _ => return Err(ErrorCode::Damaged),
    };
    let sketch =
        (flags & HAS_SKETCH != 0).then(|| parser.bytes().map(Sketch::from_bytes)).transpose()?;
    Ok(Row { id, fingerprint, copy: CopyId::default(), length, encoding, encoded_length, sketch })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::ids::{Run, SegmentId};

    prop_compose! {
        fn any_row()(
            length in 1..=65_536u32, kind in 0..3u8, fingerprint in any::<[u8; 32]>(),
            sketch in option::of(any::<[u8; Sketch::BYTES]>()), base in (0..3u8, 0..4096u32, 1..=4u32),
        ) -> Row {
            let first = ChunkId { segment: SegmentId([base.0; 16]), ordinal: base.1 };
            let (encoding, encoded_length) = match kind {
                0 => (Encoding::Whole, length),
                1 => (Encoding::Node, length),
                _ => (Encoding::Delta { base: Run { first, count: base.2 } }, length / 3),
            };
            let (fingerprint, sketch) = (Fingerprint(fingerprint), sketch.map(Sketch::from_bytes));
            Row { id: first, fingerprint, copy: CopyId::default(), length, encoding, encoded_length, sketch }
        }
    }

    prop_compose! {
        fn any_frame()(
            mut rows in vec(any_row(), 0..20), domain in 0..3u8, origin: u32, codec in 0..3u8,
            tier in prop::sample::select(&[Tier::Fresh, Tier::Newest, Tier::Older, Tier::Blocks][..]),
            stored_length in 0..MAX_FRAME_BYTES, padding in 0..2u32, tags in 0..6usize, copy: u32,
        ) -> FrameRows {
            let realm = RealmId([domain + 1; 16]);
            let others = [TagDomain::Counted(realm), TagDomain::Apart(realm), TagDomain::Untagged];
            rows.iter_mut().filter(|_| tags == 0).for_each(|row| row.copy = CopyId(copy));
            let (tags, origin) = (*others.get(tags).unwrap_or(&TagDomain::Store), Generation(origin));
            let class = FrameClass { tier, domain: DomainId([domain; 16]), tags, origin };
            FrameRows { class, codec: Codec::from_number(codec).unwrap(), stored_length, padding, rows }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_table_reads_back(frames in vec(any_frame(), 0..5)) {
            prop_assert_eq!(decode_table(&encode_table(&frames)), Ok(frames));
        }

        #[test]
        fn a_truncated_table_is_refused(frames in vec(any_frame(), 0..5), cut: prop::sample::Index) {
            let table = encode_table(&frames);
            prop_assert!(decode_table(&table[..cut.index(table.len())]).is_err());
        }

        #[test]
        fn any_bytes_give_an_error_or_a_table_within_the_limits(
            frames in vec(any_frame(), 0..3), edits in vec(any::<(prop::sample::Index, u8)>(), 1..8),
            noise in vec(any::<u8>(), 0..200),
        ) {
            let mut table = encode_table(&frames);
            for (place, byte) in edits {
                *place.get_mut(&mut table) = byte;
            }
            for frames in [decode_table(&table), decode_table(&noise)].into_iter().flatten() {
                prop_assert_eq!(decode_table(&encode_table(&frames)), Ok(frames));
            }
        }
    }
}
