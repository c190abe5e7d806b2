//! A session with a key service. Its requests are short work, so each is answered as it comes.

use alloc::vec::Vec;

use bytes::Bytes;
use sealstore_authority::PublicKey;
use sealstore_boundary::{Channel, Transport};
use sealstore_format::Result;
use sealstore_proto::{
    internal::Progress,
    limits::MAX_SHORT_REQUEST_BYTES,
    v1::{self, reply, request},
};

/// One client's TLS session with a key service. Its first failure ends it.
pub struct KeySession(Channel);

impl KeySession {
    /// A session that waits for the client's handshake.
    pub fn new(transport: Transport) -> Self {
        Self(Channel::new(transport, MAX_SHORT_REQUEST_BYTES))
    }

    /// Takes TLS records, has `answer` answer each request in them, and returns the records to send.
    pub fn step(
        &mut self,
        input: Vec<Bytes>,
        answer: impl Fn(&PublicKey, request::Kind) -> Result<reply::Kind>,
    ) -> Progress {
        if !self.0.has_failed()
            && let Err(code) = self.receive(input, answer)
        {
            self.0.fail(code);
        }
        self.0.progress()
    }

    fn receive(
        &mut self,
        input: Vec<Bytes>,
        answer: impl Fn(&PublicKey, request::Kind) -> Result<reply::Kind>,
    ) -> Result<()> {
        self.0.receive(input)?;
        while let Some(request) = self.0.next_request()? {
            let kind = Some(answer(&self.0.peer_key()?, request)?);
            self.0.send(v1::Reply { kind, witness: Bytes::new() })?;
        }
        Ok(())
    }
}
