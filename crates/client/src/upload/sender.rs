//! Sends an upload's requests: short ones together, and all within the limit on its rate.

use std::{mem, num::NonZeroU64};

use bytes::Bytes;
use sealstore_common::tunnel::MAX_REQUESTS_IN_TUNNEL;
use sealstore_proto::{
    framing::frame,
    limits::{MAX_CHUNK_BYTES, MAX_CHUNKS_BYTES},
    v1::{self, reply, request},
};

use super::throttle::Throttle;
use crate::{Result, transport::session::Session};

/// Requests that are shorter than this are gathered, up to this many bytes, and sent together.
pub(super) const GATHERED_BYTES: usize = 48 << 10;

pub(super) struct RequestSender {
    pub(super) session: Session,
    throttle: Option<Throttle>,
    /// The most content that one request should have.
    pub(super) message_bytes: usize,
    /// Short requests that wait for more, and their number.
    gathered: (Vec<u8>, usize),
}

impl RequestSender {
    pub(super) fn new(session: Session, limit: Option<NonZeroU64>) -> Self {
        let throttle = limit.map(Throttle::new);
        let message_bytes = throttle.as_ref().map_or(usize::MAX, Throttle::burst_bytes);
        let message_bytes = message_bytes.clamp(MAX_CHUNK_BYTES, MAX_CHUNKS_BYTES);
        Self { session, throttle, message_bytes, gathered: Default::default() }
    }

    /// Makes a request that has an answer, after all that were added.
    pub(super) async fn call(&mut self, request: request::Kind) -> Result<reply::Kind> {
        self.queue_gathered()?;
        self.session.call(request).await
    }

    /// Adds a request that has no answer.
    pub(super) async fn add(&mut self, request: request::Kind) -> Result<()> {
        self.add_framed(&frame(&v1::Request { kind: Some(request) }), Bytes::new()).await
    }

    pub(super) async fn add_framed(&mut self, head: &[u8], content: Bytes) -> Result<()> {
        let (length, (bytes, requests)) = (head.len() + content.len(), &mut self.gathered);
        bytes.extend_from_slice(head);
        *requests += 1;
        if content.len() < GATHERED_BYTES {
            bytes.extend_from_slice(&content);
            if bytes.len() < GATHERED_BYTES && *requests < MAX_REQUESTS_IN_TUNNEL / 2 {
                self.wait_to_send(length).await;
                return Ok(());
            }
            self.queue_gathered()?;
        } else {
            self.queue_gathered()?;
            self.session.queue_plaintext(content)?;
        }
        self.wait_to_send(length).await;
        self.session.flush().await
    }

    pub(super) async fn flush(&mut self) -> Result<()> {
        self.queue_gathered()?;
        self.session.flush().await
    }

    fn queue_gathered(&mut self) -> Result<()> {
        self.session.queue_plaintext(mem::take(&mut self.gathered).0.into())
    }

    async fn wait_to_send(&mut self, bytes: usize) {
        if let Some(throttle) = &mut self.throttle {
            throttle.admit(bytes).await;
        }
    }
}

/// Empties `buffer`, and leaves it with the room that it had. A daemon in this process keeps the
/// memory that it is given, so a buffer that is mostly unused is copied instead.
pub(super) fn take_content(buffer: &mut Vec<u8>) -> Bytes {
    if buffer.len() >= buffer.capacity() / 2 {
        return mem::replace(buffer, Vec::with_capacity(buffer.capacity())).into();
    }
    let content = Bytes::copy_from_slice(buffer);
    buffer.clear();
    content
}
