//! Which commands honour which options. A test fails for a command or an option that is not here.
//!
//! Each command has some [`Effect`]s, and each common option matters for some. If the two have none
//! in common, the option is refused. clap itself refuses one command's own options on another.

use self::Effect::*;
use super::CommandLine;

/// Something that a command does, and that an option may matter for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Effect {
    /// Is a client of a daemon, which `--store` embeds and `--server` dials.
    Connect,
    /// Works on the file of the owner's key.
    KeyFile,
    /// Acts for one tenant, which the environment or the config file may name.
    ForTenant,
    /// Covers all tenants, unless the command line names one.
    PerTenant,
    /// Prints a result that has a form in JSON.
    Json,
    /// Opens the store for writing.
    Write,
    /// Sends a tenant's data to a daemon.
    Send,
    /// Reduces and stores new data.
    Reduce,
    /// Writes stored data anew.
    Rewrite,
    /// Does what `optimize` does.
    Optimize,
    /// Goes through all that the store holds.
    Survey,
    /// Runs upkeep and the scrubber by itself.
    Schedule,
    /// Is the daemon of a store.
    Serve,
    /// Is a key server.
    ServeKeys,
    /// Copies the store's files.
    Replicate,
    /// Backs up into scratch stores.
    Replay,
}

const READ: &[Effect] = &[Connect, Json];
const CHANGE: &[Effect] = &[Connect, Json, Write];
const READ_TENANT: &[Effect] = &[Connect, Json, ForTenant];
const CHANGE_TENANT: &[Effect] = &[Connect, Json, ForTenant, Write];
const STORE_DATA: &[Effect] = &[Connect, Json, ForTenant, Write, Send, Reduce];
const DAEMON: &[Effect] = &[Serve, Json, Write, Reduce, Rewrite, Optimize, Survey, Schedule];

