//! Minutes and months.

use crate::harness::Machine;

const BOTH: &str = "`min` for minutes or `mo` for months";

#[test]
fn a_bare_m_is_refused_wherever_it_is_not_retention() {
    let machine = Machine::with_store();
    for line in [
        "serve --upkeep 30m",
        "status --max-age 90m",
        "status --max-age 1h30m",
        "replicate copy --delete-after 6m",
        "init --privacy epoch --epoch-time 10m",
    ] {
        machine.run(&format!("{line} --store s")).failed(2, BOTH);
    }
    for text in ["undo-period = '30m'", "[privacy]\nscheme = 'epoch'\nepoch-time = '1m'"] {
        machine.write("policy.toml", text);
        machine.run("policy apply policy.toml --store s").failed(1, BOTH);
    }
    machine.write("config.toml", "[daemon]\nupkeep = '30m'");
    machine.run("serve --store s --config config.toml").failed(1, BOTH);
    for (span, seconds) in [("90min", 5400), ("1mo", 31 * 86_400)] {
        let status = machine.json(&format!("status --store s --max-age {span}"));
        assert_eq!(status["max_age_seconds"], seconds);
    }
}

#[test]
fn the_policy_reads_back_as_it_is_shown() {
    let machine = Machine::with_store();
    let tenant =
        |name, span| format!("[[tenant]]\nname = '{name}'\nretention.keep-within = '{span}'\n");
    let tenants = [tenant("a", "2m"), tenant("b", "2mo"), tenant("c", "2min")].concat();
    machine.write("policy.toml", format!("undo-period = '90min'\n{tenants}"));
    machine.ok("policy apply policy.toml --store s");
    let shown = machine.ok("policy show --store s");
    let spans = shown.text().lines().filter(|it| it.contains("period") || it.contains("within"));
    let spans: Vec<_> = spans.filter_map(|line| line.split('"').nth(1)).collect();
    assert_eq!(spans, ["90min", "62d", "62d", "2min"]);
    machine.write("policy.toml", shown.text());
    assert_eq!(
        machine.json("policy apply policy.toml --store s")["changes"],
        serde_json::json!([])
    );

    machine.ok("tenant retain c --keep-within 1m --store s");
    assert!(machine.ok("policy show --store s").text().contains("\"31d\""));
}
