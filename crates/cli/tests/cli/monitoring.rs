//! Metrics, `status`, the logs, and the limits that they show.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{Machine, Server, column, noise, run, until};

const METRICS: &str = "--store s --metrics 127.0.0.1:0";

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).expect(line)).collect()
}

fn last_backup(server: &Server, tenant: &str) -> Option<u64> {
    server.metric(&format!("tenant_last_backup_timestamp_seconds{{tenant=\"{tenant}\"}}"))
}

#[test]
fn metrics_and_status_find_the_tenant_that_never_backed_up() {
    let machine = Machine::with_store();
    for tenant in ["web", "idle", "gone"] {
        machine.ok(&format!("tenant add {tenant} --out {tenant}.id --store s"));
    }
    machine.ok("tenant remove gone --store s");
    machine.ok("tenant limit web --quota 1MiB --store s");
    machine.ok("identity add --rights monitor --out monitor.id --store s");
    let server = machine.serve(METRICS);
    let web = server.as_identity("web.id");
    for _ in 0..2 {
        machine.feed(&format!("backup --name n - {web}"), &noise(1, 500_000));
    }
    run(&mut machine.command(&format!("backup --name n - {web}")), &noise(2, 500_000))
        .failed(1, "`sealstore tenant limit`");
    machine.ok(&format!("cat n {web}"));
    machine.ok(&format!("gc {}", server.as_owner()));
    machine.ok(&format!("check {}", server.as_owner()));

    let ended = |result| format!(r#"sessions_ended_total{{rpc="upload",result="{result}"}}"#);
    until(|| server.metric(&ended("over_quota")) == Some(1));
    for (sample, value) in [
        (&*ended("ok"), 2),
        ("backed_up_bytes_total", 1_000_000),
        (r#"stored_bytes{stage="deduplicated"}"#, 500_000),
        (r#"tenant_quota_bytes{tenant="web"}"#, 1 << 20),
        (r#"upkeep_last_run_failed{task="gc"}"#, 0),
        ("damaged_snapshots", 0),
    ] {
        assert_eq!(server.metric(sample), Some(value), "{sample}");
    }
    assert!(server.metric(r#"sent_bytes_total{rpc="download"}"#) > Some(500_000));
    assert!(server.metric(r#"cache_misses_total{cache="frames"}"#) > Some(0));
    let manual = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/monitoring.md");
    let (manual, metrics) = (fs::read_to_string(manual).unwrap(), server.get("/metrics").1);
    for family in metrics.lines().filter_map(|line| line.strip_prefix("# TYPE sealstore_")) {
        assert!(manual.contains(&format!("`{}`", family.split(' ').next().unwrap())), "{family}");
    }

    let monitor = format!("status {}", server.as_identity("monitor.id"));
    let status = machine.json(&monitor);
    assert_eq!(column(&status["tenants"], "name"), ["idle", "web"]);
    assert_eq!(column(&status["tenants"], "state"), ["never", "refused"]);
    assert_eq!(column(&status["upkeep"], "task"), ["gc", "check"]);
    let strict = machine.run(&format!("{monitor} --strict")).exited(1);
    assert!(strict.text().starts_with("PROBLEM: no backup in the last 26h from 1 of 2 tenants"));
    assert!(strict.text().contains("REFUSED, nearly full"), "{}", strict.text());
    machine.ok(&format!("tenant limit web --quota off {}", server.as_owner()));
    assert!(!machine.ok(&format!("status --strict {web}")).text().contains("idle"));
    assert!(machine.ok(&format!("status --max-age 0h {web}")).text().contains("LATE"));

    let made = last_backup(&server, "web");
    assert!(made > Some(1_700_000_000));
    server.stop();
    let server = machine.serve(METRICS);
    let found = ["web", "idle", "gone", "local"].map(|tenant| last_backup(&server, tenant));
    assert_eq!(found, [made, Some(0), None, None]);
    assert_eq!((server.get("/readyz").0, server.get("/other").0), (200, 404));

    fs::remove_dir_all(machine.path("s/containers")).unwrap();
    machine.run(&format!("check {}", server.as_owner())).exited(1);
    assert_eq!(server.metric("damaged_snapshots"), Some(2));
    let status = machine.ok(&format!("status {}", server.as_owner()));
    assert!(status.text().contains("PROBLEM: 2 damaged snapshots"), "{}", status.text());
}

#[test]
fn the_audit_log_says_who_did_what_and_no_log_holds_a_users_text() {
    const TEXT: &str = "secret\"}\n{\u{1b}[2J";
    let machine = Machine::with_store();
    machine.write("home/config.toml", "[daemon]\naudit-log = '../audit'\nlog-format = 'json'");
    let with_text = |line: &str| run(machine.command(line).arg(TEXT), b"content").exited(0);
    with_text("tenant add wéb --out web.id --store s --label");
    let server = machine.serve(&format!("{METRICS} --log-level debug"));
    let (web, owner) = (server.as_identity("web.id"), server.as_owner());
    machine.write(format!("tree/{TEXT}"), "content");
    let ids = [(); 2].map(|()| {
        let made = with_text(&format!("backup tree --json {web} --name")).json();
        made["id"].as_str().unwrap()[..12].to_owned()
    });
    machine.ok(&format!("restore {} out {web}", ids[1]));
    machine.ok(&format!("forget {} {web}", ids[1]));
    machine.ok(&format!("unforget {} {web}", ids[1]));
    let key = machine.column(&format!("identity list {owner}"), "id").remove(0);
    machine.ok(&format!("tenant retain wéb --keep-last 1 {owner}"));
    machine.ok(&format!("gc --now --dry-run {owner}"));
    machine.ok(&format!("gc --now {owner}"));
    let mut audit = String::from_utf8(machine.read("audit")).unwrap();
    // The audit log is rotated, and the new file ends in half a line, as after a crash.
    machine.write("audit", "{\"ti");
    machine.ok(&format!("tenant freeze wéb {owner}"));
    machine.ok(&format!("key rotate {owner}"));
    audit += String::from_utf8(machine.read("audit")).unwrap().strip_prefix("{\"ti\n").unwrap();

    let records = lines(&audit);
    let expected = "set_policy add_tenant grant backup backup restore forget unforget set_policy \
        change_tenant expire purge set_policy change_tenant revoke set_keys";
    assert_eq!(column(&records.clone().into(), "action").join(" "), expected);
    let about = |record: &Value| json!([record["role"], record["tenant"], record["snapshots"]]);
    assert_eq!(about(&records[5]), json!(["identity", "wéb", [ids[1]]]));
    assert_eq!(about(&records[11]), json!(["owner", "wéb", [ids[0]]]));
    assert_eq!(
        [&records[2]["identity"], &records[6]["actor"], &records[14]["identity"]],
        [&key; 3]
    );
    assert_eq!(
        (&records[11]["details"][0], &records[13]["details"][0]),
        (&json!("now"), &json!("frozen"))
    );

    until(|| server.log().contains(r#""rpc":"list""#) && server.log().ends_with('\n'));
    let (log, status) = (server.log(), machine.ok(&format!("status {owner}")).text().to_owned());
    let logged = lines(&log[..=log.rfind('\n').unwrap()]);
    assert!(logged.iter().any(|line| line["action"] == "forget" && line["actor"] == key));
    assert!(logged.iter().any(|line| line["rpc"] == "upload" && line["received"].is_u64()));
    for text in [audit, log, status, server.get("/metrics").1] {
        assert!(text.contains("wéb") && !text.contains("secret") && !text.contains('\u{1b}'));
    }
    fs::remove_file(machine.path("audit")).unwrap();
    fs::create_dir(machine.path("audit")).unwrap();
    machine.ok(&format!("ls {} --tenant wéb {owner}", ids[1]));
    assert_eq!(server.metric("audit_failures_total"), Some(1));
    machine.run("snapshots --store s --audit-log no/folder").failed(1, "another --audit-log");
}

#[test]
fn limits_are_set_one_by_one_and_lifted_only_on_purpose() {
    let machine = Machine::with_store();
    machine.feed("backup --name n - --store s", b"content");
    machine.run("tenant limit local --store s").failed(2, "--quota");
    machine.run("tenant limit nobody --quota 1GB --store s").failed(1, "no such tenant");
    assert!(machine.ok("tenant limit local --quota 5 --store s").stderr.contains("will fail"));
    machine.ok("tenant limit local --quota 1.5GiB --download-rate 2MB --store s");
    machine.ok("tenant limit local --upload-rate 5MiB/s --download-rate off --store s");
    assert!(machine.ok("tenant list --store s").text().contains("quota 1536MiB, upload 5MiB/s"));

    let shown = machine.ok("policy show --store s").text().to_owned();
    machine.write("p.toml", &shown);
    assert_eq!(machine.json("policy apply p.toml --store s")["changes"], json!([]));
    machine.write("p.toml", shown.replace("quota = \"1536MiB\"", ""));
    machine.run("policy apply p.toml --store s").failed(1, "--allow-removals");
    machine.write(
        "p.toml",
        format!("reveal-tenant-names = false\n{}", shown.replace("1536MiB", "off")),
    );
    machine.ok("policy apply p.toml --store s");
    let local = &machine.json("status --store s")["tenants"][0];
    assert_eq!([&local["quota_bytes"], &local["upload_rate"]], [&Value::Null, &json!(5 << 20)]);
    assert!(local["alias"].as_str().unwrap().starts_with('#'));
}
