//! Moves the files of a store that has grown large from 16 folders into 4,096.
//!
//! A file first gets its new name as a hard link, and loses the old one only once that is durable.
//! So it always has a name, and since readers try both, any state in between is a sound store.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind},
    path::{Path, PathBuf},
};

use super::{layout::Layout, local::LocalStorage};
use crate::{ObjectId, ObjectKind, io_errors::if_present};

/// Each batch syncs up to 256 folders, so it should be much larger than that.
const MOVED_AT_ONCE: usize = 1 << 16;

/// One attempt to fan a folder out. Only the holder of its lock may make it.
pub(crate) struct FanOut<'a> {
    pub(crate) storage: &'a LocalStorage,
    /// A kind is fanned out once it has more files than this.
    pub(crate) above: u64,
    /// Makes programs that know only 16 folders refuse the store. It is called before any change.
    pub(crate) raise_format: &'a dyn Fn() -> io::Result<()>,
    /// Fails if the work has to stop. The next attempt takes it up.
    pub(crate) check: &'a dyn Fn() -> io::Result<()>,
}

impl FanOut<'_> {
    /// Stops once it has moved about `portion` files. Says whether it got to the end.
    pub(crate) fn run(&self, mut portion: usize) -> io::Result<bool> {
        let moved = [ObjectKind::Container, ObjectKind::Stripe]
            .map(|kind| self.move_kind(kind, &mut portion));
        // Files that have to stay are reported at the end, so that they hold up no others.
        if portion == 0 {
            Ok(false)
        } else {
            moved.into_iter().collect::<io::Result<()>>().map(|()| true)
        }
    }

    fn move_kind(&self, kind: ObjectKind, portion: &mut usize) -> io::Result<()> {
        let (disk, root, flat) = (self.storage.disk(), self.storage.root(), Layout::of(kind));
        let Some(fanned) = Layout::fanned_out(kind) else { return Ok(()) };
        let shards = flat.shards(disk, root)?;
        let folders: Vec<_> = shards.iter().map(|&shard| flat.shard_path(root, shard)).collect();
        if folders.is_empty()
            || !(self.storage.finds_fanned_out(kind)? || self.are_crowded(&folders)?)
        {
            return Ok(());
        }
        (self.check)()?;
        (self.raise_format)()?;
        self.storage.begin_fanning_out(kind);
        let mut outcome = Ok(());
        for (shard, folder) in shards.into_iter().zip(&folders) {
            let ids = disk.list(folder)?.map(|entry| Ok(flat.parse_file(&entry?.name)));
            let is_own = |id: &ObjectId| flat.shard_of(*id) == shard;
            let mut ids = ids.filter_map(|id| id.map(|id| id.filter(is_own)).transpose());
            loop {
                if *portion == 0 {
                    return outcome;
                }
                let batch = ids.by_ref().take(MOVED_AT_ONCE).collect::<io::Result<Vec<_>>>()?;
                if batch.is_empty() {
                    break;
                }
                (self.check)()?;
                let (moved, left) = self.move_batch(&batch, &flat, &fanned)?;
                outcome = outcome.and(left.map_or(Ok(()), Err));
                self.storage.sync_if_present(folder)?;
                *portion = portion.saturating_sub(moved);
                // The disk may be full or have no hard links, so the rest of the folder is not tried.
                if moved == 0 {
                    break;
                }
            }
            // It stays if anything else is in it.
            disk.remove_folder(folder).ok();
        }
        outcome
    }

    fn are_crowded(&self, folders: &[PathBuf]) -> io::Result<bool> {
        let mut room = self.above;
        for folder in folders {
            for entry in self.storage.disk().list(folder)? {
                match entry.map(|_| room.checked_sub(1))? {
                    Some(left) => room = left,
                    None => return Ok(true),
                }
            }
        }
        Ok(false)
    }

    /// Moves files. It returns how many, and the reason if some have to stay where they are.
    fn move_batch(
        &self,
        ids: &[ObjectId],
        flat: &Layout,
        fanned: &Layout,
    ) -> io::Result<(usize, Option<io::Error>)> {
        let (disk, root) = (self.storage.disk(), self.storage.root());
        let shards = BTreeSet::from_iter(ids.iter().map(|&id| fanned.shard_of(id)));
        let folders: Vec<_> = shards.into_iter().map(|it| fanned.shard_path(root, it)).collect();
        self.storage.prepare_all(&root.join(fanned.folder), &folders)?;
        // They are opened before they change, so that no failure to save them goes unreported.
        let opened: Vec<_> =
            folders.iter().map(|it| disk.open_folder(it)).collect::<Result<_, _>>()?;

        let (mut linked, mut refusal) = (Vec::new(), None);
        for &id in ids {
            match self.link(&flat.path_of(root, id), &fanned.path_of(root, id)) {
                Ok(is_linked) => linked.extend(is_linked.then_some(id)),
                Err(error) => refusal = refusal.or(Some(error)),
            }
        }
        if let Err(error) = opened.iter().try_for_each(|folder| self.storage.sync(&**folder)) {
            // The new names may never become durable, and the next attempt could not tell.
            let _alone = self.storage.stop_writes();
            for id in linked.into_iter().filter(|&id| disk.length(&flat.path_of(root, id)).is_ok())
            {
                disk.remove_file(&fanned.path_of(root, id)).ok();
            }
            return Err(error);
        }
        for &id in &linked {
            if_present(disk.remove_file(&flat.path_of(root, id)))?;
        }
        Ok((linked.len(), refusal))
    }

    /// Says whether the file has both names now. It has neither if it was removed meanwhile.
    fn link(&self, from: &Path, to: &Path) -> io::Result<bool> {
        let disk = self.storage.disk();
        let linked = match disk.link(from, to) {
            // Somebody has put a copy back. If the two differ, either may be the sound one.
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let bytes = |path| disk.read(path, 0, usize::MAX);
                bytes(from).and_then(|old| match old == bytes(to)? {
                    true => Ok(()),
                    false => Err(error),
                })
            }
            linked => linked,
        };
        Ok(if_present(linked)?.is_some())
    }
}
