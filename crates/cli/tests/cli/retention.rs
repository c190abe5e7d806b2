//! `forget`, `tenant retain`, the undo period and `--before`.

use serde_json::json;

use crate::{
    clock::{DAY, HOUR, back_up_at, run_at, serve_at},
    harness::{Machine, both_ways, column},
    spoiled::{back_up, back_up_damaged},
};

fn with_history() -> Machine {
    let machine = Machine::new();
    for time in ["2020-01-01", "2020-01-02T08:00", "2020-01-02T20:00", "2020-01-03"] {
        machine.feed(&format!("backup --store s --name db --time {time} -"), time.as_bytes());
    }
    machine.feed("backup --store s --name web --tag weekly --time 2019-01-01 -", b"web");
    machine
}

#[test]
fn rules_judge_each_name_on_its_own() {
    let machine = with_history();
    let rehearsed = machine.json("forget --store s --keep-daily 2 --dry-run");
    let forgotten = ["2020-01-02T08:00:00Z", "2020-01-01T00:00:00Z"];
    assert_eq!(column(&rehearsed["forget"], "time"), forgotten);
    machine.ok("forget --store s --keep-last 1 --tag weekly");
    assert_eq!(machine.column("snapshots --store s", "id").len(), 5);

    assert_eq!(machine.json("forget --store s --keep-daily 2")["forget"], rehearsed["forget"]);
    assert_eq!(machine.column("snapshots --store s", "name"), ["web", "db", "db"]);
    machine.ok("forget --store s --keep-within 3h --name db");
    assert_eq!(machine.column("snapshots --store s", "name"), ["web", "db"]);
}

#[test]
fn a_doubtful_request_forgets_nothing() {
    let machine = with_history();
    machine.run("forget --store s").failed(2, "--keep-");
    machine.run("forget --store s --keep-last 0").failed(2, "keep nothing");
    machine.run("forget --store s db --keep-last 1").failed(2, "--name");
    machine.run("forget --store s db nope").failed(1, "'nope'");
    assert_eq!(machine.column("snapshots --store s", "id").len(), 5);
}

#[test]
fn before_picks_the_newest_before_an_incident() {
    let machine = with_history();
    assert_eq!(machine.ok("cat --store s db --before 2020-01-02T12:00").text(), "2020-01-02T08:00");
    machine.run("cat --store s db --before 2020-01-01").failed(1, "before 2020-01-01");
    assert_eq!(machine.column("snapshots --store s --before 2020-01-02", "name"), ["web", "db"]);
    machine.ok("forget --store s db --before 2020-01-02T12:00");
    assert_eq!(machine.ok("cat --store s db --before 2020-01-02T12:00").text(), "2020-01-01");
}

#[test]
fn a_name_means_only_its_newest_snapshot() {
    both_ways(|machine, at| {
        for content in ["older", "newer"] {
            machine.feed(&format!("backup --name n - {at}"), content.as_bytes());
        }
        machine.ok(&format!("forget n n {at}"));
        assert_eq!(machine.ok(&format!("cat n {at}")).text(), "older");
    });
}

/// Runs `test` with a way to apply rules: first the client's, and then the store's own.
fn both_judges(test: impl Fn(&Machine, &dyn Fn(&str))) {
    let machine = Machine::with_store();
    test(&machine, &|rules| drop(machine.ok(&format!("forget --store s --utc {rules}"))));
    let machine = Machine::with_store();
    test(&machine, &|rules| {
        machine.ok("tenant retain local --store s --all");
        machine.ok(&format!("tenant retain local --store s {rules}"));
        machine.ok("gc --store s");
    });
}

/// The content of each snapshot, oldest first.
fn contents(machine: &Machine) -> Vec<String> {
    let cat = |id| machine.ok(&format!("cat --store s {id}")).text().into();
    machine.column("snapshots --store s", "id").into_iter().map(cat).collect()
}

#[test]
fn an_incomplete_snapshot_displaces_no_complete_one() {
    for rule in ["--keep-daily 1", "--keep-last 1", "--keep-yearly 1"] {
        both_judges(|machine, apply| {
            let made = [true, true, false, false].map(|it| back_up(machine, "--name job", it));
            apply(rule);
            assert_eq!(machine.column("snapshots --store s", "id"), [&*made[1], &made[3]]);
            assert_eq!(machine.column("snapshots --store s", "state"), ["complete", "incomplete"]);
            let listing = machine.ok("snapshots --store s");
            let marked: Vec<_> =
                listing.text().lines().map(|it| it.ends_with("incomplete")).collect();
            assert_eq!(marked, [false, false, true]);

            let next = back_up(machine, "--name job", true);
            apply(rule);
            assert_eq!(machine.column("snapshots --store s", "id"), [next]);
        });
    }
}

