//! The options of `backup` that the config file can set too.

use std::{path::PathBuf, str::FromStr};

use clap::Args;
use serde::{Deserialize, Deserializer, de};

use super::values::SizeLimit;

// A doc comment here would replace the command's own in the help.
#[derive(Clone, Debug, Default, Args, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub(crate) struct BackupSettings {
    /// Leave out what matches this pattern, in gitignore syntax
    #[arg(long, short, value_name = "PATTERN")]
    pub exclude: Vec<String>,
    /// Read such patterns from a file, one a line
    #[arg(long, value_name = "FILE")]
    pub exclude_file: Vec<PathBuf>,
    /// Like --exclude, ignoring case
    #[arg(long, value_name = "PATTERN")]
    pub iexclude: Vec<String>,
    /// Like --exclude-file, ignoring case
    #[arg(long, value_name = "FILE")]
    pub iexclude_file: Vec<PathBuf>,
    /// Leave out the contents of folders that have this file; NAME:TEXT if it begins so
    #[arg(long, value_name = "NAME")]
    pub exclude_if_present: Vec<String>,
    /// Leave out the contents of folders that have a CACHEDIR.TAG
    #[arg(long)]
    pub exclude_caches: bool,
    /// Leave out files over this size, such as 500M
    #[arg(long, value_name = "SIZE")]
    pub exclude_larger_than: Option<FileSizeLimit>,
    /// Do not enter /dev, /run, /proc, /sys and the like
    #[arg(long)]
    pub exclude_system: bool,
    /// Do not enter other file systems; each is named
    #[arg(long, short = 'x')]
    pub one_file_system: bool,
    /// Skip files of unchanged size and time even on FAT or sshfs
    #[arg(long)]
    pub trust_times: bool,
    /// Run this shell command first; back up only if it exits 0
    #[arg(long, value_name = "COMMAND")]
    pub run_before: Option<String>,
    /// Always run this shell command last, with $SEALSTORE_RESULT
    #[arg(long, value_name = "COMMAND")]
    pub run_after: Option<String>,
    /// The config file that these are from, if another user could have written it.
    #[arg(skip)]
    #[serde(skip)]
    pub untrusted_file: Option<PathBuf>,
}

/// A size, or `off`. A unit of one letter counts in 1,024s, as it does for restic and `find`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FileSizeLimit(pub Option<u64>);

impl FromStr for FileSizeLimit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let has_letter = text.ends_with(|unit: char| "kmgtp".contains(unit.to_ascii_lowercase()));
        let limit = format!("{text}{}", if has_letter { "iB" } else { "" }).parse();
        let limit = limit.map(|SizeLimit(size)| Self(size.map(|size| size.as_u64())));
        limit.map_err(|_| "write a size like 500M or 2G, or off")
    }
}

impl<'de> Deserialize<'de> for FileSizeLimit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = toml::Value::deserialize(deserializer)?;
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        text.parse().map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_of_one_letter_counts_in_1024s() {
        let bytes = |text: &str| text.parse::<FileSizeLimit>().ok().map(|limit| limit.0);
        let sizes = ["500M", "500MiB", "1k", "1.5G", "2 t", "500MB", "1000", "7b"];
        let expected = [500 << 20, 500 << 20, 1024, 3 << 29, 2 << 40, 500_000_000, 1000, 7];
        assert_eq!(sizes.map(bytes), expected.map(|size| Some(Some(size))));
        assert_eq!(bytes("off"), Some(None));
        assert_eq!(["", "M", "-1", "1,5G", "5X", "99999999999T"].map(bytes), [None; 6]);
    }
}
