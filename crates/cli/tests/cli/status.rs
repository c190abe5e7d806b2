//! `status` and `retire`, and the metrics that say the same.

use serde_json::{Value, json};

use crate::{
    clock::{DAY, HOUR, back_up_at, run_at},
    harness::{Machine, column, noise, run},
    spoiled::{back_up, back_up_damaged},
};

const METRICS: &str = "--store s --metrics 127.0.0.1:0 --upkeep off";

/// The first tenant's state and its jobs', such as `late: db late, web ok`. It checks that
/// `--strict` agrees.
#[track_caller]
fn states_at(machine: &Machine, offset: i64) -> String {
    let ran = run_at(machine, offset, "status --store s --json --strict", "");
    let status = ran.json();
    let tenant = &status["tenants"][0];
    let state = tenant["state"].as_str().unwrap();
    let is_ok = ["ok", "retired"].contains(&state);
    assert_eq!((ran.status, &status["ok"]), (Some((!is_ok).into()), &json!(is_ok)), "{status}");
    let jobs = column(&tenant["jobs"], "name").into_iter().zip(column(&tenant["jobs"], "state"));
    let jobs: Vec<_> = jobs.map(|(name, state)| format!("{name} {state}")).collect();
    format!("{state}: {}", jobs.join(", "))
}

fn with_a_dead_job() -> Machine {
    let machine = Machine::new();
    for (day, name) in [(-6, "once"), (-6, "db"), (-5, "db"), (-1, "web"), (0, "web")] {
        back_up_at(&machine, day * DAY, name, "content");
    }
    machine
}

#[test]
fn a_dead_job_beside_a_live_one_is_a_problem_until_it_is_retired() {
    let machine = with_a_dead_job();
    assert_eq!(states_at(&machine, 0), "late: db late, web ok, once once");
    let text = machine.ok("status --store s").text().to_owned();
    let headline = "PROBLEM: no complete backup in the last 26h of 1 job, from 1 of 1 tenant\n";
    assert!(
        text.starts_with(headline) && text.contains("  db\n") && !text.contains("web"),
        "{text}"
    );
    assert!(machine.ok("status --store s --all-jobs").text().contains("  web\n"));
    machine.ok("status --store s --strict --max-age 6d");

    machine.run("retire --store s bd").failed(1, "no job called 'bd'");
    machine.ok("retire --store s db");
    // Neither forgetting its last snapshot nor restating the log brings it back.
    machine.ok("forget --store s db");
    machine.ok("gc --store s --now --max-waste 0%");
    assert_eq!(states_at(&machine, 0), "ok: web ok, once once, db retired");
    back_up_at(&machine, 0, "db", "content");
    assert_eq!(states_at(&machine, 2 * DAY), "late: db late, web late, once once");
    for job in ["db", "web", "once"] {
        machine.ok(&format!("retire --store s {job}"));
    }
    assert!(states_at(&machine, 2 * DAY).starts_with("retired: "));
}

#[test]
fn a_job_is_still_watched_when_retention_has_left_one_snapshot() {
    let machine = with_a_dead_job();
    machine.ok("forget --store s --keep-last 1");
    assert_eq!(states_at(&machine, 0), "late: db late, web ok, once once");
    machine.ok("gc --store s --now --max-waste 0");
    assert_eq!(states_at(&machine, 0), "late: db late, web ok, once once");
}

#[test]
fn names_that_differ_only_in_a_date_are_one_job() {
    let machine = Machine::new();
    for (day, name) in [(-6, "db-2026-03-01"), (-5, "db-2026-03-02"), (0, "web")] {
        back_up_at(&machine, day * DAY, name, "content");
    }
    assert_eq!(states_at(&machine, 0), "late: db-* late, web ok");
    machine.ok("retire --store s db-*");
    assert_eq!(states_at(&machine, 0), "ok: web ok, db-* retired");
    // Names that never recur do not excuse the tenant.
    assert_eq!(states_at(&machine, 2 * DAY), "late: web once, db-* retired");
}

