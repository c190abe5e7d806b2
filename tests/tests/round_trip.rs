//! Every byte comes back.

use std::{
    fs, io,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, UNIX_EPOCH},
};

use rand::{Rng, SeedableRng, rngs::StdRng};
use sealstore_client::{Client, Description, EmbeddedOptions, Error, Selector, SnapshotId};
use sealstore_server::{ByteSize, Compression, Settings, Similarity};
use sealstore_tests::{
    Running, Site,
    data::{MIB, edited, random, text},
    privacy::schemes,
    restored,
};
use tokio::io::{AsyncRead, AsyncReadExt, ReadBuf};

#[tokio::test]
async fn streams_of_every_size_come_back_after_a_restart() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let streams =
        [0, 1, 100, 65_535, 65_537, MIB, 9 * MIB + 1].map(|length| random(length as u64, length));
    for stream in &streams {
        let snapshot = client.backup(stream.len().to_string(), &stream[..]).await.unwrap();
        assert_eq!(snapshot.size, stream.len() as u64);
    }
    running.stop().await;
    assert!(client.snapshots().await.unwrap_err().is_transient());

    let running = site.start().await;
    for stream in &streams {
        assert!(restored(&client, &*stream.len().to_string()).await.unwrap() == *stream);
    }
    running.stop().await;
}

#[tokio::test]
async fn so_they_do_under_every_privacy_scheme() {
    let old = [text(1, 3 * MIB), vec![0; MIB], random(1, 2 * MIB + 1)].concat();
    let new = edited(1, &old, 100_000);
    let streams = [&[][..], &[1], &old[..65_537], &old, &new, &new];
    for privacy in schemes(2) {
        let mut site = Site::in_memory();
        site.privacy = privacy;
        let running = site.start().await;
        let (client, mut ids) = (running.tenant("web").await, Vec::new());
        for stream in streams {
            ids.push(client.backup("data", stream).await.unwrap().id);
        }
        running.stop().await;
        fs::remove_dir_all(site.path("store/index")).unwrap();

        let running = site.start().await;
        for (&id, stream) in ids.iter().zip(streams) {
            assert!(restored(&client, id).await.unwrap() == stream, "{privacy:?}");
        }
        let mut part = Vec::new();
        client.restore("data", &mut part).range(99_999..300_000).await.unwrap();
        assert!(part == new[99_999..300_000], "{privacy:?}");
        running.stop().await;
    }
}

#[tokio::test]
async fn an_embedded_daemon_needs_no_set_up_and_its_copy_opens() {
    let (site, data) = (Site::default(), text(1, 3 * MIB));
    let options = |store| EmbeddedOptions::new(site.path(store), site.path("home"));
    let client = Client::embedded(options("store").create(true)).await.unwrap();
    let mut reported = Vec::new();
    client
        .backup("data", &data[..])
        .on_progress(|progress| reported.push(progress.bytes))
        .await
        .unwrap();
    assert!(
        reported.is_sorted() && reported.len() > 2 && reported.last() == Some(&(data.len() as u64))
    );
    let reader = Client::embedded(options("store").read_only(true)).await.unwrap();
    assert!(restored(&reader, "data").await.unwrap() == data);
    reader.close().await.unwrap();
    client.close().await.unwrap();

    site.copy("store", &site.path("copy"));
    let client = Client::embedded(options("copy").long_running(true)).await.unwrap();
    assert!(restored(&client, "data").await.unwrap() == data);
    let in_use = Client::embedded(options("copy")).await.unwrap_err();
    assert!(in_use.to_string().contains("in use"), "{in_use}");
    client.close().await.unwrap();
}

#[tokio::test]
async fn embedded_daemons_that_race_to_make_a_store_take_turns() {
    let site = Site::default();
    let options = || EmbeddedOptions::new(site.path("store"), site.path("home")).create(true);
    let back_up = async |name: &str| {
        let client = Client::embedded(options()).await.unwrap();
        client.backup(name, name.as_bytes()).await.unwrap();
        client.close().await.unwrap();
    };
    tokio::join!(back_up("a"), back_up("b"), back_up("c"));
    let client = Client::embedded(options()).await.unwrap();
    assert_eq!(client.snapshots().await.unwrap().len(), 3);
    client.close().await.unwrap();
}

