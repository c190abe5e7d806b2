//! Import and export, checked against GNU tar.

mod attributes;
mod crafted;
mod inputs;
mod old_forms;

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Cursor;
use std::path::PathBuf;
use std::process::Command;

use rand::prelude::*;
use sealstore_agent::{Error, Extract, Kind, ProblemKind, Result, Saved, Source};
use tar::EntryType;

use crate::support::*;

const ALL_XATTRS: [&str; 2] = ["--xattrs", "--xattrs-include=*"];

fn gnu_tar(options: &[&str], rest: &[&dyn AsRef<OsStr>]) -> Vec<u8> {
    let output = Command::new("tar").args(options).args(rest).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

async fn import(bench: &Bench, archive: Vec<u8>) -> Result<Saved> {
    bench.backup().run(&bench.client, Source::tar(Cursor::new(archive))).await
}

/// The path of each entry that is no directory.
async fn files(bench: &Bench, saved: &Saved) -> Vec<String> {
    let (mut archive, mut paths) = (bench.open(saved).await, Vec::new());
    let mut entries = archive.list("").await.unwrap();
    while let Some(entry) = entries.next().await.unwrap() {
        paths.extend((entry.kind != Kind::Directory).then(|| entry.path.to_string()));
    }
    paths
}

/// Checks for exactly these problems, each given by its kind and a part of its text.
#[track_caller]
fn assert_problems(saved: &Saved, expected: &[(ProblemKind, &str)]) {
    let problems = &saved.report.problems;
    assert_eq!(problems.len(), expected.len(), "{problems:?}");
    for (problem, (kind, text)) in problems.iter().zip(expected) {
        assert!(problem.kind == *kind && problem.to_string().contains(text), "{problem:?}");
    }
    assert_eq!(saved.snapshot.incomplete, expected.iter().any(|(kind, _)| kind.is_failure()));
}

#[track_caller]
fn assert_refused(result: Result<Saved>, text: &str) {
    assert!(matches!(&result, Err(Error::BadTar(why)) if why.contains(text)), "{result:?}");
}

/// Unpacks `archive` with GNU tar into a new folder called `name`.
fn unpack(bench: &Bench, archive: &[u8], options: &[&str], name: &str) -> PathBuf {
    let (path, folder) = (bench.path("unpack.tar"), bench.path(name));
    fs::write(&path, archive).unwrap();
    fs::remove_dir_all(&folder).ok();
    fs::create_dir(&folder).unwrap();
    gnu_tar(options, &[&"-xpf", &path, &"-C", &folder]);
    folder
}

/// Imports `archive`, and checks that its folder `d` restores as GNU tar unpacks it.
async fn import_as_gnu_tar(bench: &Bench, archive: Vec<u8>, options: &[&str]) -> Saved {
    let unpacked = unpack(bench, &archive, options, "unpacked");
    let saved = import(bench, archive).await.unwrap();
    fs::remove_dir_all(bench.path("target")).ok();
    bench.restore(&saved, &Extract::new()).await;
    assert_same(&unpacked.join("d"), &bench.path("target/d"));
    saved
}

async fn export(bench: &Bench, saved: &Saved) -> Vec<u8> {
    let out = File::create(bench.path("export.tar")).unwrap();
    bench.open(saved).await.export_tar(out, &Extract::new()).await.unwrap();
    fs::read(bench.path("export.tar")).unwrap()
}

#[tokio::test]
async fn gnu_tar_unpacks_an_export_exactly_and_so_does_an_import() {
    let bench = Bench::new().await;
    bench.fill();
    if !is_root() {
        // GNU tar 1.34 cannot write a read-only file that has attributes.
        chmod(&bench.source.join("sizes/1025"), 0o600);
    }
    let (mut archive, path) = (bench.open(&bench.save().await).await, bench.path("out.tar"));
    archive.export_tar(File::create(&path).unwrap(), &Extract::new()).await.unwrap();
    fs::create_dir(bench.path("target")).unwrap();
    gnu_tar(&ALL_XATTRS, &[&"-xpf", &path, &"-C", &bench.path("target")]);
    assert_same(&bench.source, &bench.restored());

    fs::remove_dir_all(bench.path("target")).unwrap();
    bench.assert_restores(&import(&bench, fs::read(path).unwrap()).await.unwrap()).await;
}

#[tokio::test]
async fn imports_each_pax_sparse_format_exactly() {
    let bench = Bench::new().await;
    bench.fill();
    for version in ["0.0", "0.1", "1.0"] {
        let sparse = format!("--sparse-version={version}");
        let archive = gnu_tar(&ALL_XATTRS, &[&"--posix", &sparse, &"-Scf-", &bench.source]);
        bench.assert_restores(&import(&bench, archive).await.unwrap()).await;
    }
}

#[tokio::test]
async fn imports_the_gnu_format_as_gnu_tar_unpacks_it() {
    let bench = Bench::new().await;
    bench.fill();
    let (path, unpacked) = (bench.path("in.tar"), bench.path("unpacked"));
    gnu_tar(&["--format=gnu", "-Scf"], &[&path, &"-C", &bench.source, &"."]);
    fs::create_dir(&unpacked).unwrap();
    gnu_tar(&["-xpf"], &[&path, &"-C", &unpacked]);
    bench.restore(&import(&bench, fs::read(path).unwrap()).await.unwrap(), &Extract::new()).await;
    assert_same(&unpacked, &bench.path("target"));
}

fn archive_of(members: &[(&str, EntryType, &str)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for &(name, kind, text) in members {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        let (content, target) = if kind == EntryType::Regular { (text, "") } else { ("", text) };
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(content.len() as u64);
        header.set_cksum();
        builder.append(&header, content.as_bytes()).unwrap();
    }
    builder.into_inner().unwrap()
}

#[tokio::test]
async fn unsafe_members_are_named_and_later_ones_win() {
    let bench = Bench::new().await;
    let archive = archive_of(&[
        ("z/deep/f", EntryType::Regular, "old"),
        ("link", EntryType::Link, "z/deep/f"),
        ("z/deep/f", EntryType::Regular, "new"),
        ("d", EntryType::Symlink, "../outside"),
        ("d/f", EntryType::Regular, "evil"),
        ("a/../../f", EntryType::Regular, "evil"),
        ("steal", EntryType::Link, "/etc/passwd"),
        ("/../top", EntryType::Regular, "top"),
    ]);
    let saved = import(&bench, archive).await.unwrap();
    let skipped: Vec<_> = saved.report.problems.iter().map(|p| p.path.to_str().unwrap()).collect();
    assert_eq!(skipped, ["a/../../f", "steal", "d/f"]);
    let problems = bench.restore(&saved, &Extract::new()).await.1.problems;
    assert_eq!(Vec::from_iter(problems.iter().map(|it| it.kind)), [ProblemKind::Unsaved; 3]);
    for (name, text) in [("z/deep/f", "new"), ("link", "old"), ("top", "top")] {
        assert_eq!(fs::read_to_string(bench.path("target").join(name)).unwrap(), text);
    }
}

#[tokio::test]
async fn a_truncated_or_foreign_input_makes_no_snapshot() {
    let bench = Bench::new().await;
    let whole =
        archive_of(&[("a", EntryType::Regular, "a"), ("b", EntryType::Regular, &"b".repeat(5000))]);
    let cuts = [0, 100, 512, 600, 1100, 3000, whole.len() - 1025].map(|len| whole[..len].to_vec());
    for input in cuts.into_iter().chain([random(1, 5000)]) {
        let result = import(&bench, input).await;
        assert!(matches!(result, Err(Error::BadTar(_))), "{result:?}");
    }
    assert!(bench.client.snapshots().await.unwrap().is_empty());
}

#[tokio::test]
async fn altered_archives_give_an_error_or_a_readable_snapshot() {
    let bench = Bench::new().await;
    File::create(bench.write("d/sparse", "")).unwrap().set_len(1 << 20).unwrap();
    bench.write("d/".repeat(60) + "f", "f");
    let mut rng = StdRng::seed_from_u64(1);
    for format in ["--format=gnu", "--posix"] {
        let names = ["d/sparse".to_owned(), "d/".repeat(60) + "f"];
        let good = gnu_tar(&[format, "-b1", "-Scf-", "-C"], &[&bench.source, &names[0], &names[1]]);
        let used: Vec<usize> = (0..good.len()).filter(|&at| good[at] != 0).collect();
        for _ in 0..60 {
            let (mut bytes, at) = (good.clone(), *used.choose(&mut rng).unwrap());
            bytes[at] = *b"\0\n079/.-Sx\x80\xff".choose(&mut rng).unwrap();
            let block = &mut bytes[at / 512 * 512..][..512];
            if block[257..].starts_with(b"ustar") {
                let mut header = tar::Header::from_byte_slice(block).clone();
                header.set_cksum();
                block.copy_from_slice(header.as_bytes());
            }
            match import(&bench, bytes).await {
                Ok(saved) => {
                    let mut archive = bench.open(&saved).await;
                    let report = archive.export_tar(std::io::sink(), &Extract::new()).await;
                    assert_eq!(report.unwrap().problems.len() as u64, saved.report.totals.failures);
                }
                Err(error) => assert!(matches!(error, Error::BadTar(_)), "{error}"),
            }
        }
    }
}