/// Each command, what it does, and its own options. List one here once you have made sure that it
/// is honoured beside each of the others, or refused by clap or by [`CLASHES`].
#[rustfmt::skip]
pub(super) const COMMANDS: &[(&str, &[Effect], &str)] = &[
    ("init", CHANGE, "mode host SHIELD PRIVACY"),
    ("backup", STORE_DATA, "name tag command from-tar time exclude exclude-file exclude-caches \
        exclude-system one-file-system allow-empty dry-run force no-cache \
        files-from files-from-verbatim files-from-raw directory iexclude iexclude-file \
        exclude-if-present exclude-larger-than trust-times run-before run-after verbose"),
    ("snapshots", READ_TENANT, "SELECT forgotten all-tenants"),
    ("cat", &[Connect, ForTenant], "before offset length"),
    ("restore", READ_TENANT, "before PART overwrite delete dry-run verify numeric-owner verbose"),
    ("export", READ_TENANT, "before PART out"),
    ("ls", READ_TENANT, "before long shallow"),
    ("diff", READ_TENANT, "before path exclude"),
    ("du", READ_TENANT, "before depth"),
    ("find", READ_TENANT, "SELECT snapshot long all-tenants"),
    #[cfg(feature = "mount")]
    ("mount", &[Connect, ForTenant], "SELECT"),
    ("volume create", CHANGE_TENANT, "size from path"),
    ("volume list", READ_TENANT, ""),
    ("volume resize", CHANGE_TENANT, "shrink"),
    ("volume delete", CHANGE_TENANT, ""),
    ("volume snapshot", CHANGE_TENANT, "name tag"),
    ("volume serve", STORE_DATA, "socket listen patience"),
    ("volume evict", CHANGE_TENANT, ""),
    ("objects create", CHANGE_TENANT, ""),
    ("objects list", READ_TENANT, "deleted"),
    ("objects history", READ_TENANT, ""),
    ("objects undo", CHANGE_TENANT, "to dry-run"),
    ("objects salvage", CHANGE_TENANT, "dry-run"),
    ("forget", CHANGE_TENANT, "SELECT KEEP utc all dry-run"),
    ("tag", CHANGE_TENANT, "SELECT add remove set all dry-run"),
    ("pin", CHANGE_TENANT, "SELECT"),
    ("unpin", CHANGE_TENANT, "SELECT"),
    ("import restic", STORE_DATA, "host tag path dry-run repository-file password-file \
        password-command insecure-no-password"),
    ("rewrite", STORE_DATA, "SELECT all exclude exclude-file dry-run forget"),
    ("unforget", CHANGE_TENANT, "SELECT all"),
    ("gc", &[Connect, Json, ForTenant, Write, Rewrite, Survey], "now give-up-lost max-waste full dry-run"),
    ("optimize", &[Connect, Json, Write, Rewrite, Optimize, Survey], "alpha full dry-run"),
    ("check", &[Connect, Json, PerTenant, Survey], "share metadata-only"),
    ("repair", &[Connect, Json, Write, Rewrite, Survey], ""),
    ("stats", &[Connect, Json, PerTenant], ""),
    ("status", &[Connect, Json, PerTenant], "max-age max-copy-age strict all-jobs"),
    ("retire", CHANGE_TENANT, ""),
    ("tenant add", CHANGE, "out rights label"),
    ("tenant list", READ, ""),
    ("tenant retain", CHANGE, "KEEP name drop-tag inherit all dry-run"),
    ("tenant limit", CHANGE, "quota upload-rate download-rate"),
    ("tenant freeze", CHANGE, ""),
    ("tenant thaw", CHANGE, ""),
    ("tenant remove", CHANGE, ""),
    ("identity add", CHANGE_TENANT, "out rights label"),
    ("identity list", READ_TENANT, ""),
    ("identity revoke", CHANGE, ""),
    ("policy show", READ, ""),
    ("policy apply", CHANGE, "out-dir allow-removals dry-run"),
    ("key generate", &[KeyFile, Json], "out PASSPHRASE"),
    ("key show", &[KeyFile, Json], ""),
    ("key list", READ, ""),
    ("key verify", READ, ""),
    ("key passphrase", &[KeyFile, Json], "remove PASSPHRASE"),
    ("key add", CHANGE, "out key PASSPHRASE"),
    ("key remove", CHANGE, ""),
    ("key replace", CHANGE, "out key PASSPHRASE"),
    ("key rotate", CHANGE, ""),
    ("encryption show", READ, ""),
    ("encryption set", CHANGE, "renew-seconds key-rate uses-per-key compress"),
    ("encryption key-server", CHANGE, "host-key in-daemon SHIELD"),
    ("encryption provers", CHANGE, "allow-simulator none SHIELD"),
    ("encryption renew", CHANGE, ""),
    ("attest", READ, ""),
    ("recover", CHANGE, "SHIELD keep-key"),
    ("accept-rollback", CHANGE, ""),
    ("replicate", &[Replicate, Json], 
        "delete-after lock verify-every verify jobs init list rewind discard-later retire"),
    ("leakage", &[Replay, Reduce, Json], "tenants plot PRIVACY"),
    ("serve", DAEMON, "listen metrics host owner init prepare read-only standby"),
    ("gateway", STORE_DATA, "socket s3 tls-cert tls-key domain abandon-after"),
    ("key-server", &[ServeKeys, Json], "dir listen owner"),
    ("enclave measure", &[Json], ""),
    ("completions", &[], ""),
    ("man", &[], "out-dir"),
];

const SHIELD: &str = "measurement min-security-version platform min-tcb-evaluation advisory \
    tcb-status max-collateral-age-days";

/// What the words in capitals stand for.
#[cfg(test)]
#[rustfmt::skip]
pub(super) const FAMILIES: &[(&str, &str)] = &[
    ("SELECT", "name tag before"),
    ("KEEP", "keep-last keep-hourly keep-daily keep-weekly keep-monthly keep-yearly keep-within \
        keep-tag"),
    ("PART", "path include exclude include-file exclude-file"),
    ("PASSPHRASE", "new-passphrase-file ask-passphrase"),
    ("SHIELD", SHIELD),
    ("PRIVACY", "privacy max-references budget-percent counters epoch-chunks epoch-time access \
        anonymity eviction pad-frames"),
];

/// Where the store has to be for an option to have an effect.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum AppliesAt {
    Anywhere,
    /// In a folder or a bucket, so that the daemon runs in this process.
    Store,
    Bucket,
    Server,
}

