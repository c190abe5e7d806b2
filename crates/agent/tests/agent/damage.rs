//! Reading a store that has lost data.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use sealstore_agent::{Error, Extract, Gap, Loss, Problem, ProblemKind, Saved};
use sealstore_client::{Client, EmbeddedOptions};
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
}

const HOLE: u64 = 1 << 20;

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

async fn gaps(bench: &Bench, saved: &Saved) -> Vec<Gap> {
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
    let mut bench = Bench::new().await;
    (0..40).for_each(|index| drop(bench.write(format!("{index:02}"), random(index, 300_000))));
    let saved = bench.save().await;
    let largest = bench.containers().into_iter().max_by_key(|path| path.metadata().unwrap().len());
    // More than parity can mend.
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
