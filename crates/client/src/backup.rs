//! A backup from any reader.

use std::{future::IntoFuture, sync::Arc};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::{
    Description, Error, Progress, Result, Snapshot, Upload, connection::Connection,
    options::ProgressCallback,
};

const READ_BYTES: usize = 1 << 20;

/// A backup of one stream, which runs when awaited; see [`Client::backup`](crate::Client::backup).
#[must_use = "a backup does nothing until it is awaited"]
pub struct StreamBackup<'a, R> {
    connection: Arc<Connection>,
    description: Description,
    reader: R,
    on_progress: ProgressCallback<'a>,
}

impl<'a, R: AsyncRead + Unpin + Send + 'a> StreamBackup<'a, R> {
    pub(crate) fn new(connection: Arc<Connection>, description: Description, reader: R) -> Self {
        Self { connection, description, reader, on_progress: Box::new(drop) }
    }

    /// Calls `callback` after each read.
    pub fn on_progress(mut self, callback: impl FnMut(Progress) + Send + 'a) -> Self {
        self.on_progress = Box::new(callback);
        self
    }

    async fn run(mut self) -> Result<Snapshot> {
        self.description.check()?;
        let mut upload = Upload::start(&self.connection).await?;
        let chunker = upload.chunker().clone();
        let mut buffer = Vec::with_capacity(READ_BYTES);
        let mut bytes = 0;
        loop {
            let read = tokio::select! {
                read = self.reader.read_buf(&mut buffer) => read.map_err(|error| Error::Read(Arc::new(error)))?,
                error = upload.failed() => return Err(error),
            };
            let at_end = read == 0;
            bytes += read as u64;
            (self.on_progress)(Progress { bytes, total: at_end.then_some(bytes) });
            if buffer.len() < READ_BYTES / 2 && !at_end {
                continue;
            }
            let mut start = 0;
            for length in chunker.cuts(&buffer, at_end).collect::<Vec<_>>() {
                upload.chunk(&buffer[start..start + length]).await?;
                start += length;
            }
            buffer.drain(..start);
            if at_end {
                return upload.commit(self.description).await;
            }
        }
    }
}

impl<'a, R: AsyncRead + Unpin + Send + 'a> IntoFuture for StreamBackup<'a, R> {
    type Output = Result<Snapshot>;
    type IntoFuture = BoxFuture<'a, Result<Snapshot>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}
