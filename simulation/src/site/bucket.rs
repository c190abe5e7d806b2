//! A bucket whose requests can fail, land although they failed, or land late.

use std::{fmt, io, path::Path, sync::Arc, time::Duration};

use parking_lot::Mutex;
use sealstore_containers::{
    Error, ObjectId, ObjectKind, ObjectName, Storage, environment::disk::Disk,
    storage::LocalStorage,
};

use super::process::Process;
use crate::{
    disk::{Mount, SimulatedDisk, Verdict},
    world::{clock, dice, tally::Fault, tasks},
};

/// The server. It keeps its objects as a folder would, so that the same damage can be done to both.
pub(crate) struct Bucket {
    pub(crate) disk: SimulatedDisk,
    objects: LocalStorage,
    outage_ends: Mutex<Duration>,
    /// The objects that requests are still on their way to.
    late: Mutex<Vec<ObjectName>>,
}

impl Bucket {
    pub(crate) fn new(folder: &Path) -> io::Result<Arc<Self>> {
        let disk = SimulatedDisk::default();
        let access = disk.access("bucket", |_, _| Verdict::Succeed);
        let mount = Arc::new(Mount { access, reports_inodes: false });
        mount.create_folder(folder)?;
        let (outage_ends, late) = Default::default();
        let objects = LocalStorage::new(folder).on(mount);
        Ok(Arc::new(Self { disk, objects, outage_ends, late }))
    }

    /// Whether a request for the log entry in this file has yet to land.
    pub(crate) fn awaits_entry(&self, file: &Path) -> bool {
        let number =
            file.file_name().and_then(|name| u128::from_str_radix(name.to_str()?, 16).ok());
        let entry = number.map(|it| ObjectName { kind: ObjectKind::LogEntry, id: ObjectId(it) });
        entry.is_some_and(|entry| self.late.lock().contains(&entry))
    }

    fn note_arrival(&self, name: ObjectName) {
        let mut late = self.late.lock();
        late.iter().position(|other| *other == name).map(|place| late.remove(place));
    }

    /// Ends any outage, and waits for the requests that are still on their way.
    pub(crate) fn settle(self: &Arc<Self>) {
        *self.outage_ends.lock() = Duration::ZERO;
        let bucket = self.clone();
        tasks::wait_until(move || bucket.late.lock().is_empty());
    }
}

/// One process's client. A failure stands for what is left once the real client's retries are over.
pub(crate) struct Connection {
    pub(crate) bucket: Arc<Bucket>,
    pub(crate) process: Arc<Process>,
    pub(crate) width: usize,
    pub(crate) lease: Duration,
}

impl Connection {
    /// Fails if the request does not reach the server.
    fn send(&self, request: fmt::Arguments<'_>) -> Result<(), Error> {
        tasks::count_step();
        let process = &self.process;
        // Most requests only read, and a stall matters most just before a change.
        if dice::chance(0.03) {
            self.may_stall(request);
        }
        if process.suffers(Fault::Outage, request) {
            let span = Duration::from_millis(dice::one_of([20, 200, 5000]));
            *self.bucket.outage_ends.lock() = clock::elapsed() + span;
        }
        let is_out = clock::elapsed() < *self.bucket.outage_ends.lock();
        if !process.is_alive() || is_out || process.suffers(Fault::RequestError, request) {
            return Err(no_answer());
        }
        Ok(())
    }

    /// Stalls the whole process, while another machine takes the bucket over.
    fn may_stall(&self, request: fmt::Arguments<'_>) {
        if !self.process.is_presumed_dead() && self.process.suffers(Fault::Takeover, request) {
            self.process.set_presumed_dead(true);
            self.process.hold(self.lease.mul_f64(dice::range(0.01..2.0)));
        }
    }

    fn change(
        &self,
        verb: &str,
        name: ObjectName,
        effect: impl FnOnce(&LocalStorage) -> Result<(), Error> + 'static,
    ) -> Result<(), Error> {
        self.process.survives(format_args!("before {verb} {name}"));
        self.bucket.late.lock().push(name);
        self.may_stall(format_args!("{verb} {name}"));
        self.bucket.note_arrival(name);
        self.send(format_args!("{verb} {name}"))?;
        if self.process.suffers(Fault::LateRequest, format_args!("{verb} {name}")) {
            let bucket = self.bucket.clone();
            bucket.late.lock().push(name);
            tasks::spawn("late request", move || {
                tasks::sleep(Duration::from_millis(dice::one_of([1, 10, 100, 1000, 10_000])));
                effect(&bucket.objects).ok();
                bucket.note_arrival(name);
            });
            return Err(no_answer());
        }
        let result = effect(&self.bucket.objects);
        match self.process.suffers(Fault::AmbiguousRequest, format_args!("{verb} {name}")) {
            true => Err(no_answer()),
            false => result,
        }
    }
}

impl Storage for Connection {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let bytes = pieces.concat();
        self.change("create", name, move |objects| objects.create(name, &[&bytes]))
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let bytes = pieces.concat();
        self.change("replace", name, move |objects| objects.replace(name, &[&bytes]))
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.change("remove", name, move |objects| objects.remove(name))
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        self.send(format_args!("read {name}"))?;
        self.bucket.objects.read(name, offset, length)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        self.send(format_args!("measure {name}"))?;
        self.bucket.objects.size(name)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        self.send(format_args!("list {kind:?}"))?;
        self.bucket.objects.list(kind, below, limit)
    }

    fn width(&self) -> usize {
        self.width
    }
}

fn no_answer() -> Error {
    Error::Io(io::ErrorKind::TimedOut.into())
}
