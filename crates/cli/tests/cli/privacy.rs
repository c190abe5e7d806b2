//! Choosing a privacy scheme, and `leakage`.

use serde_json::{Value, json};

use crate::harness::{Machine, noise};

fn chunks_after_a_backup(machine: &Machine) -> u64 {
    machine.feed("backup --store s --name n --no-cache -", &noise(1, 100_000));
    machine.json("stats --store s")["chunks"].as_u64().unwrap()
}

#[test]
fn a_scheme_is_chosen_at_init_and_changed_by_the_policy_file() {
    let machine = Machine::new();
    machine.ok("init --store s --privacy bounded --max-references 2 --pad-frames 4KiB");
    let once = chunks_after_a_backup(&machine);
    assert_eq!([(); 2].map(|()| chunks_after_a_backup(&machine)), [once, 2 * once]);

    let shown = machine.ok("policy show --store s");
    machine.write("p.toml", &shown.stdout);
    assert_eq!(machine.json("policy apply --store s p.toml")["changes"], json!([]));
    machine.write("p.toml", "");
    assert_eq!(machine.json("policy apply --store s p.toml")["changes"], json!([]));
    machine.write("p.toml", "[privacy]\nscheme = 'epoch'");
    let change = machine.ok("policy apply --store s p.toml");
    assert!(change.text().ends_with("to `epoch, epoch-time 7d`\n"), "{}", change.text());
    assert_eq!([(); 3].map(|()| chunks_after_a_backup(&machine)), [3 * once; 3]);
    machine.ok("check --store s");
}

#[test]
fn settings_that_do_not_fit_make_no_store() {
    let machine = Machine::new();
    for (flags, advice) in [
        ("--max-references 3", "max-references does nothing"),
        ("--privacy bounded --max-references 0", "--max-references"),
        ("--privacy bounded --counters 3", "256 to 4,194,304"),
        ("--privacy estimated --max-references 3 --budget-percent 5", "does nothing"),
        ("--privacy frequency-hiding --anonymity 3", "anonymity does nothing"),
        ("--privacy epoch --epoch-chunks 0", "at least one chunk"),
        ("--pad-frames 8GiB", "1 KiB to 256 KiB"),
        ("--privacy secret", "per-tenant"),
    ] {
        machine.run(&format!("init --store s {flags}")).failed(2, advice);
    }
    assert!(!machine.has("s"));
    machine.ok("init --store s");
    for (text, advice) in [("counters = 300", "names no scheme"), ("schema = 1", "unknown field")] {
        machine.write("p.toml", format!("[privacy]\n{text}"));
        machine.run("policy apply --store s p.toml").failed(1, advice);
    }
}

#[test]
fn leakage_shows_what_each_scheme_trades() {
    let machine = Machine::new();
    machine.write("common", noise(1, 3 << 20));
    machine.write("folder/own", noise(2, 100_000));
    let paths = "common common common common folder";
    let rows = machine.json(&format!("leakage {paths} --max-references 2 --counters 600"));
    let row = |name: &str| -> &Value {
        rows.as_array().unwrap().iter().find(|row| row["name"] == name).unwrap()
    };
    let saving = |name| (100.0 * row(name)["saving"].as_f64().unwrap()).round();
    assert_eq!(row("(the data)")["most_seen"], 4);
    assert_eq!(row("per-tenant")["most_seen"], 1);
    assert_eq!(row("per-tenant")["kl_bits"], 0.0);
    assert!(row("exact")["kl_bits"].as_f64().unwrap() > 0.0);
    assert_eq!(["exact", "bounded", "frequency-hiding"].map(saving), [74.0, 49.0, 49.0]);
    assert!(saving("per-tenant") <= 0.0 && saving("epoch") < saving("exact"));
    assert!(String::from_utf8(machine.read("leakage.svg")).unwrap().contains(">estimated<"));
    assert!(!machine.has("home/owner.key"));

    machine.write("large", noise(3, 8 << 20));
    let only = "leakage large large --privacy frequency-hiding --counters 256 --tenants 1";
    assert_eq!(
        machine.column(only, "name"),
        ["(the data)", "exact", "frequency-hiding", "(its table)"]
    );
}

#[test]
fn leakage_refuses_what_it_cannot_replay_and_overwrites_only_plots() {
    let machine = Machine::new();
    machine.write("data", "precious");
    machine.write("empty", "");
    machine.run("leakage data --plot data").failed(1, "no earlier plot");
    machine.run("leakage missing").failed(1, "check the path");
    machine.run("leakage /dev/null").failed(1, "save it to a file");
    machine.run("leakage empty").failed(1, "no data");
    machine.run("leakage data --privacy epoch --counters 300").failed(2, "--counters");
    assert!(machine.read("data") == b"precious" && !machine.has("leakage.svg"));
}
