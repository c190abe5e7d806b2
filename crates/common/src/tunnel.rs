//! The limits of the gRPC stream that carries the inner session between a client and the host.

/// The most bytes of the inner session in one `Tunnel` message of a gRPC stream.
pub const MAX_TUNNEL_BYTES: usize = 128 << 10;
/// The same for a message to a client that has sent [`LONG_MESSAGES_HEADER`]: a whole reply of a
/// download. That takes far fewer system calls, and the client need not join its parts.
pub const MAX_LONG_TUNNEL_BYTES: usize = 1280 << 10;
/// What the outer TLS may gather for one system call.
pub const TLS_BUFFER_BYTES: usize = 512 << 10;
/// The most requests that may end in one `Tunnel` message.
pub const MAX_REQUESTS_IN_TUNNEL: usize = 64;
/// The bytes of the inner session that a client may send before it is given more credit.
pub const FIRST_CREDIT: usize = 128 << 10;
/// The response header that states the daemon's idle timeout, in milliseconds.
pub const IDLE_HEADER: &str = "sealstore-idle-ms";
/// The request header with which a client asks for a plain session, which has no inner TLS.
pub const PLAIN_HEADER: &str = "sealstore-plain";
/// The request header with which a client says that it takes long messages.
pub const LONG_MESSAGES_HEADER: &str = "sealstore-long-messages";
/// All that the daemon says on a connection that is one too many: HTTP/2's empty SETTINGS, and
/// then GOAWAY with ENHANCE_YOUR_CALM and the reason.
pub const TOO_MANY_CONNECTIONS: &[u8] =
    b"\0\0\0\x04\0\0\0\0\0\0\0\x1c\x07\0\0\0\0\0\0\0\0\0\0\0\0\x0btoo many connections";
