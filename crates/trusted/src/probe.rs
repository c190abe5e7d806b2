//! Attaches a measurement of leakage to a core. No enclave has the `probe` feature that this needs.

use sealstore_boundary::probe::Probe;
pub use sealstore_boundary::probe::{Event, Listener};

use crate::dispatch::Core;

impl Core {
    /// Has the core tell `listener` which chunk is behind all that the host sees.
    pub fn probed(mut self, listener: Listener) -> Self {
        self.host.probe = Probe(Some(listener));
        self
    }
}
