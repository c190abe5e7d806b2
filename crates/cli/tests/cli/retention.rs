//! `forget` and `--before`.

use crate::harness::{Machine, both_ways, column};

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
