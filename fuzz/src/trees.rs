//! What the agent reads: manifests, its cache, tar archives and patterns.

use sealstore_agent::fuzzing;

use crate::{
    Parser,
    input::{Seed, each, piece},
};

/// A whole manifest; one leaf; a cache file; a tar archive; a pattern file and a path.
pub const PARSERS: &[Parser] = &[
    Parser { run: |it| fuzzing::manifest(it[0]), seeds: || each(fuzzing::manifests()) },
    Parser { run: |it| fuzzing::leaf(it[0]), seeds: || each([fuzzing::sample_leaf()]) },
    Parser { run: |it| fuzzing::cache_file(it[0]), seeds: || each([fuzzing::sample_cache_file()]) },
    Parser { run: |it| fuzzing::tar(it[0]), seeds: || each(fuzzing::tars()) },
    Parser { run: |it| fuzzing::patterns(it[0], piece(it, 1)), seeds: pattern_files },
];

fn pattern_files() -> Vec<Seed> {
    let utf16 = "\u{feff}*.o\r\n# note\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files = [b"/a/b/*.c\n!x\n./a/b/{d,e}/".to_vec(), b"/a/b/**/[a-c]\\ ?".to_vec(), utf16];
    files.map(|file| vec![file, b"a/b/f.c".to_vec()]).into()
}
