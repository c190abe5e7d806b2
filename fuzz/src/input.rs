//! An input is a byte that picks a parser, and then pieces with a marker between them.

use std::{fs, path::Path};

/// Unlike a length in front, a marker survives bytes being put in or taken out.
const MARKER: &[u8] = b"\xfa\x55\xfb\x56";

pub(crate) type Seed = Vec<Vec<u8>>;

/// One way to read an input.
pub struct Parser {
    /// Takes at least one piece, and returns whether the pieces were valid.
    pub(crate) run: fn(&[&[u8]]) -> bool,
    pub(crate) seeds: fn() -> Vec<Seed>,
}

/// Gives `input` to the parser that it picks, and returns whether it was valid.
pub fn run(parsers: &[Parser], input: &[u8]) -> bool {
    let Some((&pick, mut rest)) = input.split_first() else { return false };
    let mut pieces = Vec::new();
    while let Some(at) = find(rest, MARKER) {
        pieces.push(&rest[..at]);
        rest = &rest[at + MARKER.len()..];
    }
    pieces.push(rest);
    parsers.get(usize::from(pick)).is_some_and(|parser| (parser.run)(&pieces))
}

/// Puts valid inputs in the corpus, which libFuzzer reads next. A seed that is refused would leave
/// its parser unexplored, so that stops the run.
pub fn write_seeds(target: &str, parsers: &[Parser]) {
    let corpus = Path::new(env!("CARGO_MANIFEST_DIR")).join("corpus").join(target);
    fs::create_dir_all(&corpus).unwrap();
    let mut refused = Vec::new();
    for (pick, parser) in (0..).zip(parsers) {
        for (number, seed) in (parser.seeds)().iter().enumerate() {
            let (name, input) = (format!("seed-{pick}-{number}"), [vec![pick], seed.join(MARKER)]);
            fs::write(corpus.join(&name), input.concat()).unwrap();
            refused.extend((!run(parsers, &input.concat())).then_some(name));
        }
    }
    assert!(refused.is_empty(), "these are not valid: {refused:?}");
}

/// Seeds of one piece each.
pub(crate) fn each(inputs: impl IntoIterator<Item = Vec<u8>>) -> Vec<Seed> {
    inputs.into_iter().map(|input| vec![input]).collect()
}

pub(crate) fn find(bytes: &[u8], wanted: &[u8]) -> Option<usize> {
    bytes.windows(wanted.len()).position(|window| window == wanted)
}

/// The piece at `place`, or nothing.
pub(crate) fn piece<'a>(pieces: &[&'a [u8]], place: usize) -> &'a [u8] {
    pieces.get(place).copied().unwrap_or_default()
}

/// The little-endian number that a piece starts with.
pub(crate) fn number(piece: &[u8]) -> u64 {
    piece.iter().take(8).rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Text that compresses, and is similar for any `version`.
pub(crate) fn text(lines: usize, version: usize) -> Vec<u8> {
    let line =
        |n: usize| format!("line {n} holds {}\n", n * n + usize::from(n % 16 == 9) * version);
    (0..lines).flat_map(|n| line(n).into_bytes()).collect()
}
