//! `gc`, `optimize`, `unforget`, and what the policy says of them.

use serde_json::json;

use crate::harness::{Machine, noise};

fn with_versions() -> (Machine, Vec<u8>) {
    let (machine, mut data) = (Machine::with_store(), noise(1, 500_000));
    for version in 0..3 {
        data.iter_mut().skip(version).step_by(9000).for_each(|byte| *byte ^= 1);
        machine.feed("backup --store s --name db -", &data);
    }
    (machine, data)
}

#[test]
fn space_comes_back_only_after_the_undo_period() {
    let (machine, data) = with_versions();
    machine.ok("identity add --rights maintain --out cron.id --store s");
    let server = machine.serve("--store s");
    let (cron, owner) = (server.as_identity("cron.id"), server.as_owner());
    assert!(machine.ok(&format!("optimize {cron}")).text().starts_with("rewrote "));
    machine.ok(&format!("forget --keep-last 1 {owner}"));
    machine.ok(&format!("forget db {owner}"));
    assert!(machine.ok(&format!("gc {cron}")).stderr.contains("Kept 3 forgotten snapshots"));
    machine.run(&format!("gc --now {cron}")).failed(1, "lacks the right");
    assert_eq!(machine.column(&format!("snapshots --forgotten {owner}"), "undo_until").len(), 3);

    machine.run(&format!("unforget nope {owner}")).failed(1, "snapshots --forgotten");
    machine.ok(&format!("unforget db {owner}"));
    assert_eq!(machine.json(&format!("gc --now --dry-run {owner}"))["purged_snapshots"], 2);
    assert_eq!(machine.json(&format!("gc --now {owner}"))["purged_snapshots"], 2);
    assert_eq!(machine.json(&format!("unforget --all {owner}")), json!([]));
    server.stop();
    assert!(machine.ok("cat db --store s").stdout == data);
    machine.ok("forget db --store s");
    machine.ok("gc --now --store s");
    assert!(machine.json("stats --store s")["disk_bytes"].as_u64().unwrap() < 350_000);
}

#[test]
fn the_policy_holds_retention_and_a_freeze_suspends_it() {
    let (machine, _) = with_versions();
    machine.ok("identity add local --out agent.id --store s");
    machine.ok("tenant retain local --keep-last 1 --keep-within 0h --store s");
    machine.ok("tenant freeze local --store s");
    assert_eq!(machine.json("identity list --store s"), json!([]));
    assert_eq!(machine.json("gc --now --store s")["forgotten_snapshots"], 0);

    let shown = machine.ok("policy show --store s").text().to_owned();
    assert!(shown.contains("frozen = true\nretention.keep-last = 1") && shown.contains("\"14d\""));
    machine.write("p.toml", &shown);
    assert_eq!(machine.json("policy apply p.toml --store s")["changes"], json!([]));
    let edited = shown.replace("frozen = true", "").replace("last = 1", "last = 2");
    machine.write("p.toml", edited.replace("\"14d\"", "'0d'"));
    machine.run("policy apply p.toml --store s").failed(1, "would thaw the tenant local");
    machine.ok("policy apply p.toml --allow-removals --store s");
    assert_eq!(machine.json("tenant list --store s")[0]["retention"], json!({ "keep-last": 2 }));
    assert_eq!(machine.json("gc --store s")["purged_snapshots"], 1);
    machine.ok("tenant retain local --all --store s");
    assert_eq!(machine.json("tenant list --store s")[0]["retention"], json!({}));
}

#[test]
fn slips_are_refused() {
    let machine = Machine::with_store();
    machine.write("p.toml", "[[tenant]]\nname = 'web'\nretention.keep-daily = 0");
    for (line, status, advice) in [
        ("tenant retain local", 2, "keep nothing"),
        ("tenant retain local --keep-last 0", 2, "keep nothing"),
        ("tenant retain local --keep-last 1 --all", 2, "--all"),
        ("tenant freeze nobody", 1, "no such tenant"),
        ("policy apply p.toml", 1, "keep nothing"),
        ("unforget", 2, "SNAPSHOT"),
        ("optimize --alpha nan", 2, "from 0 to 1"),
        ("gc --max-waste 100", 2, "--max-waste"),
        ("gc --upkeep noon", 2, "03:30"),
        ("gc --open-unshielded", 1, "reading only"),
    ] {
        machine.run(&format!("{line} --store s --quiet")).failed(status, advice);
    }
}
