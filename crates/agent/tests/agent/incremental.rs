//! What is read and sent again, and what is not.

use std::fs::{self, File};
use std::io::{self, Cursor, Read, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use rustix::fs::{IFlags, ioctl_getflags, ioctl_setflags};
use sealstore_agent::{Backup, Error, ProblemKind, Saved, Source};

use crate::support::*;

const MIB: usize = 1 << 20;

fn cache_files(bench: &Bench) -> Vec<PathBuf> {
    let tenant = fs::read_dir(bench.path("cache")).unwrap().next().unwrap().unwrap().path();
    fs::read_dir(tenant).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[tokio::test]
async fn an_unchanged_tree_is_neither_read_nor_sent() {
    let bench = Bench::new().await;
    for index in 0..2000 {
        bench.write(format!("{}/{index}", index % 7), random(index, index as usize * 6));
    }
    bench.save().await;
    // The third backup shows that the second wrote a complete cache file, although it read nothing.
    for round in 0..2 {
        fs::write(bench.path(&format!("beside-the-source-{round}")), "").unwrap();
        let again = bench.save().await;
        assert!(again.report.totals.bytes_new < 500);
        assert_eq!(again.report.totals.bytes_read, 0);
        assert!(again.bytes_sent < again.snapshot.size / 1000, "{}", again.bytes_sent);
        assert_eq!(cache_files(&bench).len(), 1);
    }
    let forced = bench.save_with(bench.backup().force(true)).await;
    assert!(forced.bytes_sent > forced.snapshot.size);
}

#[tokio::test]
async fn an_edit_inside_a_big_file_sends_little_even_after_a_backup_that_skipped_it() {
    let bench = Bench::new().await;
    let path = bench.write("big", random(1, 8 * MIB));
    bench.save().await;
    bench.write("a-neighbour-that-shifts-it", random(2, 5000));
    bench.save().await;
    File::options().write(true).open(path).unwrap().write_all_at(&[7; 1000], 3_000_000).unwrap();
    let saved = bench.save().await;
    assert!(saved.bytes_sent < 200_000, "{}", saved.bytes_sent);
    bench.assert_restores(&saved).await;
}

#[tokio::test]
async fn an_edit_that_keeps_size_and_mtime_is_seen_and_so_is_a_chmod() {
    let bench = Bench::new().await;
    let files =
        [("tiny", 10), ("large", 100_000)].map(|(name, len)| bench.write(name, random(1, len)));
    bench.save().await;
    for path in &files {
        let before = fs::metadata(path).unwrap();
        fs::write(path, random(2, before.len() as usize)).unwrap();
        set_mtime(path, before.mtime(), before.mtime_nsec());
    }
    bench.assert_restores(&bench.save().await).await;
    files.iter().for_each(|path| chmod(path, 0o604));
    let saved = bench.save().await;
    assert!(saved.report.totals.bytes_new < 1000);
    bench.assert_restores(&saved).await;
}

#[tokio::test]
async fn a_file_is_cut_as_the_same_bytes_from_a_stream_are() {
    let bench = Bench::new().await;
    let bytes = random(1, 3 * MIB + 17);
    bench.write("big", &bytes);
    bench.save().await;
    let backup = Backup::new("another name").cache_dir(bench.path("cache"));
    let saved =
        backup.run(&bench.client, Source::reader(Cursor::new(bytes.clone()))).await.unwrap();
    assert_eq!(saved.report.totals.bytes_new, 0);
    assert!(bench.cat(&saved, None).await == bytes);
}

#[tokio::test]
async fn a_lost_corrupt_stale_or_unwritable_cache_costs_only_time() {
    let bench = Bench::new().await;
    bench.fill();
    let size = bench.save().await.snapshot.size;
    for harm in ["corrupt", "stale", "lost", "unwritable"] {
        match harm {
            "corrupt" => {
                let file = File::options().write(true).open(&cache_files(&bench)[0]).unwrap();
                file.write_all_at(&[0xaa; 3], 72 + 32 * 5 + 20).unwrap();
            }
            "stale" => {
                let snapshots = bench.client.snapshots().await.unwrap();
                let ids: Vec<_> = snapshots.iter().map(|snapshot| snapshot.id).collect();
                bench.client.forget(&ids).await.unwrap();
            }
            _ => fs::remove_dir_all(bench.path("cache")).unwrap(),
        }
        if harm == "unwritable" {
            fs::write(bench.path("cache"), "in the way").unwrap();
        }
        let saved = bench.save().await;
        assert_eq!(saved.report.totals.bytes_read, size, "{harm}");
        let kinds: Vec<_> = saved.report.problems.iter().map(|problem| problem.kind).collect();
        assert_eq!(kinds, Vec::from_iter((harm == "unwritable").then_some(ProblemKind::Notice)));
        bench.assert_restores(&saved).await;
    }
}

#[tokio::test]
async fn an_interrupted_backup_resumes_from_its_checkpoint() {
    struct Broken;
    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(io::Error::other("unplugged"))
        }
    }
    let bench = Bench::new().await;
    let bytes = random(1, 8 * MIB);
    let backup = bench.backup().checkpoint_bytes(MIB as u64);
    let cut_short = Cursor::new(bytes[..7 * MIB].to_vec()).chain(Broken);
    let failed = backup.run(&bench.client, Source::reader(cut_short)).await;
    assert!(matches!(failed, Err(Error::Input(_))), "{failed:?}");
    assert!(bench.client.snapshots().await.unwrap().is_empty());

    let saved =
        backup.run(&bench.client, Source::reader(Cursor::new(bytes.clone()))).await.unwrap();
    assert!(saved.bytes_sent < 3 * MIB as u64, "{}", saved.bytes_sent);
    assert!(bench.cat(&saved, None).await == bytes);
    assert_eq!(cache_files(&bench).len(), 1);
}

