//! An upload's requests, in order, from their arrival until the reducer takes them.
//!
//! An incremental backup alternates between a few chunks and a copy. A job for each would cost more
//! than its work, so jobs take as many as add up to a full request.

use alloc::{collections::VecDeque, vec::Vec};
use core::mem;

use prost::Message;
use sealstore_proto::{limits::MAX_CHUNKS_BYTES, v1};

use crate::{encrypted::EncryptedChunk, prepare::Prepared, task::Task};

const MAX_BYTES: usize = 5 * MAX_CHUNKS_BYTES;
const JOB_BYTES: usize = MAX_CHUNKS_BYTES / 4 * 3;
/// What any request weighs besides its contents. It keeps the queue short.
const ITEM_BYTES: usize = 8 << 10;

/// Names a request while a job prepares it.
#[derive(Clone, Copy, PartialEq, Eq, Default)]
pub(crate) struct Ticket(u64);

enum Item {
    Received(v1::Chunks),
    Preparing(Ticket),
    Ready(Task),
}

#[derive(Default)]
pub(crate) struct Inbox {
    /// The requests, each with roughly the memory that it takes once it is prepared.
    items: VecDeque<(Item, usize)>,
    last_ticket: Ticket,
    /// The weight of the tasks that a job has, if a copy is among them.
    copying: usize,
}

impl Inbox {
    pub(crate) fn has_room(&self) -> bool {
        total(self.items.iter()) < MAX_BYTES
    }

    /// How much of the queue parking would leave. It waits for chunks, but not for a copy, which
    /// can be endless. The number is rounded, since the host hears of it.
    pub(crate) fn bytes_from_first_copy(&self) -> usize {
        let is_copy = |item: &Item| matches!(item, Item::Ready(Task::Copy(..)));
        let left = self.items.iter().skip_while(|(item, _)| self.copying == 0 && !is_copy(item));
        (self.copying + total(left)).next_multiple_of(MAX_CHUNKS_BYTES)
    }

    pub(crate) fn is_empty_or_at_a_copy(&self) -> bool {
        matches!(self.items.front(), None | Some((Item::Ready(Task::Copy(..)), _)))
    }

    /// The next task, unless its request has yet to be prepared.
    pub(crate) fn next_task(&self) -> Option<&Task> {
        if let (Item::Ready(task), _) = self.items.front()? { Some(task) } else { None }
    }

    pub(crate) fn push_chunks(&mut self, message: v1::Chunks) {
        let unpacked: usize = message.lengths.iter().map(|&length| length as usize).sum();
        let bytes = unpacked.min(MAX_CHUNKS_BYTES).max(message.content.len());
        let locks = message.locks.as_ref().map(Message::encoded_len);
        let each =
            if locks.is_some() { size_of::<EncryptedChunk>() } else { size_of::<Prepared>() };
        let bytes = ITEM_BYTES + bytes + locks.unwrap_or(0) + message.lengths.len() * each;
        self.items.push_back((Item::Received(message), bytes));
    }

    pub(crate) fn push(&mut self, task: Task) {
        self.items.push_back(ready(task));
    }

    /// Takes back what a job has left undone.
    pub(crate) fn put_back(&mut self, tasks: VecDeque<Task>) {
        self.copying = 0;
        tasks.into_iter().rev().for_each(|task| self.items.push_front(ready(task)));
    }

    /// The next task; and unless it is wanted `alone`, those after it that only append.
    pub(crate) fn take_tasks(&mut self, alone: bool) -> VecDeque<Task> {
        let (mut tasks, mut taken) = (VecDeque::new(), 0);
        let may_join = |tasks: &VecDeque<Task>, next: &Task| {
            tasks.back().is_none_or(|last| !alone && last.appends() && next.appends())
        };
        while taken < JOB_BYTES
            && let Some((Item::Ready(task), bytes)) = self
                .items
                .pop_front_if(|(item, _)| matches!(item, Item::Ready(it) if may_join(&tasks, it)))
        {
            tasks.push_back(task);
            taken += bytes;
        }
        self.copying = if tasks.iter().any(|it| matches!(it, Task::Copy(..))) { taken } else { 0 };
        tasks
    }

    /// How often [`Inbox::take_received`] would give something.
    pub(crate) fn jobs_to_prepare(&self) -> usize {
        let received = self.items.iter().filter(|(item, _)| matches!(item, Item::Received(_)));
        let count = |(jobs, taken), (_, bytes): &(_, usize)| match taken < JOB_BYTES {
            true => (jobs, taken + bytes),
            false => (jobs + 1, *bytes),
        };
        received.fold((0, JOB_BYTES), count).0
    }

    pub(crate) fn take_received(&mut self) -> Vec<(Ticket, v1::Chunks)> {
        let (mut messages, mut taken) = (Vec::new(), 0);
        for (item, bytes) in &mut self.items {
            if taken < JOB_BYTES
                && let Item::Received(message) = item
            {
                self.last_ticket.0 += 1;
                messages.push((self.last_ticket, mem::take(message)));
                (*item, taken) = (Item::Preparing(self.last_ticket), taken + *bytes);
            }
        }
        messages
    }

    /// Takes the batches of one job, in the order of their tickets.
    pub(crate) fn prepared(&mut self, batches: Vec<(Ticket, Task)>) {
        let mut batches = batches.into_iter().peekable();
        for (item, _) in &mut self.items {
            let is_own = |(ticket, _): &_| matches!(item, Item::Preparing(own) if own == ticket);
            if let Some((_, batch)) = batches.next_if(is_own) {
                *item = Item::Ready(batch);
            }
        }
    }
}

fn total<'a>(items: impl Iterator<Item = &'a (Item, usize)>) -> usize {
    items.map(|(_, bytes)| bytes).sum()
}

fn ready(task: Task) -> (Item, usize) {
    let bytes = match &task {
        Task::Append(batch) => {
            let content: usize = batch.iter().map(|chunk| chunk.content.len()).sum();
            content.min(MAX_CHUNKS_BYTES) + size_of_val(batch.as_slice())
        }
        Task::AppendEncrypted(batch) => {
            let sent = batch.iter().flat_map(|chunk| &chunk.sent);
            sent.map(|chunk| chunk.content.len()).sum::<usize>() + size_of_val(batch.as_slice())
        }
        Task::AppendPages(pages) => pages.encoded_len(),
        Task::GetPaths(_, offsets) => size_of_val(offsets.as_slice()),
        Task::BeginProofs(warrant) => warrant.encoded_len(),
        Task::Offer(proof) => proof.encoded_len(),
        Task::GetBaseline(name) => name.len(),
        Task::Copy(_, ranges) => ranges.capacity() * size_of::<v1::Range>(),
        Task::Probe { id, .. } => id.len(),
        Task::Verify(commit) => commit.stored.encoded_len(),
        Task::Commit(commit) => commit.encoded_len(),
        Task::CommitVolume(commit) => commit.encoded_len(),
        Task::Replace(request) => request.encoded_len(),
        Task::Zeros(_) | Task::Park => 0,
    };
    (Item::Ready(task), ITEM_BYTES + bytes)
}
