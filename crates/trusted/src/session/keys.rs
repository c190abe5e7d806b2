//! A session with a key service. Its requests are short work, so each is answered as it comes.

use alloc::sync::Arc;

use bytes::Bytes;
use rustls::ServerConfig;
use sealstore_authority::PublicKey;
use sealstore_proto::{
    internal::{Progress, Step},
    limits::{MAX_SHORT_REQUEST_BYTES, MAX_STEP_BYTES},
    v1::{self, reply, request},
};
use spin::Mutex;

use super::{Session, channel::Channel};
use crate::{ErrorCode, Result, instance::Instance, require};

pub(crate) struct KeySession {
    channel: Channel,
    turn: u64,
    failure: Option<ErrorCode>,
}

impl KeySession {
    pub(crate) fn new(tls: Arc<ServerConfig>) -> Result<Self> {
        let mut channel = Channel::new(tls)?;
        channel.limit_requests(MAX_SHORT_REQUEST_BYTES);
        Ok(Self { channel, turn: 0, failure: None })
    }

    pub(crate) fn step(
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

impl Session for Mutex<KeySession> {
    fn step(&self, instance: &Instance, step: Step) -> Progress {
        let answer =
            |client: &_, request| instance.key_service.answer(instance, client, request, step.now);
        instance.host.wait_for(self).step(step.input.clone(), answer)
    }

    fn end(&self, _: &Instance) {}
}
