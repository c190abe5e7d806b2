//! Gathers chunks that the daemon will encrypt.

use std::mem;

use sealstore_common::framing::chunks_head;
use sealstore_proto::limits::MAX_CHUNKS_COUNT;

use super::sender::RequestSender;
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

    pub(super) async fn send(&mut self, sender: &mut RequestSender) -> Result<()> {
        if self.lengths.is_empty() {
            return Ok(());
        }
        let mut plain = mem::take(&mut self.content);
        let packed = self.compress.then(|| lz4_flex::block::compress(&plain));
        let packed = packed.filter(|packed| packed.len() < plain.len());
        let content = packed.as_ref().unwrap_or(&plain);
        let head = chunks_head(mem::take(&mut self.lengths), packed.is_some(), content.len());
        self.last_chunk_at = 0;
        let sent = sender.add_framed(&head, content).await;
        plain.clear();
        self.content = plain;
        sent
    }
}
