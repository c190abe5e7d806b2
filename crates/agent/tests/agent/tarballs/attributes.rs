//! ACLs, extended attributes, flags and owners' names, on the way in and out.

use std::fs;

use sealstore_agent::ProblemKind::{Metadata, Notice};
use sealstore_agent::{Entry, Saved};

use super::crafted::*;
use super::{assert_problems, export, gnu_tar, import, import_as_gnu_tar, unpack};
use crate::support::*;

const ACCESS: &str = "system.posix_acl_access";

async fn entry(bench: &Bench, saved: &Saved, path: &str) -> Entry {
    bench.open(saved).await.entry(path).await.unwrap()
}

async fn import_file(bench: &Bench, records: &[&str]) -> (Saved, Entry) {
    let saved = import(bench, archive(&[pax(b'x', records), file("f", "f")])).await.unwrap();
    let entry = entry(bench, &saved, "f").await;
    (saved, entry)
}

fn xattrs(entry: &Entry) -> Vec<(&str, &[u8])> {
    entry.xattrs.iter().map(|it| (str::from_utf8(&it.name).unwrap(), &it.value[..])).collect()
}

/// An ACL by which root may write, and the owning group may do nothing.
fn private_acl() -> Vec<u8> {
    let entries = [(1, 6, !0), (2, 6, 0), (4, 0, !0), (16, 6, !0), (32, 0, !0)];
    let words = entries.into_iter().flat_map(|(tag, rights, id)| [tag | rights << 16, id]);
    [2].into_iter().chain(words).flat_map(u32::to_le_bytes).collect()
}

fn fill(bench: &Bench) {
    let private = bench.write("d/private", "private");
    chmod(&private, 0o600);
    set_xattr(&private, ACCESS, &private_acl());
    bench.write("d/shared/plain", "plain");
    set_xattr(&bench.source.join("d/shared"), "system.posix_acl_default", &acl());
    bench.write("d/shared/sub/inherits", "inherits");
}

#[tokio::test]
async fn the_text_acls_of_gnu_tar_come_back() {
    let bench = Bench::new().await;
    fill(&bench);
    let archive = gnu_tar(&["--acls", "-cf-", "-C"], &[&bench.source, &"d"]);
    assert_problems(&import_as_gnu_tar(&bench, archive, &["--acls"]).await, &[]);
    assert_same(&bench.source.join("d"), &bench.path("target/d"));
}

#[tokio::test]
async fn an_export_keeps_acls_and_is_safe_without_them() {
    let bench = Bench::new().await;
    fill(&bench);
    let archive = export(&bench, &bench.save().await).await;
    unpack(&bench, &archive, &["--acls"], "target");
    assert_same(&bench.source, &bench.restored());
    for options in [&[][..], &["--xattrs"]] {
        unpack(&bench, &archive, options, "target");
        assert_eq!(mode(&bench.restored().join("d/private")), 0o600);
    }
    fs::remove_dir_all(bench.path("target")).unwrap();
    bench.assert_restores(&import(&bench, archive).await.unwrap()).await;
}

#[tokio::test]
async fn the_text_acls_of_other_writers_set_the_attribute_and_the_mode() {
    let bench = Bench::new().await;
    let restic = "user::rw-\nuser:0:rw-\ngroup::---\nmask::rw-\nother::---\n";
    let bsdtar = "user::rw-,group::---,other::---,user:far away:rw-:0,mask::rw-";
    let borg = "user::rw-\nuser:root:rw-:0\ngroup::---\nmask::rw-\nother::---";
    for text in [restic, bsdtar, borg] {
        let access = format!("SCHILY.acl.access={text}");
        let (saved, entry) = import_file(&bench, &[&access, "SCHILY.acl.default="]).await;
        assert_problems(&saved, &[]);
        assert_eq!((entry.mode, xattrs(&entry)), (0o660, vec![(ACCESS, &private_acl()[..])]));
    }
}

