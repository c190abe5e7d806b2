//! Changes to a tenant's history: tags, pins, rules for names, replacements, and what each adds.

mod added;
mod keeping;
mod long_lists;
mod replacing;
mod searching;

use sealstore_client::{Client, Description, Grant, Owner, Right, Snapshot, SnapshotId};
use sealstore_tests::{Running, Site};

/// A store that its daemon encrypts, and one that its clients do.
fn both_modes() -> [Site; 2] {
    [Site::in_memory(), Site::client_encrypted()]
}

fn tags(words: &str) -> Vec<String> {
    words.split_whitespace().map(Into::into).collect()
}

async fn back_up(client: &Client, name: &str, words: &str) -> Snapshot {
    client.backup(Description::new(name).tags(tags(words)), &b"content"[..]).await.unwrap()
}

async fn listed(client: &Client) -> Vec<SnapshotId> {
    client.arrivals().await.unwrap().iter().map(|it| it.id).collect()
}

/// Another identity of the tenant `web`.
async fn with_rights(running: &Running, rights: &[Right]) -> Client {
    let owner = running.owner().await;
    let identity = owner.new_identities(&[(Some("web"), rights)]).await.unwrap().remove(0);
    let grant = Grant::new(identity.public_key(), Some("web"), rights, "");
    owner.edit_policy(|policy| policy.grant(&grant)).await.unwrap();
    running.connect(&identity).await
}

/// The owner, acting for the tenant `web`.
async fn as_owner(site: &Site, running: &Running) -> Client {
    let options = Running::options().tenant("web");
    let owner = Owner::connect(&running.url, site.key.clone(), options);
    owner.await.unwrap().client().await.unwrap()
}

/// Purges all that is forgotten, erases every dead byte, and restates the lists of snapshots.
async fn purge(running: &Running) {
    let owner = running.owner().await.client().await.unwrap();
    owner.gc().now(true).max_waste_percent(0).await.unwrap();
}
