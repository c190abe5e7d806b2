//! A store whose host writes down what it is asked.

use std::{
    collections::{HashMap, HashSet},
    fs, mem,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use sealstore_client::{Client, Privacy, SnapshotId, StoreTotals};
use sealstore_proto::internal::{CountTable, ObjectKind, host_request::Call};
use sealstore_tests::{
    Running, Site,
    boundary::{Tamper, Tap},
};

#[derive(Default)]
pub(super) struct View {
    /// How often each tag was looked up.
    pub(super) lookups: HashMap<u64, u32>,
    /// The tags that the index was given.
    pub(super) indexed: HashSet<u64>,
    /// The containers whose frames or tables were read.
    pub(super) read: HashSet<Bytes>,
    pub(super) created: HashSet<Bytes>,
    pub(super) frame_lengths: Vec<usize>,
    /// The slots of each read and of each write of the frequency-hiding table.
    pub(super) slots: Vec<Vec<u64>>,
}

impl View {
    fn note(&mut self, call: &Call) {
        let overflow = i32::from(CountTable::Overflow);
        match call {
            Call::FindTags(call) => {
                call.tags.iter().for_each(|&tag| *self.lookups.entry(tag).or_default() += 1)
            }
            Call::UpdateIndex(call) => {
                self.indexed.extend(call.containers.iter().flat_map(|it| &it.tags))
            }
            Call::ReadTables(call) => self.read.extend(call.containers.iter().cloned()),
            Call::Read(call) => {
                self.read.extend(call.reads.iter().map(|it| it.name.clone().unwrap().id))
            }
            Call::Create(call) => {
                for object in &call.objects {
                    let name = object.name.as_ref().unwrap();
                    if name.kind() == ObjectKind::Container {
                        self.created.insert(name.id.clone());
                        self.frame_lengths
                            .extend(object.payload.iter().rev().skip(1).map(Bytes::len));
                    }
                }
            }
            Call::ReadCounts(call) if call.table == overflow => self.slots.push(call.slots.clone()),
            Call::WriteCounts(call) if call.table == overflow && !call.sync => {
                self.slots.push(call.slots.clone())
            }
            _ => {}
        }
    }

    pub(super) fn tags(&self) -> HashSet<u64> {
        self.lookups.keys().chain(&self.indexed).copied().collect()
    }

    pub(super) fn most_lookups(&self) -> u32 {
        self.lookups.values().copied().max().unwrap()
    }

    pub(super) fn written(&self) -> usize {
        self.frame_lengths.iter().sum()
    }

    /// Whether a tag or a read ties this to what was stored `earlier`.
    pub(super) fn links_to(&self, earlier: &Self) -> bool {
        !self.tags().is_disjoint(&earlier.tags()) || !self.read.is_disjoint(&earlier.created)
    }
}

pub(super) struct Watched {
    pub(super) site: Site,
    pub(super) client: Client,
    running: Option<Running>,
    tap: Tap,
    view: Arc<Mutex<View>>,
}

impl Watched {
    pub(super) async fn new(privacy: impl Into<Privacy>) -> Self {
        Self::on(Site::in_memory(), privacy).await
    }

    pub(super) async fn on(mut site: Site, privacy: impl Into<Privacy>) -> Self {
        // The fewest that a host may choose, so that it is asked the most.
        (site.privacy, site.settings.frequent_chunks) = (privacy.into(), 1024);
        site.settings.upkeep_zstd_level = 3;
        let tap = Tap::deaf();
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.owner().await.client().await.unwrap();
        let watched = Self { site, client, running: Some(running), tap, view: Arc::default() };
        watched.tamper(Box::new(|_, _| {}));
        watched
    }

    pub(super) fn running(&self) -> &Running {
        self.running.as_ref().unwrap()
    }

    /// Goes on watching, and also changes replies.
    pub(super) fn tamper(&self, mut tamper: Tamper) {
        let view = self.view.clone();
        self.tap.tamper(Some(Box::new(move |call, reply| {
            view.lock().unwrap().note(call);
            tamper(call, reply)
        })));
    }

    /// What the host has seen since this was last called.
    pub(super) fn take_view(&self) -> View {
        mem::take(&mut self.view.lock().unwrap())
    }

    /// What the host sees of one backup.
    pub(super) async fn watch(&self, client: &Client, name: &str, data: &[u8]) -> View {
        self.take_view();
        client.backup(name, data).await.unwrap();
        self.take_view()
    }

    pub(super) async fn totals(&self) -> StoreTotals {
        self.client.stats().await.unwrap().store.unwrap()
    }

    pub(super) async fn set_privacy(&self, privacy: impl Into<Privacy>) {
        let (owner, privacy) = (self.running().owner().await, privacy.into());
        owner.edit_policy(|policy| policy.set_privacy(privacy)).await.unwrap();
    }

    pub(super) async fn restart_after(&mut self, meanwhile: impl FnOnce(&Site)) {
        self.running.take().unwrap().stop().await;
        meanwhile(&self.site);
        let running = self.site.start_with(self.tap.install(self.site.options())).await;
        self.client = running.owner().await.client().await.unwrap();
        self.running = Some(running);
    }

    pub(super) async fn restart(&mut self) {
        self.restart_after(|_| {}).await
    }

    pub(super) async fn lose_indexes(&mut self) {
        self.restart_after(|site| fs::remove_dir_all(site.path("store/index")).unwrap()).await
    }

    /// Goes on from the files as they are now, without what a clean stop would add.
    pub(super) async fn crash(&mut self) {
        let (store, crashed) = (self.site.path("store"), self.site.path("crashed"));
        self.site.copy("store", &crashed);
        self.restart_after(|site| site.copy("crashed", &store)).await
    }

    pub(super) async fn stop(self) {
        assert!(!self.tap.has_panicked());
        self.running.unwrap().stop().await;
    }
}

/// Backs `data` up as chunks of `length` bytes.
pub(super) async fn send(client: &Client, data: &[u8], length: usize) -> SnapshotId {
    let mut upload = client.upload().await.unwrap();
    for (number, chunk) in (1..).zip(data.chunks(length)) {
        upload.chunk(chunk).await.unwrap();
        // Each message is then a batch of its own.
        if number % 500 == 0 {
            upload.flush().await.unwrap();
            upload.can_copy_from(SnapshotId::from_bytes([0; 16])).await.unwrap();
        }
    }
    upload.commit("data").await.unwrap().id
}
