//! Backing up, browsing and restoring files.

use std::{ffi::OsStr, fs, os::unix::ffi::OsStrExt, os::unix::fs::PermissionsExt};

use crate::harness::{Machine, both_ways, column, noise, run};

#[test]
fn a_tree_can_be_browsed_and_restored() {
    both_ways(|machine, at| {
        let ok = |line: &str| machine.ok(&format!("{line} {at}"));
        machine.write("t/keep.txt", "one");
        machine.write("t/sub/big", noise(1, 2 << 20));
        machine.write("t/gone", "x");
        let first = ok("backup --name t t --json").json();
        fs::remove_file(machine.path("t/gone")).unwrap();
        machine.write("t/keep.txt", "two");
        machine.write("t/new", "y");
        fs::set_permissions(machine.path("t/sub"), fs::Permissions::from_mode(0o2750)).unwrap();
        let second = ok("backup --name t t --json").json();
        assert!(second["bytes_sent"].as_u64().unwrap() < 20_000, "{second}");

        assert_eq!(ok("ls t").text(), "t\nt/keep.txt\nt/new\nt/sub\nt/sub/big\n");
        assert_eq!(ok("ls t t --shallow").text(), "t/keep.txt\nt/new\nt/sub\n");
        assert!(ok("ls -l t t/sub").text().starts_with("drwxr-s--- "));
        let first = first["id"].as_str().unwrap();
        let changes = ok(&format!("diff {first} t"));
        assert!(changes.text().ends_with("- t/gone\nM t/keep.txt\n+ t/new\nU t/sub\n"));
        let found = ok("find gone --json").json();
        assert_eq!(column(&found, "path"), ["t/gone"]);
        assert_eq!(found[0]["snapshot"]["id"], first);
        assert_eq!(ok(&format!("cat {first} t/keep.txt")).stdout, b"one");
        machine.run(&format!("cat t {at}")).failed(1, "name the one");

        ok("restore t all");
        assert!(machine.read("all/t/sub/big") == machine.read("t/sub/big"));
        ok("restore t part --include *.txt");
        assert_eq!(machine.read("part/t/keep.txt"), b"two");
        assert!(!machine.has("part/t/new"));
    });
}

#[test]
fn tar_goes_out_and_comes_back_with_a_date() {
    let machine = Machine::new();
    machine.write("t/a", "content");
    machine.ok("backup --store s --name t t");
    machine.ok("export --store s t --out t.tar");
    machine.run("export --store s t --out t.tar").failed(1, "exists");
    assert_eq!(machine.ok("export --store s t").stdout, machine.read("t.tar"));
    machine.ok("backup --store s --name old --from-tar t.tar --time 2001-02-03T04:05:06Z");
    assert_eq!(machine.column("snapshots --store s --name old", "time"), ["2001-02-03T04:05:06Z"]);
    assert_eq!(machine.ok("diff --store s old t").text(), "");
    assert_eq!(machine.ok("cat --store s old").stdout, b"content");
}

#[test]
fn a_mistyped_source_among_others_is_named_and_gives_3() {
    let machine = Machine::new();
    machine.write("real", "content");
    let ran = machine.run("backup --store s --name n real mistyped --json").exited(3);
    assert!(ran.stderr.contains("warning: skipped mistyped"), "{}", ran.stderr);
    assert_eq!(column(&ran.json()["problems"], "path"), ["mistyped"]);
    assert_eq!(machine.ok("cat --store s n real").stdout, b"content");
}

#[test]
fn a_dry_run_lists_what_a_backup_then_saves() {
    let machine = Machine::new();
    for name in ["t/a.o", "t/a.c", "t/secret", "t/log", "t/cache/data"] {
        machine.write(name, name);
    }
    machine.write("t/cache/CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55");
    machine.write("patterns", "\u{feff}secret\r\n");
    machine.write("home/config.toml", "[backup]\nexclude = ['log']");
    let backup =
        "backup --store t/s --name n t --exclude *.o --exclude-file patterns --exclude-caches";
    let expected = "t\nt/a.c\nt/cache\nt/cache/CACHEDIR.TAG\n";
    assert_eq!(machine.ok(&format!("{backup} --dry-run")).text(), expected);
    assert!(!machine.has("t/s"));
    machine.ok(backup);
    assert_eq!(machine.ok("ls --store t/s n").text(), expected);
}

#[test]
fn names_are_bytes_and_are_printed_escaped() {
    let machine = Machine::new();
    let odd = OsStr::from_bytes(b"a\xff\n\x1b[2J");
    machine.write(odd, "content");
    let tag = "t\u{9b}\u{202e}";
    run(machine.command("backup --store s --tag").arg(tag).arg(odd), b"").exited(0);
    let id = &machine.column("snapshots --store s", "id")[0];
    assert_eq!(machine.ok(&format!("ls --store s {id}")).text(), "a\\xff\\n\\x1b[2J\n");
    assert_eq!(machine.column(&format!("ls --store s {id}"), "path_hex"), ["61ff0a1b5b324a"]);
    assert_eq!(run(machine.command("cat --store s").arg(id).arg(odd), b"").stdout, b"content");
    assert_eq!(machine.json("snapshots --store s")[0]["tags"][0], tag);
    for line in ["snapshots", "snapshots --json", "find a*", "forget -n --keep-last 1"] {
        let ran = machine.ok(&format!("{line} --store s"));
        assert!(!ran.text().contains(['\x1b', '\u{9b}', '\u{202e}']), "{:?}", ran.text());
    }
}