#[tokio::test]
async fn one_store_holds_what_every_setting_wrote() {
    let changes: [fn(&mut Settings); 7] = [
        |_| {},
        |settings| settings.compression = Compression::Lz4,
        |settings| settings.compression = Compression::None,
        |settings| settings.similarity = Similarity::Finesse,
        |settings| (settings.delta_depth, settings.frame_size) = (8, ByteSize::kib(128)),
        |settings| (settings.delta_depth, settings.threads) = (0, 1),
        |settings| (settings.cache_size, settings.frequent_chunks) = (ByteSize::mib(8), 1024),
    ];
    let (mut site, mut versions) = (Site::default(), vec![text(2, 2 * MIB)]);
    for (seed, change) in (0..).zip(changes) {
        site.settings = Settings::default();
        change(&mut site.settings);
        let running = site.start().await;
        let client = running.owner().await.client().await.unwrap();
        client.backup(seed.to_string(), &versions[seed][..]).await.unwrap();
        for (name, version) in versions.iter().enumerate() {
            assert!(restored(&client, &*name.to_string()).await.unwrap() == *version);
        }
        versions.push(edited(seed as u64, &versions[seed], 9000));
        running.stop().await;
    }
}

#[tokio::test]
async fn any_ranges_read_as_slices_do() {
    let (site, data) = (Site::default(), text(3, 12 * MIB));
    let running = site.start().await;
    let identity = running.enrol("web").await;
    let client =
        Client::connect(&running.url, &identity, Running::options().compress_uploads(true))
            .await
            .unwrap();
    client.backup("old", &edited(1, &data, 20_000)[..]).await.unwrap();
    client.backup("new", &data[..]).await.unwrap();

    let mut rng = StdRng::seed_from_u64(1);
    let range = |n| {
        let start = rng.random_range(0..data.len());
        start
            ..data.len().min(start + rng.random_range(0..if n % 3000 == 0 { 4 * MIB } else { 300 }))
    };
    let ranges: Vec<_> = (0..10_000).map(range).collect();
    let mut download = client.download("new").await.unwrap();
    download.request(ranges.iter().map(|range| range.start as u64..range.end as u64));
    let mut read = Vec::new();
    while let Some(content) = download.next().await.unwrap() {
        read.extend(content);
    }
    assert!(read.iter().eq(ranges.into_iter().flat_map(|range| &data[range])));

    download.request(Some(0..data.len() as u64 + 1));
    assert!(matches!(download.next().await, Err(Error::OutOfRange)));
    let mut part = Vec::new();
    client.restore("new", &mut part).range(5..50).await.unwrap();
    assert_eq!(part, data[5..50]);
    running.stop().await;
}

#[tokio::test]
async fn copied_ranges_equal_the_bytes_and_are_not_sent() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let mut data = random(4, 3 * MIB);
    let mut upload = client.upload().await.unwrap();
    for chunk in data.chunks(100) {
        upload.chunk(chunk).await.unwrap();
    }
    let mut source = upload.checkpoint().await.unwrap();
    drop(upload);
    assert_eq!(client.snapshots().await.unwrap(), []);

    let mut rng = StdRng::seed_from_u64(4);
    for round in 0..8 {
        let mut upload = client.upload().await.unwrap();
        assert!(upload.can_copy_from(source).await.unwrap());
        assert!(!upload.can_copy_from(SnapshotId::from_bytes([1; 16])).await.unwrap());
        let (cut, insert) = (rng.random_range(0..data.len()), random(round, 500));
        let resume = rng.random_range(cut / 2..=cut);
        upload.copy(source, 0..cut as u64).await.unwrap();
        upload.chunk(&insert).await.unwrap();
        upload.copy(source, resume as u64..data.len() as u64).await.unwrap();
        upload.flush().await.unwrap();
        assert!(upload.bytes_sent() < 4096);
        let before = site.bytes_in("store/containers");
        source = upload.commit("next").await.unwrap().id;
        assert!(site.bytes_in("store/containers") - before < 24 << 10);
        data = [&data[..cut], &insert, &data[resume..]].concat();
        assert!(restored(&client, source).await.unwrap() == data);
    }
    let mut upload = client.upload().await.unwrap();
    upload.copy(source, 0..data.len() as u64 + 1).await.unwrap();
    assert!(matches!(upload.commit("too long").await, Err(Error::OutOfRange)));
    running.stop().await;
}

#[tokio::test]
async fn a_run_of_equal_chunks_comes_back_and_is_sent_once() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let (long, short) = (random(5, 65_536), random(6, 100));
    // The longest run spans messages.
    let runs = [(&short, 1), (&long, 200), (&short, 5000), (&long, 2), (&short, 1)];
    let chunks = runs.iter().flat_map(|&(chunk, count)| std::iter::repeat_n(chunk, count));
    let mut upload = client.upload().await.unwrap();
    for chunk in chunks.clone() {
        upload.chunk(chunk).await.unwrap();
    }
    upload.flush().await.unwrap();
    assert!(upload.bytes_sent() < 3 * 65_536, "{}", upload.bytes_sent());
    upload.commit("runs").await.unwrap();
    assert!(restored(&client, "runs").await.unwrap().iter().eq(chunks.flatten()));
    running.stop().await;
}

