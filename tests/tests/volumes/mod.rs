//! Volumes, through the client library.

mod damage;
mod model;
mod reads;
mod space;
mod writers;

use std::time::Duration;

use sealstore_client::{Client, Disk, DiskOptions, Part};
use sealstore_tests::Site;

const BLOCK: usize = 4096;

/// Its daemon stops without waiting for the sessions of open disks.
fn site() -> Site {
    let mut site = Site::in_memory();
    site.settings.shutdown_grace = Duration::ZERO;
    site
}

async fn open(client: &Client, name: &str) -> Disk {
    let options = DiskOptions::new("test").timeout(Duration::from_secs(120));
    client.open_volume(&client.volume(name).await.unwrap(), options).await.unwrap()
}

/// A new volume `v` that holds `content`.
async fn filled(client: &Client, content: &[u8]) -> Disk {
    client.create_volume("v", [Part::Zeros(content.len() as u64)]).await.unwrap();
    let disk = open(client, "v").await;
    disk.write(0, content.to_vec()).await.unwrap();
    disk.flush().await.unwrap();
    disk
}

async fn all_of(disk: &Disk) -> Vec<u8> {
    disk.read(0..disk.volume().size).await.unwrap()
}
