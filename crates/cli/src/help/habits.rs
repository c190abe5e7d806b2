//! Advice for those who type a command or an option of restic or borg.

/// The command that it is typed with, or nothing for any; the words; and what to do instead.
#[rustfmt::skip]
const HABITS: &[(&str, &str, &str)] = &[
    ("", "-r --repo", "use --store DIR, or --server URL"),
    ("", "prune compact", "use `sealstore gc`, after `sealstore forget`"),
    ("", "dump", "use `sealstore cat` for a file, or `sealstore export` for a tar archive"),
    ("", "copy", "use `sealstore replicate`"),
    ("", "unlock", "there are no stale locks to remove"),
    ("", "create", "use `sealstore backup`"),
    ("", "extract", "use `sealstore restore`"),
    ("", "list", "use `sealstore snapshots`, or `sealstore ls SNAPSHOT`"),
    ("", "--limit-download", "the owner sets that, with `sealstore tenant limit --download-rate`"),
    ("backup", "--stdin --stdin-filename", "use `sealstore backup - --name NAME`"),
    ("backup", "--stdin-from-command", "use `sealstore backup --name NAME --command -- COMMAND`"),
    ("restore", "--target -t", "the target comes second: `sealstore restore SNAPSHOT TARGET`"),
    ("restore", "--sparse", "holes are always restored, so leave it out"),
    ("forget", "--prune", "run `sealstore gc` afterwards"),
    ("forget", "--group-by", "the snapshots of each name are always judged on their own"),
    ("check", "--read-data", "all data is read by default, so leave it out"),
    ("check", "--read-data-subset", "use --share PERCENT"),
    ("snapshots", "--latest", "use `sealstore status --all-jobs` for the newest of each name"),
    ("", "--host -H", "a snapshot has a name in place of a host; use --name NAME, or --tenant NAME"),
];

/// What to type in place of `word`, which `command` does not know.
pub(crate) fn advice(command: &str, word: &str) -> Option<&'static str> {
    let fits = |(only, words, _): &&(&str, &str, &str)| {
        let is_command = !word.starts_with('-');
        (*only == command || only.is_empty() && (command.is_empty() || !is_command))
            && words.split(' ').any(|listed| listed == word)
    };
    HABITS.iter().find(fits).map(|habit| habit.2)
}
