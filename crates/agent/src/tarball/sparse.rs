//! Reads the map of a sparse file, in the forms of GNU tar and of star.

use std::io::{BufRead, Read};
use std::ops::Range;

use super::blocks::Blocks;
use super::header::{self, Header};
use super::pax::{self, Records};
use super::{BLOCK_BYTES, bad_tar, padding, read_failed};
use crate::manifest::MAX_HOLES;
use crate::{Entry, Error, Result};

/// A map may list empty extents too, so it can be longer than its holes are many.
const MAX_EXTENTS: usize = 2 * MAX_HOLES;
/// In the old forms, an extent is two numeric fields of this length.
const FIELD_BYTES: usize = 12;
/// The extents of a block that continues an old map. The next byte says whether another follows.
const MORE_EXTENTS: Range<usize> = 0..504;

/// Sets the size and the holes of a regular file whose content has just begun.
pub(super) fn lay_out(
    blocks: &mut Blocks<impl Read>,
    header: &Header,
    records: &Records,
    entry: &mut Entry,
) -> Result<()> {
    let (size, map) = if header.type_flag() == b'S' {
        old_map(header, blocks.content.get_mut())?
    } else if records.iter().any(|(key, _)| key.starts_with(b"GNU.sparse.")) {
        let size = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size"));
        (size.and_then(pax::number).ok_or_else(malformed)?, pax_map(records, &mut blocks.content)?)
    } else {
        entry.size = blocks.content.limit();
        return Ok(());
    };
    entry.size = size;
    entry.content.holes = holes(&map, size).ok_or_else(malformed)?;
    if entry.content.holes.len() > MAX_HOLES {
        return Err(too_long());
    }
    if entry.stored_len() == blocks.content.limit() { Ok(()) } else { Err(malformed()) }
}

/// The size, and each extent's offset and length.
fn old_map(header: &Header, input: &mut impl Read) -> Result<(u64, Vec<u64>)> {
    let (extents, mut has_more, size) = match header.is_ustar() {
        false => (386..482, header.0[482] != 0, 483..495),
        // Only early versions of star have extents in the header itself.
        true if header.0[345] == 0 && header.0[366] != 0 => {
            (356..452, header.0[355] != 0, 452..464)
        }
        true => (0..0, true, 452..464),
    };
    let mut map = Vec::new();
    add_extents(&header.0[extents], &mut map)?;
    while has_more {
        let mut block = [0; BLOCK_BYTES];
        input.read_exact(&mut block).map_err(read_failed)?;
        add_extents(&block[MORE_EXTENTS], &mut map)?;
        has_more = block[MORE_EXTENTS.end] != 0;
    }
    Ok((header.number(size).ok_or_else(malformed)?, map))
}

fn add_extents(fields: &[u8], map: &mut Vec<u64>) -> Result<()> {
    let used = fields.chunks_exact(2 * FIELD_BYTES).filter(|extent| extent[FIELD_BYTES] != 0);
    for field in used.flat_map(|extent| extent.chunks(FIELD_BYTES)) {
        map.push(header::number(field).ok_or_else(malformed)?);
    }
    if map.len() <= 2 * MAX_EXTENTS { Ok(()) } else { Err(too_long()) }
}

/// The map in any of GNU's three pax formats.
fn pax_map(records: &Records, content: &mut impl BufRead) -> Result<Vec<u64>> {
    let numbers: Option<_> = match (records.get("GNU.sparse.major"), records.get("GNU.sparse.map"))
    {
        (Some(b"1"), _) => return leading_map(content),
        (None | Some(b"0"), Some(list)) => list.split(|&it| it == b',').map(pax::number).collect(),
        (None | Some(b"0"), None) => records
            .iter()
            .filter(|(key, _)| matches!(*key, b"GNU.sparse.offset" | b"GNU.sparse.numbytes"))
            .map(|(_, value)| pax::number(value))
            .collect(),
        _ => None,
    };
    numbers.ok_or_else(malformed)
}

/// The map of format 1.0, which is lines of text in the first blocks of the content.
fn leading_map(content: &mut impl BufRead) -> Result<Vec<u64>> {
    let mut len = 0;
    let mut line = || {
        let mut text = Vec::new();
        len += content.take(32).read_until(b'\n', &mut text).map_err(read_failed)? as u64;
        text.strip_suffix(b"\n").and_then(pax::number).ok_or_else(malformed)
    };
    let extents = line()?;
    if extents > MAX_EXTENTS as u64 {
        return Err(too_long());
    }
    let map = (0..2 * extents).map(|_| line()).collect::<Result<_>>()?;
    content.read_exact(&mut [0; BLOCK_BYTES][..padding(len)]).map_err(read_failed)?;
    Ok(map)
}

/// The holes that the extents in `map` leave in a file of `size` bytes.
fn holes(map: &[u64], size: u64) -> Option<Vec<Range<u64>>> {
    let (mut holes, mut position) = (Vec::new(), 0);
    let extents = map.as_chunks().0.iter().filter(|[_, len]| *len > 0);
    for &[offset, len] in extents.chain([&[size, 0]]) {
        if offset < position {
            return None;
        }
        holes.extend((offset > position).then_some(position..offset));
        position = offset.checked_add(len)?;
    }
    i64::try_from(size).is_ok().then_some(holes)
}

fn malformed() -> Error {
    bad_tar("a sparse file's map is malformed")
}

fn too_long() -> Error {
    bad_tar(format!("a file has more than {MAX_HOLES} holes: make the archive without --sparse"))
}
