//! The chunk table at the end of a container.

use alloc::{sync::Arc, vec::Vec};

use sealstore_proto::{
    internal::{ObjectKind, Part},
    limits::MAX_CHUNK_BYTES,
};
use sealstore_similarity::Sketch;

use super::{
    Body, Codec, Encoding, Frame, MAX_BASE_CHUNKS, MAX_DELTA_DEPTH, Place, Record, Row, TABLE_PART,
};
use crate::{
    ErrorCode, Result,
    ids::{ChunkId, DomainId, Fingerprint, MAX_SEGMENT_CHUNKS, ObjectId, SegmentId},
    keys::{Generation, Keys},
    require,
    wire::{Parser, Writer},
};

const MAX_FRAME_BYTES: u32 = 4 << 20;
const MAX_FRAMES: usize = 1 << 16;
/// Tags of domain 0 are shared by the whole store. No other domain is written.
const TAG_DOMAIN: u64 = 0;

// A row's flags: its encoding in the low bits, with a delta's depth, and whether it has a sketch.
const NODE: u8 = 0x0f;
const HAS_SKETCH: u8 = 0x10;

/// What a table says of one frame. The frames lie back to back, and so do the chunks in each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FrameRows {
    pub(super) segment: SegmentId,
    pub(super) domain: DomainId,
    pub(super) codec: Codec,
    pub(super) stored_length: u32,
    /// By rising ordinal.
    pub(super) rows: Vec<Row>,
}

pub(super) fn encode(frames: &[FrameRows]) -> Vec<u8> {
    let mut out = Writer::default();
    out.number(TAG_DOMAIN);
    out.count(frames.len());
    for frame in frames {
        out.id(frame.segment.0);
        out.id(frame.domain.0);
        out.number(frame.codec as u8);
        out.number(frame.stored_length);
        out.count(frame.rows.len());
        let mut expected = 0;
        for row in &frame.rows {
            out.number(row.id.ordinal.wrapping_sub(expected));
            expected = row.id.next().ordinal;
            encode_row(row, &mut out);
        }
    }
    out.finish()
}

