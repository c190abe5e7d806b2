//! An ordered map in immutable files, for caches that grow with the store.
//!
//! Opening reads only a small manifest, a look-up reads a few blocks, and a change writes only
//! itself, as a new **run**. A newer run hides the entries of older ones, and an empty value stands
//! for a removal. Other processes can read the map beside its writer, since no run ever changes.

mod merge;
mod run;
mod writer;

use std::{
    io::{self, ErrorKind},
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;

use self::run::{Cursor, RUN_SUFFIX, Run, Shape};
pub(crate) use self::{merge::newest_of, writer::RunWriter};
use crate::{
    encoding::{Fields, append_checksum, strip_checksum},
    environment::{Environment, FileSystem, OpenMode},
    io_errors::{AtPath, if_present},
};

const MANIFEST: &str = "manifest";
const NEXT_MANIFEST: &str = "manifest.next";
const MAX_MANIFEST_BYTES: usize = 1 << 20;
/// A run is merged with all newer ones once it has at most this many times their entries.
const SIZE_RATIO: u64 = 3;
/// A change waits for the merging of more entries than this only if there are over `MAX_RUNS`.
const QUICK_MERGE_ENTRIES: u64 = 1 << 18;
const MAX_RUNS: usize = 12;
/// A smaller map is not synced, since making it anew after a power cut costs less.
const SYNCED_ENTRIES: u64 = 1 << 13;

/// A key and its value.
pub(crate) type Entry = (Vec<u8>, Bytes);
/// Entries in the order of their keys.
pub(crate) type Entries<'a> = Box<dyn Iterator<Item = io::Result<Entry>> + 'a>;

/// The map in one folder. A clone goes on showing it as it was.
#[derive(Clone)]
pub(crate) struct SortedMap {
    environment: Arc<dyn Environment>,
    dir: PathBuf,
    /// The oldest comes first.
    runs: Vec<Arc<Run>>,
    note: Bytes,
}

/// One run that can take the place of several.
pub(crate) struct Merged {
    inputs: Vec<Arc<Run>>,
    output: Option<Run>,
}

impl SortedMap {
    /// An empty map. It ignores whatever is in `dir`, until it is changed.
    pub(crate) fn empty(environment: Arc<dyn Environment>, dir: &Path) -> Self {
        Self { environment, dir: dir.to_owned(), runs: Vec::new(), note: Bytes::new() }
    }

    /// Opens the map in `dir`, and changes nothing there. A missing or damaged one is empty.
    pub(crate) fn open(environment: Arc<dyn Environment>, dir: &Path) -> Self {
        let mut map = Self::empty(environment, dir);
        // The writer may replace a run between the reading of the manifest and its opening.
        for _ in 0..3 {
            match map.load() {
                Ok(()) => break,
                Err(error) => tracing::debug!(%error, "cannot open a cache"),
            }
        }
        map
    }

    fn load(&mut self) -> io::Result<()> {
        let (files, path) = (self.environment.files(), self.dir.join(MANIFEST));
        let Some(bytes) = if_present(files.read(&path, 0, MAX_MANIFEST_BYTES))? else {
            return Ok(());
        };
        let decode = || {
            let mut fields = Fields(strip_checksum(0, &bytes)?);
            let shapes = (0..fields.u32()?).map(|_| Shape::decode(&mut fields));
            Some((shapes.collect::<Option<Vec<_>>>()?, Bytes::copy_from_slice(fields.0)))
        };
        let (shapes, note) = decode().ok_or(ErrorKind::InvalidData.into()).at(&path)?;
        let open = |shape| Run::open(&*files, &self.dir, shape).map(Arc::new);
        (self.runs, self.note) = (shapes.into_iter().map(open).collect::<io::Result<_>>()?, note);
        Ok(())
    }

    /// What was stored along with the last change.
    pub(crate) fn note(&self) -> &Bytes {
        &self.note
    }

    /// How many entries the runs have, including those that are hidden or stand for removals.
    pub(crate) fn entries(&self) -> u64 {
        entries_of(&self.runs)
    }

    /// Whether a read has failed.
    pub(crate) fn is_damaged(&self) -> bool {
        self.runs.iter().any(|run| run.is_damaged())
    }

    /// The value of each key; empty for one that is missing. Sorted keys need the fewest reads.
    pub(crate) fn get<'a>(
        &self,
        keys: impl IntoIterator<Item = &'a [u8]>,
    ) -> io::Result<Vec<Bytes>> {
        let mut cursors: Vec<_> = self.runs.iter().rev().cloned().map(Cursor::new).collect();
        let find = |key: &[u8]| {
            let found = cursors.iter_mut().find_map(|cursor| cursor.find(key).transpose());
            found.unwrap_or(Ok(Bytes::new()))
        };
        keys.into_iter().map(find).collect()
    }

    /// The entries whose keys are in a range, without those that were removed.
    pub(crate) fn scan(
        &self,
        keys: Range<Vec<u8>>,
    ) -> impl Iterator<Item = io::Result<Entry>> + use<> {
        let is_within = move |entry: &io::Result<Entry>| match entry {
            Ok((key, _)) => *key < keys.end,
            Err(_) => true,
        };
        merged(&self.runs, &keys.start).take_while(is_within).filter(is_present)
    }

    /// Reads every block.
    pub(crate) fn verify(&self) -> io::Result<()> {
        merged(&self.runs, &[]).try_for_each(|entry| entry.map(drop))
    }

    /// Makes `changes`, which are sorted, and stores `note`. If it fails, nothing has changed.
    pub(crate) fn add(
        &mut self,
        changes: impl Iterator<Item = io::Result<Entry>>,
        note: Bytes,
    ) -> io::Result<()> {
        let run = self.write(changes, self.runs.is_empty())?;
        self.publish(self.runs.len()..self.runs.len(), run, note)
    }

    /// Starts a run for [`replace_all`](Self::replace_all).
    pub(crate) fn writer(&self) -> io::Result<RunWriter> {
        let files = self.environment.files();
        if files.is_file(&self.dir) {
            files.remove_if_present(&self.dir)?;
        }
        files.create_folders(&self.dir)?;
        RunWriter::create(files, &self.dir, self.environment.random() as u64)
    }

    /// Makes what `writer` has been given all of the map.
    pub(crate) fn replace_all(&mut self, writer: RunWriter, note: Bytes) -> io::Result<()> {
        self.publish(0..self.runs.len(), writer.finish()?, note)?;
        self.remove_strays()
    }

    /// Makes a merge that is due, unless that would take long. A failure only leaves more runs.
    pub(crate) fn merge_briefly(&mut self) {
        let limit = if self.runs.len() > MAX_RUNS { u64::MAX } else { QUICK_MERGE_ENTRIES };
        if let Err(error) = self.merge(limit).and_then(|merged| self.adopt(merged)) {
            tracing::warn!(%error, "cannot merge the files of a cache");
        }
    }

    /// Merges the runs that are due for it, as far as they have at most `limit` entries. It changes
    /// nothing, so a clone can do it while the map is in use.
    pub(crate) fn merge(&self, limit: u64) -> io::Result<Merged> {
        // A cache must not be what fills the disk.
        let lacks_room = |inputs: &[Arc<Run>]| {
            let bytes = inputs.iter().map(|run| run.shape.length).fold(0, u64::saturating_add);
            let space = self.environment.files().space(&self.dir);
            space.is_some_and(|it| it.size > 0 && it.free / 2 < bytes)
        };
        let is_due = |&first: &usize| {
            let (own, newer) =
                (self.runs[first].shape.entries, entries_of(&self.runs[first + 1..]));
            own <= newer.saturating_mul(SIZE_RATIO)
                && own.saturating_add(newer) <= limit
                && !lacks_room(&self.runs[first..])
        };
        let Some(first) = (0..self.runs.len()).find(is_due) else {
            return Ok(Merged { inputs: Vec::new(), output: None });
        };
        let inputs = self.runs[first..].to_vec();
        Ok(Merged { output: self.write(merged(&inputs, &[]), first == 0)?, inputs })
    }

    /// Puts a merged run in the place of its inputs, if the map still has them.
    pub(crate) fn adopt(&mut self, Merged { inputs, output }: Merged) -> io::Result<()> {
        if inputs.is_empty() {
            return Ok(());
        }
        let are_inputs =
            |runs: &[Arc<Run>]| runs.iter().zip(&inputs).all(|(a, b)| Arc::ptr_eq(a, b));
        match self.runs.windows(inputs.len()).position(are_inputs) {
            Some(first) => self.publish(first..first + inputs.len(), output, self.note.clone()),
            None => self.remove(output.iter()),
        }
    }

    /// Empties the map, and leaves its files alone.
    pub(crate) fn forget(&mut self) {
        (self.runs, self.note) = Default::default();
    }

    /// Empties the map, and deletes its folder.
    pub(crate) fn clear(&mut self) -> io::Result<()> {
        self.forget();
        let files = self.environment.files();
        if files.is_file(&self.dir) {
            return files.remove_if_present(&self.dir).map(drop);
        }
        match files.exists(&self.dir) {
            true => files.remove_tree(&self.dir),
            false => Ok(()),
        }
    }

    /// Deletes the runs that a crash has left behind. No merge may be under way.
    pub(crate) fn remove_strays(&self) -> io::Result<()> {
        let is_own = |name: &str| self.runs.iter().any(|run| run.shape.file_name() == name);
        let is_stray = |name: &str| name.ends_with(RUN_SUFFIX) && !is_own(name);
        self.environment.files().remove_matching(&self.dir, is_stray)
    }

    /// The oldest run has nothing to hide, so it needs no removals.
    fn write(
        &self,
        entries: impl Iterator<Item = io::Result<Entry>>,
        is_oldest: bool,
    ) -> io::Result<Option<Run>> {
        let mut writer = self.writer()?;
        for entry in entries.filter(|entry| !is_oldest || is_present(entry)) {
            let (key, value) = entry?;
            writer.push(&key, &value)?;
        }
        writer.finish()
    }

    /// Puts `run` in the place of some runs, or after them all.
    fn publish(&mut self, places: Range<usize>, run: Option<Run>, note: Bytes) -> io::Result<()> {
        let (mut runs, run) = (self.runs.clone(), run.map(Arc::new));
        let replaced: Vec<_> = runs.splice(places, run.clone()).collect();
        if let Err(error) = self.write_manifest(&runs, run.as_deref(), &note) {
            self.remove(run.iter().map(Arc::as_ref)).ok();
            return Err(error);
        }
        (self.runs, self.note) = (runs, note);
        // The runs that were replaced must outlast every manifest that names them.
        let is_durable = self.entries() < SYNCED_ENTRIES
            || self.environment.files().sync_folder(&self.dir).is_ok();
        if is_durable {
            self.remove(replaced.iter().map(Arc::as_ref)).ok();
        }
        Ok(())
    }

    fn write_manifest(&self, runs: &[Arc<Run>], new: Option<&Run>, note: &[u8]) -> io::Result<()> {
        let mut bytes = (runs.len() as u32).to_le_bytes().to_vec();
        runs.iter().for_each(|run| run.shape.encode(&mut bytes));
        bytes.extend(note);
        append_checksum(0, &mut bytes);
        let (files, next) = (self.environment.files(), self.dir.join(NEXT_MANIFEST));
        let file = files.open(&next, OpenMode::Truncate)?;
        file.write_all_at(&bytes, 0)?;
        if entries_of(runs) >= SYNCED_ENTRIES {
            new.map_or(Ok(()), Run::sync).and_then(|()| file.sync())?;
        }
        files.rename(&next, &self.dir.join(MANIFEST))
    }

    fn remove<'a>(&self, mut runs: impl Iterator<Item = &'a Run>) -> io::Result<()> {
        let files: &dyn FileSystem = &*self.environment.files();
        runs.try_for_each(|run| files.remove_if_present(&run.path).map(drop))
    }
}

