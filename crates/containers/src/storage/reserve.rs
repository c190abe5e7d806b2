//! Keeps enough of the disk free for garbage collection, which has to write before it can delete.
//!
//! Uploads stop when only the **reserve** is left. Other programs do not, so the store also keeps
//! **ballast**: useless files that it can delete to make room for the log entries of a `forget` and
//! a `gc`. A disk is full when it is out of bytes, or out of inodes.

use std::{
    io::{self, ErrorKind},
    path::{Path, PathBuf},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
};

use super::layout::{INDEX_FOLDER, Layout};
use crate::{
    ObjectKind,
    environment::{
        Environment,
        disk::{Disk, TEMPORARY_PREFIX},
    },
    io_errors::{AtPath, if_present},
};

/// This is enough for a few batches of garbage collection, and for the writes under way when
/// the reserve is reached.
const RESERVE_BYTES: u64 = 96 << 20;
const RESERVE_INODES: u64 = 4096;
const BALLAST_FOLDER: &str = "ballast";
/// Ballast is deleted a piece at a time, since another program would take any space left over.
const PIECE_BYTES: u64 = 32 << 10;
const MIN_PIECES: u64 = 4;
/// There is one piece more for this many bytes of containers.
const BYTES_PER_PIECE: u64 = 32 << 20;
/// Only this many containers are measured, which bounds both the time and the ballast.
const MEASURED_CONTAINERS: usize = 4096;
/// Where they lie in many folders, so many stand for them all.
const SAMPLED_CONTAINERS: usize = 256;
/// The ballast is fitted to the store once for this many new objects.
const FIT_EVERY: u64 = 64;
/// Where inodes are limited, there are also tiny pieces. Each holds an inode and a block, and a log
/// entry takes two of each. These are for garbage collection alone, so that no number of `forget`s
/// can leave it without room.
const LAST_PIECES: (&str, usize) = ("last-", 20);
/// These tiny pieces are for any log entry.
const TINY_PIECES: (&str, usize) = ("tiny-", 8);

#[derive(Debug)]
pub(crate) struct Reserve {
    environment: Arc<dyn Environment>,
    disk: Arc<dyn Disk>,
    root: PathBuf,
    /// How many objects were admitted since the store was opened, or since the last refusal.
    admitted: AtomicU64,
    last_room: Weak<()>,
}

impl Reserve {
    pub(super) fn new(
        environment: Arc<dyn Environment>,
        disk: Arc<dyn Disk>,
        root: &Path,
        last_room: Weak<()>,
    ) -> Self {
        Self { environment, disk, root: root.to_owned(), admitted: AtomicU64::new(0), last_room }
    }

    pub(crate) fn last_room(&self) -> Weak<()> {
        self.last_room.clone()
    }

    /// Fails as a full disk would while less than the reserve is free.
    pub(crate) fn check(&self) -> io::Result<()> {
        let (space, inodes) = (self.disk.space(&self.root), self.disk.inodes(&self.root));
        let lacks_inodes = inodes.is_some_and(|it| it.free < RESERVE_INODES.min(it.size / 8));
        if lacks_inodes || space.is_some_and(|it| it.free < RESERVE_BYTES.min(it.size / 4)) {
            let refusal = match lacks_inodes {
                true => "the inodes that are left are kept for garbage collection",
                false => "what is left of the disk is kept for garbage collection",
            };
            return Err(io::Error::new(ErrorKind::StorageFull, refusal)).at(&self.root);
        }
        Ok(())
    }

    /// Like [`check`](Self::check), for an object that is about to be written.
    pub(crate) fn admit(&self) -> io::Result<()> {
        self.check().inspect_err(|_| self.admitted.store(0, Ordering::Relaxed))?;
        if self.admitted.fetch_add(1, Ordering::Relaxed).is_multiple_of(FIT_EVERY) {
            self.fit_ballast();
        }
        Ok(())
    }

    /// Grows or shrinks the ballast to suit the store, as far as there is room.
    pub(crate) fn fit_ballast(&self) {
        if let Err(error) = self.try_fit_ballast() {
            tracing::debug!(%error, "the ballast is incomplete");
        }
    }

