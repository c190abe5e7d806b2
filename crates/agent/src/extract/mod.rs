//! Chooses entries of a snapshot, and feeds them and their content to a thread that restores or
//! exports them.

mod digest;
mod exclusion;
mod filter;
mod options;
mod pasted;
mod queue;
mod rounds;
mod selection;
mod unmatched;

use crate::{Error, Result, worker};
pub(crate) use digest::ContentCheck;
pub(crate) use filter::Filter;
pub use options::{Extract, Overwrite, RestoreOptions};
pub(crate) use pasted::resolve;
pub(crate) use queue::{Item, ItemReceiver, ItemSender, Queued};
pub(crate) use rounds::Rounds;
pub(crate) use unmatched::Unmatched;

pub(crate) const ORPHAN: &str = "it lies under something that is not a directory";
pub(crate) const PLACEHOLDER: &str = "this directory's mode, owner and time are lost";

/// Runs `consume` on a thread, and gives it what `feed` sends.
///
/// `feed` owns the sender, so the queue closes when it returns and the thread cannot wait forever.
pub(crate) async fn run<I: Queued, T: Send + 'static, F: Future<Output = Result<()>>>(
    feed: impl FnOnce(ItemSender<I>) -> F,
    consume: impl FnOnce(ItemReceiver<I>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (sender, items) = queue::channel();
    let consumed = worker::spawn(|| consume(items));
    let fed = feed(sender).await;
    // When one side fails, the other only sees a closed queue. Return the error of the side that
    // failed first.
    match (fed, consumed.await) {
        (Ok(()) | Err(Error::WorkerLost), consumed) => consumed,
        (Err(error), _) => Err(error),
    }
}
