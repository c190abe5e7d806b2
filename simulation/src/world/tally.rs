//! Counts what a run has reached, so that no kind of fault or work can fall out of it unnoticed.

use std::{cell::RefCell, collections::BTreeMap, fmt, mem};

/// Declares an enum with a list of all its variants.
macro_rules! kinds {
    ($(#[$about:meta])* $name:ident { $($(#[$doc:meta])* $kind:ident,)* }) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum $name { $($(#[$doc])* $kind,)* }

        impl $name {
            /// Every kind.
            pub const ALL: &[Self] = &[$(Self::$kind,)*];
        }
    };
}

kinds! {
    /// What the simulation makes go wrong.
    Fault {
        /// The machine loses power, and with it any of what was not synced.
        PowerCut,
        /// The daemon dies, and the kernel keeps what it had written.
        Kill,
        /// A read, a listing or an opening fails once.
        ReadError,
        /// A change to the disk fails.
        WriteError,
        /// A change to the disk fails, but has taken effect.
        AmbiguousWrite,
        /// The sync of a file fails.
        FileSyncError,
        /// The sync of a folder fails.
        FolderSyncError,
        /// Another program fills the disk.
        FullDisk,
        /// A call to the catalog's database fails.
        CatalogFailure,
        /// Bytes of an object change, within what its redundancy covers.
        RottenFile,
        /// A sector of an object cannot be read until the file is replaced.
        BadSector,
        /// An object that has a spare or a stripe goes missing.
        LostFile,
        /// A file of a cache is changed or goes missing.
        DamagedCache,
        /// The host goes back to an earlier save of upkeep's ledger, or of its root alone.
        StaleLedger,
        /// The host answers a read of that ledger with other bytes, or with none.
        ForgedLedger,
        /// A container is lost or ruined with no regard for redundancy.
        DataLoss,
        /// Any file is lost or ruined together with its spare, in a copy of the store.
        Disaster,
        /// A request to the bucket fails.
        RequestError,
        /// The bucket answers nothing for a while.
        Outage,
        /// A put or a delete fails, but has landed.
        AmbiguousRequest,
        /// A put or a delete fails, and lands later.
        LateRequest,
        /// The writer of a bucket stalls, another takes over, and the first goes on.
        Takeover,
        /// The wall clock is set forward.
        ClockAhead,
        /// The wall clock is set back.
        ClockBack,
        /// A client goes away in the middle of a session.
        Disconnect,
        /// The machine of the replica loses power during a run.
        ReplicaPowerCut,
        /// An operation on the replica's disk fails.
        ReplicaError,
    }
}

kinds! {
    /// What the simulation has the product do.
    Work {
        /// Opening the store.
        Start,
        /// A clean stop.
        Stop,
        /// An upload with its commit.
        Backup,
        /// Reading a snapshot, and comparing it with the model.
        Restore,
        /// Listing snapshots or volumes, and comparing them with the model.
        List,
        /// Forgetting a snapshot.
        Forget,
        /// Asking for a forgotten snapshot back.
        Unforget,
        /// Replacing a snapshot by a copy of it.
        Rewrite,
        /// Changing a snapshot's tags.
        Tag,
        /// Pinning a snapshot, and then failing to forget it.
        Pin,
        /// Creating a volume, or committing its next content.
        VolumeCommit,
        /// Becoming a volume's writer.
        VolumeClaim,
        /// Reading a volume, and comparing it with the model.
        VolumeRead,
        /// Deleting a volume.
        VolumeDelete,
        /// A client's `gc`.
        Collect,
        /// A client's `optimize`.
        Optimize,
        /// One of those two that goes by the ledger of earlier runs.
        UsualPass,
        /// A full pass right after a usual one, which has to agree with it.
        CheckLedger,
        /// A client's `check`.
        Check,
        /// A client's `repair`.
        Repair,
        /// Starting a new key generation.
        RotateKeys,
        /// Signing a new policy.
        SetPolicy,
        /// The daemon's own `gc` or `optimize`.
        ScheduledUpkeep,
        /// The daemon's own repair.
        SelfRepair,
        /// The scrubber verifying an object.
        Scrub,
        /// Bringing the replica up to date.
        Replicate,
        /// Deleting what the replica no longer needs.
        PruneReplica,
        /// Opening the replica, and restoring and checking all of it.
        OpenReplica,
        /// The owner's `repair` after a disaster.
        Salvage,
        /// The check of every promise that follows each round of faults.
        Audit,
    }
}

/// What one run or many have done.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    /// The faults that were injected, and followed by an audit that passed.
    pub faults: BTreeMap<Fault, u64>,
    /// The operations that succeeded.
    pub completed: BTreeMap<Work, u64>,
    /// The operations that failed in a way that a fault or a rival explains.
    pub failed: BTreeMap<Work, u64>,
    /// The chunks that stores held as deltas when their runs ended.
    pub delta_chunks: u64,
    /// The steps of all rounds.
    pub steps: u64,
    /// The steps of the longest round.
    pub longest_round: u64,
}

impl Tally {
    /// The number of faults of all kinds.
    pub fn fault_points(&self) -> u64 {
        self.faults.values().sum()
    }

    /// The names of the kinds of fault that never struck, and of work that never succeeded.
    pub fn unreached(&self) -> Vec<String> {
        let faults = Fault::ALL.iter().filter(|kind| !self.faults.contains_key(kind));
        let work = Work::ALL.iter().filter(|kind| !self.completed.contains_key(kind));
        faults.map(|kind| format!("{kind:?}")).chain(work.map(|kind| format!("{kind:?}"))).collect()
    }

    /// Adds the counts of another run.
    pub fn add(&mut self, other: &Self) {
        fn merge<K: Copy + Ord>(into: &mut BTreeMap<K, u64>, from: &BTreeMap<K, u64>) {
            from.iter().for_each(|(&kind, count)| *into.entry(kind).or_default() += count);
        }
        merge(&mut self.faults, &other.faults);
        merge(&mut self.completed, &other.completed);
        merge(&mut self.failed, &other.failed);
        self.delta_chunks += other.delta_chunks;
        self.steps += other.steps;
        self.longest_round = self.longest_round.max(other.longest_round);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:18}{:>10}", "fault", "injected")?;
        for kind in Fault::ALL {
            writeln!(f, "{:18}{:>10}", format!("{kind:?}"), self.faults.get(kind).unwrap_or(&0))?;
        }
        writeln!(f, "{:18}{:>10}\n", "all", self.fault_points())?;
        writeln!(f, "{:18}{:>10}{:>10}", "operation", "completed", "failed")?;
        for kind in Work::ALL {
            let [completed, failed] =
                [&self.completed, &self.failed].map(|counts| counts.get(kind).unwrap_or(&0));
            writeln!(f, "{:18}{completed:>10}{failed:>10}", format!("{kind:?}"))?;
        }
        let Self { delta_chunks, steps, longest_round, .. } = self;
        write!(f, "\n{steps} steps, at most {longest_round} in a round; {delta_chunks} deltas kept")
    }
}

thread_local! {
    static TALLY: RefCell<Tally> = RefCell::default();
}

pub(crate) fn update<T>(change: impl FnOnce(&mut Tally) -> T) -> T {
    TALLY.with_borrow_mut(change)
}

pub(crate) fn take() -> Tally {
    TALLY.with_borrow_mut(mem::take)
}
