//! Makes a store of many small containers, for `benches/s3`.

use std::path::Path;

use futures_util::{StreamExt, stream};
use sealstore_client::{OwnerKey, Policy};
use sealstore_server::Settings;

use crate::{
    many::{TENANTS, content, tenants},
    store::Store,
};

pub(crate) async fn run(target: &Path, count: usize) {
    let store = Store::within(target.parent().unwrap());
    let open = store.open(Settings::default()).await;
    let enrol =
        |policy: &mut Policy| (0..TENANTS).try_for_each(|it| policy.add_tenant(&it.to_string()));
    open.owner.edit_policy(enrol).await.unwrap();
    let clients = &tenants(&open).await;
    let back_up = async |number: usize| {
        clients[number % TENANTS].backup(number.to_string(), &content(number)[..]).await.unwrap();
    };
    stream::iter(0..count).for_each_concurrent(8, back_up).await;
    open.client.gc().await.unwrap();
    let containers = open.client.stats().await.unwrap().store.unwrap().containers;
    open.close().await;
    store.owner_key().save(store.path("home").join(OwnerKey::FILE_NAME), None).unwrap();
    std::fs::rename(store.path(""), target).unwrap();
    println!("{containers} containers");
}
