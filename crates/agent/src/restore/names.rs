//! The names that a restore makes up, and which names a file system may take for the same.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};

use unicode_normalization::UnicodeNormalization;

pub(super) const TEMPORARY_PREFIX: &str = ".sealstore-";
/// With these limits a substitute fits even eCryptfs, which allows 143 bytes.
const STEM_BYTES: usize = 100;
const EXTENSION_BYTES: usize = 16;

pub(super) fn temporary() -> Vec<u8> {
    format!("{TEMPORARY_PREFIX}{:016x}", RandomState::new().hash_one(())).into_bytes()
}

/// Whether a restore has made up `name` for something that was not whole yet. Such a name has one
/// number of 16 digits, or three if a later restore can go on with it.
pub(super) fn is_temporary(name: &[u8]) -> bool {
    let is_digit = |byte: &u8| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    name.strip_prefix(TEMPORARY_PREFIX.as_bytes()).is_some_and(|numbers| {
        matches!(numbers.len(), 16 | 50)
            && numbers
                .split(|&byte| byte == b'-')
                .all(|it| it.len() == 16 && it.iter().all(is_digit))
    })
}

/// The name for an entry whose own the target cannot hold. It depends on nothing but `name`, so a
/// later restore finds it again.
pub(super) fn substitute(name: &[u8]) -> Vec<u8> {
    let text = String::from_utf8_lossy(name);
    let (stem, extension) = match text.rfind('.') {
        Some(dot @ 1..) if (2..=EXTENSION_BYTES).contains(&(text.len() - dot)) => {
            text.split_at(dot)
        }
        _ => (&text[..], ""),
    };
    let plain = |text: &str| -> String {
        let is_plain = |at, c: char| {
            (c.is_alphanumeric() && c <= '\u{ffff}') || c == '-' || (at, c) == (0, '.')
        };
        text.char_indices().map(|(at, c)| if is_plain(at, c) { c } else { '_' }).collect()
    };
    let (stem, hash) = (plain(stem), blake3::hash(name).to_hex());
    let stem = &stem[..stem.floor_char_boundary(STEM_BYTES)];
    format!("{stem}~{:.12}{}", hash.as_str(), plain(extension)).into_bytes()
}

/// A number that is equal for names that differ only in case, in Unicode normalisation, or in the
/// dots and spaces at their end. It is a hint: only the file system knows which names it tells apart.
pub(super) fn folded(name: &[u8]) -> u64 {
    let len = name.iter().rposition(|byte| !b". ".contains(byte)).map_or(0, |last| last + 1);
    let folded = match str::from_utf8(&name[..len]) {
        Ok(text) if !text.is_ascii() => {
            let lower = text.nfkd().flat_map(char::to_uppercase).flat_map(char::to_lowercase);
            lower.nfkd().collect::<String>().into_bytes()
        }
        _ => name[..len].to_ascii_lowercase(),
    };
    let mut hasher = DefaultHasher::new();
    folded.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_that_a_file_system_may_confuse_fold_alike() {
        for (a, b) in [("README", "readme"), ("É", "e\u{301}"), ("a. ", "A"), ("straße", "STRASSE")]
        {
            assert_eq!(folded(a.as_bytes()), folded(b.as_bytes()), "{a}");
        }
        assert_ne!(folded("é".as_bytes()), folded(b"e"));
    }

    #[test]
    fn substitutes_are_short_plain_and_distinct() {
        let long = "é".repeat(300);
        let names = [&b"a:b.txt"[..], b"a?b.txt", b"A:B.txt", b"con.a.", b"\xff", long.as_bytes()];
        let substitutes = names.map(|name| String::from_utf8(substitute(name)).unwrap());
        assert!(substitutes[0].starts_with("a_b~") && substitutes[0].ends_with(".txt"));
        assert!(substitutes[3].starts_with("con_a_~"));
        assert!(substitutes.iter().all(|name| name.len() <= 143));
        let distinct = std::collections::HashSet::from(substitutes.map(|it| folded(it.as_bytes())));
        assert_eq!(distinct.len(), names.len());
    }

    #[test]
    fn a_user_s_file_is_not_taken_for_a_temporary_one() {
        assert!(is_temporary(&temporary()));
        for name in [".sealstore-", ".sealstore-notes", ".sealstore-0123456789abcdef.txt"] {
            assert!(!is_temporary(name.as_bytes()), "{name}");
        }
    }
}
