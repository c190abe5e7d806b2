//! Counts what crosses the OCall boundary, and keeps what was really behind it apart from that.

use std::{collections::HashMap, mem, sync::Arc};

use parking_lot::Mutex;
use prost::Message;
use sealstore_counting::{Access, ChunkKey, bucket_of};
use sealstore_ecall::{Backend, Host, InProcess, MachineKey};
use sealstore_proto::internal::{CountTable, HostRequest, host_request::Call};
use sealstore_trusted::probe::Event;

use crate::{ChunkNumber, View};

/// Watches one unshielded core. Its clones share the recording.
#[derive(Clone, Default)]
pub struct Recorder(Arc<Mutex<Recording>>);

/// What the host saw, and what was behind it.
#[derive(Default)]
pub struct Recording {
    lookups: HashMap<u64, u64>,
    slot_accesses: HashMap<u64, u64>,
    numbers: HashMap<[u8; 32], ChunkNumber>,
    sent: Vec<u64>,
    tags: HashMap<u64, ChunkNumber>,
    count_keys: HashMap<u64, [u8; 32]>,
}

struct Watching(Recorder, Arc<dyn Host>);

impl Recorder {
    /// Starts a core that stores through `host`, watched by this.
    pub fn backend(&self, host: Arc<dyn Host>, key: MachineKey) -> Arc<dyn Backend> {
        let recording = self.0.clone();
        let listener = Arc::new(move |chunk: &_, event| recording.lock().learn(chunk, event));
        Arc::new(InProcess::probed(Arc::new(Watching(self.clone(), host)), key, listener))
    }

    /// All since this was last called.
    pub fn take(&self) -> Recording {
        mem::take(&mut self.0.lock())
    }
}

impl Host for Watching {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        if let Ok(HostRequest { call: Some(call) }) = HostRequest::decode(&request[..]) {
            self.0.0.lock().see(call);
        }
        self.1.call(request)
    }
}

impl Recording {
    fn see(&mut self, call: Call) {
        let overflow = i32::from(CountTable::Overflow);
        let (counts, items) = match call {
            Call::FindTags(call) => (&mut self.lookups, call.tags),
            Call::ReadCounts(call) if call.table == overflow => {
                (&mut self.slot_accesses, call.slots)
            }
            Call::WriteCounts(call) if call.table == overflow => {
                (&mut self.slot_accesses, call.slots)
            }
            _ => return,
        };
        items.into_iter().for_each(|item| *counts.entry(item).or_default() += 1);
    }

    fn learn(&mut self, chunk: &[u8; 32], event: Event) {
        match event {
            Event::Sent => {
                let number = *self.numbers.entry(*chunk).or_insert(ChunkNumber(self.sent.len()));
                self.sent.resize(self.numbers.len(), 0);
                self.sent[number.0] += 1;
            }
            // The nodes of recipes have tags too, but nobody has sent them.
            Event::Tag(tag) => {
                self.tags.extend(self.numbers.get(chunk).map(|&number| (tag, number)))
            }
            Event::CountKey(key) => _ = self.count_keys.insert(key, *chunk),
        }
    }

    /// How many chunks were sent, with their duplicates.
    pub fn references(&self) -> u64 {
        self.sent.iter().sum()
    }

    /// How often each chunk's tags were looked up. The host is taken to tell those from other tags.
    pub fn tags(&self) -> View {
        let seen =
            self.lookups.iter().filter_map(|(tag, &times)| Some((*self.tags.get(tag)?, times)));
        View::new(self.sent.clone(), seen)
    }

    /// How often each chunk's slot in the frequency-hiding table was accessed, if that was used.
    pub fn table(&self, access: Access) -> Option<View> {
        let buckets = self.slot_accesses.keys().max()?.saturating_add(1);
        let seen = self.count_keys.iter().filter_map(|(&key, chunk)| {
            let slot =
                if access == Access::Bucket { bucket_of(ChunkKey(key), buckets).0 } else { key };
            Some((*self.numbers.get(chunk)?, *self.slot_accesses.get(&slot)?))
        });
        Some(View::new(self.sent.clone(), seen))
    }
}
