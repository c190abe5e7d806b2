//! The sealstore daemon, which is the untrusted host around the trusted core. It accepts gRPC
//! connections, passes each session's encrypted bytes to the core, gives the core threads to run
//! on, and answers the core's requests for storage. [`KeyServer`] hosts the key service likewise.
//!
//! ```no_run
//! use sealstore_server::{Daemon, DaemonOptions};
//!
//! # async fn run(stop: impl Future<Output = ()> + Send) -> Result<(), Box<dyn std::error::Error>> {
//! let daemon = Daemon::open(DaemonOptions::new("/srv/backups", "/etc/sealstore"))?;
//! daemon.serve(tokio::net::TcpListener::bind("0.0.0.0:7457").await?, stop).await?;
//! # Ok(()) }
//! ```
//!
//! This crate never sees a store's keys or a shielded store's plaintext, never runs the core on the
//! async runtime's threads, and never runs it unshielded when asked for an enclave.
//!
//! Read `daemon.rs` first, which puts the parts together. Each row uses only the rows below it:
//!
//! | modules | do |
//! |---|---|
//! | `monitor` | metrics and health checks over plain HTTP |
//! | `daemon`, `key_server`, `options` | the public types |
//! | `network` | the outer TLS, the limits on connections and streams, the gRPC service, and the guard of `Backups` |
//! | `background` | repair, scrubbing, scheduled upkeep, and following another writer's log |
//! | `tunnel`, `unary` | the streaming RPCs, which are sessions, and the other RPCs |
//! | `runner`, `upkeep_throttle` | running calls into the core on worker threads |
//! | `ecalls`, `store_host`, `key_server_host` | the calls into the core, and the core's calls to the host |
//! | `fairness` | sharing threads and memory among tenants |
//!
//! Then read `sealstore-ecall`, which carries the calls across the enclave's boundary.

mod audit_log;
mod backend;
mod background;
mod bucket_watch;
mod clock;
mod daemon;
mod ecalls;
mod error;
mod fairness;
mod home;
mod host_view;
mod key_server;
mod key_server_host;
mod labels;
mod monitor;
mod network;
mod options;
mod reader_rest;
mod runner;
mod schedule;
mod settings;
mod shutdown;
mod store_host;
mod traffic;
mod tunnel;
mod unary;
mod upkeep_throttle;
mod writer_wait;

pub use bytesize::ByteSize;
pub use daemon::{Counters, Daemon, DiskUsage};
pub use error::DaemonError;
pub use home::create_home;
pub use host_view::Readiness;
pub use key_server::{KeyServer, KeyServerOptions};
pub use monitor::Monitor;
pub use network::VouchedIdentity;
pub use options::{DaemonOptions, Mode};
pub use schedule::Schedule;
pub use sealstore_attestation::Verifier;
pub use sealstore_authority::{Digest, PublicKey};
pub use sealstore_containers::{
    Bucket, Location, LocationError, OpenError, ScrubCounts, Striping, Takeover,
    environment::disk::Disk,
};
pub use sealstore_ecall::{Backend, BackendKind, Host, LoadError};
pub use settings::{Compression, Deltas, Settings, Similarity};
/// The gRPC library whose types [`Daemon::serve_with_backups`] takes.
pub use tonic;
