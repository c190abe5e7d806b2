//! Trees come back exactly.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::path::Path;

use rustix::fs::{CWD, Mode, OFlags, mkdirat, openat};
use sealstore_agent::{Extract, Source};

use crate::support::*;

#[tokio::test]
async fn one_of_everything_comes_back_also_from_the_cache() {
    let bench = Bench::new().await;
    bench.fill();
    let first = bench.save().await;
    assert_eq!(first.report.problems, []);
    assert!(first.snapshot.size < 2 << 20, "holes and hard links take no room");
    bench.assert_restores(&first).await;

    let second = bench.save().await;
    assert_eq!(second.report.totals.bytes_read, 0);
    assert_eq!(second.report.totals.bytes, first.report.totals.bytes);
    bench.assert_restores(&second).await;
}

#[tokio::test]
async fn a_source_with_no_name_gives_the_target_its_metadata() {
    let bench = Bench::new().await;
    bench.write("sub/f", "x");
    chmod(&bench.source, 0o750);
    let source = Source::paths([bench.source.join("sub/..")]);
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    for _ in 0..2 {
        bench.restore(&saved, &Extract::new()).await;
        assert_same(&bench.source, &bench.path("target"));
    }
}

#[tokio::test]
async fn a_thousand_levels_and_a_path_far_over_4096_bytes() {
    const NAME: &str = "a-directory";
    fn descend(top: &Path, mut visit: impl FnMut(usize, &OwnedFd)) {
        let mut dir = openat(CWD, top, OFlags::DIRECTORY, Mode::empty()).unwrap();
        for depth in 0..1000 {
            visit(depth, &dir);
            dir = openat(&dir, NAME, OFlags::DIRECTORY, Mode::empty()).unwrap();
        }
    }
    let open = |dir: &OwnedFd, flags| File::from(openat(dir, "z", flags, Mode::RWXU).unwrap());
    let bench = Bench::new().await;
    // Each file sorts after the directory beside it, so the walk must find its way back up.
    descend(&bench.source, |depth, dir| {
        mkdirat(dir, NAME, Mode::RWXU).unwrap();
        write!(open(dir, OFlags::CREATE | OFlags::WRONLY), "{depth}").unwrap();
    });
    let saved = bench.save().await;
    assert_eq!((saved.report.totals.files, &saved.report.problems[..]), (1000, &[][..]));
    assert_eq!(bench.save().await.report.totals.bytes_read, 0);
    let (restored, report) = bench.restore(&saved, &Extract::new()).await;
    assert_eq!(report.problems, []);
    descend(&restored, |depth, dir| {
        let mut text = String::new();
        open(dir, OFlags::RDONLY).read_to_string(&mut text).unwrap();
        assert_eq!(text, depth.to_string());
    });
    let deepest = bench.source.join([NAME; 999].join("/")).join("z");
    assert_eq!(bench.cat(&saved, Some(&deepest)).await, b"999");
    // The standard library would take a descriptor for each level, and starve the other tests.
    let mut remove = std::process::Command::new("rm");
    assert!(remove.arg("-rf").args([&bench.source, &restored]).status().unwrap().success());
}

#[tokio::test]
async fn odd_names_are_listed_escaped() {
    let bench = Bench::new().await;
    bench.fill();
    let names = bench.names(&bench.save().await).await;
    for name in [r"bad-\xfe", r"bad-\xff", r"new\nline", r"\x1b[2J"] {
        assert!(names.iter().any(|listed| listed == name), "{name}");
    }
}

#[tokio::test]
async fn a_tree_that_many_threads_read_and_write_comes_back_and_has_one_layout() {
    let bench = Bench::new().await;
    // Sizes around each one at which a file takes another way.
    let sizes = [0, 1, 1024, 1025, 9000, 256 << 10, (256 << 10) + 1, 512 << 10, (512 << 10) + 1];
    for index in 0..900 {
        let size = if index % 50 < sizes.len() { sizes[index % 50] } else { index * 13 };
        let name = format!("{}/{}/{index}", index % 11, index % 7);
        let path = bench.write(name, random(index as u64, size));
        match index % 97 {
            0 => std::fs::hard_link(&path, bench.source.join(format!("link-{index}"))).unwrap(),
            1 => set_xattr(&path, "user.note", b"kept"),
            _ => {}
        }
    }
    bench.write("5/long", random(0, (4 << 20) + 70_000));
    for directory in 0..11 {
        let path = bench.source.join(directory.to_string());
        set_mtime(&path, 1_000_000 + directory, 5);
        chmod(&path, 0o750);
    }
    let first = bench.save().await;
    assert_eq!(first.report.problems, []);
    bench.assert_restores(&first).await;
    let (_, report) = bench.restore(&first, &Extract::new()).await;
    assert_eq!(report.totals.bytes, first.report.totals.bytes);
    assert_eq!(report.totals.files, first.report.totals.files);

    // Nothing is read ahead for this one, and its manifest has the same offsets all the same.
    let second = bench.save().await;
    assert_eq!(second.report.totals.bytes_read, 0);
    assert!(second.report.totals.bytes_new < 500, "{:?}", second.report.totals);
}