#[tokio::test]
async fn an_acl_that_cannot_be_kept_is_named_and_lets_nobody_in() {
    let bench = Bench::new().await;
    for (record, text, mode) in [
        ("SCHILY.acl.access=u::rwx,u:no-such-user:-,g::rx,m::rx,o::rx", "'no-such-user'", 0o750),
        ("SCHILY.acl.access=u::rwx,g::rx,?", "malformed", 0o700),
        ("SCHILY.xattr.system.posix_acl_access=junk", "malformed", 0o700),
        ("SCHILY.acl.ace=user:ann:r::deny,everyone@:r::allow", "SCHILY.acl.ace", 0o700),
        ("SCHILY.acl.ace=user:ann:w::allow", "SCHILY.acl.ace", 0o755),
    ] {
        let (saved, entry) = import_file(&bench, &[record]).await;
        assert_problems(&saved, &[(Metadata, text)]);
        assert_eq!(entry.mode, mode, "{record}");
        // With a mask, the group's bits are no rights. Those show where the ACL is ignored.
        let unpacked = unpack(&bench, &export(&bench, &saved).await, &[], "unpacked");
        assert_eq!(
            crate::support::mode(&unpacked.join("f")),
            if mode == 0o755 { mode } else { 0o700 }
        );
    }
}

#[tokio::test]
async fn attributes_flags_and_names_are_read_and_written() {
    let bench = Bench::new().await;
    let long_name = "g".repeat(40);
    let records = [
        "LIBARCHIVE.xattr.user.a%20b%3D=eHl6MQ",
        "SCHILY.xattr.user.a%20b%3D=xyz1",
        "SCHILY.xattr.user.c%20%25=gnu",
        "RHT.security.selinux=system_u:object_r:etc_t:s0",
        "SCHILY.fflags=schg,nodump,hidden",
        "uname=ann",
        &format!("gname={long_name}"),
    ];
    let (saved, first) = import_file(&bench, &records).await;
    assert_problems(&saved, &[(Notice, "flag 'hidden'")]);
    let expected: [(_, &[u8]); 3] = [
        ("security.selinux", b"system_u:object_r:etc_t:s0\0"),
        ("user.a b=", b"xyz1"),
        ("user.c%20%", b"gnu"),
    ];
    assert_eq!((xattrs(&first), first.flags), (expected.to_vec(), 0x50));
    assert_eq!((first.user.as_deref(), first.group.as_deref()), (Some("ann"), Some(&*long_name)));
    let again = import(&bench, export(&bench, &saved).await).await.unwrap();
    assert_eq!(entry(&bench, &again, "f").await, first);
}

#[tokio::test]
async fn global_records_hold_until_taken_back_or_the_archive_ends() {
    let bench = Bench::new().await;
    let named = |name: &str| member(name.as_bytes(), b'0', b"x", &[(265, b"own")]);
    let first = [pax(b'g', &["uname=all"]), named("a"), pax(b'x', &["uname="]), named("b")];
    let saved = import(&bench, [archive(&first), archive(&[named("c")])].concat()).await.unwrap();
    for (path, user) in [("a", Some("all")), ("b", None), ("c", Some("own"))] {
        assert_eq!(entry(&bench, &saved, path).await.user.as_deref(), user);
    }
}

#[tokio::test]
async fn an_export_leaves_alone_the_directories_that_the_import_made_up() {
    let bench = Bench::new().await;
    let saved = import(&bench, archive(&[file("tmp/f", "f")])).await.unwrap();
    let (exported, tmp) = (export(&bench, &saved).await, bench.source.join("tmp"));
    bench.write("tmp/other", "");
    chmod(&tmp, 0o1777);
    gnu_tar(&["-xpf"], &[&bench.path("export.tar"), &"-C", &bench.source]);
    assert_eq!((mode(&tmp), fs::read(tmp.join("f")).unwrap()), (0o1777, b"f".to_vec()));
    let again = import(&bench, exported).await.unwrap();
    assert_eq!(entry(&bench, &again, "tmp").await, entry(&bench, &saved, "tmp").await);

    // A directory that a backup passed on its way is real, and tar would make it too open.
    chmod(&bench.path(""), 0o700);
    unpack(&bench, &export(&bench, &bench.save().await).await, &[], "target");
    assert_eq!(mode(bench.restored().parent().unwrap()), 0o700);
}
