//! Transfers with and without the inner TLS, and runs that are sent in short.

use std::{
    num::NonZeroU32,
    ops::Range,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use prost::Message;
use sealstore_attestation::AttestationError;
use sealstore_authority::SigningKey;
use sealstore_client::{
    Client, ConnectOptions, Error, Owner, Piece, Privacy, Right, Snapshot, StoreSetup,
};
use sealstore_ecall::{
    Backend, BackendKind, CallError, EvidenceError, InProcess, MachineKey, Role,
};
use sealstore_proto::{
    internal::{CoreReply, CoreRequest, Rpc, core_reply::Reply, core_request::Call},
    v1::{self, Claims, Evidence, Tunnel, request::Kind},
};
use sealstore_server::{Daemon, DaemonOptions};
use sealstore_tests::{
    Running, Site,
    boundary::PretendEnclave,
    data::{MIB, edited, random, text},
    restored,
};
use tonic::Code;

use crate::{
    protocol::request,
    shielded::{Shielded, policy, refusal},
};

/// What the host sees of its sessions.
#[derive(Default)]
struct Seen {
    /// Each session, and whether it was plain.
    sessions: Vec<(Rpc, bool)>,
    bytes_out: usize,
}

struct Watched {
    core: Box<dyn Backend>,
    offers_plain: bool,
    seen: Arc<Mutex<Seen>>,
}

impl Backend for Watched {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        if let Some(Call::Begin(begin)) = CoreRequest::decode(&request[..]).unwrap().call {
            self.seen.lock().unwrap().sessions.push((begin.rpc(), !begin.plain_client.is_empty()));
        }
        let mut reply = CoreReply::decode(&self.core.call(request)?[..]).unwrap();
        match &mut reply.reply {
            Some(Reply::Progress(progress)) => {
                self.seen.lock().unwrap().bytes_out += progress.output.concat().len()
            }
            Some(Reply::Attested(attested)) => {
                let claims = Claims::decode(attested.claims.clone()).unwrap();
                assert!(claims.has_plain_sessions);
                let claims = Claims { has_plain_sessions: self.offers_plain, ..claims };
                attested.claims = claims.encode_to_vec().into();
            }
            _ => {}
        }
        Ok(reply.encode_to_vec())
    }

    fn kind(&self) -> BackendKind {
        self.core.kind()
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        self.core.quoting_target()
    }

    fn evidence(&self, report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        self.core.evidence(report)
    }
}

fn watched(site: &Site, offers_plain: bool) -> (DaemonOptions, Arc<Mutex<Seen>>) {
    let seen = Arc::<Mutex<Seen>>::default();
    let own = seen.clone();
    let options = site.options().backend(move |host| {
        let core = Box::new(InProcess::new(host, MachineKey::from_bytes([1; 32])));
        Arc::new(Watched { core, offers_plain, seen: own })
    });
    (options, seen)
}

/// Data with all that is sent in short, and what is not.
fn with_runs() -> Vec<u8> {
    let pattern = b"sixteen letters ".repeat(MIB / 4);
    [text(1, MIB), vec![0; 40 * MIB], random(2, 70_000), pattern, vec![0; 100], text(3, 9)].concat()
}

async fn read(client: &Client, snapshot: &Snapshot, range: Range<usize>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let range = range.start as u64..range.end as u64;
    client.restore(snapshot.id, &mut bytes).range(range).await.unwrap();
    bytes
}

#[tokio::test(flavor = "multi_thread")]
async fn transfers_give_the_same_with_and_without_the_inner_tls() {
    let first = with_runs();
    let second = [edited(4, &first[..MIB], 5000), random(5, 3 * MIB)].concat();
    for (offers_plain, is_embedded) in [(true, true), (true, false), (false, true), (false, false)]
    {
        let site = Site::default();
        let (options, seen) = watched(&site, offers_plain);
        let running = site.start_with(options).await;
        let (daemon, key) = (running.daemon.clone(), site.key.clone());
        let owner = Owner::in_process(daemon, key, ConnectOptions::default()).await.unwrap();
        let client = match is_embedded {
            true => owner.client().await.unwrap(),
            false => running.tenant("web").await,
        };
        for data in [&first, &second] {
            let snapshot = client.backup("data", &data[..]).await.unwrap();
            assert!(restored(&client, "data").await.unwrap() == *data);
            for range in [1..2, MIB - 7..MIB + 200_001, 2 * MIB + 1..data.len() - 3] {
                assert!(read(&client, &snapshot, range.clone()).await == data[range]);
            }
        }
        assert_eq!(client.snapshots().await.unwrap().len(), 2);
        let sessions = seen.lock().unwrap().sessions.clone();
        assert!(sessions.contains(&(Rpc::Upload, offers_plain)));
        for (rpc, is_plain) in sessions {
            assert_eq!(is_plain, offers_plain && matches!(rpc, Rpc::Upload | Rpc::Download));
        }
    }
}

