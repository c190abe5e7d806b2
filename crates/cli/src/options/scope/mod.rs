//! Refuses each option on the command line that its command would ignore.
//!
//! The environment and the config file hold defaults that all commands share, so a command that
//! has no use for one of those passes over it.

mod rules;

use std::ffi::OsStr;

use anyhow::Result;
use clap::{ArgMatches, parser::ValueSource};

use self::rules::{AppliesAt, CLASHES, COMMANDS, Effect, MODES, OPTIONS, UNIVERSAL, is_exception};
use super::StoreOrServer;
use crate::exit::usage;

/// What the user typed.
#[derive(Debug, Default)]
pub(crate) struct CommandLine {
    /// Such as `tenant add`.
    command: String,
    /// The long names of the options that were typed.
    options: Vec<String>,
    matches: ArgMatches,
}

impl CommandLine {
    pub(crate) fn new(root: &clap::Command, mut matches: &ArgMatches) -> Self {
        let (mut command, mut names) = (root, Vec::new());
        while let Some((name, inner)) = matches.subcommand() {
            command = command.find_subcommand(name).unwrap_or(command);
            matches = inner;
            names.push(name);
        }
        let typed = root.get_arguments().chain(command.get_arguments()).filter(|arg| {
            matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
        });
        let options = typed.filter_map(|arg| arg.get_long()).map(Into::into).collect();
        Self { command: names.join(" "), options, matches: matches.clone() }
    }

    pub(crate) fn has(&self, option: &str) -> bool {
        self.options.iter().any(|typed| typed == option)
    }

    /// Whether a tenant from the environment or the config file is one for this command to use.
    pub(super) fn takes_default_tenant(&self) -> bool {
        self.does(Effect::ForTenant)
    }

    /// `place` is where the store is, whichever layer of options says so.
    pub(crate) fn check(&self, place: Option<&StoreOrServer>) -> Result<()> {
        let objection = |option: &String| {
            let misfit = self.misfit(option, place).filter(|_| !is_exception(self, option));
            let reason = misfit.or_else(|| self.clash(option).map(Into::into))?;
            Some(usage(format!("--{option} {reason}")))
        };
        self.options.iter().find_map(objection).map_or(Ok(()), Err)
    }

    /// Why `option` is not for this command, or not for a store at `place`.
    fn misfit(&self, option: &str, place: Option<&StoreOrServer>) -> Option<String> {
        let &(_, bears_on, at, purpose) = OPTIONS.iter().find(|row| lists(row.0, option))?;
        if !bears_on.iter().any(|&what| self.does(what)) {
            let mut usual = bears_on.iter().filter(|&&what| usually(&self.command, what));
            let mode = usual.find_map(|&what| self.mode_against(what));
            let mode = mode.map(|mode| format!(" --{mode}")).unwrap_or_default();
            let command = &self.command;
            return Some(format!(
                "does nothing for `{command}{mode}`: it is for {purpose}; leave it out"
            ));
        }
        // A command that neither connects nor serves ignores any store or server that the defaults
        // name.
        let place = place.filter(|_| self.does(Effect::Connect) || self.does(Effect::Serve))?;
        let reason = match (at, place) {
            (AppliesAt::Store, StoreOrServer::Server(_)) if option == "open-unshielded" => {
                "reads the store's files; give --store DIR"
            }
            (AppliesAt::Store | AppliesAt::Bucket, StoreOrServer::Server(_)) => {
                "is for a daemon that this command runs, with --store; one at --server has its own settings, so pass it to that `serve`"
            }
            (AppliesAt::Bucket, StoreOrServer::Store(store)) if store.folder().is_some() => {
                "is for --store s3://BUCKET/PREFIX, and does nothing for a folder; leave it out"
            }
            (AppliesAt::Server, StoreOrServer::Store(_)) => {
                "is for --server URL; with --store, leave it out"
            }
            _ => return None,
        };
        Some(reason.into())
    }

