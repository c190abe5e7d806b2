//! All that an NBD client says on one connection.

use std::{
    io::ErrorKind,
    sync::{LazyLock, Mutex},
};

use sealstore_client::{Disk, DiskOptions, Owner, OwnerKey, Part};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    Parser,
    input::{Seed, text},
    site::{VOLUME_BYTES, new_store},
};

/// Nothing collects garbage here, so a store is replaced after this many.
const CONNECTIONS_A_STORE: usize = 2000;

/// The pieces, joined, are the client's side of a connection.
pub const PARSERS: &[Parser] = &[Parser { run: connection, seeds: sample_connections }];

struct Served {
    disk: Disk,
    owner: Owner,
    connections: usize,
    _folder: TempDir,
}

impl Served {
    async fn new() -> Self {
        let folder = TempDir::new().unwrap();
        let owner = new_store(folder.path(), &OwnerKey::generate().unwrap()).await;
        let client = owner.client().await.unwrap();
        let volume = client.create_volume("v", [Part::Zeros(VOLUME_BYTES)]).await.unwrap();
        let disk = client.open_volume(&volume, DiskOptions::new("fuzzer")).await.unwrap();
        Self { disk, owner, connections: 0, _folder: folder }
    }
}

/// It must end, and leave a volume that can be flushed and read.
fn connection(pieces: &[&[u8]]) -> bool {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());
    static SERVED: Mutex<Option<Served>> = Mutex::new(None);
    let mut kept = SERVED.lock().unwrap();
    let served = kept.get_or_insert_with(|| RUNTIME.block_on(Served::new()));
    let said = pieces.concat();
    let outcome =
        RUNTIME.block_on(sealstore_nbd::serve(&served.disk, &said[..], tokio::io::sink()));
    let failure = outcome.as_ref().err().map(|error| error.kind());
    let is_clients =
        matches!(failure, None | Some(ErrorKind::InvalidData | ErrorKind::UnexpectedEof));
    assert!(is_clients, "{outcome:?}");
    let content = RUNTIME.block_on(served.disk.read(0..VOLUME_BYTES)).unwrap();
    assert_eq!(content.len() as u64, VOLUME_BYTES);
    served.connections += 1;
    if let Some(old) = kept.take_if(|served| served.connections == CONNECTIONS_A_STORE) {
        RUNTIME.block_on(old.disk.close()).unwrap();
        RUNTIME.block_on(old.owner.close()).unwrap();
    }
    outcome.is_ok()
}

fn sample_connections() -> Vec<Seed> {
    let counted = |bytes: &[u8]| [&(bytes.len() as u32).to_be_bytes(), bytes].concat();
    let option = |number: u32, data: &[u8]| {
        [&b"IHAVEOPT"[..], &number.to_be_bytes(), &counted(data)].concat()
    };
    let request = |command: u16, flags: u16, offset: u64, length: usize| {
        let kind = [flags, command].map(u16::to_be_bytes);
        let (offset, length) = (offset.to_be_bytes(), (length as u32).to_be_bytes());
        [b"\x25\x60\x95\x13", kind.as_flattened(), b"a cookie", &offset, &length].concat()
    };
    let content = text(10, 1);
    // Write with FUA, read, trim, write zeros, flush, block status and disconnect.
    let requests = vec![
        [request(1, 1, 4000, content.len()), content].concat(),
        request(0, 0, 100, 9000),
        request(4, 0, 4096, 8192),
        request(6, 2, 39_000, 1000),
        request(3, 0, 0, 0),
        request(7, 8, 0, 40_000),
        request(2, 0, 0, 0),
    ];
    let query = [counted(b"v"), vec![0, 0, 0, 1], counted(b"base:allocation")].concat();
    let export = [counted(b""), vec![0, 1, 0, 3]].concat();
    let handshakes = [
        vec![vec![0, 0, 0, 1], option(1, b"v")],
        vec![vec![0, 0, 0, 3], option(8, b""), option(10, &query), option(7, &export)],
    ];
    let looks = vec![
        vec![0, 0, 0, 3],
        option(3, b""),
        option(6, &export),
        option(9, &query),
        option(2, b""),
    ];
    handshakes
        .map(|handshake| [handshake, requests.clone()].concat())
        .into_iter()
        .chain([looks])
        .collect()
}