#[test]
fn a_damaged_snapshot_displaces_no_complete_one() {
    both_judges(|machine, apply| {
        machine.feed("backup --store s --name db --time 2020-01-01 -", b"good");
        back_up_damaged(machine, "--name db");
        for rule in ["--keep-last 1", "--keep-within 1d"] {
            apply(rule);
            assert_eq!(machine.column("snapshots --store s", "state"), ["complete", "damaged"]);
        }
        assert_eq!(machine.ok("cat --store s db --before 2021-01-01").text(), "good");
    });
}

#[test]
fn a_job_that_is_always_incomplete_still_expires() {
    both_judges(|machine, apply| {
        let made = [(); 5].map(|()| back_up(machine, "--name job", false));
        apply("--keep-last 2");
        assert_eq!(machine.column("snapshots --store s", "id"), made[3..]);
    });
}

#[test]
fn the_later_arrival_is_the_newer_whatever_the_clock_said() {
    for (first, second) in [(2 * HOUR, 0), (400 * DAY, 0), (0, -30 * DAY)] {
        both_judges(|machine, apply| {
            back_up_at(machine, first, "db", "earlier");
            back_up_at(machine, second, "db", "later");
            let times = machine.column("snapshots --store s", "time");
            assert!(times[0] <= times[1], "{times:?}");
            assert_eq!(machine.ok("cat --store s db").text(), "later");
            apply("--keep-last 1");
            assert_eq!(contents(machine), ["later"]);
        });
    }
}

#[test]
fn the_latest_arrival_is_kept_even_if_it_is_an_old_import() {
    both_judges(|machine, apply| {
        for year in ["2020", "2021", "2019"] {
            let line = format!("backup --store s --name db --time {year}-01-01 -");
            machine.feed(&line, year.as_bytes());
        }
        apply("--keep-last 1");
        assert_eq!(contents(machine), ["2019", "2021"]);
    });
}

#[test]
fn days_under_a_slow_clock_are_still_days() {
    both_judges(|machine, apply| {
        for (day, content) in [(0, "a"), (-30, "b"), (-29, "c"), (-28, "d")] {
            back_up_at(machine, day * DAY, "db", content);
        }
        apply("--keep-daily 3");
        assert_eq!(contents(machine), ["b", "c", "d"]);
    });
}

fn purged_at(machine: &Machine, offset: i64) -> u64 {
    let gc = run_at(machine, offset, "gc --store s --json", "").exited(0);
    gc.json()["purged_snapshots"].as_u64().unwrap()
}

#[test]
fn a_slow_or_jumping_clock_shortens_no_undo_period() {
    let machine = Machine::with_store();
    back_up_at(&machine, 0, "db", "content");
    run_at(&machine, -30 * DAY, "forget --store s db", "").exited(0);
    let purged = [0, 400, 1, 13, 15].map(|day| purged_at(&machine, day * DAY));
    assert_eq!(purged, [0, 0, 0, 0, 1]);
}

#[test]
fn a_client_notices_a_slow_server_and_its_forget_gets_the_whole_undo_period() {
    let machine = Machine::new();
    // This store has never seen the right time.
    back_up_at(&machine, -30 * DAY, "db", "content");
    let server = serve_at(&machine, -30 * DAY);
    let (owner, skew) = (server.as_owner(), "the server's clock is 30 days behind this machine's");
    let backup = machine.feed(&format!("backup --name other - {owner}"), b"content");
    assert_eq!(backup.stderr.matches(skew).count(), 1, "{}", backup.stderr);
    assert_eq!(machine.json(&format!("status {owner}"))["problems"], json!([skew]));
    machine.ok(&format!("forget db {owner}"));
    server.stop();
    assert_eq!([0, 13, 15].map(|day| purged_at(&machine, day * DAY)), [0, 0, 1]);

    let server = serve_at(&machine, 60);
    assert!(!machine.ok(&format!("snapshots {}", server.as_owner())).stderr.contains("clock"));
}

