//! Makes what is backed up: new chunks, chunks that others have sent, and slightly changed ones.

use std::rc::Rc;

use bytes::Bytes;
use rand::RngCore;
use sealstore_proto::{
    limits::{MAX_CHUNKS_BYTES, MAX_CHUNKS_COUNT},
    v1::{self, request},
};

use crate::{plan::Scale, world::dice};

/// The chunks of a snapshot, or of one version of a volume.
pub(crate) type Content = Rc<[Bytes]>;

/// What the next content is made from.
pub(crate) struct Base {
    pub(crate) content: Content,
    /// The snapshot or volume that has it, if the upload may copy from there.
    pub(crate) source: Option<Bytes>,
}

/// A content, and the requests that upload it.
#[derive(Default)]
pub(crate) struct Upload {
    pub(crate) chunks: Vec<Bytes>,
    pub(crate) requests: Vec<request::Kind>,
}

/// All tenants draw on one history, so they share chunks, also some that `gc` is about to drop.
pub(crate) struct Generator {
    scale: Scale,
    history: Vec<Bytes>,
}

impl Generator {
    pub(crate) fn new(scale: Scale) -> Self {
        Self { scale, history: Vec::new() }
    }

    /// Edits `base`, or without one makes something new. The result is never empty.
    pub(crate) fn next(&mut self, base: Option<Base>) -> Upload {
        let (mut upload, most) = (Upload::default(), self.scale.most_chunks);
        let Base { content, source } = base.unwrap_or(Base { content: Rc::new([]), source: None });
        let (mut rest, mut offset) = (&content[..], 0);
        while !rest.is_empty() && upload.chunks.len() < most {
            let run;
            (run, rest) = rest.split_at(dice::range(1..=rest.len().min(most / 3)));
            let length = run.iter().map(|chunk| chunk.len() as u64).sum();
            match (dice::range(0..10), &source) {
                (0..=4, Some(source)) => upload.copy(source, v1::Range { offset, length }, run),
                (0..=5, _) => upload.send(run.to_vec()),
                (6..=7, _) => upload.send(run.iter().map(|chunk| self.similar(chunk)).collect()),
                (8, _) => self.add_run(&mut upload),
                _ => {}
            }
            offset += length;
        }
        let wanted = dice::range(1..=most);
        while upload.chunks.len() < wanted {
            self.add_run(&mut upload);
        }
        upload
    }

    fn add_run(&mut self, upload: &mut Upload) {
        let count = dice::range(1..=self.scale.most_chunks / 3);
        let start = dice::range(0..=self.history.len());
        let known: Vec<_> = self.history.iter().skip(start).take(count).cloned().collect();
        match dice::range(0..10) {
            0..=3 => upload.send(known),
            4..=5 => upload.send(known.iter().map(|chunk| self.similar(chunk)).collect()),
            6 => upload.zeros(dice::range(self.scale.chunk_bytes.clone())),
            _ => upload.send((0..count).map(|_| self.fresh()).collect()),
        }
    }

    fn fresh(&mut self) -> Bytes {
        let mut chunk = vec![0; dice::range(self.scale.chunk_bytes.clone())];
        dice::fork().fill_bytes(&mut chunk);
        let mask = dice::one_of([0x0f, 0xff]);
        chunk.iter_mut().for_each(|byte| *byte &= mask);
        self.remember(chunk)
    }

    fn similar(&mut self, base: &Bytes) -> Bytes {
        let mut chunk = base.to_vec();
        chunk[dice::range(0..base.len())] ^= dice::range(1..=u8::MAX);
        self.remember(chunk)
    }

    fn remember(&mut self, chunk: Vec<u8>) -> Bytes {
        if self.history.len() >= 16 * self.scale.most_chunks {
            self.history.drain(..self.scale.most_chunks);
        }
        let chunk = Bytes::from(chunk);
        self.history.push(chunk.clone());
        chunk
    }
}

impl Upload {
    fn send(&mut self, chunks: Vec<Bytes>) {
        let longest = chunks.iter().map(Bytes::len).max().unwrap_or(1);
        for batch in chunks.chunks((MAX_CHUNKS_BYTES / longest).min(MAX_CHUNKS_COUNT)) {
            let lengths = batch.iter().map(|chunk| chunk.len() as u32).collect();
            let message =
                v1::Chunks { content: batch.concat().into(), lengths, ..Default::default() };
            self.requests.push(request::Kind::Chunks(message));
        }
        self.chunks.extend(chunks);
    }

    fn copy(&mut self, source: &Bytes, range: v1::Range, chunks: &[Bytes]) {
        let copy = v1::Copy { snapshot: source.clone(), ranges: vec![range], ..Default::default() };
        self.requests.push(request::Kind::Copy(copy));
        self.chunks.extend_from_slice(chunks);
    }

    fn zeros(&mut self, length: usize) {
        self.requests.push(request::Kind::Zeros(length as u64));
        self.chunks.push(vec![0; length].into());
    }
}

/// Whether `bytes` are the start of `content`, or with `is_whole` all of it.
pub(crate) fn matches(content: &Content, mut bytes: &[u8], is_whole: bool) -> bool {
    for chunk in content.iter() {
        match bytes.strip_prefix(&chunk[..]) {
            Some(rest) => bytes = rest,
            None => return !is_whole && chunk.starts_with(bytes),
        }
    }
    bytes.is_empty()
}
