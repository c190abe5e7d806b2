//! Reading a store that has lost data.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use sealstore_agent::{
    Change, Error, Event, Extract, Gap, Loss, Patterns, Problem, ProblemKind, RestoreOptions,
    Retry, Saved, Source, TreePath,
};
use sealstore_client::{Client, EmbeddedOptions, StoreSetup};
use sealstore_server::Settings;

use crate::support::*;

impl Bench {
    /// With no deltas, a lost container takes nothing with it that lies elsewhere.
    pub(crate) async fn restart(&mut self) {
        self.client.clone().close().await.unwrap();
        let mut settings = Settings::default();
        settings.delta_depth = 0;
        let options = EmbeddedOptions::new(self.path("store"), self.path("home"));
        self.client = Client::embedded(options.settings(settings)).await.unwrap();
    }

    fn containers(&self) -> BTreeSet<PathBuf> {
        let list =
            |dir: PathBuf| fs::read_dir(dir).into_iter().flatten().map(|e| e.unwrap().path());
        list(self.path("store/containers")).flat_map(list).collect()
    }

    /// The containers that `work` adds.
    async fn added_by<T>(&self, work: impl Future<Output = T>) -> (T, Vec<PathBuf>) {
        let before = self.containers();
        (work.await, self.containers().difference(&before).cloned().collect())
    }

    async fn lose(&mut self, containers: Vec<PathBuf>) {
        assert!(!containers.is_empty());
        containers.iter().for_each(|path| fs::remove_file(path).unwrap());
        self.restart().await;
    }

    /// The directories above the source get a leaf that no earlier snapshot has.
    async fn save_apart(&self) -> Saved {
        set_mtime(&self.path(""), 1, 0);
        self.save().await
    }

    async fn save_stream(&self, bytes: Vec<u8>) -> Saved {
        let source = Source::reader(std::io::Cursor::new(bytes));
        self.backup().run(&self.client, source).await.unwrap()
    }
}

pub(crate) const IMAGE: usize = 900_000;
pub(crate) const LOST: Range<usize> = 300_000..600_000;
const HOLE: u64 = 1 << 20;

/// A tree whose `image` has lost most of [`LOST`], and whose `gone` has lost everything.
pub(crate) async fn with_lost_content() -> (Bench, Saved) {
    // With secret cuts, a file could now and then share no chunk with what is lost.
    let mut bench = Bench::with_setup(StoreSetup::default().public_cuts()).await;
    bench.restart().await;
    bench.write("gone", &random(1, IMAGE)[LOST]);
    let (_, doomed) = bench.added_by(bench.save()).await;
    let image = bench.write("image", random(1, IMAGE));
    fs::hard_link(&image, bench.source.join("link")).unwrap();
    chmod(&image, 0o4755);
    bench.write("n".repeat(255), &random(1, IMAGE)[LOST.start - 50_000..LOST.start + 150_000]);
    let sparse = File::create(bench.source.join("sparse")).unwrap();
    sparse.write_all_at(&random(1, IMAGE), HOLE).unwrap();
    bench.write("whole", random(2, 100_000));
    let saved = bench.save_apart().await;
    bench.lose(doomed).await;
    (bench, saved)
}

const FOLDERS: usize = 12;
const FILES: usize = 400;

/// A tree that has lost the entries from somewhere before `05` to somewhere in or after `06`.
/// The first snapshot is whole.
pub(crate) async fn with_lost_entries() -> (Bench, [Saved; 2]) {
    let mut bench = Bench::new().await;
    bench.restart().await;
    let name = |index: usize| format!("{:02}/deep/{:03}", index / FILES, index % FILES);
    (0..FOLDERS * FILES).for_each(|index| drop(bench.write(name(index), name(index))));
    let first = bench.save().await;
    (5 * FILES..6 * FILES + 1).for_each(|index| set_mtime(&bench.source.join(name(index)), 1, 0));
    let (_, doomed) = bench.added_by(bench.save()).await;
    bench.write("last", "new");
    let saved = bench.save_apart().await;
    bench.lose(doomed).await;
    (bench, [first, saved])
}

fn problem<'a>(problems: &'a [Problem], name: &str) -> &'a Problem {
    problems.iter().find(|problem| problem.path.ends_with(name)).unwrap()
}

