//! A session with a key service. Its requests are short work, so each is answered as it comes.

use alloc::sync::Arc;

use bytes::Bytes;
use rustls::ServerConfig;
use sealstore_authority::PublicKey;
use sealstore_boundary::Channel;
use sealstore_format::{ErrorCode, Result, require};
use sealstore_proto::{
    internal::Progress,
    limits::{MAX_SHORT_REQUEST_BYTES, MAX_STEP_BYTES},
    v1::{self, reply, request},
};

/// One client's TLS session with a key service. Its first failure ends it.
pub struct KeySession {
    channel: Channel,
    turn: u64,
    failure: Option<ErrorCode>,
}

impl KeySession {
    /// A session that waits for the client's handshake.
    pub fn new(tls: Arc<ServerConfig>) -> Result<Self> {
        let mut channel = Channel::new(tls)?;
        channel.limit_requests(MAX_SHORT_REQUEST_BYTES);
        Ok(Self { channel, turn: 0, failure: None })
    }

    /// Takes TLS records, has `answer` answer each request in them, and returns the records to send.
    pub fn step(
        &mut self,
        input: Bytes,
        answer: impl Fn(&PublicKey, request::Kind) -> Result<reply::Kind>,
    ) -> Progress {
        if self.failure.is_none()
            && let Err(code) = self.receive(input, answer)
        {
            self.failure = Some(code);
            self.send(reply::Kind::Failure(v1::Failure { code: code.into() })).ok();
        }
        self.turn += 1;
        Progress {
            turn: self.turn,
            output: self.channel.take_output(),
            wants_input: self.failure.is_none(),
            failure: self.failure.map(|code| v1::Failure { code: code.into() }),
            kept_bytes: self.channel.kept_bytes() as u32,
            ..Default::default()
        }
    }

    fn receive(
        &mut self,
        input: Bytes,
        answer: impl Fn(&PublicKey, request::Kind) -> Result<reply::Kind>,
    ) -> Result<()> {
        require(input.len() <= MAX_STEP_BYTES, ErrorCode::BadRequest)?;
        self.channel.receive(input)?;
        while let Some(request) = self.channel.next_request()? {
            let reply = answer(&self.channel.peer_key()?, request)?;
            self.send(reply)?;
        }
        Ok(())
    }

    fn send(&mut self, kind: reply::Kind) -> Result<()> {
        self.channel.send(&v1::Reply { kind: Some(kind), witness: Bytes::new() })
    }
}
