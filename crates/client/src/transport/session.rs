//! One inner TLS session, which ends in the trusted core.

use std::{
    collections::VecDeque,
    io::{BufRead, ErrorKind, Write},
    mem,
    sync::Arc,
};

use bytes::Bytes;
use futures_util::StreamExt;
use rustls::{ClientConnection, pki_types::CertificateDer, sign::CertifiedKey};
use sealstore_authority::{Digest, certificate::CORE_NAME, snapshot_id};
use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::{
    framing::{self, Deframer},
    internal::Rpc,
    v1::{self, Tunnel, reply, request},
};
use tokio::sync::mpsc;

use super::{
    credit::Credit,
    link::{Incoming, Link},
    tls_config,
};
use crate::{Error, Result, random::random_bytes, seen::SeenState};

const QUEUED_MESSAGES: usize = 16;
const RECORD_BYTES: usize = 16 << 10;
const RECORD_OVERHEAD: usize = 22;
const RECORDS_A_MESSAGE: usize = MAX_TUNNEL_BYTES / (RECORD_BYTES + RECORD_OVERHEAD);

/// A session of requests and replies. Every method is safe to cancel, because all data in flight is
/// kept in this struct.
pub(crate) struct Session {
    tls: ClientConnection,
    unsent: VecDeque<Bytes>,
    credit: Option<Arc<Credit>>,
    outgoing: mpsc::Sender<Tunnel>,
    incoming: Incoming,
    replies: Deframer,
    seen_state: Arc<SeenState>,
    /// The witnesses that this session has presented or received. Its next witness replaces them.
    witnesses: Vec<Bytes>,
    nonce: [u8; 32],
    welcome: v1::Welcome,
    bytes_sent: u64,
    failure: Option<Error>,
}

impl Session {
    /// Starts a session with the core that has the attested certificate `core`.
    pub(crate) async fn start(
        link: &Link,
        rpc: Rpc,
        core: CertificateDer<'static>,
        credentials: Arc<CertifiedKey>,
        seen_state: Arc<SeenState>,
    ) -> Result<Self> {
        let config = tls_config::inner_config(core, credentials)?;
        let name = CORE_NAME.try_into().map_err(Error::protocol)?;
        let mut tls = ClientConnection::new(Arc::new(config), name).map_err(Error::protocol)?;
        tls.set_buffer_limit(None);
        let (outgoing, receiver) = mpsc::channel(QUEUED_MESSAGES);
        let (incoming, credit) = link.open(rpc, receiver).await?;
        let (unsent, replies) = Default::default();
        Ok(Self {
            tls,
            unsent,
            credit,
            outgoing,
            incoming,
            replies,
            witnesses: seen_state.witnesses(),
            seen_state,
            nonce: random_bytes()?,
            welcome: v1::Welcome::default(),
            bytes_sent: 0,
            failure: None,
        })
    }

    pub(crate) async fn greet(&mut self, tenant: String) -> Result<()> {
        let (witnesses, nonce) = (self.witnesses.clone(), self.nonce.to_vec().into());
        match self.call(request::Kind::Hello(v1::Hello { tenant, witnesses, nonce })).await? {
            reply::Kind::Welcome(welcome) => self.welcome = welcome,
            _ => return Err(Error::unexpected_reply()),
        }
        Ok(())
    }

    /// What the core said to the greeting.
    pub(crate) fn welcome(&self) -> &v1::Welcome {
        &self.welcome
    }

    /// The seed from which the ids of this session's commits are derived, in a client-encrypted
    /// store.
    pub(crate) fn id_seed(&self) -> Result<Digest> {
        let salt = self.welcome.id_salt[..].try_into();
        let salt =
            salt.map_err(|_| Error::protocol("the daemon does not know signed snapshots"))?;
        Ok(snapshot_id::seed(&self.nonce, salt))
    }

    pub(crate) fn bytes_sent(&self) -> u64 {
        self.bytes_sent
    }

    /// Encrypts and queues a request. It is sent during the next flush or receive.
    pub(crate) fn queue(&mut self, request: request::Kind) -> Result<()> {
        self.queue_plaintext(&framing::frame(&v1::Request { kind: Some(request) }))
    }

    /// Encrypts the next bytes of the stream of requests.
    pub(crate) fn queue_plaintext(&mut self, plaintext: &[u8]) -> Result<()> {
        for part in plaintext.chunks(RECORDS_A_MESSAGE * RECORD_BYTES) {
            let mut records = Vec::with_capacity(part.len() + RECORDS_A_MESSAGE * RECORD_OVERHEAD);
            // Encrypt one record at a time, so that each is still in the CPU's cache when it is
            // copied out.
            for plaintext in part.chunks(RECORD_BYTES) {
                self.tls.writer().write_all(plaintext).map_err(Error::protocol)?;
                self.take_records(&mut records)?;
            }
            self.queue_records(records);
        }
        Ok(())
    }