#[test]
fn no_clock_makes_a_dead_job_look_alive() {
    let machine = Machine::new();
    for offset in [0, 400 * DAY] {
        back_up_at(&machine, offset, "db", "content");
    }
    assert_eq!(states_at(&machine, 5 * DAY), "future: db future");
    back_up_at(&machine, 5 * DAY, "db", "content");
    assert_eq!(states_at(&machine, 5 * DAY + HOUR), "ok: db ok");
    assert_eq!(states_at(&machine, 7 * DAY), "late: db late");

    // The clock is set back to when the dead job last ran.
    let machine = with_a_dead_job();
    back_up_at(&machine, -5 * DAY, "web", "content");
    assert_eq!(states_at(&machine, -5 * DAY + HOUR), "late: db late, web ok, once once");
}

#[test]
fn a_job_whose_newest_snapshot_is_incomplete_is_a_problem() {
    let machine = Machine::new();
    for complete in [true, false] {
        back_up(&machine, "--name files", complete);
    }
    back_up_at(&machine, 0, "web", "content");
    assert_eq!(states_at(&machine, 0), "incomplete: files incomplete, web ok");
    let server = machine.serve(METRICS);
    for name in ["jobs", "failing_jobs", "incomplete_snapshots"] {
        assert_eq!(server.metric(&format!(r#"tenant_{name}{{tenant="local"}}"#)), Some(1));
    }
    server.stop();
    back_up(&machine, "--name files", true);
    assert_eq!(states_at(&machine, 0), "ok: files ok, web ok");
    assert_eq!(machine.json("status --store s")["tenants"][0]["incomplete_snapshots"], 1);
}

#[test]
fn damage_is_a_problem_after_a_repair_and_a_restart() {
    let machine = Machine::with_store();
    back_up_damaged(&machine, "--name db");
    assert_eq!(states_at(&machine, 0), "damaged: db damaged");
    let server = machine.serve(METRICS);
    assert_eq!(server.metric(r#"tenant_damaged_snapshots{tenant="local"}"#), Some(1));
    assert_eq!(server.metric("damaged_snapshots"), Some(1));
    let status = machine.run(&format!("status --strict {}", server.as_owner())).exited(1);
    assert!(status.text().contains("PROBLEM: 1 damaged snapshot in 1 of 1 tenant\n"));
    server.stop();
    back_up_at(&machine, 0, "db", "other content");
    assert_eq!(states_at(&machine, 0), "damaged: db ok");
}

#[test]
fn a_quota_that_refuses_backups_is_a_problem_until_they_fit() {
    let machine = Machine::with_store();
    machine.ok("tenant limit local --quota 1MB --store s");
    let large = || run(&mut machine.command("backup --store s --name db -"), &noise(1, 2 << 20));
    back_up_at(&machine, 0, "web", "content");
    large().failed(1, "quota");
    assert_eq!(states_at(&machine, 0), "refused: web ok");
    back_up_at(&machine, 0, "web", "content");
    assert_eq!(states_at(&machine, 0), "refused: web ok");
    let server = machine.serve(METRICS);
    assert_eq!(server.metric(r#"tenant_quota_refusing{tenant="local"}"#), Some(1));
    server.stop();
    // The large one was not tried again.
    back_up_at(&machine, 2 * DAY, "web", "content");
    assert_eq!(states_at(&machine, 2 * DAY), "ok: web ok");

    let machine = Machine::with_store();
    machine.ok("tenant limit local --quota 1MB --store s");
    let large = || run(&mut machine.command("backup --store s --name db -"), &noise(1, 2 << 20));
    large().failed(1, "quota");
    machine.ok("tenant limit local --quota 2500kB --store s");
    assert_eq!(states_at(&machine, 0), "refused: ");
    large().exited(0);
    assert_eq!(states_at(&machine, 0), "ok: db ok");
}

#[test]
fn names_reach_only_those_who_may_list_them() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    machine.ok("tenant add other --out other.id --store s");
    machine.ok("identity add --tenant web --rights write --out writer.id --store s");
    machine.ok("identity add --rights monitor,maintain --out monitor.id --store s");
    for day in ["2020-01-01", "2020-01-02"] {
        machine.feed(&format!("backup --store s --tenant web --name secret --time {day} -"), b"a");
    }
    machine.feed("backup --store s --tenant web --name live -", b"a");
    let server = machine.serve(&format!("{METRICS} --audit-log audit"));
    let status = |at: String| {
        let text = machine.ok(&format!("status --all-jobs {at}")).text().to_owned();
        let status = machine.json(&format!("status {at}"));
        assert_eq!(text.contains("secret"), status.to_string().contains("secret"));
        let late = status["tenants"].as_array().unwrap().iter().map(|it| &it["late_jobs"]);
        (late.filter_map(Value::as_u64).sum::<u64>(), text.contains("secret"))
    };
    assert_eq!(status(server.as_owner()), (1, true));
    let seen =
        ["web.id", "writer.id", "monitor.id", "other.id"].map(|it| status(server.as_identity(it)));
    assert_eq!(seen, [(1, true), (1, false), (1, false), (0, false)]);
    let stalest = || server.metric(r#"tenant_stalest_job_timestamp_seconds{tenant="web"}"#);
    assert_eq!(stalest(), Some(1_577_923_200));

    let retire = |file| machine.run(&format!("retire secret {}", server.as_identity(file)));
    retire("writer.id").failed(1, "right");
    retire("monitor.id").failed(1, "right");
    retire("other.id").failed(1, "no job called");
    retire("web.id").exited(0);
    assert!(stalest() > Some(1_700_000_000));
    let audit = String::from_utf8(machine.read("audit")).unwrap();
    assert!(audit.contains(r#""action":"retire""#));
    assert!(!(audit + &server.log() + &server.get("/metrics").1).contains("secret"));
}

#[test]
fn status_stats_and_check_cover_only_the_tenant_that_is_named() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    machine.feed("backup --store s --tenant web --name n -", b"content");
    back_up_damaged(&machine, "--name db");
    let status = machine.json("status --store s --tenant web");
    assert_eq!(column(&status["tenants"], "name"), ["web"]);
    let stats = machine.json("stats --store s --tenant web");
    assert_eq!(stats, json!({ "snapshots": 1, "logical_bytes": 7 }));
    assert_eq!(machine.json("check --store s --tenant web")["checked_snapshots"], 1);
    machine.run("check --store s --tenant local").exited(1);
}

#[test]
fn a_job_that_died_under_a_fast_clock_is_late_when_the_clock_reaches_its_date() {
    let machine = Machine::new();
    for (day, name) in [(0, "a"), (4, "a"), (0, "b"), (1, "b"), (2, "b"), (3, "b"), (4, "b")] {
        back_up_at(&machine, day * DAY, name, "content");
    }
    assert_eq!(states_at(&machine, 4 * DAY + HOUR), "late: a late, b ok");
}

#[test]
fn a_long_number_is_a_date_only_near_the_snapshots_time() {
    let machine = Machine::new();
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() as i64;
    let dated = |day| format!("db-{}", now + day * DAY);
    for day in [-30, -29] {
        back_up_at(&machine, day * DAY, &dated(day), "content");
    }
    for name in ["acct-2147483001", "acct-2147483002"] {
        back_up_at(&machine, 0, name, "content");
    }
    let accounts = "acct-2147483001 ok, acct-2147483002 ok";
    assert_eq!(states_at(&machine, 0), format!("late: db-* late, {accounts}"));
    machine.ok(&format!("retire --store s {}", dated(-30)));
    assert_eq!(states_at(&machine, 0), format!("ok: {accounts}, db-* retired"));
}

#[test]
fn a_store_whose_only_snapshot_is_forgotten_does_not_pass_for_a_new_one() {
    let machine = Machine::with_store();
    machine.ok("status --strict --store s");
    machine.feed("backup --name db - --store s", b"dump");
    machine.ok("forget db --store s");
    machine.run("status --strict --store s").exited(1);
}
