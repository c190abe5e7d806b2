//! Prints names so that they cannot drive a terminal or pass for another name.

use std::fmt::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// Shows any bytes on one line. Different bytes never give the same text.
///
/// ```
/// assert_eq!(sealstore_agent::escape(b"a\n\x1b[2J\xff").to_string(), r"a\n\x1b[2J\xff");
/// ```
pub fn escape(bytes: &(impl AsRef<[u8]> + ?Sized)) -> impl fmt::Display + '_ {
    Escaped(bytes.as_ref())
}

pub(crate) fn shown(path: &Path) -> impl fmt::Display + '_ {
    escape(path.as_os_str().as_bytes())
}

struct Escaped<'a>(&'a [u8]);

impl fmt::Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut text = String::with_capacity(self.0.len());
        for piece in self.0.utf8_chunks() {
            for c in piece.valid().chars() {
                match c {
                    '\\' | '\n' | '\r' | '\t' => text.extend(c.escape_default()),
                    c if c.is_ascii_control() => write!(text, "\\x{:02x}", u32::from(c))?,
                    c if c.is_control() || is_invisible(c) => text.extend(c.escape_unicode()),
                    c => text.push(c),
                }
            }
            for byte in piece.invalid() {
                write!(text, "\\x{byte:02x}")?;
            }
        }
        f.pad(&text)
    }
}

/// Characters that reorder text, break lines or take no room.
fn is_invisible(c: char) -> bool {
    matches!(c, '\u{ad}' | '\u{61c}' | '\u{200b}' | '\u{200e}' | '\u{200f}' | '\u{feff}')
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
}

#[cfg(test)]
mod tests {
    use super::escape;

    #[test]
    fn escapes_what_a_terminal_would_obey() {
        let shown = escape("é\u{1b}]0;x\u{7}\u{9b}\u{202e}\r\n").to_string();
        assert_eq!(shown, r"é\x1b]0;x\x07\u{9b}\u{202e}\r\n");
    }

    #[test]
    fn keeps_different_names_apart() {
        let names: [&[u8]; 5] = [b"\xff", b"\xfe", br"\xff", b"\x9b", "\u{9b}".as_bytes()];
        let shown = std::collections::HashSet::from(names.map(|name| escape(name).to_string()));
        assert_eq!(shown.len(), names.len());
    }
}
