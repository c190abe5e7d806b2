//! A session in which the test says what it likes.

use std::{
    fs,
    io::{Read, Write},
    path::Path,
};

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use rustls::ClientConnection;
use sealstore_authority::SigningKey;
use sealstore_client::{Identity, OwnerKey};
use sealstore_proto::{
    framing::Deframer,
    internal::Rpc,
    v1::{self, ErrorCode, Tunnel, reply, request::Kind},
};
use sealstore_server::Daemon;
use tokio::sync::mpsc;
use tonic::Status;

use crate::protocol::{inner_tls, request};

pub(super) struct Raw {
    tls: ClientConnection,
    outgoing: mpsc::UnboundedSender<Result<Tunnel, Status>>,
    incoming: BoxStream<'static, Result<Tunnel, Status>>,
    replies: Deframer,
}

fn saved_blocks(save: impl FnOnce(&Path)) -> Vec<pem::Pem> {
    let folder = tempfile::tempdir().unwrap();
    save(&folder.path().join("key"));
    pem::parse_many(fs::read(folder.path().join("key")).unwrap()).unwrap()
}

pub(super) fn blocks_of(identity: &Identity) -> Vec<pem::Pem> {
    saved_blocks(|path| identity.save(path).unwrap())
}

pub(super) fn key_of(identity: &Identity) -> SigningKey {
    SigningKey::from_pkcs8(blocks_of(identity)[0].contents()).unwrap()
}

pub(super) fn owner_signing_key(key: &OwnerKey) -> SigningKey {
    let blocks = saved_blocks(|path| key.save(path, None).unwrap());
    SigningKey::from_pkcs8(&blocks[0].contents()[32..]).unwrap()
}

impl Raw {
    /// As an agent from before snapshots were signed would.
    pub(super) async fn start(daemon: &Daemon, key: &SigningKey, rpc: Rpc) -> Self {
        Self::greeting(daemon, key, rpc, v1::Hello::default()).await
    }

    pub(super) async fn signing(daemon: &Daemon, key: &SigningKey, rpc: Rpc) -> Self {
        let hello = v1::Hello { nonce: vec![0; 32].into(), ..Default::default() };
        Self::greeting(daemon, key, rpc, hello).await
    }

    async fn greeting(daemon: &Daemon, key: &SigningKey, rpc: Rpc, hello: v1::Hello) -> Self {
        let (outgoing, mut receiver) = mpsc::unbounded_channel();
        let incoming =
            daemon.tunnel(rpc, None, stream::poll_fn(move |it| receiver.poll_recv(it)).boxed());
        let mut raw = Self {
            tls: inner_tls(daemon, key).await,
            outgoing,
            incoming,
            replies: Deframer::default(),
        };
        raw.call(Kind::Hello(hello)).await.unwrap();
        raw
    }

    pub(super) fn send(&mut self, kind: Kind) {
        self.tls.writer().write_all(&request(kind)).unwrap();
    }

    pub(super) async fn call(&mut self, kind: Kind) -> Result<reply::Kind, ErrorCode> {
        self.send(kind);
        loop {
            match self.replies.pop::<v1::Reply>().unwrap().and_then(|reply| reply.kind) {
                Some(reply::Kind::Failure(failure)) => return Err(failure.code()),
                Some(kind) => return Ok(kind),
                None => {}
            }
            while self.tls.wants_write() {
                let mut records = Vec::new();
                self.tls.write_tls(&mut records).unwrap();
                self.outgoing.send(Ok(Tunnel { tls: records.into(), credit: 0 })).ok();
            }
            let message = self.incoming.next().await.unwrap().unwrap();
            let mut records = &message.tls[..];
            while !records.is_empty() {
                self.tls.read_tls(&mut records).unwrap();
                let mut plaintext =
                    vec![0; self.tls.process_new_packets().unwrap().plaintext_bytes_to_read()];
                self.tls.reader().read_exact(&mut plaintext).unwrap();
                self.replies.push(&plaintext).unwrap();
            }
        }
    }
}
