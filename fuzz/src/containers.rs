//! Objects and the tag index as files, and what is in a container.

mod objects;
mod tags;

use sealstore_format::fuzzing;

use crate::{
    Parser,
    input::{each, number, piece, text},
    records::OPENED,
};

/// Objects' files; damage to a sound one; the tag index's files; a chunk table; a frame; and a
/// segment record.
pub const PARSERS: &[Parser] = &[
    Parser { run: objects::files, seeds: objects::sample_files },
    Parser { run: objects::damage, seeds: objects::sample_damage },
    Parser { run: tags::files, seeds: tags::sample_files },
    Parser { run: |it| OPENED.table(it[0]), seeds: || each(OPENED.tables()) },
    Parser {
        run: |it| fuzzing::frame(number(it[0]) as u8, piece(it, 1), number(piece(it, 2)) as u16),
        seeds: || OPENED.frames(&text(20, 0)),
    },
    Parser {
        run: |it| fuzzing::segment_record(it[0]),
        seeds: || each(OPENED.log().segment_records()),
    },
];
