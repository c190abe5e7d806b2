//! Flags, the environment and the config file.

use crate::harness::{Machine, run};

#[test]
fn any_option_may_come_before_the_subcommand() {
    let machine = Machine::new();
    machine.feed("--name cat --tag init --store stats backup --tag b -", b"content");
    assert_eq!(
        machine.json("--store stats snapshots")[0]["tags"],
        serde_json::json!(["init", "b"])
    );
    machine.ok("--out web.id tenant --store stats add web");
    assert_eq!(machine.ok("--store=stats cat cat").text(), "content");
}

#[test]
fn a_flag_beats_the_environment_which_beats_the_file() {
    let machine = Machine::new();
    for store in ["file", "variable", "flag"] {
        machine.feed(&format!("backup --store {store} --name n -"), store.as_bytes());
    }
    machine.write("home/config.toml", "\u{feff}store = '../file'\r\n");
    let cat = |line: &str, variable: &str| {
        run(machine.command(line).env("SEALSTORE_STORE", variable), b"").exited(0).stdout
    };
    assert_eq!(cat("cat n", ""), b"file");
    assert_eq!(cat("cat n", "variable"), b"variable");
    assert_eq!(cat("cat n --store flag", "variable"), b"flag");

    machine.ok("identity add local --out web.id");
    let server = machine.serve("");
    let remote = format!("server = '{}'\nidentity = 'web.id'\nallow-unshielded = true", server.url);
    machine.write("remote.toml", remote);
    assert_eq!(cat("cat n --config remote.toml", ""), b"file");
    assert_eq!(cat("cat n --config remote.toml --store flag", ""), b"flag");
}

#[test]
fn a_mistake_in_the_config_file_is_named() {
    let machine = Machine::with_store();
    for (text, advice) in [
        ("\nstoer = 's'", "config.toml, line 2: unknown field `stoer`"),
        ("[daemon]\ncache = 1", "unknown field `cache`"),
        ("[daemon]\ncache-size = 'lots'", "line 2: write a size"),
        ("limit-upload = 500", "with a unit"),
        ("store = ''", "empty"),
        ("tenant = ''", "empty"),
        ("[daemon]\nshutdown-grace = '30s'", "\"30s\"; write a plain number"),
        ("store = 's'\nserver = 'https://localhost:1'", "not both"),
    ] {
        machine.write("home/config.toml", text);
        machine.run("snapshots --store s").failed(1, advice);
    }
    machine.run("snapshots --store s --config none.toml").failed(1, "none.toml");
}

#[test]
fn settings_reach_the_embedded_daemon() {
    let machine = Machine::new();
    let text: String = (0..20_000).map(|number| format!("line {number}\n")).collect();
    machine.write("home/config.toml", "[daemon]\ncompression = 'none'\nframe-size = 1048576");
    let saved = |store: &str, flags: &str| {
        machine.feed(&format!("backup --store {store} --name n - {flags}"), text.as_bytes());
        machine.json(&format!("stats --store {store}"))["saved_by_compression"].as_u64().unwrap()
    };
    assert_eq!(saved("a", ""), 0);
    assert!(saved("b", "--compression zstd:5 --similarity finesse --threads 1") > 50_000);
}

#[test]
fn keys_and_cache_go_to_the_xdg_folders_and_never_into_the_store() {
    let machine = Machine::new();
    let mut backup = machine.command("backup --store s --name n -");
    backup.env_remove("SEALSTORE_HOME").env("XDG_CACHE_HOME", machine.path("xdg"));
    run(&mut backup, b"content").exited(0);
    assert!(machine.has("user/.config/sealstore/owner.key") && machine.has("xdg/sealstore"));

    machine.feed("backup --store t --name n - --cache-dir t/cache", b"content");
    assert!(!machine.has("t/cache") && !machine.has("home/cache"));
    machine.feed("backup --store t --name n -", b"content");
    assert!(machine.has("home/cache"));
}

#[test]
fn completions_and_manual_pages_know_the_options() {
    let machine = Machine::new();
    for shell in ["bash", "zsh", "fish"] {
        assert!(machine.ok(&format!("completions {shell}")).text().contains("keep-daily"));
    }
    assert!(machine.ok("man").text().contains(".TH sealstore 1"));
    machine.ok("man --out-dir man");
    assert!(
        String::from_utf8(machine.read("man/sealstore-tenant-add.1")).unwrap().contains("rights")
    );
}
