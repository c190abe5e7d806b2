//! Verifying a share of a copy, and what a store knows of its copies.

use std::{
    fs,
    path::{Path, PathBuf},
};

use sealstore_containers::{copies::CopyNotes, storage::LocalStorage};

use crate::harness::{Machine, noise};

/// The files under a folder, sorted.
pub(super) fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut all =
        Vec::from_iter(entries.flat_map(|it| if it.is_dir() { files(&it) } else { vec![it] }));
    all.sort();
    all
}

#[test]
fn the_usual_runs_find_and_mend_all_damage_in_turn() {
    let machine = Machine::with_store();
    for seed in 0..6 {
        machine.feed("backup --store s --name data -", &noise(seed, 50_000));
    }
    machine.ok("replicate --store s copy");
    let [containers, entries] = ["copy/containers", "copy/log"].map(|it| files(&machine.path(it)));
    let read = || Vec::from_iter(containers.iter().chain(&entries).map(|it| fs::read(it).ok()));
    let sound = read();
    fs::remove_file(&containers[0]).unwrap();
    for file in [&containers[1], &containers[containers.len() - 1], &entries[1]] {
        fs::write(file, vec![0; fs::read(file).unwrap().len()]).unwrap();
    }
    let run = machine.json("replicate --store s copy --verify-every 0d");
    assert_eq!((&run["verified_objects"], &run["copied_objects"]), (&0.into(), &0.into()));

    let all = (containers.len() + entries.len()) as u64;
    let verified =
        |_| machine.json("replicate --store s copy")["verified_objects"].as_u64().unwrap();
    let counts = Vec::from_iter((0..16).map(verified));
    assert!(counts.iter().all(|&count| 0 < count && count < all), "{counts:?}");
    assert!(read() == sound);
}

#[test]
fn the_status_and_the_metrics_show_how_old_each_copy_is() {
    let machine = Machine::with_store();
    machine.feed("backup --store s --name data -", b"data");
    assert!(machine.ok("status --store s").text().contains("No copy is known"));
    let server = machine.serve("--store s --metrics 127.0.0.1:0");
    let before = jiff::Timestamp::now().as_second() as u64;
    machine.ok("replicate --store s copy");
    let name = machine.path("copy").canonicalize().unwrap().display().to_string();
    let sample = format!("copy_last_success_timestamp_seconds{{copy=\"{name}\"}}");
    assert!(server.metric(&sample) >= Some(before));
    for way in ["--store s".into(), server.as_owner()] {
        let status = machine.json(&format!("status --strict {way}"));
        assert_eq!(status["copies"][0]["name"], *name);
        assert_eq!(status["copies"][0]["late"], false);
    }
    assert!(machine.json("status --store copy")["copies"][0]["name"].is_null());

    // A run that fails leaves the note as it is, which then grows old.
    let storage = LocalStorage::new(&machine.path("s"));
    let old = sealstore_containers::copies::CopyStatus {
        name: name.clone(),
        updated: before as i64 - 3 * 86_400,
        ..Default::default()
    };
    CopyNotes(&storage).record(&old).unwrap();
    fs::rename(machine.path("copy"), machine.path("unmounted")).unwrap();
    machine.run("replicate --store s copy").failed(1, "unmounted");
    assert_eq!(server.metric(&sample), Some(old.updated as u64));
    for way in ["--store s".into(), server.as_owner()] {
        let late = machine.run(&format!("status --strict {way}")).exited(1);
        assert!(late.text().contains(&format!("PROBLEM: the copy {name} was last updated")));
        assert!(late.text().contains(" 3d"), "{}", late.text());
        machine.ok(&format!("status --strict --max-copy-age 4d {way}"));
    }
    machine.ok("replicate --store s copy --retire");
    machine.run("replicate --store s copy --retire").failed(1, "knows of no copy");
    machine.ok(&format!("status --strict {}", server.as_owner()));
    assert_eq!(server.metric(&sample), None);
    server.stop();

    // A source that cannot be written to is still copied, and a promoted copy is no longer one.
    fs::remove_dir_all(machine.path("s/copies")).unwrap();
    machine.write("s/copies", "in the way");
    let run = machine.ok("replicate --store s other");
    assert!(run.stderr.contains("will not show this run"), "{}", run.stderr);
    machine.feed("backup --store other --name data -", b"more");
    assert_eq!(machine.json("status --store other")["copies"], serde_json::json!([]));
}
