//! An exclude leaves out all that it means, and nothing else.

use std::os::unix::fs::symlink;

use crate::harness::{Machine, Ran, run};

fn with_files(names: &[&str]) -> Machine {
    let machine = Machine::new();
    names.iter().for_each(|name| machine.write(name, name));
    machine
}

/// A dry run in `folder`, with `list` as its input. An `@` stands for the machine's own folder.
fn rehearse(machine: &Machine, folder: &str, options: &str, list: &str) -> Ran {
    let top = machine.path("").display().to_string();
    let fill = |text: &str| text.replace("@/", &top);
    let mut command = machine.command(&format!("backup --dry-run {}", fill(options)));
    run(command.current_dir(machine.path(folder)), fill(list).as_bytes()).exited(0)
}

/// The last names of the saved files, which all end in `.f`, without that.
fn saved(ran: &Ran) -> String {
    let names = ran.text().lines().filter_map(|line| line.rsplit('/').next()?.strip_suffix(".f"));
    let mut names: Vec<_> = names.collect();
    names.sort();
    names.join(" ")
}

#[test]
fn a_link_leads_an_exclude_only_to_the_files_behind_it() {
    let machine = with_files(&["usr/bin/a.f", "t/keep.f"]);
    symlink("usr/bin", machine.path("bin")).unwrap();
    machine.write(format!("t{}/b.f", machine.path("usr/bin").display()), "twin");
    for (folder, options, expected) in [
        ("", "usr t/keep.f --exclude @/bin/", "keep"),
        ("t", ". --exclude @/bin/", "b keep"),
        ("", "-C t . --exclude @/bin/", "b keep"),
        ("t", "-C .. usr t --exclude /bin/*", "b keep"),
    ] {
        assert_eq!(saved(&rehearse(&machine, folder, options, "")), expected, "{options}");
    }
    let ran = rehearse(&machine, "", ". --exclude /bin/a.f", "");
    assert!(ran.stderr.contains("can match nothing"), "{}", ran.stderr);
}

#[test]
fn a_link_behind_a_wildcard_is_followed() {
    let machine = with_files(&["disk/me/private/a.f", "disk/me/b.f", "disk/c/c.f", "home/you/x"]);
    symlink("../disk/me", machine.path("home/me")).unwrap();
    symlink("../../disk/c", machine.path("home/you/cache")).unwrap();
    for (pattern, expected) in [
        ("@/home/*/private", "b c"),
        ("@/h*/m?/private/", "b c"),
        ("@/home/*/cache/*", "a b"),
        ("@/home/*/*", "a b c"),
    ] {
        let ran = rehearse(&machine, "", &format!("disk --exclude {pattern}"), "");
        assert_eq!(saved(&ran), expected, "{pattern}");
    }
}

#[test]
fn a_relative_pattern_does_not_empty_a_source_from_above() {
    let machine = with_files(&["srv/data/app/a.f", "srv/data/app/data/b.f", "srv/etc/c.f"]);
    for folder in ["", "srv"] {
        let ran = rehearse(&machine, folder, "@/srv/data/app @/srv/etc --exclude data/**", "");
        assert_eq!(saved(&ran), "a c", "{folder}");
    }
}

#[test]
fn a_pattern_from_the_working_folder_spares_other_sources() {
    let machine = with_files(&["me/other/a.f", "other/b.f"]);
    let twin = machine.path("other");
    let ran = rehearse(&machine, "me", &format!("@/other --exclude .{}/*", twin.display()), "");
    assert_eq!(saved(&ran), "b");
    assert_eq!(saved(&rehearse(&machine, "me", "../other --exclude ./other/*", "")), "b");
}

#[test]
fn sources_whose_kept_paths_overlap_keep_their_own_absolute_paths() {
    let machine = with_files(&["x/me/other/private/a.f", "x/me/b.f", "other/sub/c.f"]);
    for (pattern, expected) in [
        ("@/x/me/other/private", "b c"),
        ("@/x/me/other/*/*.f", "b c"),
        ("@/other/private", "a b c"),
        ("@/other/sub/*", "a b"),
    ] {
        let ran = rehearse(&machine, "x/me", &format!(". ../../other/sub --exclude {pattern}"), "");
        assert_eq!(saved(&ran), expected, "{pattern}");
    }
}

#[test]
fn what_is_excluded_above_a_listed_path_is_left_out() {
    let machine = with_files(&["me/private/d/a.f", "me/private/.skip", "keep.f"]);
    symlink("me/private/d", machine.path("link")).unwrap();
    for rule in ["--exclude @/me/private", "--exclude **/private", "--exclude-if-present .skip"] {
        for (folder, list) in [
            ("me/private", "./d/a.f"),
            ("me/private", ".\n./d\n./d/a.f"),
            ("me/private/d", "a.f"),
            ("", "link/a.f"),
            ("", "@/link/"),
        ] {
            let options = format!("--files-from - {rule}");
            let ran = rehearse(&machine, folder, &options, &format!("{list}\n@/keep.f"));
            assert_eq!(saved(&ran), "keep", "{rule} {list}");
        }
    }
    let options = "--files-from - --exclude @/me/* --exclude !private";
    assert_eq!(saved(&rehearse(&machine, "me/private", options, "d/a.f")), "a");
}

#[test]
fn a_relative_pattern_starts_at_the_outermost_source_and_says_so_once() {
    let machine = with_files(&["t/build/a.f", "t/x/build/b.f", "t/y/build/c.f", "t/x/m/n/d.f"]);
    for (sources, list) in [(".", ""), ("--files-from -", ".\n./x\n./x/build\n./x/build/b.f\n./y")]
    {
        let ran =
            rehearse(&machine, "t", &format!("{sources} --exclude build/* --exclude m/n"), list);
        assert_eq!(saved(&ran), "b c d");
        for pattern in ["build/*", "m/n"] {
            let lines = Vec::from_iter(ran.stderr.lines().filter(|line| line.contains(pattern)));
            assert!(matches!(lines[..], [line] if line.contains("**/")), "{}", ran.stderr);
        }
    }
    let ran = rehearse(&machine, "t", ". --exclude x/m --exclude ./build/*", "");
    assert!(!ran.stderr.contains("warning"), "{}", ran.stderr);
}