    fn clash(&self, option: &str) -> Option<&'static str> {
        let mut clashes = CLASHES.iter().filter(|clash| lists(clash.options, option));
        let clash = clashes.find(|it| self.command.starts_with(it.command) && (it.when)(self))?;
        Some(clash.reason)
    }

    fn does(&self, what: Effect) -> bool {
        usually(&self.command, what) && self.mode_against(what).is_none()
    }

    /// The typed option that stops the command from doing `what`.
    fn mode_against(&self, what: Effect) -> Option<&'static str> {
        MODES.iter().find(|(mode, stops)| stops.contains(&what) && self.has(mode)).map(|row| row.0)
    }

    /// The values of an argument, by the name of its field. They may be its defaults.
    fn values(&self, field: &str) -> impl Iterator<Item = &OsStr> {
        self.matches.try_get_raw(field).ok().flatten().into_iter().flatten()
    }

    fn value(&self, field: &str) -> Option<&OsStr> {
        self.values(field).next()
    }
}

/// Whether `command`, such as `tenant add`, takes the common option with this long name.
pub(crate) fn is_honoured(command: &str, option: &str) -> bool {
    lists(UNIVERSAL, option)
        || OPTIONS.iter().any(|(options, bears_on, ..)| {
            lists(options, option) && bears_on.iter().any(|&what| usually(command, what))
        })
}

/// Whether `command` does `what`, unless one of its options says otherwise.
fn usually(command: &str, what: Effect) -> bool {
    COMMANDS.iter().any(|(name, does, _)| *name == command && does.contains(&what))
}

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeMap, BTreeSet};

    use clap::CommandFactory;

    use super::{rules::FAMILIES, *};
    use crate::args::Cli;

    const REMEDY: &str = "bring options/scope/rules.rs up to date";

    fn longs(command: &clap::Command) -> BTreeSet<&str> {
        command.get_arguments().filter_map(clap::Arg::get_long).collect()
    }

    /// Each command that can be run, with its own options.
    fn defined(root: &clap::Command) -> BTreeMap<String, BTreeSet<&str>> {
        let (mut found, mut left) = (BTreeMap::new(), vec![(String::new(), root)]);
        while let Some((name, command)) = left.pop() {
            left.extend(command.get_subcommands().map(|it| (format!("{name} {it}"), it)));
            if !command.has_subcommands() {
                found.insert(name.trim_start().to_owned(), longs(command));
            }
        }
        found
    }

    #[test]
    fn every_command_and_each_of_its_options_is_classified() {
        let root = Cli::command();
        let mut defined = defined(&root);
        for (name, _, options) in COMMANDS {
            let spelled_out =
                |word| FAMILIES.iter().find(|it| it.0 == word).map_or(word, |it| it.1);
            let listed =
                options.split_whitespace().map(spelled_out).flat_map(str::split_whitespace);
            assert_eq!(defined.remove(*name), Some(listed.collect()), "{name}: {REMEDY}");
        }
        assert!(defined.is_empty(), "{defined:?}: {REMEDY}");
    }

    #[test]
    fn every_common_option_is_classified_once() {
        let rows = OPTIONS.iter().map(|row| row.0).chain([UNIVERSAL]);
        let mut listed: Vec<_> = rows.flat_map(str::split_whitespace).collect();
        listed.sort_unstable();
        assert_eq!(listed, Vec::from_iter(longs(&Cli::command())), "{REMEDY}");
    }

    #[test]
    fn modes_and_clashes_name_options_that_exist() {
        let root = Cli::command();
        let (common, defined) = (longs(&root), defined(&root));
        let clashes = CLASHES.iter().map(|clash| (clash.command, clash.options));
        for (command, options) in clashes.chain(MODES.iter().map(|mode| ("", mode.0))) {
            for option in options.split_whitespace() {
                let mut commands = defined.iter().filter(|(name, _)| name.starts_with(command));
                let takes_it =
                    commands.any(|(_, own)| own.contains(option) || common.contains(option));
                assert!(takes_it, "{command} --{option}: {REMEDY}");
            }
        }
    }
}