/// Checks that `kept` is `right` with zeros for just what `problem` names.
fn assert_kept(target: &Path, problem: &Problem, mut right: Vec<u8>) -> PathBuf {
    assert_eq!(problem.kind, ProblemKind::Damaged);
    for range in &problem.missing {
        right[range.start as usize..range.end as usize].fill(0);
        assert!(problem.reason.contains(&format!("{}-{}", range.start, range.end - 1)));
    }
    let kept = target.join(problem.kept_as.as_ref().unwrap());
    assert!(fs::read(&kept).unwrap() == right);
    assert_eq!(mode(&kept), 0o600);
    kept
}

pub(crate) async fn gaps(bench: &Bench, saved: &Saved) -> Vec<Gap> {
    let (mut archive, mut gaps) = (bench.open(saved).await, Vec::new());
    let mut losses = archive.damaged_files(&[]);
    while let Some(loss) = losses.next().await.unwrap() {
        let Loss::Listing(gap) = loss else { panic!("{loss:?}") };
        gaps.push(gap);
    }
    gaps
}

#[tokio::test]
async fn lost_ranges_are_traced_to_files() {
    let bench = Bench::new().await;
    fs::hard_link(bench.write("a", random(1, 5000)), bench.source.join("d")).unwrap();
    bench.write("b-empty", "");
    let sparse = File::create(bench.source.join("c")).unwrap();
    (1..3).for_each(|index| sparse.write_all_at(&random(index, 65_536), index * HOLE).unwrap());
    bench.write("e", random(3, 5000));
    let mut archive = bench.open(&bench.save().await).await;
    let lost = [0..1, 4990..5010, 70_000..71_000];
    let (mut losses, mut found) = (archive.damaged_files(&lost), Vec::new());
    while let Some(Loss::File { entry, missing }) = losses.next().await.unwrap() {
        found.push((entry.path.name()[0], missing));
    }
    let in_c = vec![HOLE..HOLE + 10, HOLE + 65_000..HOLE + 65_536, 2 * HOLE..2 * HOLE + 464];
    let in_a = vec![0..1, 4990..5000];
    assert_eq!(found, [(b'a', in_a.clone()), (b'c', in_c), (b'd', in_a)]);
}

#[tokio::test]
async fn a_restore_keeps_the_rest_of_a_damaged_file_under_another_name() {
    let (bench, saved) = with_lost_content().await;
    fs::create_dir_all(bench.restored()).unwrap();
    fs::write(bench.restored().join("image"), "good").unwrap();
    // The second time, what the first one kept is in the way.
    for _ in 0..2 {
        let (restored, report) = bench.restore(&saved, &Extract::new()).await;
        assert_eq!((report.totals.failures, report.totals.files), (5, 1), "{report:?}");
        let kept = ["image", "link", &"n".repeat(255), "sparse"].map(|name| {
            let right = fs::read(bench.source.join(name)).unwrap();
            assert_kept(&bench.path("target"), problem(&report.problems, name), right)
        });
        assert_eq!(kept[0].metadata().unwrap().ino(), kept[1].metadata().unwrap().ino());
        assert_eq!(problem(&report.problems, "gone").kept_as, None);
        assert_eq!(fs::read(restored.join("image")).unwrap(), b"good");
        assert!(fs::read(restored.join("whole")).unwrap() == random(2, 100_000));
        assert_eq!(fs::read_dir(restored).unwrap().count(), 2 + kept.len());
        let [missing] = &problem(&report.problems, "image").missing[..] else { panic!() };
        assert!(missing.start >= LOST.start as u64 && missing.end <= LOST.end as u64);
    }
    let only_gone = Extract::new().include(Patterns::new(["gone"]).unwrap());
    let restored = bench.open(&saved).await.restore(bench.path("other"), &only_gone).await;
    assert!(matches!(restored, Err(Error::NothingRestored)), "{restored:?}");
}

#[tokio::test]
async fn cat_and_export_stop_at_damage() {
    let (bench, saved) = with_lost_content().await;
    let (mut archive, mut bytes) = (bench.open(&saved).await, Vec::new());
    let read = archive.cat(Some(&bench.source.join("image")), &mut bytes).await;
    let Err(Error::ContentLost { offset, .. }) = read else { panic!("{read:?}") };
    assert!(LOST.contains(&(offset as usize)));
    assert!(bytes == random(1, IMAGE)[..offset as usize]);

    let image = archive.entry(bench.source.join("image")).await.unwrap();
    let end = archive.read(&image, LOST.end as u64..u64::MAX).await.unwrap();
    assert!(end == random(1, IMAGE)[LOST.end..]);

    let only_image = Extract::new().include(Patterns::new(["image"]).unwrap());
    let exported = archive.export_tar(File::create(bench.path("tar")).unwrap(), &only_image).await;
    assert!(matches!(exported, Err(Error::ContentLost { .. })), "{exported:?}");
    assert!(fs::read(bench.path("tar")).unwrap().ends_with(&bytes));
}

