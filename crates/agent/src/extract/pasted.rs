//! Finds the entry that a path means which was copied from a listing.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::escape::unescape;
use crate::reader::manifest::ManifestReader;
use crate::{Error, Result, TreePath};

/// The path of the snapshot that `text` means. If there is none, it is `text` as it stands.
pub(crate) async fn resolve(manifest: &mut ManifestReader<'_>, text: &Path) -> Result<TreePath> {
    let found = find(manifest, &TreePath::default(), text.as_os_str().as_bytes()).await?;
    Ok(found.map_or_else(|| TreePath::new(text), |(path, _)| path))
}

/// The path under `base` that a listing shows as `text`, or else that `text` spells. Also says
/// whether it is a directory.
pub(super) async fn find(
    manifest: &mut ManifestReader<'_>,
    base: &TreePath,
    text: &[u8],
) -> Result<Option<(TreePath, bool)>> {
    let shown = unescape(text).filter(|bytes| bytes != text);
    for bytes in shown.as_deref().into_iter().chain([text]) {
        let path = base.join_path(&TreePath::new(OsStr::from_bytes(bytes)));
        if path == *base {
            return Ok(Some((path, true)));
        }
        match manifest.lookup(&path).await {
            Ok(Some((_, entry))) => return Ok(Some((path, entry.is_directory()))),
            Ok(None) | Err(Error::ListingLost(_)) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}
