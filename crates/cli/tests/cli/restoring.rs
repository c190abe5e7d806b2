//! The options of `restore`, its interruption, and targets that cannot hold everything.

use std::{
    fs,
    io::{self, Read},
    net::{TcpListener, TcpStream},
    os::unix::fs::symlink,
    path::PathBuf,
    process::Command,
    thread,
};

use rustix::process::Signal;

use crate::harness::{Machine, Running, both_ways, column, noise, until};

fn names(machine: &Machine, folder: &str) -> Vec<String> {
    let entries = fs::read_dir(machine.path(folder)).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|it| it.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_second_restore_lists_and_fetches_only_what_differs() {
    both_ways(|machine, at| {
        machine.write("t/big", noise(1, 1 << 20));
        machine.write("t/small", "right");
        machine.ok(&format!("backup t --name t {at}"));
        let dry = machine.ok(&format!("restore t out -n {at}"));
        assert!(
            dry.text()
                .starts_with("new       t\nnew       t/big\nnew       t/small\nwould restore")
        );
        assert!(!machine.has("out"));
        assert_eq!(machine.json(&format!("restore t out {at}"))["bytes_read"], (1 << 20) + 5);

        machine.write("out/t/small", "wrong");
        machine.write("out/t/extra", "");
        machine.write("out/beside", "");
        let kept = machine.json(&format!("restore t out --overwrite never {at}"));
        assert_eq!((&kept["kept"], machine.read("out/t/small")), (&2.into(), b"wrong".into()));
        let done = machine.json(&format!("restore t out --delete --verify -v {at}"));
        assert_eq!(column(&done["changes"], "action"), ["metadata", "changed", "deleted"]);
        assert_eq!((&done["bytes_read"], &done["verified"]), (&5.into(), &true.into()));
        assert_eq!(
            [names(machine, "out"), names(machine, "out/t")],
            [["beside", "t"], ["big", "small"]]
        );

        let again = machine.ok(&format!("restore t out -v {at}"));
        assert!(again.text().ends_with("(2 unchanged, 0 B fetched)\n"), "{}", again.text());
        assert_eq!(
            machine.json(&format!("restore t out -n {at}"))["changes"],
            serde_json::json!([])
        );
    });
}

#[test]
fn an_identity_that_can_only_read_fetches_nothing_twice() {
    for init in ["init", "init --mode client-encrypted"] {
        let machine = Machine::new();
        machine.ok(&format!("{init} --store s"));
        machine.ok("tenant add web --out web.id --store s");
        machine.ok("identity add web --rights read --out reader.id --store s");
        let server = machine.serve("--store s");
        machine.write("t/big", noise(1, 1 << 20));
        machine.ok(&format!("backup t --name t {}", server.as_identity("web.id")));
        let restore = format!("restore t out {}", server.as_identity("reader.id"));
        assert_eq!([(); 2].map(|()| machine.json(&restore)["bytes_read"].clone()), [1 << 20, 0]);
    }
}

#[test]
fn a_part_is_chosen_by_folder_pattern_or_pasted_path() {
    both_ways(|machine, at| {
        for name in ["t/d/a.txt", "t/d/b.log", "t/d/new\nline", "t/e:f/g"] {
            machine.write(name, name);
        }
        machine.ok(&format!("backup t --name host:/t {at}"));
        machine.ok(&format!("backup t/d --name host {at}"));
        machine.write("skip", "\u{feff}# logs\r\n*.log\r\n");
        for (index, (line, expected)) in [
            ("host:/t", &["t"][..]),
            ("host:/t:t/e:f", &["g"]),
            ("host:t/d --exclude-file skip", &["a.txt", "new\nline"]),
            (r"host --path /t/d --include t/d/new\nline", &["new\nline"]),
        ]
        .into_iter()
        .enumerate()
        {
            machine.ok(&format!("restore {line} out{index} {at}"));
            assert_eq!(names(machine, &format!("out{index}")), expected, "{line}");
        }
        assert_eq!(machine.ok(&format!(r"cat host t/d/new\nline {at}")).text(), "t/d/new\nline");
        let tar =
            machine.ok(&format!("export host:t/d --exclude *.log --exclude new* {at}")).stdout;
        machine.feed(&format!("backup --name again --from-tar - {at}"), &tar);
        assert_eq!(machine.ok(&format!("ls again {at}")).text(), ".\na.txt\n");

        let run = |line: &str| machine.run(&format!("restore {line} {at}"));
        let partly = run("host some --include a.txt --include typo").exited(3);
        assert_eq!(partly.stderr, "warning: typo: this include matches nothing\n");
        assert!(run("host none --include typo").exited(1).stderr.contains("typo"));
        run("host:typo none").failed(1, "the snapshot has no typo");
        run("typo:t none").failed(1, "'typo:t'");
        run("host none --include a{b").failed(2, "a{b");
        machine.write("empty", "# nothing\n");
        run("host none --include-file empty").failed(2, "lists nothing");
        assert!(!machine.has("none"));
    });
}

#[test]
fn an_exclude_protects_its_place_however_that_is_spelled() {
    let machine = Machine::with_store();
    machine.write("user/saved", "");
    let home = machine.path("user").display().to_string();
    machine.ok(&format!("backup {home} --name t --store s"));
    let (mine, top) = (format!("out{home}/mine"), machine.path("").display().to_string());
    machine.write(&mine, "");
    for exclude in ["~/mine", "$HOME/m*", &format!("{home}//mine"), &mine, &format!("{top}/{mine}")]
    {
        let ran = machine.ok(&format!("restore t out --delete --exclude {exclude} --store s"));
        assert_eq!((machine.has(&mine), &ran.stderr[..]), (true, ""), "{exclude}");
    }
    let ran = machine.ok("restore t out --delete --exclude ~/typo --store s");
    assert!(
        !machine.has(&mine) && ran.stderr.contains("~/typo: this pattern has left nothing out")
    );
}

#[test]
fn an_exclude_matches_a_place_in_the_target_as_in_a_backup() {
    let machine = Machine::with_store();
    machine.write("user/t/sub/saved", "");
    symlink("user/t", machine.path("link")).unwrap();
    machine.ok("backup user/t --name t --store s");
    let top = machine.path("").canonicalize().unwrap();
    let (name, top) = (top.file_name().unwrap().display(), top.display());
    let excludes = format!(
        "~/t/a\n$HOME/t/b\n{top}/*/t/c\n./user/t/d\n../{name}/user/t/e\nuser/t/sub/f\n\
         *.log\n!~/t/gone.log\n!~/t/sub/deep/kept.log\ndeep/*.log\n"
    );
    machine.write("excludes", excludes);
    let kept = ["a", "b", "c", "d", "e", "sub/f", "sub/deep/kept.log"];
    kept.iter().for_each(|name| machine.write(format!("user/t/{name}"), ""));
    for target in ["user/t", "link", &format!("{top}/user/t"), &format!("../{name}/link/")] {
        machine.write("user/t/gone.log", "");
        let ran = machine
            .ok(&format!("restore t:user/t {target} --delete --exclude-file excludes --store s"));
        for name in kept {
            assert!(machine.has(&format!("user/t/{name}")), "{name} in {target}");
        }
        assert!(!machine.has("user/t/gone.log") && !ran.stderr.contains("t/a"), "{}", ran.stderr);
    }

    machine.ok(&format!("restore t:user/t ../{name}/user/new -e ~/new/sub/* -e ~/** --store s"));
    assert_eq!(
        (names(&machine, "user/new"), names(&machine, "user/new/sub").len()),
        (vec!["sub".into()], 0)
    );
}

#[test]
fn deleting_spares_the_store_and_the_keys() {
    let machine = Machine::with_store();
    machine.write("t/f", "f");
    machine.write("extra", "");
    machine.ok("backup t --name t --store s");
    machine.ok("restore t:t . --delete --store s");
    assert_eq!(names(&machine, ""), ["f", "home", "s"]);
    assert_eq!(machine.ok("cat t --store s").text(), "f");
}

/// Starts a relay to `server` that passes on only the first `limit` bytes of each connection.
fn stalling(server: String, limit: u64) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(server) = TcpStream::connect(&server) else { continue };
            let ends = [&client, &server].map(|end| end.try_clone().unwrap());
            thread::spawn(move || io::copy(&mut &ends[0], &mut &ends[1]));
            thread::spawn(move || io::copy(&mut (&server).take(limit), &mut &client));
        }
    });
    url
}

