//! How logs and metrics spell the values of protobuf enums.

/// Drops the enum's `prefix` and lowers the case, so that `RPC_UPLOAD` becomes `upload`.
pub(crate) fn enum_label(name: &str, prefix: &str) -> String {
    name.trim_start_matches(prefix).to_ascii_lowercase()
}
