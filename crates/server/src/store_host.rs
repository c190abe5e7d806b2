//! The host's side of the OCalls: it answers the core's requests from the store.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use sealstore_containers::Store;
use sealstore_ecall::{Host, Rope};

pub(crate) struct StoreHost {
    store: Arc<Store>,
    calls: AtomicU64,
}

impl StoreHost {
    pub(crate) fn new(store: Arc<Store>) -> Self {
        Self { store, calls: AtomicU64::new(0) }
    }

    /// How many OCalls have been answered.
    pub(crate) fn count(&self) -> u64 {
        self.calls.load(Ordering::Relaxed)
    }
}

impl Host for StoreHost {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        self.call_vectored(request.into()).into_vec()
    }

    fn call_vectored(&self, request: Rope) -> Rope {
        self.calls.fetch_add(1, Ordering::Relaxed);
        self.store.serve_vectored(request)
    }
}
