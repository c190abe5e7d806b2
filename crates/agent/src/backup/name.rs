//! Names a job after what it saves.

use sealstore_client::Digest;

/// Longer names are cut here, to stay readable in a listing.
const MAX_NAME_BYTES: usize = 200;

/// The name for the snapshots of `paths` on `host`, such as `web:/etc,/home`.
pub fn default_name(host: &str, mut paths: Vec<String>) -> String {
    paths.sort();
    paths.dedup();
    let mut name = format!("{host}:{}", paths.join(","));
    if name.len() > MAX_NAME_BYTES {
        let digest = Digest::of(&[name.as_bytes()]);
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        name = format!("{name}...{digest:.16}");
    }
    name
}
