//! Stands in for the `dirs` crate, which depends on code under a licence that `deny.toml` refuses.
//!
//! Only `rustic_core` uses it, to find a folder for its cache. An import turns that cache off.

use std::path::PathBuf;

/// There is no default folder for a cache.
pub fn cache_dir() -> Option<PathBuf> {
    None
}
