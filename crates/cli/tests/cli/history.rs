//! `tag`, `pin`, `--keep-tag`, rules for each name, `forget --all`, and replaced snapshots.

use std::fs;

use serde_json::{Value, json};

use crate::{
    harness::{Machine, both_ways, column, noise, run},
    spoiled::largest_container,
};

/// Backs up once for each of `lines`, which give a name and maybe tags. Returns the ids.
fn history(machine: &Machine, at: &str, lines: &[&str]) -> Vec<String> {
    for line in lines {
        machine.feed(&format!("backup {at} --name {line} -"), b"content");
    }
    ids(machine, at)
}

fn ids(machine: &Machine, at: &str) -> Vec<String> {
    machine.column(&format!("snapshots {at}"), "id")
}

fn tags(machine: &Machine, at: &str) -> Value {
    let listing = machine.json(&format!("snapshots {at}"));
    listing.as_array().unwrap().iter().map(|it| it["tags"].clone()).collect()
}

#[test]
fn tags_are_added_removed_and_set_and_ids_stay() {
    both_ways(|machine, at| {
        let made = history(machine, at, &["db --tag old", "db", "web --tag old"]);
        machine.ok(&format!("tag {at} --add a,b --add c db"));
        machine.ok(&format!("tag {at} --tag old --remove old --add new"));
        assert_eq!(tags(machine, at), json!([["new"], ["a", "b", "c"], ["new"]]));
        let rehearsed = machine.json(&format!("tag {at} --all --remove new,b --dry-run"));
        assert_eq!(rehearsed[1]["previous_tags"], json!(["a", "b", "c"]));
        assert_eq!(rehearsed[1]["tags"], json!(["a", "c"]));
        machine.ok(&format!("tag {at} --set x,y {}", &made[0][..8]));
        machine.ok(&format!("tag {at} --set= --name web"));
        assert_eq!(tags(machine, at), json!([["x", "y"], ["a", "b", "c"], []]));
        assert_eq!(ids(machine, at), made);
    });
}

#[test]
fn a_doubtful_tag_command_changes_nothing() {
    let (machine, at) = (Machine::with_store(), "--store s");
    history(&machine, at, &["db --tag a", "web"]);
    let many = (0..64).map(|it| it.to_string()).collect::<Vec<_>>().join(",");
    machine.run("tag --store s db").exited(2);
    machine.run("tag --store s db --set b --add c").exited(2);
    machine.run("tag --store s --remove a").failed(2, "--all");
    machine.run("tag --store s db --add ,").failed(2, "need a tag");
    machine.run(&format!("tag --store s db --add {}", "x".repeat(256))).failed(2, "255 bytes");
    machine.run(&format!("tag --store s --all --add {many}")).failed(1, "(db, ");
    machine.run("tag --store s --add b db nope").failed(1, "'nope'");
    machine.run("tag --store s --add b --name db --name nope").failed(1, "'nope'");
    assert_eq!(tags(&machine, at), json!([["a"], []]));
}

#[test]
fn a_pin_stops_forget_and_every_rule() {
    both_ways(|machine, at| {
        let made = history(machine, at, &["db", "db", "db"]);
        machine.ok(&format!("pin {at} {}", made[0]));
        let refusal = format!("`sealstore unpin {}`", &made[0][..12]);
        machine.run(&format!("forget {at} db {}", made[0])).failed(1, &refusal);
        assert_eq!(ids(machine, at), made);
        let judged = machine.json(&format!("forget {at} --keep-last 1"));
        assert_eq!(judged["keep"][1]["kept_by"], json!(["pinned"]));
        assert_eq!(column(&judged["forget"], "id"), made[1..2]);

        // The name means the newest that has a pin.
        assert_eq!(machine.column(&format!("unpin {at} db"), "id"), made[..1]);
        assert!(machine.ok(&format!("unpin {at} db")).stderr.contains("has no pin"));
        machine.ok(&format!("forget {at} {}", made[0]));
        assert_eq!(ids(machine, at), made[2..]);
    });
}

#[test]
fn forget_keeps_tags_as_restic_does() {
    both_ways(|machine, at| {
        let lines = ["db --tag a", "db --tag a --tag b", "db --tag c", "db", "db"];
        let made = history(machine, at, &lines);
        machine.run(&format!("forget {at} --keep-tag typo")).failed(1, "'typo'");
        let alone = machine.json(&format!("forget {at} --keep-tag a -n"));
        assert_eq!(column(&alone["forget"], "id"), [&*made[3], &*made[2]]);
        machine.ok(&format!("forget {at} -l 2 --keep-tag a,b --keep-tag c"));
        assert_eq!(ids(machine, at), made[1..]);
    });
}