/// Whether this is anything but a removal.
pub(crate) fn is_present(entry: &io::Result<Entry>) -> bool {
    !entry.as_ref().is_ok_and(|(_, value)| value.is_empty())
}

fn entries_of(runs: &[Arc<Run>]) -> u64 {
    runs.iter().map(|run| run.shape.entries).fold(0, u64::saturating_add)
}

fn merged(runs: &[Arc<Run>], start: &[u8]) -> impl Iterator<Item = io::Result<Entry>> + use<> {
    newest_of(runs.iter().rev().map(|run| Cursor::new(run.clone()).entries_from(start)).collect())
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, fs};

    use super::*;
    use crate::environment::RealEnvironment;

    fn open(dir: &Path) -> SortedMap {
        SortedMap::open(Arc::new(RealEnvironment), dir)
    }

    fn content(map: &SortedMap, first: u16) -> io::Result<Vec<Entry>> {
        map.scan(first.to_be_bytes().into()..vec![u8::MAX; 3]).collect()
    }

    #[test]
    fn it_follows_a_model_through_changes_merges_and_openings() {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(1));
        let mut model = BTreeMap::new();
        for round in 0..40u8 {
            let count = if round % 13 == 0 { 9000 } else { rng.usize(..300) };
            let change = |_| {
                let length = [0, 1, 90, 300][rng.usize(..4)] * if rng.u8(..) == 0 { 40 } else { 1 };
                (rng.u16(..20_000).to_be_bytes().to_vec(), Bytes::from(vec![round; length]))
            };
            let changes: BTreeMap<_, _> = (0..count).map(change).collect();
            let mut map = open(dir.path());
            map.add(changes.clone().into_iter().map(Ok), vec![round].into()).unwrap();
            map.merge_briefly();
            model.extend(changes);
            model.retain(|_, value| !value.is_empty());

            let (map, first) = (open(dir.path()), rng.u16(..20_000));
            assert_eq!(map.note()[..], [round]);
            let expected = model.range(first.to_be_bytes().to_vec()..);
            let expected: Vec<_> = expected.map(|(k, v)| (k.clone(), v.clone())).collect();
            assert!(content(&map, first).unwrap() == expected);
            let keys: Vec<_> = (0..200).map(|_| rng.u16(..21_000).to_be_bytes()).collect();
            let values = keys.iter().map(|key| model.get(&key[..]).cloned().unwrap_or_default());
            assert!(map.get(keys.iter().map(|key| &key[..])).unwrap() == Vec::from_iter(values));
            assert!(fs::read_dir(dir.path()).unwrap().count() < 8);
        }
    }

    #[test]
    fn damage_empties_it_or_fails_the_read() {
        let (dir, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(2));
        let entry = |key: u16| Ok((key.to_be_bytes().to_vec(), Bytes::from(vec![1; 50])));
        open(dir.path()).add((0..1000).map(entry), "note".into()).unwrap();
        for path in fs::read_dir(dir.path()).unwrap().map(|entry| entry.unwrap().path()) {
            let sound = fs::read(&path).unwrap();
            for _ in 0..50 {
                let (mut bytes, at) = (sound.clone(), rng.usize(..sound.len()));
                if rng.bool() {
                    bytes[at] ^= rng.u8(1..)
                } else {
                    bytes.truncate(at)
                }
                fs::write(&path, bytes).unwrap();
                let map = open(dir.path());
                assert!(map.note().is_empty() || (content(&map, 0).is_err() && map.is_damaged()));
            }
            fs::write(&path, sound).unwrap();
        }
        assert_eq!(content(&open(dir.path()), 0).unwrap().len(), 1000);
    }
}