#[test]
fn an_interrupted_restore_goes_on_inside_a_long_file_and_leaves_nothing_behind() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let (server, image) = (machine.serve("--store s"), noise(1, 50 << 20));
    machine.write("t/a", noise(2, 1 << 20));
    machine.write("t/image", &image);
    machine.write("t/z", "last");
    let at = server.as_identity("web.id");
    machine.ok(&format!("backup t --name t {at}"));
    let length =
        |name: &String| machine.path("out/t").join(name).metadata().map_or(0, |it| it.len());
    // The second run gets past 40 MiB only by going on where the first has stopped.
    for (signal, limit, reached) in [(Signal::INT, 40, 36), (Signal::KILL, 8, 40)] {
        let slow = at.replace(&server.url, &stalling(server.address(), limit << 20));
        let mut restore = Running::start(&mut machine.command(&format!("restore t out {slow}")));
        until(|| names(&machine, "out/t").iter().any(|it| length(it) > reached << 20));
        restore.signal(signal);
        assert_ne!(restore.wait(), Some(0));
        assert!(!machine.has("out/t/image"));
    }
    let rerun = machine.json(&format!("restore t out --overwrite never {at}"));
    assert!(rerun["bytes_read"].as_u64().unwrap() <= (16 << 20) + 4, "{rerun}");
    assert_eq!(names(&machine, "out/t"), ["a", "image", "z"]);
    assert!(machine.read("out/t/image") == image);
    let [original, restored] = ["t", "out/t"].map(|it| machine.path(it).metadata().unwrap());
    assert_eq!(original.permissions(), restored.permissions());
}