#[test]
fn the_default_name_is_the_host_and_the_absolute_paths() {
    let machine = Machine::new();
    machine.write("a/file", "content");
    machine.ok("backup --store s a/");
    run(machine.command("backup --store ../s .").current_dir(machine.path("a")), b"").exited(0);
    let host = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let name = format!("{host}:{}", machine.path("a").canonicalize().unwrap().display());
    assert_eq!(machine.column("snapshots --store s", "name"), [&*name, &*name]);
}

#[cfg(feature = "mount")]
#[test]
#[ignore = "needs /dev/fuse and the right to mount"]
fn a_mount_lasts_until_a_signal() {
    use crate::harness::{Running, until};

    let machine = Machine::new();
    machine.write("t/a", "content");
    machine.ok("backup --store s --name n t");
    fs::create_dir(machine.path("m")).unwrap();
    let mut mount = Running::start(&mut machine.command("mount --store s n m"));
    until(|| machine.has("m/t/a"));
    assert_eq!(machine.read("m/t/a"), b"content");
    mount.signal(rustix::process::Signal::INT);
    assert_eq!(mount.wait(), Some(0));
    assert_eq!(machine.path("m").read_dir().unwrap().count(), 0);
}

fn containers(machine: &Machine) -> Vec<std::path::PathBuf> {
    let list = |dir| fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    list(machine.path("s/containers")).filter(|shard| shard.is_dir()).flat_map(list).collect()
}

#[test]
fn listings_name_a_gap_and_go_on() {
    let machine = Machine::with_store();
    machine.write("above/tree/old", "old");
    machine.ok("backup --store s --name old above/tree");
    let doomed = containers(&machine);
    // The two snapshots share only the leaf that holds `above`.
    machine.write("above/tree/new", "new");
    machine.ok("backup --store s --name new --delta-depth 0 above/tree");
    doomed.iter().for_each(|path| fs::remove_file(path).unwrap());

    let ran = machine.run("ls --store s new").exited(3);
    assert_eq!(ran.text(), "above/tree\nabove/tree/new\nabove/tree/old\n");
    assert!(ran.stderr.contains("lost 1 entry, from above to just before above/tree"));
    assert_eq!(machine.ok("ls --store s new above/tree").text(), ran.text());
    assert_eq!(machine.run("find --store s new").exited(3).text().lines().count(), 1);
    assert_eq!(machine.run("diff --store s old new").exited(3).text(), "");
    assert!(machine.run("ls --store s old").exited(1).stderr.contains("lost every entry"));
}

#[test]
fn restore_goes_on_past_damage_and_cat_stops() {
    let machine = Machine::with_store();
    let image = noise(1, 900_000);
    machine.feed("backup --store s --name middle -", &image[300_000..600_000]);
    let doomed = containers(&machine);
    machine.write("tree/image", &image);
    machine.write("tree/whole", "whole");
    let id = machine.json("backup --store s --name tree --delta-depth 0 tree")["id"].clone();
    doomed.iter().for_each(|path| fs::remove_file(path).unwrap());

    let ran = machine.run("--json restore --store s tree out").exited(3);
    let kept = format!("tree/image.damaged-{:.8}", id.as_str().unwrap());
    assert!(ran.stderr.contains("damaged tree/image: ") && ran.stderr.contains(&kept));
    assert!(machine.read("out/tree/whole") == b"whole" && !machine.has("out/tree/image"));
    let problem = &ran.json()["problems"][0];
    let [start, length] =
        ["offset", "length"].map(|key| problem["missing"][0][key].as_u64().unwrap() as usize);
    let right = [&image[..start], &vec![0; length], &image[start + length..]].concat();
    assert!(problem["kept_as"] == kept && machine.read(format!("out/{kept}")) == right);

    let ran = machine.run("cat --store s tree tree/image").exited(1);
    assert!(ran.stdout == image[..start] && ran.stderr.contains(&format!("at byte {start}")));
    machine.run("export --store s tree --out tar").failed(1, "tree/image is damaged");
    assert!(!machine.has("tar"));
    let ran = machine.run("restore --store s middle none").exited(1);
    assert!(ran.stderr.contains("nothing could be restored"));
}

#[test]
fn a_link_through_which_a_source_was_reached_is_not_replaced() {
    let machine = Machine::with_store();
    machine.write("disk/file", "text");
    std::os::unix::fs::symlink("disk", machine.path("data")).unwrap();
    machine.ok("backup data/ --name n --store s");
    let said = machine.run("restore n . --store s").exited(3).stderr;
    assert!(said.contains("a link or a file is in its place"), "{said}");
    assert!(machine.path("data").is_symlink());
    machine.ok("restore n:data data --store s");
    assert!(machine.path("data").is_symlink());
    machine.ok("restore n out --store s");
    assert_eq!(machine.read("out/data/file"), b"text");
}