#[test]
fn gc_for_one_tenant_leaves_the_others_snapshots_alone() {
    let machine = Machine::with_store();
    for tenant in ["a", "b"] {
        machine.ok(&format!("tenant add {tenant} --out {tenant}.id --store s"));
        machine.ok(&format!("tenant retain {tenant} --keep-last 1 --store s"));
        for _ in 0..3 {
            machine.feed(&format!("backup --store s --tenant {tenant} --name n -"), b"content");
        }
        machine.ok(&format!("forget n --store s --tenant {tenant}"));
    }
    let left = |tenant: &str| {
        let list = |flag| format!("snapshots --store s --tenant {tenant} {flag}");
        ["", "--forgotten"].map(|flag| machine.column(&list(flag), "id").len())
    };
    machine.run("gc --now --tenant nobody --store s").failed(1, "no such tenant");
    assert_eq!(machine.json("gc --now --tenant a --store s --dry-run")["purged_snapshots"], 2);
    assert!(
        machine.ok("gc --now --tenant a --store s").text().contains("2 snapshots of the tenant a")
    );
    assert_eq!([left("a"), left("b")], [[1, 0], [2, 1]]);
    machine.ok("gc --now --store s");
    assert_eq!(left("b"), [1, 0]);
}

#[test]
fn retain_changes_only_what_is_named_and_shows_what_gc_would_forget() {
    let machine = with_history();
    let rules = || machine.json("tenant list --store s")[0]["retention"].clone();
    machine.ok("tenant retain local --store s --keep-daily 2 --keep-monthly 12");
    let rehearsed = machine.json("tenant retain local --store s --keep-daily 1 --dry-run");
    assert_eq!(rehearsed["would_forget"].as_array().unwrap().len(), 3);
    assert_eq!(rehearsed["previous_retention"], rules());

    let shown = machine.ok("tenant retain local --store s --keep-yearly 3");
    let lines: Vec<_> = shown.text().lines().collect();
    let expected = [
        "the tenant local keeps daily 2, monthly 12, yearly 3",
        "before, it kept daily 2, monthly 12",
        "The next gc would forget 2 snapshots:",
    ];
    assert_eq!(lines[..3], expected);
    machine.ok("gc --store s");
    let forgotten = machine.column("snapshots --store s --forgotten", "id");
    let named: Vec<_> = lines[3..].iter().rev().map(|line| &line[..12]).collect();
    assert_eq!(named, forgotten.iter().map(|id| &id[..12]).collect::<Vec<_>>());

    machine.ok("tenant retain local --store s --keep-daily 0 --keep-monthly 0");
    machine.run("tenant retain local --store s --keep-yearly 0").failed(2, "keep nothing");
    machine.run("tenant retain local --store s").failed(2, "--keep-");
    machine.run("tenant retain nobody --store s --keep-last 1").failed(1, "no such tenant");
    assert_eq!(rules(), json!({ "keep-yearly": 3 }));
    machine.ok("tenant retain local --store s --all");
    assert_eq!(rules(), json!({}));
}

#[test]
fn one_backup_under_a_wrong_clock_costs_no_year() {
    both_judges(|machine, apply| {
        for (day, content) in [(-1200, "a"), (-800, "b"), (-400, "c"), (-20_000, "wrong"), (0, "d")]
        {
            back_up_at(machine, day * DAY, "db", content);
        }
        apply("--keep-yearly 3");
        assert_eq!(contents(machine), ["b", "c", "wrong", "d"]);
    });
}

#[test]
fn a_clock_that_was_fast_and_then_slow_shortens_no_undo_period() {
    let machine = Machine::new();
    back_up_at(&machine, 2 * HOUR, "db", "content");
    run_at(&machine, -30 * DAY, "forget --store s db", "").exited(0);
    assert_eq!([0, 13, 15].map(|day| purged_at(&machine, day * DAY)), [0, 0, 1]);
}

#[test]
fn a_fast_client_of_a_slow_server_gets_the_whole_undo_period() {
    let machine = Machine::new();
    back_up_at(&machine, -30 * DAY, "db", "content");
    let server = serve_at(&machine, -30 * DAY);
    run_at(&machine, 2 * HOUR, &format!("forget db {}", server.as_owner()), "").exited(0);
    server.stop();
    assert_eq!([0, 13, 15].map(|day| purged_at(&machine, day * DAY)), [0, 0, 1]);
}

#[test]
fn a_store_that_is_rarely_used_still_purges() {
    let machine = Machine::new();
    back_up_at(&machine, 0, "db", "content");
    machine.ok("forget --store s db");
    assert_eq!([120, 240].map(|day| purged_at(&machine, day * DAY)), [0, 1]);
}
