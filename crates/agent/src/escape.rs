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

/// The bytes that [`escape`] shows as `text`, if there are any.
pub(crate) fn unescape(text: &[u8]) -> Option<Vec<u8>> {
    let (mut bytes, mut rest) = (Vec::new(), str::from_utf8(text).ok()?);
    while let Some((plain, escaped)) = rest.split_once('\\') {
        bytes.extend(plain.bytes());
        let (letter, after) = escaped.split_at_checked(1)?;
        rest = after;
        match letter {
            "\\" => bytes.push(b'\\'),
            "n" => bytes.push(b'\n'),
            "r" => bytes.push(b'\r'),
            "t" => bytes.push(b'\t'),
            "x" => {
                let (digits, after) = rest.split_at_checked(2)?;
                bytes.push(u8::from_str_radix(digits, 16).ok()?);
                rest = after;
            }
            "u" => {
                let (digits, after) = rest.strip_prefix('{')?.split_once('}')?;
                let c = char::from_u32(u32::from_str_radix(digits, 16).ok()?)?;
                bytes.extend(c.encode_utf8(&mut [0; 4]).bytes());
                rest = after;
            }
            _ => return None,
        }
    }
    bytes.extend(rest.bytes());
    // A listing never shows `-` as `\x2d`, so systemd's names of that form mean themselves.
    let shown = escape(&bytes).to_string();
    (shown.as_bytes() == text).then_some(bytes)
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
    use super::{escape, unescape};

    #[test]
    fn only_what_is_shown_can_be_taken_back() {
        for name in [&b"a\n\t\r\\n\xff\x1b"[..], "\u{202e}é\u{9b}".as_bytes(), br"\x2d", b""] {
            assert_eq!(unescape(escape(name).to_string().as_bytes()).as_deref(), Some(name));
        }
        for text in [r"a\x2db", r"\", r"\q", r"\é", r"\xé", r"\u{110000}", r"\u{41}"] {
            assert_eq!(unescape(text.as_bytes()), None, "{text}");
        }
    }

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
