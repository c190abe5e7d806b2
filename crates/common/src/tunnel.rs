//! The limits of the gRPC stream that carries the inner session between a client and the host.

/// The most bytes of the inner session in one `Tunnel` message of a gRPC stream.
pub const MAX_TUNNEL_BYTES: usize = 128 << 10;
/// What the outer TLS may gather for one system call: a whole `Tunnel` message.
pub const TLS_BUFFER_BYTES: usize = MAX_TUNNEL_BYTES + (1 << 10);
/// The most requests that may end in one `Tunnel` message.
pub const MAX_REQUESTS_IN_TUNNEL: usize = 64;
/// The bytes of the inner session that a client may send before it is given more credit.
pub const FIRST_CREDIT: usize = 128 << 10;
/// The response header that states the daemon's idle timeout, in milliseconds.
pub const IDLE_HEADER: &str = "sealstore-idle-ms";
/// The request header with which a client asks for a plain session, which has no inner TLS.
pub const PLAIN_HEADER: &str = "sealstore-plain";
/// All that the daemon says on a connection that is one too many: HTTP/2's empty SETTINGS, and
/// then GOAWAY with ENHANCE_YOUR_CALM and the reason.
pub const TOO_MANY_CONNECTIONS: &[u8] =
    b"\0\0\0\x04\0\0\0\0\0\0\0\x1c\x07\0\0\0\0\0\0\0\0\0\0\0\0\x0btoo many connections";
