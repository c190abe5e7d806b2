//! Reads the config file and the policy file.

use std::{
    fs::{File, Metadata},
    io::Read,
    path::Path,
};

use anyhow::{Result, anyhow, bail};
use serde::de::DeserializeOwned;

use crate::output::shown;

/// This is several times the largest policy, and keeps a wrong path from filling the memory.
const MAX_TOML_BYTES: u64 = 16 << 20;

/// Reads a TOML file. An error names the file and the line.
pub(crate) fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    read_toml_and_status(path).map(|(value, _)| value)
}

/// Like [`read_toml`], and also gives the status of the very file that was read.
pub(crate) fn read_toml_and_status<T: DeserializeOwned>(path: &Path) -> Result<(T, Metadata)> {
    let (name, mut bytes) = (shown(path), Vec::new());
    let status = File::open(path)
        .and_then(|file| {
            (&file).take(MAX_TOML_BYTES + 1).read_to_end(&mut bytes).and(file.metadata())
        })
        .map_err(|error| anyhow!("cannot read {name}: {error}; check the path"))?;
    if bytes.len() as u64 > MAX_TOML_BYTES {
        bail!("{name} is too large to be sealstore's, as the limit is 16 MiB; check the path");
    }
    // A byte order mark overrides UTF-8, and is left out of the text.
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    let line_at = |end| 1 + text.bytes().take(end).filter(|&byte| byte == b'\n').count();
    if is_malformed {
        let line = line_at(text.find(char::REPLACEMENT_CHARACTER).unwrap_or(0));
        bail!("{name}, line {line}: this is not UTF-8; save it as that");
    }
    toml::from_str(&text).map(|value| (value, status)).map_err(|error| {
        let line = line_at(error.span().map_or(0, |span| span.start));
        let problem = match error.message().rsplit_once(", expected ") {
            Some((found, "u8" | "u16" | "u32" | "u64" | "usize" | "f64")) => {
                format!(
                    "{found}; write a plain number in this setting's range, with no quotes or unit"
                )
            }
            _ => error.message().into(),
        };
        anyhow!("{name}, line {line}: {problem}")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: &[u8]) -> Result<toml::Table> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, bytes).unwrap();
        read_toml(file.path())
    }

    #[test]
    fn a_byte_order_mark_or_utf_16_changes_nothing() {
        let clean = read("a = 'é'\n".as_bytes()).unwrap();
        let marked = "\u{feff}a = 'é'\r\n";
        assert_eq!(read(marked.as_bytes()).unwrap(), clean);
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<_> = marked.encode_utf16().flat_map(unit).collect();
            assert_eq!(read(&bytes).unwrap(), clean);
        }
    }

    #[test]
    fn another_encoding_is_refused_with_its_line() {
        let error = read(b"a = 1\nb = '\xe9'\n").unwrap_err().to_string();
        assert!(error.contains("line 2: this is not UTF-8"), "{error}");
    }
}
