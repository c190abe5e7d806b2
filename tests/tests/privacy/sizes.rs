//! What the lengths of chunks and of messages tell the host.

use std::num::NonZeroU32;

use sealstore_client::{Client, Encryption, Privacy, StoreSetup};
use sealstore_server::Daemon;
use sealstore_tests::{
    Running, Site,
    data::{MIB, random, text},
};

use crate::encrypted::sent;

async fn cuts(client: &Client) -> Vec<usize> {
    client.upload().await.unwrap().chunker().cuts(&random(1, MIB), true).collect()
}

#[tokio::test]
async fn each_new_store_cuts_in_its_own_way_for_all_its_tenants_and_for_good() {
    let public: Vec<_> =
        sealstore_chunking::Chunker::default().cuts(&random(1, MIB), true).collect();
    let (mut seen, encrypted) =
        (vec![public], StoreSetup::default().client_encrypted(Encryption::default()));
    for setup in [StoreSetup::default(), StoreSetup::default(), encrypted.clone(), encrypted] {
        let site = Site::default();
        let running = site.serve(Daemon::open(site.options()).unwrap()).await;
        running.owner().await.init(setup).await.unwrap();
        let (web, owner) = (running.tenant("web").await, running.owner().await);
        let own = cuts(&web).await;
        assert!(!seen.contains(&own));
        owner.rotate_key().await.unwrap();
        for client in [web, running.tenant("db").await, owner.client().await.unwrap()] {
            assert_eq!(cuts(&client).await, own);
        }
        seen.push(own);
        running.stop().await;
    }
}

#[tokio::test]
async fn where_frames_are_padded_the_wire_shows_no_compressed_length() {
    let (site, data) = (Site::default(), text(1, MIB));
    let running = site.start().await;
    let options = Running::options().compress_uploads(true);
    let client = Client::connect(&running.url, &running.enrol("web").await, options).await.unwrap();
    assert!(sent(&client, "data", &data).await < data.len() * 3 / 4);

    let mut padded = Privacy::default();
    padded.frame_padding = NonZeroU32::new(4096);
    running.owner().await.edit_policy(|policy| policy.set_privacy(padded)).await.unwrap();
    assert!(sent(&client, "data", &data).await > data.len());
}