#[tokio::test]
async fn a_stream_is_restored_around_its_damage() {
    let mut bench = Bench::new().await;
    bench.restart().await;
    let (gone, doomed) = bench.added_by(bench.save_stream(random(1, IMAGE)[LOST].to_vec())).await;
    let saved = bench.save_stream(random(1, IMAGE)).await;
    bench.lose(doomed).await;
    let restored = bench.open(&gone).await.restore(bench.path("target"), &Extract::new()).await;
    assert!(matches!(restored, Err(Error::NothingRestored)), "{restored:?}");
    let (_, report) = bench.restore(&saved, &Extract::new()).await;
    assert_kept(&bench.path("target"), &report.problems[0], random(1, IMAGE));
    assert_eq!(fs::read_dir(bench.path("target")).unwrap().count(), 1);
    assert!(report.totals.bytes >= (IMAGE - LOST.len()) as u64);
}

#[tokio::test]
async fn all_around_lost_entries_is_restored_listed_and_compared() {
    let (bench, [first, saved]) = with_lost_entries().await;
    let [gap] = &gaps(&bench, &saved).await[..] else { panic!("one stretch was lost") };
    let in_snapshot = |path: &Path| TreePath::new(bench.source.join(path));
    let (lost, mut kept): (Vec<_>, Vec<_>) =
        describe(&bench.source).into_iter().partition(|(path, _)| gap.covers(&in_snapshot(path)));
    assert_eq!(gap.entries(), Some(lost.len() as u64));
    assert!((FILES..FOLDERS * FILES / 2).contains(&lost.len()), "{gap}");

    let (restored, report) = bench.restore(&saved, &Extract::new()).await;
    let [named, parents @ ..] = &report.problems[..] else { panic!() };
    assert_eq!((named.kind, &named.reason), (ProblemKind::Damaged, &gap.to_string()));
    assert_eq!(parents.len(), 2, "{parents:?}");
    let mut actual = describe(&restored);
    for parent in parents {
        let made = bench.path("target").join(&parent.path);
        assert_eq!((parent.kind, mode(&made)), (ProblemKind::Metadata, 0o700));
        actual.remove(made.strip_prefix(&restored).unwrap()).unwrap();
    }
    assert!(kept.iter().cloned().eq(actual));

    // A directory whose entry is lost keeps what it has, also above a partial restore.
    let (parent, file) = (bench.path("target").join(&parents[1].path), gap.before().unwrap());
    chmod(&parent, 0o751);
    fs::remove_file(bench.path("target").join(file)).unwrap();
    let one = Extract::new().include(Patterns::new([format!("/{file}")]).unwrap());
    let (_, report) = bench.restore(&saved, &one).await;
    assert_eq!((report.totals.files, &report.problems[..], mode(&parent)), (1, parents, 0o751));

    let mut archive = bench.open(&saved).await;
    assert!(matches!(archive.entry(gap.first()).await, Err(Error::ListingLost(_))));
    let exported = archive.export_tar(std::io::sink(), &Extract::new()).await;
    assert!(matches!(exported, Err(Error::ListingLost(_))));

    let (mut children, mut listed) = (archive.children(&bench.source).await.unwrap(), Vec::new());
    while let Some(child) = children.next().await.transpose() {
        listed.push(child.map(|entry| entry.path).map_err(|error| error.to_string()));
    }
    assert_eq!(listed.extract_if(.., |child| child.is_err()).count(), 1);
    kept.retain(|(path, _)| path.components().count() == 1);
    assert!(listed.into_iter().flatten().eq(kept.iter().map(|(path, _)| in_snapshot(path))));

    let mut older = bench.open(&first).await;
    let (mut diff, mut added, mut errors) = (older.diff(&mut archive), Vec::new(), 0);
    while let Some(change) = diff.next().await.transpose() {
        match change {
            Ok(Change::Metadata { .. }) => {}
            Ok(change) => added.push(change.path().clone()),
            Err(_) => errors += 1,
        }
    }
    assert_eq!((added, errors), (vec![in_snapshot("last".as_ref())], 1));
}

#[tokio::test]
async fn deleting_spares_what_a_gap_hides() {
    let delete = RestoreOptions::new().delete(true);
    let (bench, [whole, saved]) = with_lost_entries().await;
    let (restored, _) = bench.restore(&whole, &Extract::new()).await;
    fs::write(restored.join("00/extra"), "").unwrap();
    let mut archive = bench.open(&saved).await;
    let report =
        archive.restore_with(bench.path("target"), &Extract::new(), &delete).await.unwrap();
    assert_eq!(report.totals.deleted, 1);
    assert!(describe(&restored).into_keys().eq(describe(&bench.source).into_keys()));
}

