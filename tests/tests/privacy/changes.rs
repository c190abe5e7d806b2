//! Changing the scheme, and who may.

use sealstore_client::{Privacy, Scheme};
use sealstore_server::Mode;
use sealstore_tests::{
    Site,
    boundary::Tap,
    data::{edited, random, text},
    privacy::{BOUNDED, counted, schemes},
    restored,
};

use super::watched::Watched;

#[tokio::test]
async fn one_store_holds_what_every_scheme_wrote() {
    let mut store = Watched::new(Scheme::Exact).await;
    let (mut data, mut all) = ([text(1, 200_000), random(1, 100_000)].concat(), Vec::new());
    let (mut views, mut across) = (Vec::new(), (store.client.upload().await.unwrap(), Vec::new()));
    for (seed, privacy) in (0..).zip([Privacy::default()].into_iter().chain(schemes(0))) {
        store.set_privacy(privacy).await;
        let view = store.watch(&store.client, "data", &data).await;
        assert!(!views.iter().any(|earlier| view.links_to(earlier)), "{privacy:?}");
        views.push(view);
        data = edited(seed, &data, 50_000);
        let id = store.client.backup("data", &data[..]).await.unwrap().id;
        all.push((id, data.clone()));

        across.0.copy(id, 1000..250_000).await.unwrap();
        across.0.chunk(&data[..9000]).await.unwrap();
        across.0.checkpoint().await.unwrap();
        across.1.extend([&data[1000..250_000], &data[..9000]].concat());
    }
    all.push((across.0.commit("data").await.unwrap().id, across.1));
    store.client.forget(&[all.remove(2).0]).await.unwrap();
    store.client.optimize().await.unwrap();
    store.client.gc().now(true).max_waste_percent(0).await.unwrap();
    store.lose_indexes().await;
    for (id, data) in &all {
        assert!(restored(&store.client, *id).await.unwrap() == *data);
    }
    assert!(store.client.check().await.unwrap().is_clean());

    store.set_privacy(Scheme::Exact).await;
    assert!(store.watch(&store.client, "data", &all[0].1).await.written() < 1000);
    store.stop().await;
}

#[tokio::test]
async fn a_read_only_daemon_leaves_the_counts_alone() {
    let (mut store, data) = (Watched::new(counted(BOUNDED, 256)).await, random(2, 100_000));
    store.client.backup("data", &data[..]).await.unwrap();
    store.restart().await;
    let (files, options) = (store.site.files("store/log"), store.site.options());
    let mut elsewhere = Site::default();
    elsewhere.key = store.site.key.clone();
    let reader = elsewhere.start_with(Tap::deaf().install(options.mode(Mode::ReadOnly))).await;
    let client = reader.owner().await.client().await.unwrap();
    assert!(restored(&client, "data").await.unwrap() == data);
    assert!(client.backup("data", &data[..]).await.is_err());
    reader.stop().await;
    assert_eq!(store.site.files("store/log"), files);
    assert!(store.watch(&store.client, "data", &data).await.written() < 1000);
    store.stop().await;
}
