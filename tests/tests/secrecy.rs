//! Only ciphertext and keyed tags leave the trusted core.

use std::{
    collections::{HashMap, HashSet},
    fs,
    sync::mpsc,
};

use sealstore_authority::Digest;
use sealstore_chunking::Chunker;
use sealstore_client::Description;
use sealstore_proto::internal::host_request::Call;
use sealstore_server::{ByteSize, Compression};
use sealstore_similarity::Method;
use sealstore_tests::{
    Site,
    boundary::Tap,
    data::{edited, random, text},
    restored,
};

/// Short enough to catch a truncated fingerprint, long enough never to match by chance.
const WINDOW: usize = 8;

#[derive(Default)]
struct Secrets(HashMap<[u8; WINDOW], &'static str>);

impl Secrets {
    fn add(&mut self, what: &'static str, bytes: &[u8]) {
        self.0.extend(bytes.array_windows().map(|window| (*window, what)));
    }

    fn add_chunks(&mut self, data: &[u8]) {
        self.0.extend(data.as_chunks().0.iter().map(|piece| (*piece, "plaintext")));
        let mut rest = data;
        for length in Chunker::default().cuts(data, true) {
            let (chunk, fingerprint) = (&rest[..length], Digest::of(&[&rest[..length]]));
            rest = &rest[length..];
            self.add("a fingerprint", fingerprint.as_bytes());
            self.add("a fingerprint in hex", fingerprint.to_string().as_bytes());
            if let Some(sketch) = Method::default().sketch(chunk) {
                self.add("a sketch", &sketch.to_bytes());
            }
        }
    }

    fn find_in(&self, bytes: &[u8]) -> Option<&'static str> {
        bytes.array_windows().find_map(|window| self.0.get(window).copied())
    }
}

#[tokio::test]
async fn no_plaintext_name_or_fingerprint_crosses_the_boundary_or_reaches_the_disk() {
    let (mut site, tap, mut secrets) = (Site::default(), Tap::default(), Secrets::default());
    // Compression would hide plaintext from this search, though not from the operator.
    site.settings.compression = Compression::None;
    site.settings.upkeep_memory = ByteSize::kib(4);
    let running = site.start_with(tap.install(site.options())).await;
    let (tenant, name, tag) = ("payroll-department", "salaries-of-2031.db", "tag-before-merger");
    // As a shielded store has it by default.
    let mut policy = running.owner().await.policy().await.unwrap();
    policy.set_reveals_tenant_names(Some(false));
    running.owner().await.set_policy(&policy).await.unwrap();
    let client = running.tenant(tenant).await;
    let first = [text(1, 400_000), random(1, 400_000)].concat();
    for data in [&first, &edited(1, &first, 30_000), &first] {
        let snapshot =
            client.backup(Description::new(name).tags(vec![tag.into()]), &data[..]).await.unwrap();
        assert!(restored(&client, name).await.unwrap() == *data);
        secrets.add_chunks(data);
        secrets.add("a snapshot id", &snapshot.id.to_bytes());
    }
    let listed = client.snapshots().await.unwrap();
    client.forget(&[listed[0].id]).await.unwrap();
    restored(&client, "no-such-snapshot").await.unwrap_err();
    running.owner().await.rotate_key().await.unwrap();
    let totals =
        running.owner().await.client().await.unwrap().stats().await.unwrap().store.unwrap();
    assert!(totals.delta_chunks > 0 && totals.unique_bytes < totals.received_bytes);
    let owner = running.owner().await.client().await.unwrap();
    client.forget(&[listed[1].id]).await.unwrap();
    assert!(owner.optimize().await.unwrap().rewritten_chunks > 0);
    assert!(owner.gc().now(true).await.unwrap().dropped_chunks > 0);
    running.daemon.counters().await.unwrap();
    running.stop().await;
    for text in [tenant, name, tag, "no-such-snapshot"] {
        secrets.add("a name", text.as_bytes());
    }

    let (recording, files) = (tap.take_recording(), site.files("store"));
    assert!(recording.iter().map(Vec::len).sum::<usize>() > 6 * first.len());
    assert!(site.bytes_in("store") > first.len() && site.bytes_in("store/index") > 0);
    for message in recording {
        assert_eq!(secrets.find_in(&message), None, "at the boundary");
    }
    for file in files {
        assert_eq!(secrets.find_in(&fs::read(&file).unwrap()), None, "in {file:?}");
        assert_eq!(
            secrets.find_in(file.as_os_str().as_encoded_bytes()),
            None,
            "in the name {file:?}"
        );
    }
    // The search itself can find what it looks for.
    assert_eq!(secrets.find_in(&first[500_003..500_020]), Some("plaintext"));
    assert_eq!(secrets.find_in(name.as_bytes()), Some("a name"));
}

#[tokio::test]
async fn tags_differ_between_stores_and_between_key_generations() {
    let (data, (sender, tags)) = (random(2, 300_000), mpsc::channel());
    let mut seen = HashSet::new();
    for _ in 0..2 {
        let (site, tap, sender) = (Site::default(), Tap::default(), sender.clone());
        tap.tamper(Some(Box::new(move |call, _| {
            if let Call::FindTags(find) = call {
                find.tags.iter().for_each(|&tag| sender.send(tag).unwrap());
            }
        })));
        let running = site.start_with(tap.install(site.options())).await;
        let client = running.tenant("web").await;
        for _ in 0..2 {
            client.backup("data", &data[..]).await.unwrap();
            let asked: HashSet<u64> = tags.try_iter().collect();
            assert!(asked.len() > 5 && asked.is_disjoint(&seen));
            seen.extend(asked);
            running.owner().await.rotate_key().await.unwrap();
        }
        assert!(site.bytes_in("store/containers") < data.len() * 11 / 10);
        running.stop().await;
    }
}
