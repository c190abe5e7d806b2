//! Finds the holes of a sparse file without reading it.

use std::fs::File;
use std::ops::Range;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::manifest::MAX_HOLES;

/// The holes in the first `size` bytes; only the larger ones, if there are very many. Whatever is
/// not reported is read as data, so a failure here loses nothing.
pub(crate) fn find_holes(file: &File, size: u64) -> Vec<Range<u64>> {
    let mut holes: Vec<Range<u64>> = Vec::new();
    let (mut position, mut shortest) = (0, 1);
    while let Ok(start) = seek(file, SeekFrom::Hole(position)) {
        let end = match seek(file, SeekFrom::Data(start)) {
            Ok(end) => end.min(size),
            // No data follows. The file may also have shrunk, which the caller notices.
            Err(Errno::NXIO) => size,
            Err(_) => break,
        };
        if start < position || end <= start {
            break;
        }
        while holes.len() == MAX_HOLES {
            shortest *= 2;
            holes.retain(|hole| hole.end - hole.start >= shortest);
        }
        holes.extend((end - start >= shortest).then_some(start..end));
        position = end;
    }
    holes
}
