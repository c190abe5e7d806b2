//! Buckets against a daemon on loopback.
#![cfg(test)]

mod basics;
mod compacting;
mod damage;
mod model;
mod outages;
mod readers;
mod space;
mod undo;

use std::time::Duration;

use futures_util::TryStreamExt;
use sealstore_objects::{
    Attributes, Bucket, Buckets, Client, Condition, Content, Object, Options, Query, Result,
};
use sealstore_tests::Site;

/// Its daemon stops without waiting for the sessions that buckets keep open.
fn site() -> Site {
    let mut site = Site::in_memory();
    site.settings.shutdown_grace = Duration::ZERO;
    site
}

fn both_modes() -> [Site; 2] {
    let mut encrypted = site();
    encrypted.encryption = Some(Default::default());
    [site(), encrypted]
}

fn options() -> Options {
    let mut options = Options::new(std::env::temp_dir());
    (options.runs_upkeep, options.timeout) = (false, Duration::from_secs(120));
    options
}

/// A gateway's buckets, as on a machine that has never seen them.
fn gateway(client: &Client) -> Buckets {
    Buckets::new(client.clone(), options())
}

/// A gateway with the empty bucket `b`.
async fn with_bucket(client: &Client) -> Buckets {
    let buckets = gateway(client);
    buckets.create("b").await.unwrap();
    buckets
}

async fn content(bucket: &Bucket, bytes: &[u8]) -> Result<Content> {
    let mut writer = bucket.writer();
    for piece in bytes.chunks(300_000) {
        writer.write(piece.to_vec().into()).await?;
    }
    writer.finish().await
}

fn tagged(etag: &str) -> Attributes {
    Attributes { etag: etag.into(), ..Attributes::default() }
}

async fn put_if(
    buckets: &Buckets,
    key: &str,
    bytes: &[u8],
    condition: Condition,
) -> Result<Object> {
    let bucket = buckets.open("b").await?;
    bucket
        .put(key, content(&bucket, bytes).await?, tagged(&bytes.len().to_string()), condition)
        .await
}

async fn put(buckets: &Buckets, key: &str, bytes: &[u8]) -> Object {
    put_if(buckets, key, bytes, Condition::Always).await.unwrap()
}

async fn delete(buckets: &Buckets, key: &str) {
    let bucket = buckets.open("b").await.unwrap();
    bucket.delete(vec![(key.into(), Condition::Always)]).await.unwrap().remove(0).unwrap();
}

async fn read(bucket: &Bucket, object: &Object) -> Result<Vec<u8>> {
    Ok(bucket.read(object, 0..object.size).try_collect::<Vec<_>>().await?.concat())
}

async fn get(buckets: &Buckets, key: &str) -> Result<Vec<u8>> {
    let bucket = buckets.open("b").await?;
    read(&bucket, &bucket.get(key)?).await
}

async fn keys(buckets: &Buckets) -> Vec<String> {
    let page =
        buckets.open("b").await.unwrap().list(&Query { limit: usize::MAX, ..Query::default() });
    page.unwrap().items.into_iter().map(|(key, _)| key).collect()
}