#[test]
fn all_of_a_name_is_forgotten_only_when_that_is_plainly_meant() {
    both_ways(|machine, at| {
        let made = history(machine, at, &["db", "web", "db"]);
        machine.run(&format!("forget {at} --all")).failed(2, "--tenant");
        machine.run(&format!("forget {at} --name db")).failed(2, "--all");
        machine.run(&format!("forget {at} --all db")).exited(2);
        machine.run(&format!("forget {at} --all --name db --keep-last 1")).exited(2);
        machine.run(&format!("forget {at} --all --name db --name wbe")).failed(1, "'wbe'");
        machine.ok(&format!("forget {at} --all --name db --dry-run"));
        assert_eq!(ids(machine, at), made);
        machine.ok(&format!("forget {at} --unsafe-allow-remove-all --name db"));
        assert_eq!(ids(machine, at), made[1..2]);
        machine.ok(&format!("unforget {at} --all --name db"));
        assert_eq!(ids(machine, at), made);
    });
}

#[test]
fn all_of_a_removed_tenant_is_forgotten_but_for_its_pins() {
    let (machine, at) = (Machine::with_store(), "--store s --tenant web");
    machine.ok("tenant add web --out web.id --store s");
    let (made, own) =
        (history(&machine, at, &["db", "etc"]), history(&machine, "--store s", &["db"]));
    machine.ok(&format!("pin {at} etc"));
    machine.ok("tenant remove web --store s");
    let mut by_default = machine.command("forget --store s --all");
    run(by_default.env("SEALSTORE_TENANT", "web"), b"").failed(2, "--tenant");

    let partly = machine.run("--tenant web forget --store s --all").exited(3);
    assert!(partly.stderr.contains("is pinned by the owner"), "{}", partly.stderr);
    machine.ok("gc --store s --now");
    assert_eq!((ids(&machine, at), ids(&machine, "--store s")), (made[1..].to_vec(), own));
}

#[test]
fn gc_forgets_what_retain_has_shown_for_names_and_tags() {
    let (machine, at) = (Machine::with_store(), "--store s");
    let lines = ["db --tag legal", "db", "db", "db", "etc", "etc", "mail", "mail"];
    let made = history(&machine, at, &lines);
    let retain = |flags: &str| machine.json(&format!("tenant retain local --store s {flags}"));
    assert_eq!(retain("--keep-tag legal")["would_forget"], json!([]));
    retain("--name db --keep-last 2");
    retain("--name mail --all");
    let set = retain("--keep-last 1 --keep-tag other");
    assert_eq!(set["retention"], json!({ "keep-last": 1, "keep-tag": ["legal", "other"] }));
    assert_eq!(set["retention_for"], json!({ "db": { "keep-last": 2 }, "mail": {} }));
    assert_eq!(column(&set["would_forget"], "id"), [&*made[1], &*made[4]]);
    machine.ok("gc --store s");
    assert_eq!(ids(&machine, "--store s --forgotten"), [&*made[1], &*made[4]]);

    machine.run("tenant retain local --store s --drop-tag typo").failed(2, "'typo'");
    machine.run("tenant retain local --store s --name etc --inherit").failed(2, "'etc'");
    assert_eq!(column(&retain("--drop-tag legal -n")["would_forget"], "id"), made[..1]);
    assert_eq!(column(&retain("--name mail --inherit")["would_forget"], "id"), made[6..7]);
    let dropped = retain("--all");
    assert_eq!((&dropped["retention"], &dropped["retention_for"]), (&json!({}), &json!({})));
}

#[test]
fn the_policy_file_holds_names_and_tags_and_drops_none_by_a_slip() {
    let machine = Machine::with_store();
    let plain = "[[tenant]]\nname = 'local'\nretention.keep-daily = 7\n";
    let named = "[[tenant.retention-for]]\nname = 'my \"db\"'\nretention.keep-last = 2\n";
    let tagged = format!("{plain}retention.keep-tag = ['legal', 'a, b']\n");
    machine.write("p.toml", format!("{tagged}{named}"));
    assert_eq!(
        machine.json("policy apply --store s p.toml")["changes"].as_array().unwrap().len(),
        2
    );
    let tenant = &machine.json("tenant list --store s")[0];
    assert_eq!(tenant["retention"], json!({ "keep-daily": 7, "keep-tag": ["legal", "a,b"] }));
    assert_eq!(tenant["retention_for"], json!({ "my \"db\"": { "keep-last": 2 } }));
    machine.write("shown.toml", machine.ok("policy show --store s").stdout);
    assert_eq!(machine.json("policy apply --store s shown.toml")["changes"], json!([]));

    for (file, advice) in [
        (format!("{plain}{named}"), "no longer the tag legal"),
        (tagged.clone(), "--allow-removals"),
        (format!("{tagged}{named}{named}"), "two sets"),
        (format!("{plain}retention.keep-tag = ['']\n"), "1 to 255 bytes"),
    ] {
        machine.write("p.toml", file);
        machine.run("policy apply --store s p.toml").failed(1, advice);
    }
}

