//! A process of the product, which can die or be held up in the middle of anything.

use std::{
    fmt, io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    disk::{Operation, SimulatedDisk, Verdict, media_error},
    world::{dice, faults, tally::Fault, tasks},
};

/// How often a change to the disk is slow, so that other processes see the state before it.
const SLOW_OPERATION_CHANCE: f64 = 0.02;

/// The tasks of a process that has ended run on until they return, but reach nothing.
#[derive(Default)]
pub(crate) struct Process {
    /// The disk of its machine.
    pub(crate) disk: SimulatedDisk,
    /// Faults strike the store's daemon, and not one that is started to look at the replica.
    pub(crate) is_target: bool,
    has_ended: AtomicBool,
    is_held: AtomicBool,
    needs_restart: AtomicBool,
    is_presumed_dead: AtomicBool,
    has_opened: AtomicBool,
    /// A sync has failed as it took over from the last writer, which calls for a new mount.
    needs_remount: AtomicBool,
}

impl Process {
    pub(crate) fn start(disk: SimulatedDisk, is_target: bool) -> Arc<Self> {
        Arc::new(Self { disk, is_target, ..Default::default() })
    }

    pub(crate) fn is_alive(&self) -> bool {
        !self.has_ended.load(Relaxed)
    }

    pub(crate) fn end(&self) {
        self.has_ended.store(true, Relaxed);
        if self.needs_remount.swap(false, Relaxed) {
            self.disk.cut_power();
        }
    }

    pub(crate) fn cut_power(&self) {
        self.end();
        self.disk.cut_power();
    }

    /// Whether it has met something after which it is meant to refuse writes.
    pub(crate) fn needs_restart(&self) -> bool {
        self.needs_restart.load(Relaxed)
    }

    pub(crate) fn note_need_of_restart(&self) {
        self.needs_restart.store(true, Relaxed);
    }

    pub(crate) fn note_opened(&self) {
        self.has_opened.store(true, Relaxed);
    }

    /// Whether another machine is to take its bucket over.
    pub(crate) fn is_presumed_dead(&self) -> bool {
        self.is_presumed_dead.load(Relaxed)
    }

    pub(crate) fn set_presumed_dead(&self, is_presumed_dead: bool) {
        self.is_presumed_dead.store(is_presumed_dead, Relaxed);
    }

    /// Lets time pass in which only other processes get on.
    ///
    /// The host's own locks would block the one thread, so a task that may hold any of them must not
    /// make way for another of its process.
    pub(crate) fn hold(&self, span: Duration) {
        self.is_held.store(true, Relaxed);
        tasks::sleep(span);
        self.is_held.store(false, Relaxed);
    }

    /// Every task calls this just before it enters the process's store.
    pub(crate) fn wait_for_turn(self: &Arc<Self>) {
        if self.is_held.load(Relaxed) {
            let process = self.clone();
            tasks::wait_until(move || !process.is_held.load(Relaxed));
        }
    }

    /// Whether this kind of fault strikes it now. If so, the caller must bring that about.
    pub(crate) fn suffers(&self, fault: Fault, target: impl fmt::Display) -> bool {
        self.is_target && self.is_alive() && faults::strikes(fault, target)
    }

    /// May kill it or cut its power. Returns whether it is still alive.
    pub(crate) fn survives(&self, moment: impl fmt::Display) -> bool {
        if self.suffers(Fault::PowerCut, &moment) {
            self.cut_power();
        } else if self.suffers(Fault::Kill, &moment) {
            self.end();
        }
        self.is_alive()
    }

    /// Decides what becomes of one of its operations on the disk.
    pub(crate) fn judge(&self, operation: Operation, path: &Path) -> Verdict {
        if !operation.changes_nothing() && self.is_alive() {
            if dice::chance(SLOW_OPERATION_CHANCE) {
                self.hold(Duration::from_millis(dice::range(1..50)));
            }
            self.survives(format_args!("before {operation:?} {}", path.display()));
        }
        let suffers = |fault| self.suffers(fault, format_args!("{operation:?} {}", path.display()));
        match operation {
            _ if !self.is_alive() => Verdict::Vanish,
            Operation::Look | Operation::Read { .. } if suffers(Fault::ReadError) => {
                // An opening that cannot find the folders to sync treats that as a failed sync.
                if operation == Operation::Look && !self.has_opened.load(Relaxed) {
                    self.note_need_of_restart();
                }
                Verdict::Fail(passing_error())
            }
            Operation::SyncFile if suffers(Fault::FileSyncError) => failed_sync(),
            Operation::SyncFolder if suffers(Fault::FolderSyncError) => {
                self.note_need_of_restart();
                self.needs_remount.fetch_or(!self.has_opened.load(Relaxed), Relaxed);
                failed_sync()
            }
            Operation::Create | Operation::Write { .. } | Operation::Rename | Operation::Remove => {
                if suffers(Fault::WriteError) {
                    Verdict::Fail(write_error())
                } else if suffers(Fault::AmbiguousWrite) {
                    Verdict::FailAfterEffect(write_error())
                } else {
                    Verdict::Succeed
                }
            }
            _ => Verdict::Succeed,
        }
    }
}

/// The product takes the first for a bad sector, and the second for a passing trouble.
fn passing_error() -> io::Error {
    if dice::chance(0.5) { media_error() } else { io::ErrorKind::OutOfMemory.into() }
}

fn write_error() -> io::Error {
    if dice::chance(0.3) { io::ErrorKind::StorageFull.into() } else { passing_error() }
}

fn failed_sync() -> Verdict {
    dice::one_of([Verdict::Fail, Verdict::Fail, Verdict::FailAfterEffect])(write_error())
}
