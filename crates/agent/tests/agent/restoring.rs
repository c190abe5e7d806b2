//! Restores into targets that are not empty, and restores of a part.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use sealstore_agent::{
    Error, Extract, Patterns, ProblemKind, RestoreOptions, Saved, Source, escape,
};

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
    let set_modes = |top: &Path, mode| {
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
async fn links_and_verification_reach_what_ends_up_closed() {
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
    let mut write_only = header(tar::EntryType::Regular, 0o200);
    write_only.set_size(4);
    tar.append_data(&mut write_only, "drop", &b"data"[..]).unwrap();
    tar.append_link(&mut header(tar::EntryType::Link, 0), "z", "closed/f").unwrap();
    let source = sealstore_agent::Source::tar(std::io::Cursor::new(tar.into_inner().unwrap()));
    let bench = Bench::new().await;
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    obey_permissions();
    for verifies in [false, true] {
        let (mut archive, options) =
            (bench.open(&saved).await, RestoreOptions::new().verify(verifies));
        let report = archive.restore_with(bench.path("target"), &Extract::new(), &options).await;
        assert_eq!(report.unwrap().problems, []);
        assert_eq!(fs::metadata(bench.path("target/z")).unwrap().nlink(), 2);
        let modes = ["closed", "z", "drop"].map(|name| mode(&bench.path("target").join(name)));
        assert_eq!(modes, [0, 0, 0o200]);
    }
    let (top, options) = (bench.path("top"), RestoreOptions::new().verify(true));
    let (mut archive, extract) = (bench.open(&saved).await, Extract::new().subfolder("closed"));
    let report = archive.restore_with(&top, &extract, &options).await.unwrap();
    assert_eq!((report.problems, mode(&top)), (vec![], 0));
    [top, bench.path("target/closed")].iter().for_each(|path| chmod(path, 0o700));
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

/// Imports a tar archive of files that hold their own names. `adjust` may change each header, and
/// returns pax records for it.
async fn import(
    bench: &Bench,
    names: &[&[u8]],
    adjust: impl Fn(&mut tar::Header) -> Vec<(&'static str, Vec<u8>)>,
) -> Saved {
    let mut tar = tar::Builder::new(Vec::new());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_mode(0o644);
        header.set_uid(rustix::process::geteuid().as_raw().into());
        header.set_gid(rustix::process::getegid().as_raw().into());
        header.set_size(name.len() as u64);
        let records = adjust(&mut header);
        tar.append_pax_extensions(records.iter().map(|(key, value)| (*key, &value[..]))).unwrap();
        tar.append_data(&mut header, OsStr::from_bytes(name), *name).unwrap();
    }
    let source = Source::tar(std::io::Cursor::new(tar.into_inner().unwrap()));
    Box::pin(bench.backup().run(&bench.client, source)).await.unwrap()
}

/// What the files under `top` hold, in order.
fn contents(top: &Path) -> Vec<Vec<u8>> {
    let mut all: Vec<_> =
        describe(top).keys().filter_map(|it| fs::read(top.join(it)).ok()).collect();
    all.sort();
    all
}

#[tokio::test]
async fn directories_that_were_not_asked_for_keep_what_they_have() {
    let bench = Bench::new().await;
    let saved = import(&bench, &[b"tmp/f"], |_| Vec::new()).await;
    let tmp = bench.path("target/tmp");
    fs::create_dir_all(tmp.join("mine")).unwrap();
    set_xattr(&tmp, "system.posix_acl_default", &acl());
    chmod(&tmp, 0o1777);
    // All but the time, which follows the names in it.
    let metadata = |path: &Path| {
        set_mtime(path, 1, 0);
        describe(path).remove(Path::new(""))
    };
    let (before, delete) = (metadata(&tmp), RestoreOptions::new().delete(true));
    let mut archive = bench.open(&saved).await;
    let report =
        archive.restore_with(bench.path("target"), &Extract::new(), &delete).await.unwrap();
    assert_eq!((report.problems, metadata(&tmp), mode(&tmp.join("f"))), (vec![], before, 0o644));
    assert!(tmp.join("mine").exists());
    assert!(rustix::fs::getxattr(tmp.join("f"), "system.posix_acl_access", &mut [0; 99]).is_err());

    bench.write("parent/f", "f");
    let source = Source::paths([bench.source.join("parent/..")]);
    let saved = bench.backup().run(&bench.client, source).await.unwrap();
    let (target, parent) = (bench.path("target"), bench.path("target/parent"));
    fs::create_dir(&parent).unwrap();
    [&target, &parent].iter().for_each(|path| set_xattr(path, "user.mine", b"1"));
    chmod(&parent, 0o500);
    let before = (metadata(&target), metadata(&parent));
    obey_permissions();
    assert_eq!(bench.restore(&saved, &only("parent/f")).await.1.problems, []);
    assert_eq!((metadata(&target), metadata(&parent)), before);
    assert_eq!(bench.restore(&saved, &Extract::new()).await.1.problems, []);
    assert_eq!((metadata(&target), mode(&parent)), (before.0, mode(&bench.source.join("parent"))));
}

#[tokio::test]
async fn a_path_from_a_listing_selects_exactly_that_file() {
    let bench = Bench::new().await;
    let odd: [&[u8]; 16] = [
        b"etc/hosts",
        b"a[1]",
        b"a*",
        b"a?",
        b"{a,b}",
        b"a{b",
        b"!a",
        b"#a",
        b"a ",
        b" a",
        b"a\nb",
        br"a\nb",
        b"a\xff",
        br"a\x2db",
        br"a\",
        b"a",
    ];
    let others: [&[u8]; 6] = [b"x/etc/hosts", b"x/a", b"a1", b"b", b"a-b", b"anb"];
    let saved = import(&bench, &[&odd[..], &others].concat(), |_| Vec::new()).await;
    for name in odd {
        let shown = escape(name).to_string();
        let extract = Extract::new().also_include(&shown);
        assert_eq!(bench.restore(&saved, &extract).await.1.problems, []);
        assert_eq!(contents(&bench.path("target")), [name], "{shown}");
        assert_eq!(bench.open(&saved).await.resolve(&shown).await.unwrap().as_bytes(), name);
        fs::remove_dir_all(bench.path("target")).unwrap();
    }
    let but = ["etc/hosts", "a[1]", "a"].iter().fold(Extract::new(), Extract::also_exclude);
    assert_eq!(bench.restore(&saved, &but).await.1.totals.files, 22 - 4);
    assert!(["a1", "x/etc/hosts"].iter().all(|name| bench.path("target").join(name).exists()));
}

#[tokio::test]
async fn each_include_that_matches_nothing_is_named() {
    let bench = Bench::new().await;
    let saved = import(&bench, &[b"d/a.txt", b"d/b"], |_| Vec::new()).await;
    let texts = ["a.*", "typo", "*.txt", "d", "/b", "*.tx"];
    let extract = Extract::new().include(Patterns::new(texts).unwrap());
    let exported = bench.open(&saved).await.export_tar(std::io::sink(), &extract).await.unwrap();
    for report in [bench.restore(&saved, &extract).await.1, exported] {
        let named = report.problems.iter().map(|it| (it.kind, it.path.to_str().unwrap()));
        assert!(
            named.eq(["typo", "/b", "*.tx"].map(|it| (ProblemKind::Unmatched, it))),
            "{report:?}"
        );
        assert_eq!((report.totals.files, report.is_complete()), (2, false));
    }
}

#[tokio::test]
async fn a_subfolder_or_a_file_comes_without_its_parents() {
    let bench = Bench::new().await;
    bench.fill();
    let (saved, target) = (bench.save().await, bench.path("target"));
    let of = |name| Extract::new().subfolder(bench.source.join(name));
    assert_eq!(bench.restore(&saved, &of("sizes")).await.1.problems, []);
    assert_same(&bench.source.join("sizes"), &target);
    fs::remove_dir_all(&target).unwrap();

    bench.restore(&saved, &of("third")).await;
    let listed = sealstore_agent::TreePath::new(bench.source.join("tiny/20")).to_string();
    bench
        .restore(&saved, &of("tiny").also_include("/1?").also_include(listed).also_exclude("11"))
        .await;
    assert_eq!(fs::read_dir(&target).unwrap().count(), 1 + 10);
    assert!(["third", "10", "20"].iter().all(|name| target.join(name).is_file()));
    let missing = bench.open(&saved).await.restore(&target, &of("typo")).await;
    assert!(matches!(missing, Err(Error::NotFound(_))), "{missing:?}");
}

#[tokio::test]
async fn a_name_that_is_too_long_gets_a_substitute_that_later_restores_find() {
    let bench = Bench::new().await;
    let long = "n".repeat(2000);
    let names = [format!("d/{long}.txt"), format!("{long}/f"), "short".into()];
    let names = names.each_ref().map(|name| name.as_bytes());
    let (saved, target) = (import(&bench, &names, |_| Vec::new()).await, bench.path("target"));
    for fetches in [true, false] {
        let options = RestoreOptions::new().delete(true).verify(true);
        let mut archive = bench.open(&saved).await;
        let report = archive.restore_with(&target, &Extract::new(), &options).await.unwrap();
        assert_eq!((report.totals.failures, report.totals.bytes_read > 0), (2, fetches));
        assert!(
            report.problems.iter().all(|it| target.join(it.kept_as.as_ref().unwrap()).exists())
        );
        assert_eq!(contents(&target), names);
    }
}

#[tokio::test]
async fn a_time_out_of_range_comes_back_or_is_named() {
    let bench = Bench::new().await;
    let saved = import(&bench, &[b"f"], |_| vec![("mtime", b"90000000000000".into())]).await;
    let report = bench.restore(&saved, &Extract::new()).await.1;
    let is_kept = bench.path("target/f").metadata().unwrap().mtime() == 90_000_000_000_000;
    assert_eq!(report.totals.failures, u64::from(!is_kept));
}

#[tokio::test]
async fn a_refused_acl_or_group_gives_nobody_new_rights() {
    let bench = Bench::new().await;
    // No file system takes an ACL that names user -1. Its group may only read, and its mask also write.
    let rules = [(1, 6), (2, 6), (4, 4), (16, 6), (32, 0)];
    let words = rules.into_iter().flat_map(|(tag, rights)| [tag | rights << 16, u32::MAX]);
    let acl: Vec<u8> = [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect();
    let saved = import(&bench, &[b"acl"], |header| {
        header.set_mode(0o660);
        vec![("SCHILY.xattr.system.posix_acl_access", acl.clone())]
    });
    let report = bench.restore(&saved.await, &Extract::new()).await.1;
    assert_eq!((report.totals.failures, mode(&bench.path("target/acl"))), (1, 0o640));

    let saved = import(&bench, &[b"group"], |header| {
        header.set_mode(0o2674);
        header.set_gid(54_321);
        Vec::new()
    });
    let saved = saved.await;
    let mut sets = rustix::thread::capabilities(None).unwrap();
    sets.effective -= rustix::thread::CapabilitySet::CHOWN;
    rustix::thread::set_capabilities(None, sets).unwrap();
    let report = bench.restore(&saved, &Extract::new()).await.1;
    assert_eq!((report.problems.len(), report.is_complete()), (1, !is_root()));
    assert_eq!(mode(&bench.path("target/group")), 0o644);
}

#[tokio::test]
async fn owners_are_restored_by_name_unless_numbers_are_asked_for() {
    if !is_root() {
        return;
    }
    let bench = Bench::new().await;
    let saved = import(&bench, &[b"f"], |header| {
        header.set_uid(1234);
        header.set_gid(5678);
        header.set_username("root").unwrap();
        header.set_groupname("no-such-group").unwrap();
        Vec::new()
    });
    let mut archive = bench.open(&saved.await).await;
    for (is_numeric, owner) in [(false, (0, 5678)), (true, (1234, 5678))] {
        let options = RestoreOptions::new().numeric_owner(is_numeric);
        archive.restore_with(bench.path("target"), &Extract::new(), &options).await.unwrap();
        let status = bench.path("target/f").metadata().unwrap();
        assert_eq!((status.uid(), status.gid()), owner);
    }
}
