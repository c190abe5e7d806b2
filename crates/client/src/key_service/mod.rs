//! The client's side of the key service, which derives the keys of chunks in a client-encrypted
//! store. The service runs in the daemon's core or on a separate key server.

pub(crate) mod server;
pub(crate) mod source;
