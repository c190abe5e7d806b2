//! An option on the command line is honoured or refused, and a default never gets in the way.

use crate::harness::{Machine, run};

#[test]
fn an_option_that_would_be_ignored_is_refused_before_anything_is_done() {
    let machine = Machine::new();
    // Nothing is dialled, since each line is refused first.
    let server = "--server https://127.0.0.1:1";
    for (line, option) in [
        ("optimize --store s --tenant a", "--tenant"),
        ("repair --store s --tenant a", "--tenant"),
        ("init --store s --tenant a", "--tenant"),
        ("tenant list --store s --tenant a", "--tenant"),
        ("tenant remove b --store s --tenant a", "--tenant"),
        ("identity add b --out f --store s --tenant a", "--tenant"),
        ("identity add --rights monitor --out f --store s --tenant a", "--tenant"),
        ("snapshots --store s --tenant=", "--tenant"),
        ("--tenant a serve --store s", "--tenant"),
        ("cat n --store s --json", "--json"),
        ("export n --store s --json", "--json"),
        ("export n --out - --store s --json", "--json"),
        ("completions bash --json", "--json"),
        ("restore n out --store s --limit-upload 1MiB", "--limit-upload"),
        ("restore n out --store s --speculative-keys", "--speculative-keys"),
        ("snapshots SERVER --threads 2", "--threads"),
        ("backup f SERVER --compression lz4", "--compression"),
        ("repair SERVER --stripe 10+2", "--stripe"),
        ("snapshots SERVER --open-unshielded", "--open-unshielded"),
        ("snapshots SERVER --identity i --owner-key k", "--identity"),
        ("init --store s --compression lz4", "--compression"),
        ("snapshots --store s --stripe 10+2", "--stripe"),
        ("gc --store s --upkeep 6h", "--upkeep"),
        ("backup f --store s --log-level debug", "--log-level"),
        ("backup f --store s --lease 5", "--lease"),
        ("backup f --store s --take-over", "--take-over"),
        ("backup --from-tar f --store s -x", "--one-file-system"),
        ("forget n --store s --utc", "--utc"),
        ("serve --store s --read-only --scrub 1GiB", "--scrub"),
        ("serve --store s --identity i", "--identity"),
        ("serve --store s -q --log-level debug", "--quiet"),
        ("key-server --store s", "--store"),
        ("key-server --audit-log f", "--audit-log"),
        ("key generate --store s", "--store"),
        ("key generate --out a --owner-key b", "--owner-key"),
        ("replicate copy SERVER", "--server"),
        ("replicate copy --store s --list", "--store"),
        ("replicate copy --store s --parity 5", "--parity"),
        ("leakage f --store s", "--store"),
    ] {
        machine.run(&line.replace("SERVER", server)).failed(2, &format!("error: {option} "));
    }
    // It depends on where the store is, whichever layer says that.
    let mut backup = machine.command("backup f --compression lz4");
    run(backup.env("SEALSTORE_SERVER", "https://127.0.0.1:1"), b"").failed(2, "that `serve`");
    assert_eq!(machine.path("").read_dir().unwrap().count(), 0);
}

#[test]
fn a_script_may_reach_the_store_the_same_way_in_every_command() {
    let machine = Machine::with_store();
    let way = "--store s --owner-key home/owner.key --allow-unshielded --retries 2 --cache-dir c \
        --threads 2 --cache-size 16MiB --audit-log audit -q";
    machine.write("file", "data");
    for line in ["backup file --name n", "backup file -n --force", "cat n", "gc", "tenant list"] {
        machine.ok(&format!("{way} {line}"));
    }
    machine.ok(&format!("{way} tenant add a --out a.id --tenant a"));
    assert!(machine.has("c") && machine.has("audit"));
    let line = format!("{way} backup file --speculative-keys");
    machine.run(&line).failed(2, "client-encrypted");
}

#[test]
fn defaults_are_passed_over_by_commands_that_have_no_use_for_them() {
    let machine = Machine::with_store();
    let config = "store = '../s'\ntenant = 'not-yet'\nlimit-upload = '1GiB'\nspeculative-keys = true\n\
        [daemon]\ncompression = 'lz4'\nupkeep = '6h'\nlease = 5\nlog-level = 'debug'";
    machine.write("home/config.toml", config);
    let lines = ["optimize", "repair", "check", "stats", "status", "key show", "completions bash"];
    for line in lines {
        machine.ok(line);
    }
    machine.feed("backup --name n -", b"data");
    assert_eq!(machine.column("snapshots --tenant not-yet", "name"), ["n"]);
}

#[test]
fn help_lists_only_the_options_that_a_command_takes() {
    let machine = Machine::new();
    let lists = |command: &str, option: &str| {
        let help = machine.ok(&format!("{command} --help"));
        help.text().lines().any(|line| line.trim_start().starts_with(option))
    };
    assert!(lists("backup", "--limit-upload") && !lists("restore", "--limit-upload"));
    assert!(lists("tenant list", "--json") && !lists("tenant list", "--tenant"));
    assert!(lists("serve", "--upkeep") && !lists("gc", "--upkeep "));
}