/// The common options that every command honours.
pub(super) const UNIVERSAL: &str = "config quiet";

/// Each of the other common options, with the effects that it matters for, where the store must be,
/// and the purpose that a refusal names.
///
/// Those that say how to reach the store are honoured by every command that connects to it, so a
/// script can pass the same ones to all.
#[rustfmt::skip]
pub(super) const OPTIONS: &[(&str, &[Effect], AppliesAt, &str)] = &[
    ("store", &[Connect, Serve, Replicate], AppliesAt::Anywhere, "commands that open, serve or copy a store"),
    ("server allow-unshielded retries accept-rollback allow-stale", &[Connect], AppliesAt::Anywhere,
        "commands that talk to a daemon"),
    ("identity owner-key passphrase-file", &[Connect, KeyFile], AppliesAt::Anywhere,
        "commands that need a key"),
    ("daemon-key", &[Connect], AppliesAt::Server, "commands that talk to a daemon"),
    ("cache-dir", &[Connect, Serve], AppliesAt::Anywhere, "commands that open a store"),
    ("open-unshielded", &[Connect], AppliesAt::Store, "commands that read a store on this machine"),
    ("tenant", &[ForTenant, PerTenant], AppliesAt::Anywhere,
        "commands that act for one tenant"),
    ("json", &[Json], AppliesAt::Anywhere, "commands whose result has a form in JSON"),
    ("limit-upload", &[Send, Replicate], AppliesAt::Anywhere,
        "what `backup`, `import`, `gateway`, `volume serve` and `replicate` send"),
    ("proof-enclave speculative-keys", &[Send], AppliesAt::Anywhere, "`backup`, `gateway` and `volume serve`"),
    ("take-over", &[Write], AppliesAt::Bucket, "commands that write to the store"),

    ("enclave", &[Connect, Serve, ServeKeys], AppliesAt::Store, "commands that run a daemon"),
    ("threads max-sessions idle-timeout transfer-memory", &[Connect, Serve, ServeKeys, Replay],
        AppliesAt::Store, "commands that run a daemon"),
    ("cache-size index-memory", &[Connect, Serve, Replay], AppliesAt::Store, "commands that open a store"),
    ("audit-log frequent-chunks", &[Connect, Serve], AppliesAt::Store, "commands that open a store"),
    ("bucket-cache lease", &[Connect, Serve], AppliesAt::Bucket, "commands that open a store"),
    ("parity stripe", &[Write], AppliesAt::Store, "commands that write to the store"),
    ("compression frame-size", &[Reduce, Rewrite], AppliesAt::Store,
        "commands that store data, and the store does not remember it"),
    ("similarity delta-depth", &[Reduce, Optimize], AppliesAt::Store,
        "commands that make deltas, and the store does not remember it"),
    ("deltas locality-threshold backlog", &[Reduce], AppliesAt::Store,
        "commands that store new data, and the store does not remember it"),
    ("upkeep-level", &[Optimize], AppliesAt::Store, "`optimize` and `serve`"),
    ("upkeep-memory", &[Survey], AppliesAt::Store, "`gc`, `optimize`, `check`, `repair` and `serve`"),
    ("upkeep upkeep-share scrub", &[Schedule], AppliesAt::Store, "a `serve` that writes to the store"),
    ("shutdown-grace log-format log-level", &[Serve, ServeKeys], AppliesAt::Anywhere,
        "`serve` and `key-server`"),
];

/// The options that stop a command from doing some of what it otherwise does.
#[rustfmt::skip]
pub(super) const MODES: &[(&str, &[Effect])] = &[
    ("read-only", &[Write, Reduce, Rewrite, Optimize, Schedule]),
    ("prepare", &[Write, Reduce, Rewrite, Optimize, Survey, Schedule]),
    ("open-unshielded", &[Write]),
    ("list", &[Replicate]),
    ("rewind", &[Replicate]),
];

/// When an option that its command takes would still be ignored.
pub(super) struct Clash {
    /// The commands' names begin with this.
    pub command: &'static str,
    pub options: &'static str,
    pub when: fn(&CommandLine) -> bool,
    /// The error message, which is printed after "--OPTION ".
    pub reason: &'static str,
}

