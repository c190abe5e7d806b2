//! Restores into targets that are not empty, and restores of a part.

use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

use sealstore_agent::{Error, Extract, Patterns};

use crate::support::*;

fn only(pattern: &str) -> Extract {
    Extract::new().include(Patterns::new([pattern]).unwrap())
}

#[tokio::test]
async fn twice_into_one_place_with_changes_between() {
    let bench = Bench::new().await;
    bench.fill();
    let saved = bench.save().await;
    bench.assert_restores(&saved).await;
    let at = |name| bench.restored().join(name);
    fs::write(at("sizes/700000"), "short").unwrap();
    fs::remove_file(at("third")).unwrap();
    fs::create_dir(at("third")).unwrap();
    fs::remove_dir(at("empty")).unwrap();
    fs::write(at("empty"), "a file now").unwrap();
    set_xattr(&at("tiny"), "user.stray", b"1");
    set_xattr(&at("sizes"), "system.posix_acl_default", &acl());
    bench.assert_restores(&saved).await;
}

#[tokio::test]
async fn links_in_the_target_are_replaced_and_never_written_through() {
    let bench = Bench::new().await;
    for name in ["d/f", "soft", "hard"] {
        bench.write(name, "restored");
    }
    let (outside, restored) = (bench.path("outside"), bench.restored());
    fs::create_dir_all(&restored).unwrap();
    fs::create_dir(&outside).unwrap();
    fs::write(outside.join("f"), "precious").unwrap();
    symlink(&outside, restored.join("d")).unwrap();
    symlink(outside.join("f"), restored.join("soft")).unwrap();
    fs::hard_link(outside.join("f"), restored.join("hard")).unwrap();
    let before = describe(&outside);
    bench.assert_restores(&bench.save().await).await;
    assert_eq!(describe(&outside), before);
}

#[tokio::test]
async fn a_link_on_the_way_to_a_source_is_neither_followed_nor_replaced() {
    let bench = Bench::new().await;
    bench.write("f", "f");
    let parent = bench.restored().parent().unwrap().to_owned();
    fs::create_dir_all(parent.parent().unwrap()).unwrap();
    fs::create_dir(bench.path("outside")).unwrap();
    symlink(bench.path("outside"), &parent).unwrap();
    let (_, report) = bench.restore(&bench.save().await, &Extract::new()).await;
    assert_eq!(report.totals.failures, 3);
    assert!(parent.is_symlink() && fs::read_dir(parent).unwrap().next().is_none());
}

#[tokio::test]
async fn what_the_snapshot_lacks_is_left_alone() {
    let bench = Bench::new().await;
    bench.write("f", "f");
    bench.write("g", "g");
    fs::create_dir_all(bench.restored().join("f/precious")).unwrap();
    let (restored, report) = bench.restore(&bench.save().await, &Extract::new()).await;
    assert!(report.totals.failures == 1 && report.problems[0].path.ends_with("f"));
    assert!(restored.join("f/precious").exists() && restored.join("g").exists());
    assert_eq!(fs::read_dir(restored).unwrap().count(), 2, "no temporary file stays");
}

#[tokio::test]
async fn read_only_directories_with_children_need_no_privilege() {
    let bench = Bench::new().await;
    let file = bench.write("locked/inner/f", "f");
    set_xattr(&file, "user.a", b"1");
    fs::hard_link(&file, bench.source.join("z")).unwrap();
    let set_modes = |top: &std::path::Path, mode| {
        ["locked/inner/f", "locked/inner", "locked"].map(|name| chmod(&top.join(name), mode))
    };
    set_modes(&bench.source, 0o555);
    obey_permissions();
    let saved = bench.save().await;
    bench.assert_restores(&saved).await;
    bench.assert_restores(&saved).await;
    set_modes(&bench.source, 0o755);
    set_modes(&bench.restored(), 0o755);
}

#[tokio::test]
async fn a_hard_link_reaches_into_a_directory_that_ends_up_closed() {
    let mut tar = tar::Builder::new(Vec::new());
    let header = |kind, mode| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(0);
        header
    };
    tar.append_data(&mut header(tar::EntryType::Directory, 0), "closed", &[][..]).unwrap();
    tar.append_data(&mut header(tar::EntryType::Regular, 0), "closed/f", &[][..]).unwrap();
    tar.append_link(&mut header(tar::EntryType::Link, 0), "z", "closed/f").unwrap();
    let source = sealstore_agent::Source::tar(std::io::Cursor::new(tar.into_inner().unwrap()));
    let bench = Bench::new().await;
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    obey_permissions();
    for _ in 0..2 {
        assert_eq!(bench.restore(&saved, &Extract::new()).await.1.problems, []);
        assert_eq!(fs::metadata(bench.path("target/z")).unwrap().nlink(), 2);
        assert_eq!(mode(&bench.path("target/closed")), 0);
    }
    chmod(&bench.path("target/closed"), 0o700);
}

#[tokio::test]
async fn a_partial_restore_gives_parents_their_metadata_and_links_their_content() {
    let bench = Bench::new().await;
    let first = bench.write("a/first", random(1, 3000));
    bench.write("private/deep/other", "other");
    for name in ["wanted.1", "wanted.2"] {
        fs::hard_link(&first, bench.source.join("private/deep").join(name)).unwrap();
    }
    chmod(&bench.source.join("private"), 0o710);
    let saved = bench.save().await;
    let anchored = format!("{}/private/deep/wanted.*", bench.source.display());
    for pattern in ["wanted.*", "deep/wanted.?", &anchored] {
        let (restored, report) = bench.restore(&saved, &only(pattern)).await;
        assert_eq!(report.problems, []);
        let mut expected = describe(&bench.source);
        expected.retain(|path, _| !path.starts_with("a") && !path.ends_with("other"));
        assert_eq!(describe(&restored), expected);
        fs::remove_dir_all(bench.path("target")).unwrap();
    }
    let nothing = bench.open(&saved).await.restore(bench.path("target"), &only("typo")).await;
    assert!(matches!(nothing, Err(Error::NothingMatched)) && !bench.path("target").exists());
    let (restored, _) = bench.restore(&saved, &only("private")).await;
    assert_same(&bench.source.join("private"), &restored.join("private"));
}
