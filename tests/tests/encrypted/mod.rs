//! Stores whose clients encrypt.

mod keys;
mod proofs;
mod raw;
mod read_keys;
mod round_trip;
mod signatures;

use sealstore_client::Encryption;
use sealstore_tests::Running;

pub(crate) async fn change(running: &Running, edit: impl FnOnce(&mut Encryption)) {
    let owner = running.owner().await;
    let mut encryption = owner.attest().await.unwrap().store.encryption.unwrap();
    edit(&mut encryption);
    owner.set_encryption(&encryption).await.unwrap();
}

async fn unique_bytes(running: &Running) -> usize {
    let stats = running.owner().await.client().await.unwrap().stats().await.unwrap();
    stats.store.unwrap().unique_bytes as usize
}

/// Backs `data` up as `name`, and returns the bytes that were sent.
pub(crate) async fn sent(client: &sealstore_client::Client, name: &str, mut data: &[u8]) -> usize {
    let mut upload = client.upload().await.unwrap();
    for length in sealstore_chunking::Chunker::default().cuts(data, true).collect::<Vec<_>>() {
        upload.chunk(data.split_off(..length).unwrap()).await.unwrap();
    }
    upload.flush().await.unwrap();
    let sent = upload.bytes_sent();
    upload.commit(name).await.unwrap();
    sent as usize
}