    /// Sends what is queued. None of it may be a request that has a reply, because any reply is
    /// treated as an error.
    pub(crate) async fn flush(&mut self) -> Result<()> {
        while !self.unsent.is_empty() {
            self.exchange().await?;
            if self.replies.has_message() {
                return Err(self.receive().await.err().unwrap_or_else(Error::unexpected_reply));
            }
        }
        Ok(())
    }

    pub(crate) async fn receive(&mut self) -> Result<reply::Kind> {
        loop {
            if let Some(reply) = self.replies.pop::<v1::Reply>().map_err(Error::protocol)? {
                if !reply.witness.is_empty() {
                    let witness = Bytes::copy_from_slice(&reply.witness);
                    self.seen_state.replace(&self.witnesses, &witness);
                    self.witnesses = vec![witness];
                }
                return match reply.kind {
                    Some(reply::Kind::Failure(failure)) => {
                        Err(self.fail(Error::from_code(failure.code())))
                    }
                    kind => kind.ok_or_else(Error::unexpected_reply),
                };
            }
            self.exchange().await?;
        }
    }

    pub(crate) async fn call(&mut self, request: request::Kind) -> Result<reply::Kind> {
        self.queue(request)?;
        self.receive().await
    }

    /// Makes a request that is answered with `Accepted`.
    pub(crate) async fn change(&mut self, request: request::Kind) -> Result<()> {
        match self.call(request).await? {
            reply::Kind::Accepted(_) => Ok(()),
            _ => Err(Error::unexpected_reply()),
        }
    }

    /// Sends or receives one gRPC message, whichever is possible first.
    async fn exchange(&mut self) -> Result<()> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        // If the daemon has closed its side, keep receiving, because its reason is still to come.
        let may_send = !self.unsent.is_empty()
            && !self.outgoing.is_closed()
            && !self.credit.as_ref().is_some_and(|credit| credit.is_spent());
        let received = tokio::select! {
            biased;
            Ok(permit) = self.outgoing.reserve(), if may_send => {
                if let Some(records) = self.unsent.front_mut() {
                    let length = self.credit.as_ref().map_or(records.len(), |it| it.spend(records.len()));
                    let tls = if length < records.len() { records.split_to(length) } else { mem::take(records) };
                    permit.send(Tunnel { tls, credit: 0 });
                }
                self.unsent.pop_front_if(|records| records.is_empty());
                return Ok(());
            }
            received = self.incoming.next() => received,
        };
        let decrypted = match received {
            Some(Ok(message)) => {
                self.credit.iter().for_each(|credit| credit.add(message.credit));
                self.decrypt(&message.tls)
            }
            Some(Err(status)) => Err(Error::from_status(&status)),
            None => Err(Error::Unreachable("it ended the session".into())),
        };
        decrypted.map_err(|error| self.fail(error))
    }

    fn decrypt(&mut self, mut records: &[u8]) -> Result<()> {
        while !records.is_empty() {
            if self.tls.read_tls(&mut records).map_err(Error::protocol)? == 0 {
                break;
            }
            let processed = self.tls.process_new_packets();
            processed.map_err(|error| {
                tls_config::explain(&error).unwrap_or_else(|| Error::protocol(error))
            })?;
            let mut reader = self.tls.reader();
            loop {
                let length = match reader.fill_buf() {
                    Ok([]) => break,
                    Ok(plaintext) => {
                        self.replies.push(plaintext).map_err(Error::protocol)?;
                        plaintext.len()
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(Error::protocol(error)),
                };
                reader.consume(length);
            }
        }
        let mut answer = Vec::new();
        self.take_records(&mut answer)?;
        self.queue_records(answer);
        Ok(())
    }

    fn take_records(&mut self, records: &mut Vec<u8>) -> Result<()> {
        while self.tls.wants_write() {
            self.tls.write_tls(records).map_err(Error::protocol)?;
        }
        Ok(())
    }

    fn queue_records(&mut self, records: Vec<u8>) {
        if !records.is_empty() {
            self.bytes_sent += records.len() as u64;
            self.unsent.push_back(records.into());
        }
    }

    fn fail(&mut self, error: Error) -> Error {
        self.failure.get_or_insert(error).clone()
    }
}
