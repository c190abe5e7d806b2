//! The core's surroundings: seeded randomness, and OCalls at which other tasks may run.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use prost::Message;
use rand::{RngCore, rngs::SmallRng};
use sealstore_containers::Store;
use sealstore_proto::Rope;
use sealstore_proto::internal::{
    Done, Halt, HostRequest, Pause, host_reply::Reply, host_request::Call,
};
use sealstore_trusted::{Platform, PlatformError, SealingKey};

use super::{ledger::LedgerHistory, process::Process};
use crate::world::{dice, faults, tasks};

pub(super) struct SimulatedPlatform {
    store: Arc<Store>,
    process: Arc<Process>,
    randomness: Mutex<SmallRng>,
    ledger: Mutex<LedgerHistory>,
    /// These two requests, encoded, so that no other has to be decoded.
    pause: Vec<u8>,
    halt: Vec<u8>,
}

impl SimulatedPlatform {
    pub(super) fn new(store: Arc<Store>, process: Arc<Process>) -> Self {
        let [pause, halt] = [Call::Pause(Pause {}), Call::Halt(Halt {})]
            .map(|call| HostRequest { call: Some(call) }.encode_to_vec());
        Self {
            store,
            process,
            randomness: dice::fork().into(),
            ledger: Mutex::default(),
            pause,
            halt,
        }
    }

    fn require_life(&self) -> Result<(), PlatformError> {
        self.process.is_alive().then_some(()).ok_or(PlatformError)
    }
}

impl Platform for SimulatedPlatform {
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        self.randomness.lock().fill_bytes(bytes);
        Ok(())
    }

    /// All machines have the same key, so a standby and a replica open with no recovery.
    fn sealing_key(&self, _: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        Ok(SealingKey { secret: vec![1; 32].into(), request: Vec::new(), is_outdated: false })
    }

    fn report(&self, _: &[u8], _: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        Ok(Vec::new())
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        let request = request.into_vec();
        if request == self.pause {
            // The job waits for a lock. A longer sleep than the host's saves most of the spinning.
            tasks::sleep(Duration::from_micros(dice::range(200..20_000)));
            return Ok(Reply::Done(Done {}).into());
        }
        if request == self.halt {
            self.process.note_need_of_restart();
            faults::note_halt();
        }
        tasks::pause();
        self.process.wait_for_turn();
        self.require_life()?;
        let lie = LedgerHistory::call_in(&request).map(|call| self.ledger.lock().see(call));
        let reply = match lie.and_then(|lie| lie.tell(&self.store)) {
            Some(reply) => reply.into(),
            None => self.store.serve_vectored(request.into()),
        };
        // What the host has read may be out of date by the time that the core sees it.
        tasks::pause();
        self.require_life().map(|()| reply)
    }
}
