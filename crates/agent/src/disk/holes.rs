//! Finds the holes of a sparse file without reading it.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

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

/// Whether reading gives only zeros in the first `checked_bytes` of each of `holes`. `tick` is
/// called now and then, and its error ends the check.
pub(crate) fn holes_read_as_zeros<E>(
    file: &File,
    holes: &[Range<u64>],
    checked_bytes: u64,
    mut tick: impl FnMut() -> Result<(), E>,
) -> Result<bool, E> {
    let longest = holes.iter().map(|hole| hole.end - hole.start).max().unwrap_or_default();
    let mut buffer = vec![0; longest.min(checked_bytes).clamp(1, 1 << 20) as usize];
    let zeros = buffer.clone();
    for hole in holes {
        let end = hole.end.min(hole.start.saturating_add(checked_bytes));
        for start in (hole.start..end).step_by(zeros.len()) {
            let part = &mut buffer[..(end - start).min(zeros.len() as u64) as usize];
            if file.read_exact_at(part, start).is_err() || *part != zeros[..part.len()] {
                return Ok(false);
            }
            tick()?;
        }
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hole_that_has_data_or_lies_past_the_end_is_found_out() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"x", 3 << 20).unwrap();
        let check = |hole: Range<u64>, bytes| {
            holes_read_as_zeros(&file, &[0..1, hole], bytes, || Ok::<_, ()>(())).unwrap()
        };
        assert!(check(5..3 << 20, u64::MAX));
        assert!(!check(5..(3 << 20) + 1, u64::MAX) && !check((3 << 20) - 9..4 << 20, 10));
        assert!(!check(4 << 20..5 << 20, 1));
    }
}