/// A file system that is unmounted when this is dropped.
struct Mounted(PathBuf);

impl Mounted {
    fn new(machine: &Machine, folder: &str, script: &str) -> Self {
        fs::create_dir_all(machine.path(folder)).unwrap();
        let ran = Command::new("sh").args(["-ec", script]).current_dir(machine.path("")).output();
        assert!(ran.as_ref().unwrap().status.success(), "{ran:?}");
        Self(machine.path(folder))
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        Command::new("umount").arg(&self.0).status().ok();
    }
}

#[test]
#[ignore = "needs the right to mount"]
fn deleting_stays_out_of_other_mounts() {
    let machine = Machine::with_store();
    machine.write("t/disk/saved", "");
    machine.ok("backup t --name t --store s");
    let mount = |at| Mounted::new(&machine, at, &format!("mount -t tmpfs none {at}; touch {at}/f"));
    let _mounts = ["out/t", "out/t/disk", "out/t/extra/disk"]
        .map(mount)
        .into_iter()
        .rev()
        .collect::<Vec<_>>();
    assert_eq!(machine.json("restore t out --delete --store s")["deleted"], 1);
    assert_eq!(names(&machine, "out/t/disk"), ["f", "saved"]);
    assert!(machine.has("out/t/extra/disk/f") && !machine.has("out/t/f"));
}

#[test]
#[ignore = "needs exfat-fuse, exfatprogs and the right to mount"]
fn all_data_arrives_on_a_target_that_ignores_case_and_has_no_links() {
    let machine = Machine::with_store();
    let files = ["DOC/f", "README", "a:b", "doc/f", "linked", "readme", "x?/f", "É", "é"];
    files.iter().for_each(|name| machine.write(format!("t/{name}"), name));
    fs::hard_link(machine.path("t/linked"), machine.path("t/second")).unwrap();
    symlink("README", machine.path("t/soft")).unwrap();
    machine.ok("backup t --name t --store s");
    let script = "truncate -s 64M image; mkfs.exfat image; mount -t exfat-fuse -o loop image disk";
    let _disk = Mounted::new(&machine, "disk", script);
    let mut first = None;
    for options in ["", "", "--delete --verify", "--include t/readme"] {
        let ran = machine.run(&format!("restore t disk {options} --store s")).exited(3);
        assert!(ran.stderr.contains("t/readme: restored as readme~"), "{}", ran.stderr);
        assert!(!ran.stderr.contains("verification"), "{}", ran.stderr);
        let listed = names(&machine, "disk/t");
        let read = |name: &String| {
            let path = machine.path("disk/t").join(name);
            fs::read_to_string(if path.is_dir() { path.join("f") } else { path }).unwrap()
        };
        let mut contents: Vec<_> = listed.iter().map(read).collect();
        contents.sort();
        assert_eq!(contents, [&files[..5], &files[4..]].concat(), "{options}: {listed:?}");
        assert_eq!(machine.read("disk/t/README"), b"README");
        assert_eq!(first.get_or_insert(listed.clone()), &listed);
    }
}
