//! The one task that commits a bucket's changes.
//!
//! A commit takes about as long for many changes as for one, so all that arrive during one go into
//! the next. Each commit builds on one version of the journal, and the store refuses it if another
//! gateway has got there first. It is then judged and sent again.

mod batch;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use sealstore_client::{Journal, JournalWriter, SnapshotId, Timeout, Upload};
use tokio::sync::{Mutex, mpsc, oneshot};

pub(crate) use self::batch::Outcomes;
use self::batch::{Batch, Job, Queue};
use crate::{
    ClientError, Error, Result,
    chain::{self, Block},
    changes::{Change, Pending},
    compaction::Compaction,
    content::{Destination, Piece, Stretch},
    follower::Follower,
    format::{MAX_BLOCK_BYTES, Record, Tier},
};

/// The session is ended after so long with nothing to do.
const IDLE: Duration = Duration::from_secs(5);
/// A commit of another gateway defeats a compaction, if it comes just before that ends.
const COMPACTION_ATTEMPTS: usize = 3;

/// Hands jobs to a bucket's writer, which ends with the last of these.
#[derive(Clone)]
pub(crate) struct WriterHandle {
    jobs: mpsc::UnboundedSender<Job>,
    /// Each content that is on its way holds a weak reference to this, so that they can be counted.
    puts_under_way: Arc<()>,
    /// One compaction at a time has this.
    compacting: Arc<Mutex<Arc<Follower>>>,
}

struct Writer {
    follower: Arc<Follower>,
    queue: Queue,
    session: Option<JournalWriter>,
}

/// A commit that was sent and not answered, so it may have landed or may still.
struct Unanswered {
    journal: SnapshotId,
    block: Block,
    outcomes: Outcomes,
    /// Where it had the batch's pieces. A later attempt may have sent them elsewhere.
    placements: Vec<Destination>,
}

/// One attempt at a commit.
struct Attempt<'a> {
    session: JournalWriter,
    base: &'a Journal,
    timeout: &'a mut Timeout,
    has_begun: bool,
}

impl WriterHandle {
    pub(crate) fn start(follower: Arc<Follower>) -> Self {
        let (sender, receiver) = mpsc::unbounded_channel();
        let compacting = Arc::new(Mutex::new(follower.clone()));
        tokio::spawn(Writer { follower, queue: Queue::new(receiver), session: None }.run());
        Self { jobs: sender, puts_under_way: Arc::default(), compacting }
    }

    /// A token for a content to hold until it is put or dropped.
    pub(crate) fn begin_put(&self) -> Weak<()> {
        Arc::downgrade(&self.puts_under_way)
    }

    pub(crate) fn has_puts_under_way(&self) -> bool {
        Arc::weak_count(&self.puts_under_way) > 0
    }

    pub(crate) fn send(&self, piece: Piece) -> Result<()> {
        self.jobs.send(Job::Piece(piece)).map_err(|_| Error::Closed)
    }

    /// Makes the changes that may be made, in one commit.
    pub(crate) async fn change(&self, changes: Vec<Change>) -> Result<Outcomes> {
        // The rest of a batch and the blocks that it is merged with have to fit too.
        if changes.iter().map(Change::record_bytes).sum::<usize>() as u64 > MAX_BLOCK_BYTES / 2 {
            return Err(Error::InvalidInput("the record of that change would be too long"));
        }
        self.ask(|answer| Job::Changes(changes, answer)).await
    }

    pub(crate) async fn compact(&self) -> Result<()> {
        let (follower, mut attempts_left) = (self.compacting.lock().await, COMPACTION_ATTEMPTS);
        loop {
            let attempt = async {
                let prepared = Box::new(Compaction::prepare(&follower).await?.into());
                self.ask(|answer| Job::Compact(prepared, answer)).await
            };
            attempts_left -= 1;
            match Box::pin(attempt).await {
                Err(Error::Client(ClientError::Conflict | ClientError::OutOfRange))
                    if attempts_left > 0 => {}
                done => return done,
            }
        }
    }

    async fn ask<T>(&self, job: impl FnOnce(oneshot::Sender<Result<T>>) -> Job) -> Result<T> {
        let (answer, answered) = oneshot::channel();
        self.jobs.send(job(answer)).map_err(|_| Error::Closed)?;
        answered.await.map_err(|_| Error::Closed)?
    }
}

