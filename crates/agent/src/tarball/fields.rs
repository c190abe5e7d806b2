//! The numbers that describe a member, each from its pax record or else from its header.

use std::ops::Range;

use super::bad_tar;
use super::header::{self, Header};
use super::pax::{self, Records};
use crate::{Device, Entry, Error, Kind, Result, Timestamp, TreePath, escape};

/// A member's header, and the pax records that override its fields.
pub(super) struct Fields<'a> {
    pub header: &'a Header,
    pub records: &'a Records,
    pub name: &'a [u8],
}

impl Fields<'_> {
    pub(super) fn entry(&self, kind: Kind) -> Result<Entry> {
        let mode = self.header.number(header::MODE).ok_or_else(|| malformed(self.name, "mode"))?;
        let mtime = match self.records.get("mtime") {
            Some(text) => pax::parse_time(text),
            None => {
                self.header.number(header::MTIME).map(|seconds| Timestamp { seconds, nanos: 0 })
            }
        };
        Ok(Entry {
            uid: self.number("uid", header::UID)?,
            gid: self.number("gid", header::GID)?,
            mtime: mtime.ok_or_else(|| malformed(self.name, "mtime"))?,
            ..Entry::new(TreePath::default(), kind, mode)
        })
    }

    pub(super) fn device(&self) -> Result<Device> {
        Ok(Device {
            major: self.number("SCHILY.devmajor", header::MAJOR)?,
            minor: self.number("SCHILY.devminor", header::MINOR)?,
        })
    }

    pub(super) fn number<T: TryFrom<i128>>(&self, key: &str, field: Range<usize>) -> Result<T> {
        let number = match self.records.get(key) {
            Some(text) => pax::number(text).and_then(|number| i128::from(number).try_into().ok()),
            None => self.header.number(field),
        };
        number.ok_or_else(|| malformed(self.name, key))
    }
}

pub(super) fn malformed(name: &[u8], field: &str) -> Error {
    bad_tar(format!("the {field} of '{:.200}' is malformed or out of range", escape(name)))
}
