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

#[test]
fn a_note_that_cannot_be_read_is_a_problem() {
    let machine = Machine::with_store();
    machine.ok("replicate --store s copy");
    files(&machine.path("s/copies")).iter().for_each(|note| fs::write(note, "junk").unwrap());
    let status = machine.run("status --strict --store s").exited(1);
    assert!(status.text().contains("a note under copies/"), "{}", status.text());
    let server = machine.serve("--store s --metrics 127.0.0.1:0");
    let sample = "copy_last_success_timestamp_seconds{copy=\"(unreadable note)\"}";
    assert_eq!(server.metric(sample), Some(0));
    machine.ok("replicate --store s copy");
    machine.ok(&format!("status --strict {}", server.as_owner()));
    server.stop();
}

#[test]
fn the_status_of_a_copy_says_that_it_was_rewound_or_has_lost_its_note() {
    let machine = Machine::with_store();
    machine.ok("replicate --store s copy");
    machine.feed("backup --store s --name data -", b"data");
    let between = jiff::Timestamp::now();
    machine.ok("replicate --store s copy");
    let own = || machine.json("status --store copy")["copies"][0].clone();
    let newest = own();
    assert_eq!(newest["rewound"], false);

    machine.ok(&format!("replicate copy --rewind {between}"));
    assert!(own()["rewound"] == true && own()["log_entry"].as_u64() < newest["log_entry"].as_u64());
    assert!(machine.ok("status --store copy").text().contains("(this store, rewound)"));
    machine.ok(&format!("replicate copy --rewind {}", jiff::Timestamp::now()));
    assert_eq!((&own()["rewound"], &own()["updated"]), (&false.into(), &newest["updated"]));

    machine.ok("status --strict --store copy");
    fs::remove_dir_all(machine.path("copy/copies")).unwrap();
    let status = machine.run("status --strict --store copy").exited(1);
    assert!(status.text().contains("a note under copies/"), "{}", status.text());
    machine.ok("replicate --store s copy");
    machine.ok("status --strict --store copy");
}

#[test]
fn swapping_the_source_and_the_target_is_pointed_out_and_loses_nothing() {
    let machine = Machine::with_store();
    machine.feed("backup --store s --name data -", b"first");
    for line in ["replicate --store s copy", "replicate --store copy third"].repeat(2) {
        assert!(!machine.ok(line).stderr.contains("swapped"), "{line}");
    }
    assert!(machine.ok("replicate --store copy s").stderr.contains("swapped"));
    machine.feed("backup --store s --name data -", b"second");
    machine.ok("replicate --store s copy");
    assert_eq!(machine.ok("cat data --store s").text(), "second");
}

#[test]
fn a_share_mends_the_whole_log_if_it_needs_that_and_a_loss_is_no_good_run() {
    let machine = Machine::with_store();
    for seed in 0..6 {
        machine.feed("backup --store s --name data -", &noise(seed, 50_000));
    }
    machine.ok("replicate --store s copy");
    let entries = files(&machine.path("copy/log"));
    let spares = files(&machine.path("copy/spares/0"));
    for at in 1..entries.len() - 1 {
        [&entries[at], &spares[at]].iter().for_each(|file| fs::write(file, "junk").unwrap());
    }
    for file in ["s/containers", "copy/containers"].iter().flat_map(|it| files(&machine.path(it))) {
        fs::write(file, "junk").unwrap();
    }
    fs::remove_dir_all(machine.path("s/copies")).unwrap();
    machine.run("replicate --store s copy").exited(3);
    assert!(entries.iter().all(|file| fs::read(file).unwrap() != b"junk"));
    assert!(!machine.has("s/copies"));
}

#[test]
fn part_of_a_container_is_not_trusted_once_the_entries_of_its_run_are_gone() {
    let machine = Machine::with_store();
    machine.feed("backup --store s --name old -", &noise(0, 50_000));
    machine.ok("replicate --store s copy");
    let log = || ["copy/log", "copy/spares/0"].map(|it| files(&machine.path(it))).concat();
    let (shown, old) = (log(), files(&machine.path("s/containers")));
    machine.feed("backup --store s --name new -", &noise(1, 500_000));
    let new = files(&machine.path("s/containers")).into_iter().filter(|it| !old.contains(it));
    let real = new.max_by_key(|file| fs::metadata(file).unwrap().len()).unwrap();
    let part = machine.path("copy").join(real.strip_prefix(machine.path("s")).unwrap());

    // One run leaves a part, and the next gets no further than deleting the first one's entries.
    fs::rename(&real, machine.path("aside")).unwrap();
    (0..2).for_each(|_| _ = machine.run("replicate --store s copy").exited(1));
    fs::rename(machine.path("aside"), &real).unwrap();
    log().iter().filter(|it| !shown.contains(it)).for_each(|it| fs::remove_file(it).unwrap());
    fs::create_dir_all(part.parent().unwrap()).unwrap();
    fs::write(&part, &fs::read(&real).unwrap()[..1000]).unwrap();

    let last = files(&machine.path("s/log")).pop().unwrap();
    machine.ok("forget old --store s");
    machine.ok("gc --now --max-waste 0 --store s");
    assert!(!last.exists(), "the log was shortened");
    machine.ok("replicate --store s copy --verify-every 0d");
    assert!(fs::read(part).unwrap() == fs::read(real).unwrap());
}