impl Writer {
    async fn run(mut self) {
        loop {
            let job = match tokio::time::timeout(IDLE, self.queue.next()).await {
                Ok(job) => job,
                Err(_) => {
                    self.session = None;
                    self.queue.next().await
                }
            };
            match job {
                Some(Job::Compact(compaction, answer)) => {
                    _ = answer.send(compaction.into_inner().finish().await)
                }
                Some(job) => self.write(job).await,
                None => return,
            }
        }
    }

    async fn write(&mut self, first: Job) {
        let mut batch = Batch::default();
        batch.push(first);
        loop {
            let error = match self.commit(&mut batch).await {
                Ok(outcomes) => return batch.finish(outcomes),
                Err(error) => error,
            };
            // A tenant at its quota has to be able to delete, which may use some slack.
            let spares_removals =
                matches!(error, Error::Client(ClientError::OverQuota)) && !batch.is_frugal;
            let jobs = std::mem::take(&mut batch).jobs;
            (batch.is_closed, batch.is_frugal) = (true, true);
            for job in jobs {
                if spares_removals && job.only_removes() {
                    batch.push(job)
                } else {
                    job.fail(error.clone())
                }
            }
            if matches!(error, Error::Client(ClientError::Unreachable(_))) {
                // Those in the queue would each wait just as long again.
                std::iter::from_fn(|| self.queue.waiting()).for_each(|job| job.fail(error.clone()));
            }
            if batch.jobs.is_empty() {
                return;
            }
        }
    }

    async fn commit(&mut self, batch: &mut Batch) -> Result<Outcomes> {
        let (mut timeout, mut unanswered) = (self.follower.store.timeout(), Vec::new());
        let mut known = self.follower.latest();
        loop {
            let is_fresh = known.is_none();
            let base = match known.take() {
                Some(view) => view.journal,
                None => self.follower.refresh().await?.journal,
            };
            if let Some(outcomes) = self.landed(&mut unanswered, &base, batch).await? {
                return Ok(outcomes);
            }
            let error = match self.attempt(batch, &base, &mut timeout, &mut unanswered).await {
                Err(Error::Client(error)) => error,
                done => return done,
            };
            let error = match error {
                ClientError::VolumeNotFound => ClientError::Conflict,
                // The session's idea of a journal that it copies from may be as old as the session.
                ClientError::SnapshotNotFound | ClientError::OutOfRange if !is_fresh => {
                    ClientError::Conflict
                }
                other => other,
            };
            timeout.back_off(error).await?;
        }
    }

