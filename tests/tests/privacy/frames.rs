//! What the lengths of frames give away.

use std::num::NonZeroU32;

use sealstore_client::{Method, Privacy, Scheme};
use sealstore_server::Compression;
use sealstore_tests::{
    Site,
    data::{MIB, edited, text},
    privacy::counted,
    restored,
};

use super::watched::{Watched, send};

#[tokio::test]
async fn copies_of_one_chunk_take_as_much_room_as_strangers() {
    const LENGTH: usize = 8000;
    let method = Method::Bounded { max_references: NonZeroU32::MIN };
    for compression in [Compression::Zstd(3), Compression::Lz4] {
        let mut rooms = Vec::new();
        for data in [text(1, 2 * LENGTH).repeat(50), text(1, LENGTH * 100)] {
            let mut site = Site::in_memory();
            site.settings.compression = compression;
            let store = Watched::on(site, counted(method, 256)).await;
            send(&store.client, &data, LENGTH).await;
            let uploaded = store.take_view();
            assert_eq!((uploaded.lookups.len(), uploaded.indexed.len()), (100, 100));
            assert_eq!(store.client.optimize().await.unwrap().rewritten_chunks, 100);
            rooms.push([uploaded.written(), store.take_view().written()]);
            assert!(uploaded.written() < data.len() * 3 / 4);
            assert!(restored(&store.client, "data").await.unwrap() == data);
            store.stop().await;
        }
        for (copies, strangers) in rooms[0].into_iter().zip(rooms[1]) {
            assert!(copies.abs_diff(strangers) < strangers / 20, "{compression:?} {rooms:?}");
        }
    }
}

#[tokio::test]
async fn upkeep_does_not_compress_one_epoch_against_another() {
    let store = Watched::new(Scheme::Epoch { chunks: Some(4), time: None }).await;
    let data = text(2, 4 * 8000);
    let mut upload = store.client.upload().await.unwrap();
    for _ in 0..5 {
        let part = send(&store.client, &data, 8000).await;
        upload.copy(part, 0..data.len() as u64).await.unwrap();
    }
    upload.commit("data").await.unwrap();
    let before = store.totals().await.after_compression_bytes;
    assert_eq!(store.client.optimize().await.unwrap().rewritten_chunks, 20);
    assert!(store.totals().await.after_compression_bytes > before * 9 / 10);
    assert!(restored(&store.client, "data").await.unwrap() == data.repeat(5));
    store.stop().await;
}

#[tokio::test]
async fn padding_covers_every_frame_that_uploads_and_upkeep_write() {
    const STEP: usize = 16 << 10;
    let mut privacy = Privacy::default();
    privacy.frame_padding = NonZeroU32::new(STEP as u32);
    let (mut store, old) = (Watched::new(privacy).await, text(3, 2 * MIB));
    let new = edited(3, &old, 30_000);
    let first = store.client.backup("data", &old[..]).await.unwrap().id;
    store.client.backup("data", &new[..]).await.unwrap();
    store.client.optimize().await.unwrap();
    store.restart().await;
    assert!(restored(&store.client, first).await.unwrap() == old);
    store.client.forget(&[first]).await.unwrap();
    store.client.gc().now(true).max_waste_percent(0).await.unwrap();
    let lengths = store.take_view().frame_lengths;
    assert!(lengths.len() > 15 && lengths.iter().all(|length| length % STEP == 0), "{lengths:?}");
    assert!(restored(&store.client, "data").await.unwrap() == new);
    assert!(store.client.check().await.unwrap().is_clean());
    store.stop().await;
}
