//! What a kind of session has to provide, so that its requests can be cut into jobs.

use alloc::vec::Vec;

use sealstore_format::{ObjectId, Result};
use sealstore_proto::{
    limits::MAX_SHORT_REQUEST_BYTES,
    v1::{reply, request},
};

use super::caller::Caller;

/// What one kind of session does. Only [`Work::admit`] and [`Work::run`] may take long.
pub(crate) trait Work: Default + Send + 'static {
    type Job;
    type Done;

    const MAX_REQUEST_BYTES: usize = MAX_SHORT_REQUEST_BYTES;
    /// The owner may open such a session even if the log has lost entries.
    const REPAIRS_LOG: bool = false;

    /// Starts the work, unless the caller would be refused later anyway.
    fn admit(caller: &Caller<'_>) -> Result<Self>;
    fn has_room(&self) -> bool;
    fn accept(&mut self, request: request::Kind) -> Result<()>;
    fn runnable(&self) -> usize;
    fn take_job(&mut self) -> Option<Self::Job>;
    fn run(job: Self::Job, caller: &Caller<'_>) -> Result<Self::Done>;
    fn finish(&mut self, done: Self::Done) -> Vec<reply::Kind>;

    fn holds_memory(&self) -> bool {
        false
    }

    /// Frees what [`Work::holds_memory`] stands for. Only an upload is given jobs to do that.
    fn park(&mut self) {}

    /// At most how much of the requests that it has accepted would outlast parking.
    fn kept_bytes(&self) -> usize {
        0
    }

    /// The containers that this work stored and nothing will ever refer to.
    fn into_garbage(self) -> Vec<ObjectId> {
        Vec::new()
    }
}
