//! Reading a store that has lost data.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use sealstore_agent::{Error, Extract};
use sealstore_client::{Client, EmbeddedOptions};

use crate::support::*;

#[tokio::test]
async fn a_restore_goes_on_past_damage_and_leaves_no_wrong_file() {
    let mut bench = Bench::new().await;
    (0..40).for_each(|index| drop(bench.write(format!("{index:02}"), random(index, 300_000))));
    let saved = bench.save().await;
    bench.client.clone().close().await.unwrap();
    let store = bench.path("store");
    let files = describe(&store).into_keys().filter(|path| !path.starts_with("index"));
    let largest =
        files.map(|path| store.join(path)).max_by_key(|path| path.metadata().unwrap().len());
    // More than parity can mend.
    let container = File::options().write(true).open(largest.unwrap()).unwrap();
    container.write_all_at(&vec![0; 600_000], 1 << 20).unwrap();
    bench.client = Client::embedded(EmbeddedOptions::new(store, bench.path("home"))).await.unwrap();

    let (restored, report) = bench.restore(&saved, &Extract::new()).await;
    assert!((2..=8).contains(&report.totals.failures), "{report:?}");
    assert_eq!(fs::read_dir(&restored).unwrap().count() as u64, 40 - report.totals.failures);
    for index in 0..40 {
        let (name, right) = (format!("{index:02}"), random(index, 300_000));
        if !report.problems.iter().any(|problem| problem.path.ends_with(&name)) {
            assert!(fs::read(restored.join(name)).unwrap() == right);
            continue;
        }
        let mut bytes = Vec::new();
        let read = bench.open(&saved).await.cat(Some(&bench.source.join(name)), &mut bytes).await;
        assert!(matches!(read, Err(Error::Client(sealstore_client::Error::Damaged))), "{read:?}");
        assert!(right.starts_with(&bytes));
    }
}