#[tokio::test]
async fn a_plain_session_has_only_the_rights_of_its_clients_key() {
    let site = Site::default();
    let (options, seen) = watched(&site, true);
    let running = site.start_with(options).await;
    let writer = running.owner().await.add_tenant("web", &[Right::Write]).await.unwrap();
    let writer = running.connect(&writer).await;
    let snapshot = writer.backup("data", &b"secret"[..]).await.unwrap();
    assert!(matches!(restored(&writer, "data").await, Err(Error::MissingRight)));
    let other = restored(&running.tenant("db").await, snapshot.id).await;
    assert!(matches!(other, Err(Error::SnapshotNotFound)), "{other:?}");
    assert!(seen.lock().unwrap().sessions.contains(&(Rpc::Download, true)));

    let stranger = SigningKey::generate().unwrap().public();
    for (rpc, expected) in [
        (Rpc::Upload, Code::Unauthenticated),
        (Rpc::Manage, Code::InvalidArgument),
        (Rpc::Keys, Code::InvalidArgument),
    ] {
        let hello = Tunnel { tls: request(Kind::Hello(v1::Hello::default())).into(), credit: 0 };
        let replies = running.daemon.tunnel(rpc, Some(stranger), stream::iter([Ok(hello)]).boxed());
        let ended = replies.collect::<Vec<_>>().await.pop().unwrap();
        assert_eq!(ended.unwrap_err().code(), expected);
    }
}

