//! Reads what the store has of a volume. Reads that wait together are asked for together.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use tokio::{
    sync::{Mutex, mpsc, oneshot},
    task::JoinSet,
};

use super::{Volume, patience::Patience};
use crate::{Client, Download, Error, Piece, Result, Selector};

/// Each has a session, so that one reads the disk while another's answer is on its way.
const READERS: usize = 3;
const BATCH_READS: usize = 32;
const BATCH_BYTES: u64 = 2 << 20;

struct Read {
    range: Range<u64>,
    min_version: u64,
    answer: oneshot::Sender<Result<Vec<u8>>>,
}

pub(super) struct Readers(mpsc::UnboundedSender<Read>);

struct Reader {
    client: Client,
    selector: Selector,
    download: Option<Download>,
}

impl Readers {
    pub(super) fn start(
        client: &Client,
        volume: &Volume,
        patience: Duration,
        tasks: &mut JoinSet<()>,
    ) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let (queue, mut selector) = (Arc::new(Mutex::new(receiver)), Selector::from(volume.id));
        selector.0.writer = volume.writer.clone();
        for _ in 0..READERS {
            let reader =
                Reader { client: client.clone(), selector: selector.clone(), download: None };
            tasks.spawn(reader.run(queue.clone(), patience));
        }
        Self(sender)
    }

    pub(super) async fn read(&self, range: Range<u64>, min_version: u64) -> Result<Vec<u8>> {
        let (answer, answered) = oneshot::channel();
        self.0.send(Read { range, min_version, answer }).ok();
        answered.await.unwrap_or_else(|_| Err(Error::invalid("the disk's runtime has stopped")))
    }
}

impl Reader {
    async fn run(mut self, queue: Arc<Mutex<mpsc::UnboundedReceiver<Read>>>, limit: Duration) {
        loop {
            let Some(mut batch) = next_batch(&mut *queue.lock().await).await else { return };
            let mut patience = Patience::new(limit);
            while let Err(error) = self.attempt(&mut batch, &mut patience).await {
                if let Err(error) = patience.bear(error).await {
                    // Those behind have waited as long.
                    if let Ok(mut queue) = queue.try_lock() {
                        batch.extend(std::iter::from_fn(|| queue.try_recv().ok()));
                    }
                    batch.into_iter().for_each(|read| _ = read.answer.send(Err(error.clone())));
                    break;
                }
            }
        }
    }

    /// Takes the reads that it has answered off `batch`.
    async fn attempt(&mut self, batch: &mut VecDeque<Read>, patience: &mut Patience) -> Result<()> {
        let mut download = match self.download.take() {
            Some(download) => download,
            None => patience.step(self.client.download(self.selector.clone())).await?,
        };
        download.min_version = batch.iter().map(|read| read.min_version).max().unwrap_or(0);
        download.request(batch.iter().map(|read| read.range.clone()));
        let mut piece = Piece::Lost(0);
        while let Some(Read { range, .. }) = batch.front() {
            let mut left = (range.end - range.start) as usize;
            let mut bytes = Some(Vec::with_capacity(left));
            while left > 0 {
                match &mut piece {
                    Piece::Content(content) if !content.is_empty() => {
                        let own = content.split_to(left.min(content.len()));
                        bytes.iter_mut().for_each(|bytes| bytes.extend_from_slice(&own));
                        left -= own.len();
                    }
                    Piece::Lost(length) if *length > 0 => {
                        let own = (*length).min(left as u64);
                        (bytes, left, *length) = (None, left - own as usize, *length - own);
                    }
                    _ => {
                        let next = patience.step(download.next_piece()).await?;
                        piece = next.ok_or_else(Error::unexpected_reply)?;
                    }
                }
            }
            if let Some(read) = batch.pop_front() {
                read.answer.send(bytes.ok_or(Error::Damaged)).ok();
            }
        }
        self.download = Some(download);
        Ok(())
    }
}

async fn next_batch(queue: &mut mpsc::UnboundedReceiver<Read>) -> Option<VecDeque<Read>> {
    let mut batch = VecDeque::from([queue.recv().await?]);
    while batch.len() < BATCH_READS
        && batch.iter().map(|read| read.range.end - read.range.start).sum::<u64>() < BATCH_BYTES
        && let Ok(read) = queue.try_recv()
    {
        batch.push_back(read);
    }
    Some(batch)
}