/// The combinations of options that are refused. `--dry-run` is in none of them, so that it can be
/// added to any command line that works without it.
pub(super) const CLASHES: &[Clash] = &[
    Clash {
        command: "",
        options: "identity",
        when: |line| line.has("owner-key"),
        reason: "and --owner-key each say who you are; give one, not both",
    },
    Clash {
        command: "",
        options: "quiet",
        when: |line| line.has("log-level"),
        reason: "and --log-level each say how much to log; give one, not both",
    },
    Clash {
        command: "",
        options: "enclave",
        when: |line| line.has("open-unshielded"),
        reason: "does nothing with --open-unshielded, which runs no enclave; leave one out",
    },
    Clash {
        command: "",
        options: "open-unshielded",
        when: |line| line.does(Send),
        reason: "only reads; leave it out to change the store",
    },
    Clash {
        command: "",
        options: "allow-stale",
        when: |line| line.does(Write),
        reason: "is for reading a copy; to change one, make it the store with `sealstore accept-rollback`",
    },
    Clash {
        command: "",
        options: "allow-stale",
        when: |line| line.has("accept-rollback"),
        reason: "keeps what this client has seen, and --accept-rollback forgets it; give one, not both",
    },
    Clash {
        command: "",
        options: "tenant",
        when: |line| line.has("all-tenants"),
        reason: "and --all-tenants each say whose snapshots to take; give one, not both",
    },
    Clash {
        command: "recover",
        options: "keep-key",
        when: |line| line.has("server"),
        reason: "is for a store on this machine, which --store names",
    },
    Clash {
        command: "",
        options: "tenant",
        when: |line| line.value("tenant").is_some_and(|name| name.is_empty()),
        reason: "is empty; name a tenant, or leave it out",
    },
    Clash {
        command: "backup",
        options: "one-file-system exclude-caches exclude-system",
        when: |line| line.has("from-tar"),
        reason: "is for folders on this machine, not for --from-tar; use --exclude",
    },
    Clash {
        command: "export",
        options: "json",
        when: |line| line.value("out").is_none_or(|file| file == "-"),
        reason: "has no room while the archive goes to standard output; add --out FILE",
    },
    Clash {
        command: "forget",
        options: "utc",
        when: |line| line.value("snapshots").is_some(),
        reason: "is for the --keep-* rules, not for snapshots that are named; leave it out",
    },
    Clash {
        command: "recover",
        options: "take-over",
        when: |line| !SHIELD.split(' ').any(|option| line.has(option)),
        reason: "is not needed, since `recover` alone works beside the writer; pass it to `serve`",
    },
    Clash {
        command: "identity add",
        options: "tenant",
        when: |line| line.value("name").is_some_and(|name| Some(name) != line.value("tenant")),
        reason: "names another tenant than the argument does; leave it out",
    },
    Clash {
        command: "identity add",
        options: "tenant",
        when: |line| line.values("rights").all(|right| right == "monitor" || right == "maintain"),
        reason: "does not narrow the rights monitor and maintain, which cover all tenants",
    },
    Clash {
        command: "key generate",
        options: "identity",
        when: |_| true,
        reason: "does not say where the new key goes; use --out FILE",
    },
    Clash {
        command: "key generate",
        options: "owner-key",
        when: |line| line.has("out"),
        reason: "and --out each say where the new key goes; give one, not both",
    },
    Clash {
        command: "key generate",
        options: "passphrase-file",
        when: |line| line.has("new-passphrase-file") || line.has("ask-passphrase"),
        reason: "does nothing once the new key's passphrase is given another way; leave it out",
    },
];

/// Whether `option` is honoured although the tables above would refuse it.
pub(super) fn is_exception(line: &CommandLine, option: &str) -> bool {
    match option {
        // It names the tenant that the command acts on anyway.
        "tenant" => line.command.starts_with("tenant ") && line.value("name") == line.value(option),
        // The owner of a remote store may pin it to the measurement of a local build.
        "enclave" => line.command == "init" && !line.has("measurement"),
        // A read-only daemon runs neither upkeep nor the scrubber, so it does honour `off`.
        "upkeep" | "scrub" => line.does(Serve) && line.value(option).is_some_and(|it| it == "off"),
        _ => false,
    }
}
