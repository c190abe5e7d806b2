//! Hashes that record where disks were mounted, so that a later backup notices one that is gone.
//!
//! A mount point may be removed with its disk, and a hash does not give its path back. So each
//! directory on the way to a mount gets a hash too, and one for each name in it that leads there.

use std::collections::BTreeSet;
use std::path::Path;

/// Mounts below these come and go with logins and containers.
const TRANSIENT: [&str; 5] =
    ["/dev", "/run", "/var/lib/containers", "/var/lib/docker", "/var/lib/kubelet"];
/// Real disks are mounted here, although it is below `/run`.
const MEDIA: &str = "/run/media";

/// In the hash of a name, these bits come from the name and the others from its directory. So all
/// the names of one directory can be found with a range query.
const NAME_BITS: u64 = u32::MAX as u64;

/// Whether a mount at this absolute path is expected to stay.
pub(super) fn is_lasting(path: &Path) -> bool {
    path.starts_with(MEDIA) || !TRANSIENT.iter().any(|it| path.starts_with(it))
}

/// The hash which records that the place with this hash is a mount point.
pub(super) fn point(place: u64) -> u64 {
    derive(place, b"/mount")
}

/// The hashes which record that `name`, in the directory with this hash, is a mount point or has
/// one below it.
pub(super) fn route(directory: u64, name: &[u8]) -> [u64; 2] {
    let mark = mark(directory);
    [mark, mark & !NAME_BITS | derive(directory, name) & NAME_BITS]
}

/// Whether `before` records a [`route`] from this directory to a mount, under a name that is not
/// among its `names` now.
pub(super) fn lacks_route(before: &BTreeSet<u64>, directory: u64, names: &[Box<[u8]>]) -> bool {
    let mark = mark(directory);
    if !before.contains(&mark) {
        return false;
    }
    let present: BTreeSet<_> = names.iter().flat_map(|name| route(directory, name)).collect();
    let mut routes = before.range(mark & !NAME_BITS..=mark | NAME_BITS);
    routes.any(|route| *route != mark && !present.contains(route))
}

fn mark(directory: u64) -> u64 {
    derive(directory, b"/way")
}

/// Derives a different hash for each `label`. Labels that are not file names begin with a slash, so
/// that they cannot collide with one.
pub(super) fn derive(hash: u64, label: &[u8]) -> u64 {
    let hash = blake3::Hasher::new().update(&hash.to_le_bytes()).update(label).finalize();
    u64::from_le_bytes(std::array::from_fn(|index| hash.as_bytes()[index]))
}
