//! The advice for what the libraries give as text alone: warnings, the reasons of problems, which
//! snapshots also store, and errors that have no variant of their own or come through a parser.

/// Phrases of the libraries, and what the command says in their place. A `{}` stands for the phrase.
pub(super) const PHRASES: &[(&str, &str)] = &[
    (
        "at an earlier backup: check that its disk is mounted",
        "{}, or pass --allow-empty once if it is meant to be empty",
    ),
    (
        "last complete backup: check that its disk is mounted",
        "{}, or pass --allow-empty once if it is meant to be empty",
    ),
    ("and none is now: mount it", "{}, or pass --allow-empty once if it is meant to be gone"),
    (
        "its mount point is gone: mount it",
        "{}, or pass --allow-empty once if it is meant to be gone",
    ),
    ("would not end, or would disturb the system", "{}: pass --exclude-system"),
    ("; a dry run names ", "; --dry-run names "),
    ("` into the import", "` into `--from-tar -`"),
    (
        "or is a copy that lags, so newer backups are missing",
        "{}; if you only mean to read a copy, pass --allow-stale; if the store has only lost files of its log, `sealstore repair` brings them back; if you have put it back from a copy, run `sealstore accept-rollback`",
    ),
    ("so the last backups before that may be gone", "{}; `sealstore snapshots` lists what is left"),
    ("a check of the store cannot see that", "`sealstore check` cannot see that"),
    ("ahead of the store's key rate", "ahead of the store's --key-rate"),
    (
        "cannot back up until the keys are renewed",
        "cannot back up until you run `sealstore encryption renew`",
    ),
    ("no owner key has that id", "{}; `sealstore key list` shows them"),
    ("for this store, with a folder of its own", "for this store, with a --dir of its own"),
    ("it waits for another owner", "it waits for another --owner"),
    ("start it with this owner", "start it with this --owner"),
    ("choose another, or reinstate it", "{} with `sealstore policy apply`"),
    (
        "exists; give it another identity",
        "exists; `sealstore identity add` gives it another identity",
    ),
    ("; the policy lists them all", "; `sealstore identity list` shows them"),
    (
        "to hide frequencies, limit the uses of each key",
        "to hide frequencies, run `sealstore encryption set --uses-per-key N`",
    ),
    (
        "rewind it to a later time, or give them up",
        "use `sealstore replicate COPY --rewind TIME` to go forward again, or add --discard-later to give them up",
    ),
    ("was copied: name the span", "was copied: add --lock SPAN"),
    (
        "copy it to a new place, and use it there",
        "copy it with `sealstore replicate --store COPY NEW_PLACE`, and use it there",
    ),
    (
        "copy the store to a folder or to another server, and use it there",
        "copy the store to a folder or to another server with `sealstore replicate --store COPY NEW_PLACE`, and use it there",
    ),
    ("which the next replication finishes", "which `sealstore replicate` finishes"),
    ("or connect to a sealstore daemon;", "or reach a sealstore daemon with --server;"),
    ("other upkeep is running", "another `gc`, `optimize`, `check` or `repair` is running"),
    ("another process, such as a daemon,", "another process, such as `serve`,"),
    ("build it with the feature `s3`", "build it with `--features s3`"),
    ("build it with the feature `sgx`", "build it with `--features sgx`"),
    ("use `EmbeddedOptions::create_anew`", "run `sealstore init`"),
    ("a measurement is 64 hex digits", "{}, as `sealstore enclave measure` prints them"),
    ("a platform is 32 hex digits", "{}, as `sealstore attest` prints them"),
];

/// `text` with the command's wording for the libraries' phrases. Doing this twice changes nothing.
pub(crate) fn reword(text: impl ToString) -> String {
    let mut text = text.to_string();
    for (phrase, wording) in PHRASES {
        if text.contains(phrase) {
            let wording = wording.replace("{}", phrase);
            if !text.contains(&wording) {
                text = text.replace(phrase, &wording);
            }
        }
    }
    text
}