#[test]
fn a_list_of_tags_counts_as_its_parts_on_either_side() {
    both_ways(|machine, at| {
        let made = history(machine, at, &["db --tag a,b", "db --tag a", "db", "db"]);
        machine.ok(&format!("tag {at} --set x,y db"));
        for (tag, found) in [("a", 0..2), ("b", 0..1), ("a,b", 0..1), ("y,x", 3..4), (",", 0..0)] {
            assert_eq!(ids(machine, &format!("{at} --tag {tag}")), made[found], "{tag}");
        }
        let judged = machine.json(&format!("forget {at} --keep-last 1 --keep-tag a"));
        assert_eq!(column(&judged["forget"], "id"), made[2..3]);
        assert_eq!(tags(machine, at), json!([["a,b"], ["a"], ["x", "y"]]));
        machine.ok(&format!("tag {at} --all --remove a"));
        assert_eq!(tags(machine, at), json!([["b"], [], ["x", "y"]]));
    });
}

#[test]
fn a_tag_that_the_policy_keeps_binds_the_rules_of_forget() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    machine.ok("tenant retain web --keep-tag legal --store s");
    let server = machine.serve("--store s");
    let at = &server.as_identity("web.id");
    let made = history(&machine, at, &["db --tag legal", "db", "db"]);
    let judged = machine.json(&format!("forget {at} --keep-last 1"));
    assert_eq!(judged["keep"][1]["kept_by"], json!(["tag"]));
    assert_eq!(ids(&machine, at), [&*made[0], &*made[2]]);
}

#[test]
fn a_name_that_only_gains_a_tag_is_still_counted() {
    let (machine, at) = (Machine::with_store(), "--store s");
    let made = history(&machine, at, &["db --tag x", "db", "db"]);
    machine.ok("tenant retain local --store s --keep-last 1");
    let set = machine.json("tenant retain local --store s --name db --keep-tag x");
    assert_eq!(set["retention_for"], json!({ "db": { "keep-last": 1, "keep-tag": ["x"] } }));
    assert_eq!(column(&set["would_forget"], "id"), made[1..2]);
}

#[test]
fn forgetting_all_of_a_tenant_names_the_volumes_that_stay() {
    let (machine, at) = (Machine::with_store(), "--store s --tenant local");
    history(&machine, at, &["db", "web"]);
    machine.ok(&format!("volume create disk --size 1MiB {at}"));
    machine.ok(&format!("forget {at} --all --name db"));
    let said = machine.run(&format!("forget {at} --all")).exited(3).stderr;
    assert!(said.contains("'disk' stays; `sealstore volume delete`"), "{said}");
    assert!(ids(&machine, at).is_empty());
}

/// Backs up `t` as `n`, and rewrites that without a secret. Returns the old id and the new.
fn rewritten(machine: &Machine, at: &str) -> [String; 2] {
    machine.write("t/secret", "secret");
    machine.write("t/plain", "plain");
    machine.ok(&format!("backup t --name n {at}"));
    let done = machine.json(&format!("rewrite n --exclude secret {at}"));
    ["old", "new"].map(|which| done[0][which]["id"].as_str().unwrap().into())
}

#[test]
fn only_its_id_brings_a_replaced_snapshot_back() {
    both_ways(|machine, at| {
        let [old, new] = rewritten(machine, at);
        let said = machine.run(&format!("unforget n {at}")).exited(1).stderr;
        assert!(said.contains("a rewrite has replaced"), "{said}");
        for which in ["n", "--all"] {
            machine.ok(&format!("forget n {at}"));
            let said = machine.ok(&format!("unforget {which} {at}")).stderr;
            assert!(said.contains("Skipping 1 snapshot"), "{said}");
            assert_eq!(ids(machine, at), [&*new]);
        }
        assert!(machine.ok(&format!("snapshots --forgotten {at}")).text().contains("replaced"));
        machine.ok(&format!("unforget {old} {at}"));
        assert_eq!(ids(machine, at), [new, old]);
    });
}

#[test]
fn the_last_good_snapshot_that_gc_keeps_is_not_the_one_that_it_replaced() {
    for flag in ["--now", ""] {
        let (machine, at) = (Machine::with_store(), "--store s");
        machine.write("p.toml", "undo-period = '0s'\n");
        machine.ok("policy apply --store s p.toml");
        let [_, clean] = rewritten(&machine, at);
        machine.write("t/big", noise(1, 1 << 20));
        machine.ok("backup t --name n --store s");
        machine.ok("forget --keep-last 1 --store s");
        fs::remove_file(largest_container(&machine)).unwrap();
        machine.run("repair --store s").exited(3);
        machine.run(&format!("gc {flag} --store s")).exited(3);
        assert_eq!(ids(&machine, "--store s --forgotten"), [clean]);
    }
}