    /// Looks whether a commit that was not answered has landed after all. Making its changes a
    /// second time could fail their conditions, or undo another gateway's.
    async fn landed(
        &mut self,
        unanswered: &mut Vec<Unanswered>,
        now: &Journal,
        batch: &Batch,
    ) -> Result<Option<Outcomes>> {
        for place in 0..unanswered.len() {
            let Unanswered { journal, block, .. } = &unanswered[place];
            if *journal == now.id && now.size < block.link.end {
                continue;
            }
            let range = block.link.start()..block.link.end;
            match chain::read(&self.follower.store, *journal, range).await {
                Ok(found) if found == block.encode() => {
                    let Unanswered { outcomes, placements, .. } = unanswered.swap_remove(place);
                    batch
                        .pieces()
                        .zip(placements)
                        .for_each(|(it, then)| *it.placement.lock() = then);
                    return Ok(Some(outcomes));
                }
                Ok(_) | Err(Error::Client(ClientError::OutOfRange)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    async fn attempt(
        &mut self,
        batch: &mut Batch,
        base: &Journal,
        timeout: &mut Timeout,
        unanswered: &mut Vec<Unanswered>,
    ) -> Result<Outcomes> {
        let session = match self.session.take().and_then(|mut it| it.is_usable().then_some(it)) {
            Some(session) => session,
            None => timeout.step(JournalWriter::open(&self.follower.store.client)).await?,
        };
        let mut attempt = Attempt { session, base, timeout, has_begun: false };
        let (mut records, mut sent) = (Vec::new(), 0);
        while sent < batch.jobs.len() {
            attempt.send(&batch.jobs[sent], &mut records).await?;
            sent += 1;
            if sent == batch.jobs.len() {
                batch.grow(&mut self.queue).await;
            }
        }

        let mut held = self.follower.hold().await;
        let is_base = |it: &Journal| (it.id, it.size) == (base.id, base.size);
        let Some(position) = held.as_ref().filter(|it| is_base(&it.view.journal)) else {
            return Err(ClientError::Conflict.into());
        };
        let mut pending = Pending::new(position.view.index.lookup()?);
        let judge = |(change, record): (&Change, Result<Record>)| {
            Ok((pending.add(change, record?)?, base.id))
        };
        let outcomes: Outcomes = batch.changes().zip(records).map(judge).collect();
        let body = pending.into_body();
        if attempt.has_begun || !body.is_empty() {
            let offset = attempt.begin().await?.appended();
            let tier = if batch.is_frugal { Tier::Final } else { Tier::Single };
            let block = position.chain.next_block(body, offset, tier);
            attempt.timeout.step(block.append_to(attempt.session.upload())).await?;
            let placements = batch.pieces().map(|it| it.placement.lock().clone()).collect();
            let what = batch.appended(&outcomes);
            match attempt.timeout.step(attempt.session.append(base, what)).await {
                Ok(journal) => self.follower.advance(&mut held, journal, block).await?,
                Err(error) => {
                    // A conflict is an answer, and says that this commit has not landed.
                    if !matches!(error, ClientError::Conflict) {
                        unanswered.push(Unanswered {
                            journal: base.id,
                            block,
                            outcomes,
                            placements,
                        });
                    }
                    return Err(error.into());
                }
            }
        }
        self.session = Some(attempt.session);
        Ok(outcomes)
    }
}

impl Attempt<'_> {
    /// The upload, once it has what the journal holds. A batch that changes nothing never needs it.
    async fn begin(&mut self) -> Result<&mut Upload> {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.timeout.step(self.session.extend(self.base)).await?;
        }
        Ok(self.session.upload())
    }

    /// Sends a job's content, and adds the records that its changes ask for.
    async fn send(&mut self, job: &Job, records: &mut Vec<Result<Record>>) -> Result<()> {
        match job {
            Job::Piece(piece) if !piece.is_abandoned() => {
                let start = self.begin().await?.appended();
                let upload = self.session.upload();
                self.timeout.step(upload.chunks(piece.bytes.clone(), &piece.lengths)).await?;
                *piece.placement.lock() = Some(Ok((self.base.id, start..upload.appended())));
            }
            // A change that has waited so long that its caller gave up must not undo a later one.
            Job::Changes(changes, answer) if answer.is_closed() => {
                records.extend(changes.iter().map(|_| Err(Error::Closed)));
            }
            Job::Changes(changes, _) => {
                for change in changes {
                    records.push(self.place(change).await?);
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The change's record with the extents of its content. The inner error fails only this change.
    async fn place(&mut self, change: &Change) -> Result<Result<Record>> {
        let mut record = change.record.clone();
        for stretch in &change.content.stretches {
            let (journal, mut range) = match stretch {
                // The store lets a damaged journal build on itself, and would not notice lost bytes.
                Stretch::Shared(..) if self.base.damaged => {
                    return Ok(Err(ClientError::Damaged.into()));
                }
                Stretch::Shared(journal, range) => (*journal, range.clone()),
                Stretch::Sent(placement) => match placement.lock().clone() {
                    Some(Ok(place)) => place,
                    Some(Err(error)) => return Ok(Err(error)),
                    None => {
                        return Ok(Err(Error::InvalidInput("that content is another bucket's")));
                    }
                },
            };
            // Each object has extents of its own, so that a journal's length is what its objects
            // count against the quota. What was sent before a compaction lies in the old journal.
            let is_anothers = matches!(stretch, Stretch::Shared(..)) && !change.revives;
            if journal != self.base.id || is_anothers {
                let start = self.begin().await?.appended();
                self.timeout.step(self.session.upload().copy(journal, range)).await?;
                range = start..self.session.upload().appended();
            }
            record.entry.get_or_insert_default().push_range(range);
        }
        Ok(Ok(record))
    }
}