#[tokio::test]
async fn files_are_counted_as_new_changed_and_unchanged() {
    let bench = Bench::new().await;
    let counts = |saved: &Saved| {
        let totals = saved.report.totals;
        (totals.files_new, totals.files_changed, totals.files_unchanged, saved.is_compared)
    };
    for (name, len) in [("a", 10), ("b", 10), ("empty", 0), ("short", 5000), ("long", MIB)] {
        bench.write(name, random(1, len));
    }
    assert_eq!(counts(&bench.save().await), (5, 0, 0, true));
    assert_eq!(counts(&bench.save().await), (0, 0, 5, true));
    // `b` shares a chunk with these, so it is read again although it has not changed.
    bench.write("a", random(2, 10));
    bench.write("c", "new");
    bench.write("long", random(2, MIB));
    assert_eq!(counts(&bench.save().await), (1, 2, 3, true));
    assert_eq!(counts(&bench.save_with(Backup::new("test")).await), (6, 0, 0, false));
    let other_job = Backup::new("other").cache_dir(bench.path("cache"));
    assert_eq!(counts(&bench.save_with(other_job).await), (6, 0, 0, true));
}

#[tokio::test]
async fn names_and_flags_are_recorded_and_outlive_the_cache() {
    let bench = Bench::new().await;
    let files = [("d/tiny", 10), ("short", 5000), ("long", MIB), ("empty", 0)];
    let mut paths = files.map(|(name, len)| bench.write(name, random(1, len))).to_vec();
    paths.push(bench.source.join("d"));
    let chattr = |path: &PathBuf| {
        let file = File::open(path)?;
        Ok::<_, io::Error>(ioctl_setflags(&file, ioctl_getflags(&file)? | IFlags::NODUMP)?)
    };
    bench.save().await;
    let flags = if paths.iter().try_for_each(chattr).is_ok() { IFlags::NODUMP.bits() } else { 0 };
    let user = Command::new("id").arg("-un").output().unwrap();
    let user = user.status.success().then(|| str::from_utf8(&user.stdout).unwrap().trim());
    for round in 0..3 {
        let saved = bench.save().await;
        assert!(round == 0 || saved.report.totals.bytes_read == 0);
        for path in &paths {
            let entry = bench.open(&saved).await.entry(path).await.unwrap();
            assert_eq!((entry.flags, entry.user.as_deref()), (flags, user), "{round} {path:?}");
        }
    }
}

#[tokio::test]
async fn a_second_write_through_a_mapping_is_saved() {
    let bench = Bench::new().await;
    let path = bench.write("db", [b'0'; 4096]);
    let script = "import mmap, sys\n\
        file = open(sys.argv[1], 'r+b'); memory = mmap.mmap(file.fileno(), 0)\n\
        for line in sys.stdin: memory[0] = ord(line[0]); print(flush=True)";
    let mut python = Command::new("python3");
    python.args(["-c", script]).arg(&path).stdin(Stdio::piped()).stdout(Stdio::piped());
    let Ok(mut writer) = python.spawn() else { return };
    for digit in ['1', '2', '3'] {
        writeln!(writer.stdin.as_ref().unwrap(), "{digit}").unwrap();
        writer.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        assert_eq!(bench.cat(&bench.save().await, Some(&path)).await[0], digit as u8);
    }
    assert!(writer.wait().unwrap().success());
}
