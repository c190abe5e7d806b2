//! Gathers chunks that the daemon will encrypt.

use std::mem;

use bytes::Bytes;
use sealstore_common::framing::chunks_head;
use sealstore_proto::limits::MAX_CHUNKS_COUNT;

use super::sender::{GATHERED_BYTES, RequestSender, take_content};
use crate::Result;

#[derive(Default)]
pub(super) struct PlainChunks {
    compress: bool,
    content: Vec<u8>,
    last_chunk_at: usize,
    lengths: Vec<u32>,
}

impl PlainChunks {
    pub(super) fn new(compress: bool) -> Self {
        Self { compress, ..Self::default() }
    }

    pub(super) async fn add(&mut self, chunk: &[u8], sender: &mut RequestSender) -> Result<()> {
        let is_repeat = |plain: &Self| plain.content[plain.last_chunk_at..] == *chunk;
        if self.lengths.len() == MAX_CHUNKS_COUNT
            || (self.content.len() + chunk.len() > sender.message_bytes && !is_repeat(self))
        {
            self.send(sender).await?;
        }
        if is_repeat(self) {
            self.lengths.push(0);
        } else {
            self.last_chunk_at = self.content.len();
            self.content.reserve_exact(sender.message_bytes - self.content.len());
            self.content.extend_from_slice(chunk);
            self.lengths.push(chunk.len() as u32);
        }
        Ok(())
    }

    /// Adds the chunks that lie one after another in `content`, which `lengths` must add up to.
    pub(super) async fn add_all(
        &mut self,
        content: Bytes,
        lengths: &[usize],
        sender: &mut RequestSender,
    ) -> Result<()> {
        // An enclave's host would learn from the lengths of such requests where the caller's calls end.
        let is_a_request = sender.session.is_plain()
            && (GATHERED_BYTES..=sender.message_bytes).contains(&content.len())
            && lengths.len() <= MAX_CHUNKS_COUNT;
        let chunks = split(&content, lengths);
        if is_a_request && chunks.clone().zip(chunks.clone().skip(1)).all(|(a, b)| a != b) {
            self.send(sender).await?;
            let lengths = lengths.iter().map(|&length| length as u32).collect();
            return self.send_request(content.clone(), lengths, sender).await;
        }
        for chunk in chunks {
            self.add(chunk, sender).await?;
        }
        Ok(())
    }

    pub(super) async fn send(&mut self, sender: &mut RequestSender) -> Result<()> {
        if self.lengths.is_empty() {
            return Ok(());
        }
        let content = take_content(&mut self.content);
        self.last_chunk_at = 0;
        let lengths = mem::take(&mut self.lengths);
        self.send_request(content, lengths, sender).await
    }

    async fn send_request(
        &self,
        plain: Bytes,
        lengths: Vec<u32>,
        sender: &mut RequestSender,
    ) -> Result<()> {
        let packed = self.compress.then(|| lz4_flex::block::compress(&plain));
        let packed = packed.filter(|packed| packed.len() < plain.len());
        let (is_packed, content) = (packed.is_some(), packed.map_or(plain, Bytes::from));
        sender.add_framed(&chunks_head(lengths, is_packed, content.len()), content).await
    }
}

/// The chunks in `content`, which `lengths` must add up to.
pub(super) fn split<'a>(
    content: &'a [u8],
    lengths: &'a [usize],
) -> impl Iterator<Item = &'a [u8]> + Clone {
    lengths.iter().scan(content, |rest, &length| rest.split_off(..length))
}
