//! The sizes beyond which the daemon refuses a message.

/// The longest chunk, in bytes.
pub const MAX_CHUNK_BYTES: usize = 64 << 10;
/// The most content in one `Chunks` message, before LZ4.
pub const MAX_CHUNKS_BYTES: usize = 1 << 20;
/// The most chunks in one `Chunks` message.
pub const MAX_CHUNKS_COUNT: usize = 4096;
/// The longest message of the inner session, in bytes.
pub const MAX_MESSAGE_BYTES: usize = 2 << 20;
/// The most bytes of the inner session in one `Tunnel` message of a gRPC stream.
pub const MAX_TUNNEL_BYTES: usize = 2 << 20;
/// The longest snapshot name, in bytes.
pub const MAX_NAME_BYTES: usize = 4096;
/// The most tags on a snapshot.
pub const MAX_TAGS: usize = 64;
/// The longest tag, tenant name or identity label, in bytes.
pub const MAX_LABEL_BYTES: usize = 255;
/// The most ranges in one `Read` message, and snapshots in one `Forget`.
pub const MAX_LIST_ITEMS: usize = 4096;
