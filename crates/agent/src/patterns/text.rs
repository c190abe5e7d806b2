//! Reads the files in which users keep patterns and paths.

use std::io::{self, Read};

use encoding_rs::Encoding;

/// All of `reader`, unless that is over `max_mib` MiB. A byte order mark is removed, and the text
/// after it is converted to UTF-8.
pub(crate) fn read_limited(reader: impl Read, max_mib: u64) -> io::Result<Vec<u8>> {
    let (mut bytes, limit) = (Vec::new(), max_mib << 20);
    if reader.take(limit + 1).read_to_end(&mut bytes)? as u64 > limit {
        return Err(io::Error::other(format!("it is over the limit of {max_mib} MiB")));
    }
    match Encoding::for_bom(&bytes) {
        None => Ok(bytes),
        Some((encoding, len)) if encoding == encoding_rs::UTF_8 => Ok(bytes.split_off(len)),
        Some((encoding, len)) => encoding
            .decode_without_bom_handling_and_without_replacement(&bytes[len..])
            .map(|text| text.into_owned().into_bytes())
            .ok_or_else(|| io::Error::other("save it as UTF-8")),
    }
}

/// Splits `text` at line feeds, or at carriage returns if it has only those. The lines of a file
/// with both keep their carriage returns.
pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let end = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    // Joining files leaves byte order marks at the start of later lines.
    let lines = text.split(move |&byte| byte == end);
    lines.map(|line| line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line))
}