#[tokio::test]
async fn deleting_spares_what_is_kept_of_damaged_files() {
    let (delete, (bench, saved)) = (RestoreOptions::new().delete(true), with_lost_content().await);
    for _ in 0..2 {
        let mut archive = bench.open(&saved).await;
        archive.restore_with(bench.path("target"), &Extract::new(), &delete).await.unwrap();
        assert_eq!(fs::read_dir(bench.restored()).unwrap().count(), 5);
    }
}

#[tokio::test]
async fn without_the_top_of_its_manifest_a_snapshot_is_one_gap() {
    let mut bench = Bench::new().await;
    bench.write("file", "content");
    let (saved, doomed) = bench.added_by(bench.save()).await;
    bench.lose(doomed).await;
    let [gap] = &gaps(&bench, &saved).await[..] else { panic!("all is one gap") };
    assert_eq!((gap.first().is_root(), gap.before(), gap.entries()), (true, None, None));
    let restored = bench.open(&saved).await.restore(bench.path("target"), &Extract::new()).await;
    assert!(matches!(restored, Err(Error::NothingRestored)), "{restored:?}");
    assert!(!bench.path("target").exists());
}

#[tokio::test]
async fn overwritten_sectors_cost_only_the_files_in_them() {
    // Secret cuts would put the recipe's nodes somewhere else in each run. A node that fell in the
    // overwritten sectors would take all the files that it lists with it.
    let mut bench = Bench::with_setup(StoreSetup::default().public_cuts()).await;
    (0..40).for_each(|index| drop(bench.write(format!("{index:02}"), random(index, 300_000))));
    let saved = bench.save().await;
    let largest = bench.containers().into_iter().max_by_key(|path| path.metadata().unwrap().len());
    // Damage more than parity can mend.
    let container = File::options().write(true).open(largest.unwrap()).unwrap();
    container.write_all_at(&vec![0; 600_000], 1 << 20).unwrap();
    bench.restart().await;

    let (restored, report) = bench.restore(&saved, &Extract::new()).await;
    assert!((2..=8).contains(&report.totals.failures), "{report:?}");
    for index in 0..40 {
        let (name, right) = (format!("{index:02}"), random(index, 300_000));
        match report.problems.iter().find(|problem| problem.path.ends_with(&name)) {
            None => assert!(fs::read(restored.join(name)).unwrap() == right),
            Some(problem) => {
                assert!(!restored.join(name).exists());
                if problem.kept_as.is_some() {
                    assert_kept(&bench.path("target"), problem, right);
                }
            }
        }
    }
}

#[tokio::test]
async fn the_backup_after_a_repair_sends_everything_and_heals() {
    let (bench, damaged) = with_lost_content().await;
    bench.client.repair().await.unwrap();
    let saved = bench.save().await;
    assert_eq!(saved.report.totals.bytes_read, damaged.report.totals.bytes);
    assert!(saved.report.totals.bytes_new >= damaged.snapshot.size);
    bench.assert_restores(&saved).await;
    assert_eq!(bench.save().await.report.totals.bytes_read, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_in_mid_backup_makes_it_start_again() {
    // The damage is found once before anything is copied, and once after all has been copied and
    // checkpointed.
    for pause_at in ["gone", "z-last"] {
        let (bench, _) = with_lost_content().await;
        bench.write("y-new", random(3, 2 << 20));
        bench.write("z-last", random(4, 5000));
        let (paused, mut has_paused) = tokio::sync::mpsc::channel(1);
        let (resume, resumed) = mpsc::channel::<()>();
        let resumed = Mutex::new(resumed);
        let pause = move |event: Event<'_>| {
            if matches!(event, Event::Entry(entry) if entry.path.name() == pause_at.as_bytes()) {
                paused.try_send(()).ok();
                resumed.lock().unwrap().recv().ok();
            }
        };
        let retry = Retry::default().first_delay(Duration::from_millis(1));
        let backup = bench.backup().checkpoint_bytes(100_000).retry(retry).on_event(pause);
        let repair = async {
            has_paused.recv().await.unwrap();
            bench.client.repair().await.unwrap();
            drop(resume);
        };
        let (saved, ()) = tokio::join!(bench.save_with(backup), repair);
        bench.assert_restores(&saved).await;
    }
}
