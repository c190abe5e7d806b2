//! Each limit holds, and clients that are slow, silent or greedy hold nobody else up.

mod crowding;
mod sizes;

use std::{fs, io::Write, sync::Arc};

use futures_util::stream;
use rustls::{ClientConfig, ClientConnection, RootCertStore, sign::SingleCertAndKey};
use sealstore_authority::SigningKey;
use sealstore_client::Identity;
use sealstore_common::{
    tls,
    tunnel::{FIRST_CREDIT, MAX_TUNNEL_BYTES},
};
use sealstore_proto::v1::{self, Tunnel, request::Kind, sealstore_client::SealstoreClient};
use sealstore_tests::{Running, Site};
use tokio::{net::TcpStream, sync::mpsc};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tonic::{
    Status, Streaming,
    transport::{self, Channel, ClientTlsConfig, Endpoint},
};

use crate::protocol::{inner_tls, request};

/// A tenant that speaks to the daemon without sealstore's client.
struct Rogue {
    identity: Identity,
    key: SigningKey,
    outer_ca: Vec<u8>,
    channel: Channel,
}

/// An `Upload` stream.
struct Stream {
    sender: mpsc::UnboundedSender<Tunnel>,
    incoming: Streaming<Tunnel>,
    credit: usize,
}

fn address(running: &Running) -> &str {
    running.url.strip_prefix("https://").unwrap()
}

impl Rogue {
    async fn new(site: &Site, running: &Running) -> Self {
        let identity = running.enrol("rogue").await;
        identity.save(site.path("identity")).unwrap();
        let blocks = pem::parse_many(fs::read(site.path("identity")).unwrap()).unwrap();
        let [key, own, outer_ca] = [0, 1, 2].map(|place| pem::encode(&blocks[place]));
        let config = ClientTlsConfig::new()
            .ca_certificate(transport::Certificate::from_pem(outer_ca))
            .identity(transport::Identity::from_pem(own, key));
        let endpoint = Endpoint::from_shared(running.url.clone()).unwrap();
        let channel = endpoint.tls_config(config).unwrap().connect_lazy();
        let key = SigningKey::from_pkcs8(blocks[0].contents()).unwrap();
        Self { identity, key, outer_ca: blocks[2].contents().into(), channel }
    }

    fn grpc(&self) -> SealstoreClient<Channel> {
        SealstoreClient::new(self.channel.clone())
    }

    async fn attest(&self, nonce_bytes: usize) -> Result<(), Status> {
        self.grpc().attest(v1::AttestRequest { nonce: vec![0; nonce_bytes].into() }).await.map(drop)
    }

    /// Passes the outer_ca, and does not go on to HTTP/2.
    async fn knock(&self, running: &Running) -> TlsStream<TcpStream> {
        let mut roots = RootCertStore::empty();
        roots.add(self.outer_ca.clone().into()).unwrap();
        let own = tls::client_credentials(&self.key).unwrap();
        let config = ClientConfig::builder_with_provider(tls::provider())
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(roots)
            .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(own)));
        let (tcp, name) = (TcpStream::connect(address(running)).await, "localhost".try_into());
        TlsConnector::from(Arc::new(config)).connect(name.unwrap(), tcp.unwrap()).await.unwrap()
    }

    async fn open(&self) -> Stream {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let outgoing = stream::poll_fn(move |context| receiver.poll_recv(context));
        let incoming = self.grpc().upload(outgoing).await.unwrap().into_inner();
        Stream { sender, incoming, credit: FIRST_CREDIT }
    }

    /// Opens a stream, and returns it with the records that would carry Hello and `plaintext`.
    async fn shake_hands(&self, running: &Running, plaintext: &[u8]) -> (Stream, Vec<u8>) {
        let (mut stream, mut tls) =
            (self.open().await, inner_tls(&running.daemon, &self.key).await);
        let records = |tls: &mut ClientConnection| {
            let mut records = Vec::new();
            while tls.write_tls(&mut records).unwrap() > 0 {}
            records
        };
        stream.send(&records(&mut tls)).await.unwrap();
        while tls.is_handshaking() {
            tls.read_tls(&mut &stream.receive().await.unwrap().tls[..]).unwrap();
            tls.process_new_packets().unwrap();
        }
        let hello = request(Kind::Hello(v1::Hello::default()));
        tls.writer().write_all(&[&hello, plaintext].concat()).unwrap();
        (stream, records(&mut tls))
    }
}

impl Stream {
    async fn receive(&mut self) -> Result<Tunnel, Status> {
        let message = self.incoming.message().await?.ok_or_else(|| Status::ok(""))?;
        self.credit += message.credit as usize;
        Ok(message)
    }

    async fn send(&mut self, mut records: &[u8]) -> Result<(), Status> {
        while !records.is_empty() {
            while self.credit == 0 {
                self.receive().await?;
            }
            let length = records.len().min(self.credit).min(MAX_TUNNEL_BYTES);
            let tls = records.split_off(..length).unwrap().to_vec().into();
            self.credit -= length;
            self.sender.send(Tunnel { tls, credit: 0 }).ok();
        }
        Ok(())
    }

    /// Waits until the daemon ends the stream.
    async fn ending(mut self) -> Status {
        loop {
            if let Err(status) = self.receive().await {
                return status;
            }
        }
    }
}
