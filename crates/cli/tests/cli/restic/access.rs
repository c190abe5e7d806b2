//! Where the repository and its password come from, and who may import.

use super::*;

/// Runs a dry run with only these of restic's variables.
fn try_with(machine: &Machine, arguments: &str, variables: &[(&str, &str)]) -> Ran {
    let mut command = machine.command(&format!("import restic --store s -n {arguments}"));
    let ran = run(command.env_remove("RESTIC_PASSWORD").envs(variables.iter().copied()), b"");
    assert!(!ran.stderr.contains("horse") && !ran.text().contains("horse"));
    ran
}

#[test]
#[cfg_attr(not(restic), ignore = "needs SEALSTORE_RESTIC")]
fn passwords_are_found_and_read_as_restic_does() {
    let machine = with_repository("");
    let utf16 = format!("\u{feff}{PASSWORD}\r\n")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<_>>();
    machine.write("utf16", utf16);
    machine.write("bom", format!("\u{feff}{PASSWORD}\r\n"));
    machine.write("plain text", format!("  {PASSWORD}\n\n"));
    machine.write("location", "\u{feff}repo\r\n");
    let wrong = ("RESTIC_PASSWORD", "wrong horse");
    for (arguments, variables) in [
        ("repo", &[wrong, ("RESTIC_PASSWORD_FILE", "utf16")][..]),
        ("-p bom", &[("RESTIC_PASSWORD_FILE", "missing"), ("RESTIC_REPOSITORY", "repo")]),
        (
            "",
            &[
                wrong,
                ("RESTIC_PASSWORD_COMMAND", "cat 'plain text'"),
                ("RESTIC_REPOSITORY_FILE", "location"),
            ],
        ),
        (
            "repo",
            &[
                ("RESTIC_PASSWORD", PASSWORD),
                ("RESTIC_PASSWORD_FILE", ""),
                ("RESTIC_REPOSITORY", "other"),
            ],
        ),
    ] {
        let ran = try_with(&machine, arguments, variables).exited(0);
        assert_eq!(ran.text(), "The repository has no snapshot to import.\n");
    }
    try_with(&machine, "repo", &[wrong]).failed(1, "wrong password for the repository repo");
    try_with(&machine, "repo --insecure-no-password", &[]).failed(1, "wrong password");
    try_with(&machine, "latest -p bom", &[("RESTIC_REPOSITORY", "repo")])
        .failed(1, "no snapshot in");

    let mut init = restic_command(&machine, "init --repo open --insecure-no-password");
    run(init.env_remove("RESTIC_PASSWORD"), b"").exited(0);
    try_with(&machine, "open --insecure-no-password", &[]).exited(0);
}

#[test]
fn a_missing_repository_or_password_is_explained_before_a_store_is_made() {
    let machine = Machine::new();
    machine.write("empty", "\n");
    let password = ("RESTIC_PASSWORD", PASSWORD);
    for (arguments, variables, status, advice) in [
        ("", &[password][..], 2, "name the restic repository"),
        ("", &[("RESTIC_REPOSITORY", "a"), ("RESTIC_REPOSITORY_FILE", "b")], 2, "use only one"),
        ("repo", &[password], 1, "repo is not a restic repository"),
        ("sftp:host:/srv", &[], 1, "sshfs"),
        ("repo", &[], 1, "set $RESTIC_PASSWORD"),
        ("repo -p empty", &[], 1, "pass --insecure-no-password"),
        ("repo -p /dev/zero", &[], 1, "exceeds 64 KiB"),
        ("repo --password-command yes", &[], 1, "exceeds 64 KiB"),
        ("repo", &[("RESTIC_PASSWORD_COMMAND", "false horse")], 1, "command false failed"),
        ("repo -p empty --password-command true", &[], 2, "use only one"),
        ("repo --insecure-no-password", &[password], 2, "cannot go with a password"),
    ] {
        try_with(&machine, arguments, variables).failed(status, advice);
    }
    run(machine.command(IMPORT).envs([password]), b"").failed(1, "not a restic repository");
    assert!(!machine.has("s"));
}

#[test]
fn an_identity_is_refused_before_anything_is_read() {
    let machine = Machine::with_store();
    machine.ok("tenant add web --out web.id --store s");
    let server = machine.serve("--store s");
    let import = format!("import restic repo {}", server.as_identity("web.id"));
    machine.run(&import).failed(1, "only the owner may import");
}