#[tokio::test]
async fn snapshots_are_picked_by_name_time_and_id() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.owner().await.client().await.unwrap();
    let day = |day: u64| UNIX_EPOCH + Duration::from_secs(86_400 * day);
    let mut ids = Vec::new();
    // More than a page of the catalog, and more than a checkpoint of the log.
    for n in 0..270u32 {
        ids.push(client.backup("daily", &n.to_le_bytes()[..]).await.unwrap().id);
    }
    client.backup(Description::new("daily").time(day(9)), &b"day 9"[..]).await.unwrap();
    client.backup(Description::new("daily").time(day(2)), &b"day 2"[..]).await.unwrap();
    client.forget(&ids[269..]).await.unwrap();
    running.stop().await;

    let running = site.start().await;
    assert_eq!(site.files("store/checkpoints").len(), 1);
    let listed: Vec<_> =
        client.snapshots().await.unwrap().iter().map(|snapshot| snapshot.id).collect();
    assert_eq!(listed[2..], ids[..269]);
    assert_eq!(client.stats().await.unwrap().snapshots, 271);
    assert_eq!(restored(&client, "daily").await.unwrap(), 268u32.to_le_bytes());
    assert_eq!(restored(&client, Selector::from("daily").before(day(10))).await.unwrap(), b"day 9");
    assert_eq!(
        restored(&client, &ids[7].to_string().to_uppercase()[..12]).await.unwrap(),
        7u32.to_le_bytes()
    );
    for missing in ["weekly".into(), "a".into(), "".into(), Selector::from(ids[269])] {
        assert!(matches!(restored(&client, missing).await, Err(Error::SnapshotNotFound)));
    }
    assert!(matches!(client.forget(&ids[268..]).await, Err(Error::SnapshotNotFound)));
    assert_eq!(client.snapshots().await.unwrap().len(), 271);
    running.stop().await;
}

struct Broken;

impl AsyncRead for Broken {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        _: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Poll::Ready(Err(io::Error::other("bad sector")))
    }
}

#[tokio::test]
async fn a_reader_that_fails_leaves_no_snapshot_and_no_containers() {
    let site = Site::default();
    let running = site.start().await;
    let client = running.tenant("web").await;
    let failed = client.backup("half", random(5, 24 * MIB).as_slice().chain(Broken)).await;
    assert!(matches!(failed, Err(Error::Read(_))));
    assert_eq!(client.snapshots().await.unwrap(), []);
    running.stop().await;
    assert_eq!(site.bytes_in("store/containers"), 0);
}

#[tokio::test]
async fn deleted_indexes_are_rebuilt() {
    let (site, data) = (Site::default(), random(6, 40 * MIB));
    let running = site.start().await;
    let client = running.tenant("web").await;
    client.backup("first", &data[..]).await.unwrap();
    running.stop().await;
    fs::remove_dir_all(site.path("store/index")).unwrap();

    let (running, before) = (site.start().await, site.bytes_in("store/containers"));
    let second = edited(6, &data, 100_000);
    client.backup("second", &second[..]).await.unwrap();
    assert!(site.bytes_in("store/containers") - before < data.len() / 50);
    assert!(restored(&client, "first").await.unwrap() == data);
    assert!(restored(&client, "second").await.unwrap() == second);
    running.stop().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn many_clients_share_one_slot_and_a_stalled_one_holds_nobody_up() {
    let mut site = Site::default();
    site.settings.transfer_memory = ByteSize::mib(32);
    let running = site.start().await;
    let client = running.tenant("stalled").await;
    let data = text(7, 3 * MIB);
    let mut stalled = client.upload().await.unwrap();
    for chunk in data.chunks(10_000) {
        stalled.chunk(chunk).await.unwrap();
    }

    let mut tasks = tokio::task::JoinSet::new();
    for seed in 0..12 {
        let client = running.tenant(&format!("host{seed}")).await;
        let own = [edited(seed, &data, 50_000), random(seed, MIB)].concat();
        tasks.spawn(async move {
            client.backup("data", &own[..]).await.unwrap();
            restored(&client, "data").await.unwrap() == own
        });
    }
    assert_eq!(tasks.join_all().await, [true; 12]);

    stalled.chunk(b"the end").await.unwrap();
    stalled.commit("late").await.unwrap();
    assert!(restored(&client, "late").await.unwrap() == [&data[..], b"the end"].concat());
    running.stop().await;
}
