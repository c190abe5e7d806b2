//! A volume that has lost blocks.

use std::fs;

use sealstore_client::{Error, Part};
use sealstore_tests::data::{MIB, random};

use super::{BLOCK, all_of, filled, site};

#[tokio::test]
async fn an_open_disk_goes_on_taking_writes_and_passes_its_damage_to_no_copy() {
    let (site, content) = (site(), random(1, 2 * MIB));
    let running = site.start().await;
    let (owner, client) =
        (running.owner().await.client().await.unwrap(), running.tenant("vm").await);
    let disk = filled(&client, &content).await;
    let largest = site.largest_container();
    let mut bytes = fs::read(&largest).unwrap();
    bytes[MIB / 8..MIB / 4].fill(0);
    fs::write(largest, bytes).unwrap();

    assert_eq!(owner.repair().await.unwrap().damaged_snapshots, 1);
    disk.write(0, vec![7; BLOCK]).await.unwrap();
    disk.flush().await.unwrap();
    assert_eq!(disk.read(0..BLOCK as u64).await.unwrap(), [7; BLOCK]);
    let volume = client.volume("v").await.unwrap();
    assert!(volume.damaged);
    let copy = client.create_volume("copy", [Part::Shared(volume.id, 0..volume.size)]).await;
    assert!(matches!(copy, Err(Error::Damaged)), "{copy:?}");

    let fresh = random(2, 2 * MIB);
    disk.write(0, fresh.clone()).await.unwrap();
    disk.flush().await.unwrap();
    owner.gc().await.unwrap();
    assert!(!client.volume("v").await.unwrap().damaged);
    assert!(all_of(&disk).await == fresh);
}
