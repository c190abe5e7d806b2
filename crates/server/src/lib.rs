//! The sealstore daemon: the host around the trusted core.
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
//! This crate never sees plaintext or a store's keys, never runs the core on the async runtime's
//! threads, and never runs it unshielded when asked for an enclave.

mod accept;
mod admit;
mod audit;
mod budget;
mod core;
mod daemon;
mod error;
mod following;
mod gate;
mod grpc;
mod healing;
mod home;
mod key_server;
mod limits;
mod listen;
mod mending;
mod monitor;
mod options;
mod pool;
mod probe;
mod rates;
mod settings;
mod shared;
mod traffic;
mod tunnel;
mod turns;
mod upkeep;
mod vouch;
mod waiting;
mod workers;

pub use bytesize::ByteSize;
pub use daemon::{Counters, Daemon, DiskUsage, Readiness};
pub use error::DaemonError;
pub use home::create_home;
pub use key_server::{KeyServer, KeyServerOptions};
pub use monitor::Monitor;
pub use options::{DaemonOptions, Mode};
pub use sealstore_containers::{Bucket, Location, LocationError, ScrubCounts, Striping, Takeover};
pub use sealstore_ecall::BackendKind;
pub use settings::{Compression, Deltas, Settings, Similarity};
pub use upkeep::Schedule;