fn encode_row(row: &Row, out: &mut Writer) {
    let kind = if row.encoding == Encoding::Node { NODE } else { row.encoding.depth() };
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

fn decode(table: &[u8]) -> Result<Vec<FrameRows>> {
    let mut parser = Parser::new(table);
    require(parser.number(u64::MAX)? == TAG_DOMAIN, ErrorCode::NewerFormat)?;
    let mut frames = Vec::new();
    for _ in 0..parser.number(MAX_FRAMES)? {
        let (segment, domain) = (SegmentId(parser.id()?), DomainId(parser.id()?));
        let codec = Codec::from_number(parser.number(u8::MAX)?)?;
        let stored_length = parser.number(2 * MAX_FRAME_BYTES)?;
        let (mut rows, mut expected, mut length) = (Vec::new(), 0, 0);
        for _ in 0..parser.number(MAX_SEGMENT_CHUNKS)? {
            let ordinal = expected + parser.number(MAX_SEGMENT_CHUNKS)?;
            let row = decode_row(ChunkId { segment, ordinal }, &mut parser)?;
            (expected, length) = (ordinal + 1, length + row.encoded_length);
            require(ordinal < MAX_SEGMENT_CHUNKS && length <= MAX_FRAME_BYTES, ErrorCode::Damaged)?;
            rows.push(row);
        }
        frames.push(FrameRows { segment, domain, codec, stored_length, rows });
    }
    parser.finish().map(|()| frames)
}

fn decode_row(id: ChunkId, parser: &mut Parser<'_>) -> Result<Row> {
    let flags = parser.number(NODE | HAS_SKETCH)?;
    let length = parser.number(MAX_CHUNK_BYTES as u32)?;
    require(length > 0, ErrorCode::Damaged)?;
    let fingerprint = Fingerprint(parser.bytes()?);
    let (encoded_length, encoding) = match flags & !HAS_SKETCH {
        0 => (length, Encoding::Whole),
        NODE => (length, Encoding::Node),
        depth @ ..=MAX_DELTA_DEPTH => {
            (parser.number(length)?, Encoding::Delta { base: parser.run(MAX_BASE_CHUNKS)?, depth })
        }
        _ => return Err(ErrorCode::Damaged),
    };
    let sketch =
        (flags & HAS_SKETCH != 0).then(|| parser.bytes().map(Sketch::from_bytes)).transpose()?;
    Ok(Row { id, fingerprint, length, encoding, encoded_length, sketch })
}

/// The chunks of `segment` in the container whose tail the host has handed over.
pub(crate) fn read_table(keys: &Keys, segment: SegmentId, tail: &Part) -> Result<Vec<Arc<Record>>> {
    let (container, generation) = (ObjectId::try_from(&tail.id)?, Generation(tail.key_generation));
    let salt: [u8; 32] = tail.salt.as_ref().try_into().map_err(|_| ErrorCode::Damaged)?;
    let table = keys
        .cipher(ObjectKind::Container, container, generation, &salt)?
        .open(TABLE_PART, &tail.payload)?;
    let (mut records, mut offset) = (Vec::new(), 0);
    for (part, FrameRows { segment: owner, domain, codec, stored_length, rows }) in
        (0..).zip(decode(&table)?)
    {
        let length = rows.iter().map(|row| row.encoded_length).sum();
        let place = Place { container, salt, part, offset, stored_length, codec, length };
        offset += u64::from(stored_length);
        if owner != segment {
            continue;
        }
        let (frame, mut offset) = (Frame::new(domain, generation, Body::Stored(place)), 0);
        for row in rows {
            let start = offset;
            offset += row.encoded_length;
            records.push(Arc::new(Record { row, frame: frame.clone(), offset: start }));
        }
    }
    Ok(records)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::ids::Run;

    prop_compose! {
        fn any_row()(
            length in 1..=65_536u32, kind in 0..10u8, fingerprint in any::<[u8; 32]>(),
            sketch in option::of(any::<[u8; Sketch::BYTES]>()), base in (0..3u8, 0..4096u32, 1..=4u32),
        ) -> Row {
            let first = ChunkId { segment: SegmentId([base.0; 16]), ordinal: base.1 };
            let (encoding, encoded_length) = match kind {
                0 => (Encoding::Whole, length),
                9 => (Encoding::Node, length),
                depth => (Encoding::Delta { base: Run { first, count: base.2 }, depth }, length / 3),
            };
            let (fingerprint, sketch) = (Fingerprint(fingerprint), sketch.map(Sketch::from_bytes));
            Row { id: first, fingerprint, length, encoding, encoded_length, sketch }
        }
    }

    prop_compose! {
        fn any_frame()(
            mut rows in vec(any_row(), 0..20), ids in (0..3u8, 0..3u8), step in 1..200u32,
            codec in 0..3u8, stored_length in 0..MAX_FRAME_BYTES,
        ) -> FrameRows {
            let (segment, domain) = (SegmentId([ids.0; 16]), DomainId([ids.1; 16]));
            (0..).zip(&mut rows).for_each(|(place, row)| row.id = ChunkId { segment, ordinal: place * step });
            FrameRows { segment, domain, codec: Codec::from_number(codec).unwrap(), stored_length, rows }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_table_reads_back(frames in vec(any_frame(), 0..5)) {
            prop_assert_eq!(decode(&encode(&frames)), Ok(frames));
        }

        #[test]
        fn a_truncated_table_is_refused(frames in vec(any_frame(), 0..5), cut: prop::sample::Index) {
            let table = encode(&frames);
            prop_assert!(decode(&table[..cut.index(table.len())]).is_err());
        }

        #[test]
        fn any_bytes_give_an_error_or_a_table_within_the_limits(
            frames in vec(any_frame(), 0..3), edits in vec(any::<(prop::sample::Index, u8)>(), 1..8),
            noise in vec(any::<u8>(), 0..200),
        ) {
            let mut table = encode(&frames);
            for (place, byte) in edits {
                *place.get_mut(&mut table) = byte;
            }
            for frames in [decode(&table), decode(&noise)].into_iter().flatten() {
                prop_assert_eq!(decode(&encode(&frames)), Ok(frames));
            }
        }
    }
}