#[tokio::test]
async fn a_shielded_store_is_never_sent_a_plain_session_whatever_its_host_offers() {
    let (shielded, seen) = (Shielded::new(), Arc::<Mutex<Seen>>::default());
    let (site, own) = (&shielded.site, seen.clone());
    let (authority, tap) = (shielded.authority.clone(), shielded.tap.clone());
    let options = site.options().backend(move |host| {
        let core = Box::new(PretendEnclave::new(Role::Store, host, authority, 1, tap));
        Arc::new(Watched { core, offers_plain: true, seen: own })
    });
    let running = site.serve(Daemon::open(options).unwrap()).await;
    let lenient = || shielded.options().allow_unshielded(true);
    let owner = Owner::connect(&running.url, site.key.clone(), lenient()).await.unwrap();
    owner.init(StoreSetup::default().shielded(policy(&[1]))).await.unwrap();
    let identity = owner.add_tenant("web", &Right::TENANT).await.unwrap();
    let client = Client::connect(&running.url, &identity, lenient()).await.unwrap();
    client.backup("data", &b"data"[..]).await.unwrap();
    assert_eq!(restored(&client, "data").await.unwrap(), b"data");
    let sessions = seen.lock().unwrap().sessions.clone();
    assert!(sessions.contains(&(Rpc::Download, false)) && sessions.iter().all(|it| !it.1));
    running.stop().await;

    // This host has the store's keys, and runs the core in its own process.
    let (options, seen) = watched(site, true);
    let running = site.serve(Daemon::open(options).unwrap()).await;
    let connected = Client::connect(&running.url, &identity, lenient()).await;
    assert!(matches!(*refusal(connected), AttestationError::Unshielded(_)));
    assert!(seen.lock().unwrap().sessions.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_and_holes_cost_a_download_next_to_nothing_unless_frames_are_padded() {
    let (site, data) = (Site::default(), with_runs());
    let (options, seen) = watched(&site, false);
    let running = site.start_with(options).await;
    let client = running.tenant("web").await;
    client.backup("runs", &data[..]).await.unwrap();
    let mut upload = client.upload().await.unwrap();
    upload.chunk(b"a").await.unwrap();
    upload.zeros(30 * MIB as u64 + 1).await.unwrap();
    upload.chunk(b"z").await.unwrap();
    upload.commit("holes").await.unwrap();
    let holes = [&b"a"[..], &vec![0; 30 * MIB + 1], b"z"].concat();

    let sent = async |name, expected: &[u8]| {
        seen.lock().unwrap().bytes_out = 0;
        assert!(restored(&client, name).await.unwrap() == expected);
        seen.lock().unwrap().bytes_out
    };
    assert!(sent("runs", &data).await < MIB + MIB / 2);
    assert!(sent("holes", &holes).await < 4096);

    let mut open = client.download("holes").await.unwrap();
    let mut padded = Privacy::default();
    padded.frame_padding = NonZeroU32::new(4096);
    running.owner().await.edit_policy(|policy| policy.set_privacy(padded)).await.unwrap();
    assert!(sent("runs", &data).await > data.len());
    seen.lock().unwrap().bytes_out = 0;
    open.request(Some(0..holes.len() as u64));
    while open.next().await.unwrap().is_some() {}
    assert!(seen.lock().unwrap().bytes_out > holes.len());
}

#[tokio::test]
async fn all_of_a_run_is_lost_with_its_chunk() {
    let mut site = Site::default();
    (site.settings.parity_percent, site.settings.repairs_itself) = (0, false);
    let (running, chunk) = (site.start().await, random(1, 64 << 10));
    let identity = running.enrol("web").await;
    let client = running.connect(&identity).await;
    client.backup("other", &[&chunk[..1], &random(2, 100_000)].concat()[..]).await.unwrap();
    let other = site.largest_container();
    let mut upload = client.upload().await.unwrap();
    upload.chunk(&chunk).await.unwrap();
    upload.commit("once").await.unwrap();
    let mut containers = site.files("store/containers");
    containers.retain(|file| *file != other);
    let mut upload = client.upload().await.unwrap();
    upload.chunk(b"before").await.unwrap();
    upload.chunks(chunk.repeat(5).into(), &[chunk.len(); 5]).await.unwrap();
    upload.chunk(b"after").await.unwrap();
    upload.commit("run").await.unwrap();
    running.stop().await;
    containers.iter().for_each(|file| std::fs::remove_file(file).unwrap());

    let running = site.start().await;
    let mut download = running.connect(&identity).await.download("run").await.unwrap();
    download.request(Some(0..download.snapshot().size));
    let mut pieces = Vec::new();
    while let Some(piece) = download.next_piece().await.unwrap() {
        pieces.push(piece);
    }
    let is_exact = matches!(
        &pieces[..],
        [Piece::Content(before), Piece::Lost(327_680), Piece::Content(after)]
            if before == "before" && after == "after"
    );
    assert!(is_exact, "{pieces:?}");
}

#[tokio::test]
async fn chunks_that_are_appended_together_are_those_that_are_appended_one_by_one() {
    let site = Site::default();
    let running = site.start().await;
    let (identity, data) = (running.enrol("web").await, Bytes::from(text(1, 3 * MIB)));
    let mut unique = Vec::new();
    for (compresses, together) in [(false, 1), (false, 20), (true, 20), (false, usize::MAX)] {
        let options = Running::options().compress_uploads(compresses);
        let client = Client::connect(&running.url, &identity, options).await.unwrap();
        let (mut upload, mut rest) = (client.upload().await.unwrap(), data.clone());
        for lengths in upload.chunker().cuts(&data, true).collect::<Vec<_>>().chunks(together) {
            upload.chunks(rest.split_to(lengths.iter().sum()), lengths).await.unwrap();
        }
        for (length, lengths) in [(3, &[2][..]), (3, &[2, 2]), (3, &[0, 3]), (65_537, &[65_537])] {
            let refused = upload.chunks(data.slice(..length), lengths).await;
            assert!(matches!(refused, Err(Error::InvalidInput(_))), "{refused:?}");
        }
        upload.commit("data").await.unwrap();
        assert!(restored(&client, "data").await.unwrap() == data);
        let stats = running.owner().await.client().await.unwrap().stats().await.unwrap();
        unique.push(stats.store.unwrap().unique_bytes);
    }
    assert_eq!(unique, [data.len() as u64; 4]);
}