    fn try_fit_ballast(&self) -> io::Result<()> {
        let (disk, folder) = (&self.disk, ballast_folder(&self.root));
        let mut missing = MIN_PIECES + self.container_bytes()? / BYTES_PER_PIECE;
        let tiny = [TINY_PIECES, LAST_PIECES].into_iter();
        let tiny = tiny.flat_map(|(kind, count)| (0..count).map(move |at| format!("{kind}{at}")));
        let mut missing_tiny: Vec<_> = disk.inodes(&self.root).map_or(vec![], |_| tiny.collect());
        for entry in disk.list(&folder)? {
            let name = entry?.name;
            if let Some(position) = missing_tiny.iter().position(|tiny| *tiny == name) {
                missing_tiny.remove(position);
                continue;
            }
            let path = folder.join(&name);
            // Ballast is not synced, so a power cut may have cut it short.
            let is_whole = if_present(disk.length(&path))? == Some(PIECE_BYTES);
            if missing > 0 && is_whole && !name.starts_with(TEMPORARY_PREFIX) {
                missing -= 1;
            } else {
                if_present(disk.remove_file(&path))?;
            }
        }
        if missing > 0 || !missing_tiny.is_empty() {
            // If these folders cannot be made, writing the pieces reports why.
            disk.create_folder(&self.root.join(INDEX_FOLDER)).ok();
            disk.create_folder(&folder).ok();
        }
        for name in missing_tiny.iter().rev() {
            let mut piece = disk.create_temporary(&folder)?;
            piece.write_all(name.as_bytes())?;
            piece.rename_over(&folder.join(name))?;
        }
        (0..missing).try_for_each(|_| {
            // The bytes are random, so that no file system can compress or deduplicate them.
            let mut noise = vec![0; PIECE_BYTES as usize];
            self.environment.generator().fill(&mut noise);
            let mut piece = disk.create_temporary(&folder)?;
            piece.write_all(&noise)?;
            piece.rename_over(&folder.join(format!("{:016x}", self.environment.random() as u64)))
        })
    }

    /// About how long the store's first `MEASURED_CONTAINERS` are together.
    fn container_bytes(&self) -> io::Result<u64> {
        let (flat, _) = self.measure(&Layout::of(ObjectKind::Container), MEASURED_CONTAINERS)?;
        let Some(layout) = Layout::fanned_out(ObjectKind::Container) else { return Ok(flat) };
        let (sample, part) = self.measure(&layout, SAMPLED_CONTAINERS)?;
        let part = part.max(SAMPLED_CONTAINERS as f64 / MEASURED_CONTAINERS as f64);
        Ok(flat.max((sample as f64 / part) as u64))
    }

    /// The bytes of at most `left` containers, and the fraction of the folders that it took.
    fn measure(&self, layout: &Layout, mut left: usize) -> io::Result<(u64, f64)> {
        let mut bytes = 0u64;
        for shard in layout.shards(&*self.disk, &self.root)? {
            let folder = layout.shard_path(&self.root, shard);
            for entry in self.disk.list(&folder)?.take(left) {
                let length = if_present(self.disk.length(&folder.join(entry?.name)))?;
                (bytes, left) = (bytes.saturating_add(length.unwrap_or(0)), left - 1);
            }
            if left == 0 {
                let all = layout.possible_shards().count() as f64;
                return Ok((bytes, 1.0 - shard.unwrap_or(0) as f64 / all));
            }
        }
        Ok((bytes, 1.0))
    }
}

/// Deletes a piece of ballast, and one of the last only if it `may_take_last`. Says whether it did.
pub(super) fn release_ballast(disk: &dyn Disk, root: &Path, may_take_last: bool) -> bool {
    let folder = ballast_folder(root);
    let pieces = disk.list(&folder).into_iter().flatten().map_while(Result::ok);
    let (last, others): (Vec<_>, Vec<_>) =
        pieces.partition(|piece| piece.name.starts_with(LAST_PIECES.0));
    let mut pieces = others.into_iter().chain(last.into_iter().filter(|_| may_take_last));
    pieces.any(|piece| disk.remove_file(&folder.join(piece.name)).is_ok())
}

fn ballast_folder(root: &Path) -> PathBuf {
    root.join(INDEX_FOLDER).join(BALLAST_FOLDER)
}
