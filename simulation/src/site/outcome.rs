//! How an operation can end, and which endings the faults so far can explain.

use sealstore_proto::v1::ErrorCode;

use crate::world::{
    faults,
    tally::{self, Fault, Work},
    tasks::fail,
    trace::note,
};

pub(crate) type Outcome<T> = Result<T, Stop>;

/// Why an operation did not succeed. Unless it only reads, it may have taken effect all the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stop {
    Refused(ErrorCode),
    /// The daemon has died or is stopping.
    Lost,
    /// The client has gone away.
    Abandoned,
}

/// Faults after which the storage has failed some call of the product's.
const ERRORS: [Fault; 11] = [
    Fault::ReadError,
    Fault::WriteError,
    Fault::AmbiguousWrite,
    Fault::FileSyncError,
    Fault::FolderSyncError,
    Fault::CatalogFailure,
    Fault::RequestError,
    Fault::Outage,
    Fault::AmbiguousRequest,
    Fault::LateRequest,
    Fault::Takeover,
];

/// Whether the storage has failed a call since the last audit, other than for lack of room.
pub(crate) fn has_storage_failed() -> bool {
    faults::has_struck(&ERRORS)
}

/// Whether damage has ever gone beyond redundancy in this run.
pub(crate) fn has_lost_data() -> bool {
    faults::has_ever_struck(Fault::DataLoss)
}

/// Counts an operation, and fails the run if it has ended in a way that nothing explains.
///
/// Crashes and clock jumps explain no error at all, and damage within redundancy only a delay.
pub(crate) fn judge<T>(work: Work, outcome: Outcome<T>) -> Option<T> {
    match outcome {
        Ok(value) => {
            count_completed(work);
            Some(value)
        }
        Err(Stop::Refused(code)) if !is_explained(work, code) => {
            fail!("{work:?} failed with {code:?}, which no fault explains")
        }
        Err(stop) => {
            count_failed(work, format_args!("{stop:?}"));
            None
        }
    }
}

/// For an operation that nothing can excuse, since faults have stopped.
pub(crate) fn require<T>(work: Work, outcome: Outcome<T>) -> T {
    let value = outcome.unwrap_or_else(|stop| fail!("{work:?} failed with no faults: {stop:?}"));
    count_completed(work);
    value
}

pub(crate) fn count_completed(work: Work) {
    note!("DONE {work:?}");
    tally::update(|tally| *tally.completed.entry(work).or_default() += 1);
}

pub(crate) fn count_failed(work: Work, why: std::fmt::Arguments<'_>) {
    note!("FAILED {work:?}: {why}");
    tally::update(|tally| *tally.failed.entry(work).or_default() += 1);
}

fn is_explained(work: Work, code: ErrorCode) -> bool {
    let only_reads = matches!(work, Work::Restore | Work::List | Work::VolumeRead | Work::Check);
    let is_upload = matches!(work, Work::Backup | Work::Rewrite | Work::VolumeCommit);
    // A power cut can bring back the note of a suspicion that an earlier round had dealt with.
    let mut causes = ERRORS.iter().chain(&[Fault::RottenFile, Fault::BadSector, Fault::LostFile]);
    let may_suspect = causes.any(|&fault| faults::has_ever_struck(fault));
    match code {
        ErrorCode::UpkeepRunning => true,
        ErrorCode::DiskFull if faults::has_struck(&[Fault::FullDisk]) && !only_reads => true,
        ErrorCode::StorageFailed if faults::has_halted() && !only_reads => true,
        // Until the daemon has looked into what it suspects, uploads are told to try again. A check
        // makes way for that.
        ErrorCode::TooManySessions => (is_upload || work == Work::Check) && may_suspect,
        ErrorCode::Conflict if is_upload && may_suspect => true,
        ErrorCode::Damaged | ErrorCode::Conflict if has_lost_data() => true,
        ErrorCode::DiskFull
        | ErrorCode::StorageFailed
        | ErrorCode::StaleCatalog
        | ErrorCode::Damaged
        | ErrorCode::LogDamaged
        | ErrorCode::Conflict => has_storage_failed(),
        _ => false,
    }
}
