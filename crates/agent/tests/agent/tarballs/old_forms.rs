//! The forms that came before pax, and those of other systems.

use std::fs;
use std::os::unix::fs::{FileExt, symlink};

use sealstore_agent::ProblemKind::Notice;

use super::crafted::*;
use super::{assert_problems, files, gnu_tar, import, import_as_gnu_tar};
use crate::support::*;

#[tokio::test]
async fn each_format_of_gnu_tar_imports_as_it_unpacks() {
    let bench = Bench::new().await;
    let first = bench.write("d/sub/file", random(1, 3000));
    fs::hard_link(&first, bench.source.join("d/again")).unwrap();
    symlink("sub/file", bench.source.join("d/link")).unwrap();
    let check = async |options: &[&str]| {
        let archive = gnu_tar(options, &[&"-cf-", &"-C", &bench.source, &"d"]);
        // Only this way does GNU tar give the directories of a dump their times at the very end.
        import_as_gnu_tar(&bench, archive, &["--delay-directory-restore"]).await
    };
    assert_problems(&check(&["--format=v7"]).await, &[]);
    bench.write(format!("d/{}/{}", "p".repeat(80), "n".repeat(90)), "split");
    assert_problems(&check(&["--format=ustar"]).await, &[]);

    symlink("t".repeat(300), bench.source.join("d").join("l".repeat(200))).unwrap();
    set_mtime(&first, -86_400, 0);
    let sparse = fs::File::create(bench.source.join("d/sparse")).unwrap();
    (1..40).for_each(|index| sparse.write_all_at(&random(index, 4096), index << 16).unwrap());
    for format in ["--format=oldgnu", "--format=gnu", "--format=posix"] {
        let labelled = check(&[format, "--sparse", "--label=May", "--owner=far:3000000"]).await;
        assert_problems(&labelled, &[(Notice, "label 'May'")]);
        assert_problems(&check(&[format, "--incremental"]).await, &[]);
    }
}

#[tokio::test]
async fn a_later_dump_says_that_it_lacks_files() {
    let bench = Bench::new().await;
    let list = b"Nold\0Ynew\0\0";
    let times: [(usize, &[u8]); 2] = [(257, b"ustar  \0"), (345, b"00000001750\x0000000001750")];
    let gnu = member(b"d/", b'D', list, &times);
    let posix = [pax(b'x', &["GNU.dumpdir=Nold\0Ynew\0\0"]), directory("d")].concat();
    for dump in [gnu, posix] {
        let saved = import(&bench, archive(&[dump, member(b"d/new", b'0', b"new", &times)])).await;
        let saved = saved.unwrap();
        assert_problems(&saved, &[(Notice, "incremental dump")]);
        assert_eq!(files(&bench, &saved).await, ["d/new"]);
    }
}

#[tokio::test]
async fn the_habits_of_other_writers_import_as_gnu_tar_unpacks_them() {
    let bench = Bench::new().await;
    let mut signed = file("d/\u{e9}\u{e9}", "signed");
    set_checksum(&mut signed, |byte| i32::from(byte as i8));
    let v7: (usize, &[u8]) = (257, &[0; 8]);
    let spaces: [(usize, &[u8]); 4] =
        [v7, (100, b"100640 \0"), (108, b"    12 \0"), (124, b"          6 ")];
    let base_256: [(usize, &[u8]); 3] = [
        (116, b"\x80\0\0\0\x01\0\0\0"),
        (124, b"\x80\0\0\0\0\0\0\0\0\0\0\x04"),
        (136, b"\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\xff\0"),
    ];
    let a_size: (usize, &[u8]) = (124, b"00000002000");
    let mut star_map = b"00000010000\x0000000000004\0".to_vec();
    star_map.resize(512, 0);
    let mut star = member(
        b"d/star",
        b'S',
        b"star",
        &[(452, b"00000010004"), (476, b"00000001750 00000001750 "), (508, b"tar")],
    );
    star.splice(512..512, star_map);
    let members = [
        member(b"d/", 0, b"", &[v7]),
        member(b"d/spaces", 0, b"spaces", &spaces),
        member(b"d/junk", b'0', b"junk", &[v7, (265, b"daemon"), (345, b"no/prefix")]),
        member(b"d/contiguous", b'7', b"contiguous", &[]),
        member(b"d/wide", b'0', b"wide", &base_256),
        member(b"version", b'0', b"version", &[(263, b"\0\0"), (345, b"d")]),
        member(b"d/sized", b'5', b"", &[a_size]),
        member(b"d/hard", b'1', b"", &[a_size, (157, b"d/wide")]),
        signed,
        star,
        pax(b'X', &["path=d/solaris", "mtime=-1.5"]),
        file("d/short", "solaris"),
        pax(b'x', &["path=d/pax-wins"]),
        member(b"././@LongLink", b'L', b"d/long\0", &[]),
        file("d/short", "pax"),
        pax(b'g', &["mtime=77", "gid=5", "comment=hello"]),
        file("d/global", "global"),
        pax(b'x', &["mtime=88"]),
        file("d/local", "local"),
        pax(b'g', &["uid=6"]),
        file("d/second-global", "second"),
    ];
    let saved = import_as_gnu_tar(&bench, archive(&members), &[]).await;
    assert_problems(&saved, &[]);
    assert_eq!(files(&bench, &saved).await.len(), 13);
}
