//! Runs ECalls on the worker threads, for callers on the async runtime.

use std::{io, sync::Arc};

use futures_util::FutureExt;
use sealstore_proto::v1::ErrorCode;

use crate::{
    ecalls::Ecalls,
    error::DaemonError,
    fairness::{Party, Workers},
    reader_rest::ReaderRest,
    shutdown::Shutdown,
};

/// A trusted core and the threads that run it. Clones share them.
#[derive(Clone)]
pub(crate) struct CoreRunner {
    ecalls: Arc<Ecalls>,
    workers: Arc<Workers>,
    shutdown: Shutdown,
    rest: Arc<ReaderRest>,
}

impl CoreRunner {
    pub(crate) fn start(ecalls: Ecalls, threads: usize) -> io::Result<Self> {
        let workers = Arc::new(Workers::start(threads)?);
        let (shutdown, rest) = Default::default();
        Ok(Self { ecalls: Arc::new(ecalls), workers, shutdown, rest })
    }

    pub(crate) fn ecalls(&self) -> &Arc<Ecalls> {
        &self.ecalls
    }

    pub(crate) fn workers(&self) -> &Arc<Workers> {
        &self.workers
    }

    pub(crate) fn shutdown(&self) -> &Shutdown {
        &self.shutdown
    }

    pub(crate) fn rest(&self) -> &Arc<ReaderRest> {
        &self.rest
    }

    /// Queues `call` in the turn of `party`. It runs even if the future is never polled.
    pub(crate) fn run<T: Send + 'static, E, F>(
        &self,
        party: Party,
        call: F,
    ) -> impl Future<Output = Result<T, E>> + use<T, E, F>
    where
        E: From<ErrorCode> + Send + 'static,
        F: FnOnce(&Ecalls) -> Result<T, E> + Send + 'static,
    {
        let (ecalls, busy) = (self.ecalls.clone(), self.shutdown.busy_guard());
        let call = move || {
            let _busy = busy;
            call(&ecalls)
        };
        self.workers
            .run(party, call)
            .map(|result| result.unwrap_or(Err(ErrorCode::Internal.into())))
    }

    /// Ends all sessions, and has the core save its counts of chunks.
    pub(crate) async fn close(&self) {
        self.shutdown.stop_now();
        self.shutdown.idle().await;
        if let Err(code) = self.run(Party::Host, Ecalls::close).await
            && code != ErrorCode::Restarted
        {
            tracing::warn!(
                "cannot save the counts of chunks ({}); the next start begins a new epoch",
                DaemonError::from_code(code)
            );
        }
    }
}
