//! Tells roughly how much a store holds, at a cost that does not grow with it.

use super::files::ObjectFiles;
use crate::{Error, ObjectKind, ObjectName};

/// The ids of containers are random, so the range that this many span gives their count within
/// about 3%.
const LISTED: usize = 1000;

/// About how many containers a store has, and how long their files are in all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SizeEstimate {
    /// Their number. It is exact below a thousand.
    pub containers: u64,
    /// Their bytes.
    pub bytes: u64,
}

/// Lists one page of containers, and takes the lengths of up to `measured` of them.
pub(super) fn estimate(files: &ObjectFiles, measured: usize) -> Result<SizeEstimate, Error> {
    let ids = files.list(ObjectKind::Container, None, LISTED)?;
    let containers = match ids.get(LISTED - 1) {
        Some(last) => (LISTED as f64 * u128::MAX as f64 / (u128::MAX - last.0) as f64) as u64,
        None => ids.len() as u64,
    };
    let sample = &ids[..ids.len().min(measured)];
    let mut bytes = 0u128;
    for &id in sample {
        bytes += u128::from(files.size(ObjectName::container(id))?.unwrap_or(0));
    }
    let bytes = bytes.saturating_mul(containers.into()) / sample.len().max(1) as u128;
    Ok(SizeEstimate { containers, bytes: bytes.try_into().unwrap_or(u64::MAX) })
}
