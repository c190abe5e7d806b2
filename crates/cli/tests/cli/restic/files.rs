//! What an imported snapshot holds.

use std::{
    ffi::OsStr,
    fs::{self, File, Permissions},
    os::unix::{
        ffi::OsStrExt,
        fs::{PermissionsExt, lchown, symlink},
    },
    time::{Duration, UNIX_EPOCH},
};

use rustix::fs::{CWD, FileType, Mode, XattrFlags, makedev, mknodat, setxattr};

use super::*;
use crate::harness::noise;

/// Makes one of each kind of file under `t`, as far as the user and the file system allow.
fn make_odd_tree(machine: &Machine) {
    let names: [&[u8]; 7] = [
        b"\xff\xfe",
        br#"back\slash \x41 "quoted""#,
        b"line\nbreak\x07\x7f",
        "nbsp\u{a0}tag\u{e0001}\u{fffd}é".as_bytes(),
        b"dir.txt",
        b"dir/inner",
        b"dir-2/inner",
    ];
    for name in names {
        machine.write(Path::new("t").join(OsStr::from_bytes(name)), name);
    }
    let at = |name: &str| machine.path(format!("t/{name}"));
    machine.write("t/empty", "");
    machine.write("t/long", noise(1, 5 << 20));
    machine.write("t/zeros", vec![0; 1 << 20]);
    machine
        .write("t/holes", [vec![0; 1 << 20], noise(2, 1000), vec![0; 3 << 20], vec![1]].concat());
    for (first, other) in [("long", "dir/long"), ("dir.txt", "a"), ("dir.txt", "z"), ("empty", "e")]
    {
        fs::hard_link(at(first), at(other)).unwrap();
    }
    fs::hard_link(at("dir/inner"), machine.path("outside")).unwrap();
    fs::create_dir(at("hollow")).unwrap();
    symlink(OsStr::from_bytes(b"to\xff\\n"), at("raw-link")).unwrap();
    symlink(r"../to\n", at("link")).unwrap();
    mknodat(CWD, at("pipe"), FileType::Fifo, Mode::RUSR, 0).unwrap();
    mknodat(CWD, at("char"), FileType::CharacterDevice, Mode::RUSR, makedev(300, 70_000)).ok();
    mknodat(CWD, at("block"), FileType::BlockDevice, Mode::RUSR, makedev(240, 3)).ok();
    for name in ["long", "link", "hollow"] {
        lchown(at(name), Some(54_321), Some(54_322)).ok();
    }
    for (name, mode) in [("long", 0o6751), ("hollow", 0o1777), ("dir", 0o2750), ("empty", 0o400)] {
        fs::set_permissions(at(name), Permissions::from_mode(mode)).unwrap();
    }
    // The owner, the user 54321, the group, the mask and all others.
    let items =
        [(1, 7, u32::MAX), (2, 5, 54_321), (4, 0, u32::MAX), (16, 5, u32::MAX), (32, 0, u32::MAX)];
    let item = |(tag, rights, id): (u8, u8, u32)| [[tag, 0, rights, 0], id.to_le_bytes()].concat();
    let acl = [vec![2, 0, 0, 0], items.map(item).concat()].concat();
    for (name, key, value) in [
        ("holes", "user.binary", &b"\0\xff"[..]),
        ("holes", "user.empty", b""),
        ("zeros", "system.posix_acl_access", &acl),
        ("dir-2", "system.posix_acl_default", &acl),
    ] {
        setxattr(at(name), key, value, XattrFlags::empty()).ok();
    }
    let before_1970 = UNIX_EPOCH - Duration::new(86_400, 123_456_789);
    File::open(at("holes")).unwrap().set_modified(before_1970).unwrap();
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn every_kind_of_file_restores_as_restic_restores_it() {
    for version in [1, 2] {
        let machine = with_repository(&format!("--repository-version {version}"));
        make_odd_tree(&machine);
        back_up(&machine, "t");
        let before = describe(&machine.path("repo"));
        // The second version goes through a daemon, and to another tenant.
        let server = (version == 2).then(|| {
            machine.ok("init --store s");
            machine.ok("tenant add web --out web.id --store s");
            machine.serve("--store s")
        });
        let store =
            server.as_ref().map_or("--store s".into(), |it| it.as_owner() + " --tenant web");
        let result = machine.json(&format!("import restic repo {store}"));
        assert_eq!(describe(&machine.path("repo")), before);
        assert_restores_alike(&machine, &result["snapshots"][0], &store);
    }
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn every_kind_of_source_restores_as_restic_restores_it() {
    let machine = with_repository("");
    for name in ["a/b/c/file", "a/d/file", "e"] {
        machine.write(name, name);
    }
    fs::create_dir(machine.path("hollow")).unwrap();
    back_up(&machine, "a/b/c a/d e");
    back_up(&machine, machine.path("a/b").to_str().unwrap());
    run(restic_command(&machine, "backup .").current_dir(machine.path("a")), b"").exited(0);
    run(restic_command(&machine, "backup .").current_dir(machine.path("hollow")), b"");
    let mut stream = restic_command(&machine, "backup --host db --stdin --stdin-filename dump.sql");
    run(&mut stream, b"select 1").exited(0);

    let result = machine.json(IMPORT);
    assert!(result["imported"].as_u64().unwrap() >= 4);
    for item in result["snapshots"].as_array().unwrap() {
        assert_restores_alike(&machine, item, "--store s");
    }
    assert_eq!(machine.ok("cat db:/dump.sql --store s").text(), "select 1");
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn only_changed_files_are_read_and_the_first_backup_finds_all_chunks_stored() {
    let machine = with_repository("");
    for seed in 0..100 {
        machine.write(format!("t/{}/small-{seed}", seed % 3), noise(seed, 1000));
    }
    machine.write("t/1/small-5x", noise(100, 1 << 20));
    machine.write("t/changing", noise(101, 2000));
    let source = machine.path("t").display().to_string();
    back_up(&machine, &source);
    machine.write("t/changing", noise(102, 3000));
    back_up(&machine, &source);

    let result = machine.json(IMPORT);
    assert_eq!(result["snapshots"][0]["bytes_read"], 100_000 + (1 << 20) + 2000);
    assert_eq!(result["snapshots"][1]["bytes_read"], 3000);
    assert_restores_alike(&machine, &result["snapshots"][1], "--store s");

    let saved = machine.json("backup t --store s");
    assert_eq!(saved["name"], result["snapshots"][1]["name"]);
    assert!(saved["bytes_sent"].as_u64().unwrap() < 10_000, "{saved}");
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn a_restore_leaves_the_directories_above_a_source_as_they_are() {
    let machine = with_repository("");
    for name in ["srv/www/index", "out/srv/mail", "out/srv/www/stale"] {
        machine.write(name, name);
    }
    fs::set_permissions(machine.path("out/srv"), Permissions::from_mode(0o1777)).unwrap();
    back_up(&machine, "srv/www");
    let result = machine.json(IMPORT);
    let id = result["snapshots"][0]["snapshot"]["id"].as_str().unwrap();
    machine.ok(&format!("restore {id} out --delete --store s"));
    assert_eq!(machine.path("out/srv").metadata().unwrap().mode() & 0o7777, 0o1777);
    assert!(machine.has("out/srv/mail") && !machine.has("out/srv/www/stale"));
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn the_root_of_a_backup_of_the_working_folder_restores_as_in_restic() {
    let machine = with_repository("");
    machine.write("site/index", "text");
    run(restic_command(&machine, "backup .").current_dir(machine.path("site")), b"").exited(0);
    machine.ok(IMPORT);
    let id = &machine.column("snapshots --store s", "id")[0];
    let mode = |name| machine.path(name).metadata().unwrap().mode() & 0o7777;
    machine.ok(&format!("restore {id} new --store s"));
    assert_eq!(mode("new"), 0o700);

    machine.write("site/extra", "");
    fs::create_dir(machine.path("empty")).unwrap();
    let before = [mode("site"), mode("empty")];
    machine.ok(&format!("restore {id} site --delete --store s"));
    machine.ok(&format!("restore {id} empty --store s"));
    assert_eq!(([mode("site"), mode("empty")], machine.has("site/extra")), (before, false));
}
