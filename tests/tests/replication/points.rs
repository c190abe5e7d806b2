//! Going back, and deleting.

use std::{path::PathBuf, time::SystemTime};

use sealstore_replication::ReplicaError;

use super::Source;

#[tokio::test]
async fn a_point_lasts_until_it_has_been_replaced_for_long_enough() {
    let (mut source, start, mut states) = (Source::new().await, SystemTime::now(), Vec::new());
    source.back_up(1).await;
    for seed in 2..6 {
        if seed == 4 {
            source.back_up(seed).await
        } else {
            source.upheave(seed).await
        }
        source.replicate().unwrap();
        states.push((SystemTime::now(), source.history.clone()));
    }
    assert_eq!(source.replica().delete_replaced(states[0].0).unwrap(), 0);
    assert!(source.replica().delete_replaced(states[1].0).unwrap() > 0);
    for time in [start, states[0].0] {
        assert!(matches!(source.replica().rewind(time), Err(ReplicaError::NoSuchPoint)));
    }
    // Going back gives nothing up yet.
    for (time, history) in &states[1..] {
        source.replica().rewind(*time).unwrap();
        assert!(source.read_copy().await == *history);
    }

    source.replica().delete_replaced(SystemTime::now()).unwrap();
    assert_eq!(source.replica().points().unwrap().len(), 1);
    for folder in ["containers", "log"] {
        let names = |store: &str| -> Vec<PathBuf> {
            let files = source.site.files(&format!("{store}/{folder}")).into_iter();
            files.map(|file| file.file_name().unwrap().into()).collect()
        };
        assert_eq!(names("copy"), names("store"));
    }
    assert_eq!(source.site.files("copy/keys").len(), 2, "a header, and its sealed keys");
    assert!(source.read_copy().await == source.history);
}

#[tokio::test]
async fn a_lost_marker_loses_no_point() {
    let mut source = Source::new().await;
    for seed in 1..3 {
        source.back_up(seed).await;
        source.replicate().unwrap();
    }
    std::fs::remove_file(source.site.files("copy/replica").remove(0)).unwrap();
    assert_eq!(source.replica().points().unwrap().len(), 2);
    source.back_up(3).await;
    source.replicate().unwrap();
    assert_eq!(source.replica().points().unwrap().len(), 3);
    assert!(source.read_copy().await == source.history);
}
