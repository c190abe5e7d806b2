//! Which snapshots are imported, and under what names.

use serde_json::json;

use super::*;

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn times_hosts_and_tags_arrive_and_filters_select_as_in_restic() {
    let machine = with_repository("");
    machine.write("t/file", "t");
    machine.write("u/file", "u");
    let dated = |arguments: &str, time: &str| {
        let mut command = restic_command(&machine, &format!("backup --quiet --json {arguments}"));
        let summary = run(command.args(["--time", time]), b"").exited(0).json();
        summary["snapshot_id"].as_str().unwrap().to_owned()
    };
    let new = dated("u t --host web --tag daily,db", "2024-03-01 10:00:00");
    let old = dated("t --host web --tag daily", "2021-03-01 10:00:00");
    let mail = dated("t --host mail", "2022-03-01 10:00:00");
    let [t, u] = ["t", "u"].map(|name| machine.path(name).display().to_string());

    for (filter, expected) in [
        ("-H web -H mail".into(), vec![&old, &mail, &new]),
        ("--tag daily,db".into(), vec![&new]),
        ("--tag db --tag=".into(), vec![&mail, &new]),
        (format!("--path {t}/ --path {u}"), vec![&new]),
        (format!("{old:.8} latest"), vec![&old, &new]),
        ("latest --host mail".into(), vec![&mail]),
    ] {
        let result = machine.json(&format!("{IMPORT} --dry-run {filter}"));
        let found = crate::harness::column(&result["snapshots"], "restic_id");
        assert_eq!(Vec::from_iter(&found), expected, "{filter}");
    }
    machine.run(&format!("{IMPORT} --host wbe")).failed(1, "no snapshot in the repository matches");
    machine.run(&format!("{IMPORT} 00000000")).failed(1, "has no snapshot 00000000");
    let in_part = machine.run(&format!("{IMPORT} -n --host web --host wbe")).exited(3);
    assert!(in_part.stderr.contains("--host 'wbe' selects no snapshot"));
    assert!(!machine.has("s"));

    assert!(machine.ok(IMPORT).text().ends_with("3 snapshots: 3 imported.\n"));
    let listed = machine.json("snapshots --store s");
    let labels = |it: &Value| json!([it["time"], it["name"], it["tags"]]);
    assert_eq!(
        Vec::from_iter(listed.as_array().unwrap().iter().map(labels)),
        [
            json!(["2021-03-01T10:00:00Z", format!("web:{t}"), ["daily"]]),
            json!(["2022-03-01T10:00:00Z", format!("mail:{t}"), []]),
            json!(["2024-03-01T10:00:00Z", format!("web:{t},{u}"), ["daily", "db"]]),
        ]
    );
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn a_second_run_imports_exactly_what_is_missing_even_within_one_second() {
    let machine = with_repository("");
    let ids = ["one", "two", "three"].map(|content| {
        machine.write("t/file", content);
        let mut command = restic_command(&machine, "backup --quiet --json --force t");
        let summary = run(command.args(["--time", "2024-03-01 10:00:00"]), b"");
        summary.exited(0).json()["snapshot_id"].as_str().unwrap().to_owned()
    });
    let order =
        crate::harness::column(&machine.json(&format!("{IMPORT} -n"))["snapshots"], "restic_id");
    assert!(ids.iter().all(|id| order.contains(id)));
    machine.ok(&format!("{IMPORT} {}", order[1]));

    // This gives every snapshot another id.
    restic(&machine, "tag --add later");
    let import = format!("{IMPORT} --cache-dir elsewhere");
    assert_eq!(statuses(&machine.json(&import)), ["imported", "skipped", "imported"]);
    machine.ok("tag --set other --all --store s");
    assert_eq!(statuses(&machine.json(&import)), ["skipped"; 3]);
    let read = |id: &String| machine.ok(&format!("cat {id} --store s")).text().to_owned();
    let mut contents = Vec::from_iter(machine.column("snapshots --store s", "id").iter().map(read));
    contents.sort();
    assert_eq!(contents, ["one", "three", "two"]);
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn a_long_name_is_that_of_a_backup_and_each_refused_tag_is_named() {
    let machine = with_repository("");
    let (source, long_tag) = ("é".repeat(120), "x".repeat(256));
    machine.write(format!("{source}/file"), "content");
    let tags = Vec::from_iter((0..65).map(|number| format!("tag{number}")));
    back_up(&machine, &format!("{source} --tag {long_tag},{}", tags.join(",")));

    let ran = machine.run(&format!("{IMPORT} --json")).exited(3);
    assert!(
        ran.stderr.contains(&format!("tag '{long_tag}'")) && ran.stderr.contains("tag 'tag64'")
    );
    let imported = &ran.json()["snapshots"][0]["snapshot"];
    assert_eq!((&imported["tags"], &imported["state"]), (&json!(tags[..64]), &json!("complete")));
    assert_eq!(machine.json(&format!("backup {source} --store s"))["name"], imported["name"]);
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn another_snapshot_of_the_same_second_is_imported_and_a_rewritten_one_is_not() {
    let machine = with_repository("");
    let replace_repository = |content: &str| {
        fs::remove_dir_all(machine.path("repo")).unwrap();
        restic(&machine, "init");
        machine.write("t/file", content);
        let mut command = restic_command(&machine, "backup t");
        run(command.args(["--time", "2024-03-01 10:00:00"]), b"").exited(0);
    };
    let import = || statuses(&machine.json(&format!("{IMPORT} --cache-dir elsewhere")));
    ["t/secret", "t/other"].iter().for_each(|name| machine.write(name, name));
    for content in ["one", "two"] {
        replace_repository(content);
        assert_eq!([import(), import()], [["imported"], ["skipped"]], "{content}");
    }

    // A rerun reads neither content nor trees.
    fs::rename(machine.path("repo/data"), machine.path("data")).unwrap();
    machine.ok("tag --set other --all --store s");
    assert_eq!(import(), ["skipped"]);
    fs::rename(machine.path("data"), machine.path("repo/data")).unwrap();

    machine.ok("rewrite --exclude secret --all --store s");
    assert_eq!(import(), ["skipped"]);
    restic(&machine, "rewrite --forget --exclude other");
    assert_eq!(import(), ["skipped"]);

    replace_repository("three");
    assert_eq!(import(), ["imported"]);
    restic(&machine, "rewrite --forget --exclude other");
    assert_eq!(import(), ["skipped"]);
}
