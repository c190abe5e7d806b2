//! Reads the command line.

use std::{env, ffi::OsString};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser, error::ErrorKind};

use crate::{
    commands::Command,
    exit::usage,
    options::{CommandLine, Flags, hide_refused_options},
};

const AFTER_HELP: &str = "\
Examples:
  sealstore backup --store /mnt/backups --name home ~
  sealstore snapshots --store /mnt/backups
  sealstore restore --store /mnt/backups home /tmp/restored

Keys and config.toml are in $SEALSTORE_HOME, by default ~/.config/sealstore.
Exit status: 0 done, 1 failed, 2 wrong usage, 3 done in part.";

/// Deduplicating backups for many tenants, on a server that none of them trusts
#[derive(Debug, Parser)]
#[command(name = "sealstore", version, after_help = AFTER_HELP, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub flags: Flags,
}

/// Exits at once for `--help` and `--version`.
pub(crate) fn parse() -> Result<Cli> {
    let command = Cli::command();
    let mut words = env::args_os();
    let program = words.next().unwrap_or_default();
    let (names, rest) = split_subcommands(&command, words.collect());
    let words = [program].into_iter().chain(names.iter().map(Into::into)).chain(rest);
    let words: Vec<_> = words.collect();
    let parsed = command.clone().try_get_matches_from(&words).and_then(|all| {
        let mut cli = Cli::from_arg_matches(&all)?;
        cli.flags.line = CommandLine::new(&command, &all);
        Ok(cli)
    });
    parsed.map_err(|error| match error.kind() {
        // Hiding the options that a command refuses means building every subcommand, so that is
        // only done when help is asked for.
        ErrorKind::DisplayHelp => {
            hide_refused_options(command).try_get_matches_from(words).err().unwrap_or(error).exit()
        }
        ErrorKind::DisplayVersion | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            error.exit()
        }
        _ => {
            let help = [&["sealstore".to_owned()], &names[..], &["--help".to_owned()]].concat();
            usage(format!("{}; see `{}`", one_line(&error), help.join(" ")))
        }
    })
}

/// Takes the subcommand's names out from among the options, so that any option may precede them.
fn split_subcommands(
    mut command: &clap::Command,
    mut words: Vec<OsString>,
) -> (Vec<String>, Vec<OsString>) {
    let (root, mut names, mut place) = (command, Vec::new(), 0);
    while let Some(word) = words.get(place).filter(|word| *word != "--") {
        let text = word.to_string_lossy();
        if text.starts_with('-') {
            let has_value = text.strip_prefix("--").is_some_and(|long| takes_value(root, long));
            place += 1 + usize::from(has_value);
        } else if let Some(subcommand) = command.find_subcommand(word) {
            command = subcommand;
            names.push(subcommand.get_name().to_owned());
            words.remove(place);
        } else {
            break;
        }
    }
    (names, words)
}

fn takes_value(command: &clap::Command, long: &str) -> bool {
    let is_it = |arg: &clap::Arg| arg.get_long() == Some(long) && arg.get_action().takes_values();
    command.get_arguments().any(is_it)
        || command.get_subcommands().any(|subcommand| takes_value(subcommand, long))
}

fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let is_boilerplate = |part: &&str| part.starts_with("Usage:") || part.starts_with("For more");
    let parts = text.trim_start_matches("error: ").split("\n\n").filter(|it| !is_boilerplate(it));
    let parts = parts.map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "));
    parts.collect::<Vec<_>>().join("; ").replace("tip: ", "")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_definitions_are_consistent() {
        Cli::command().debug_assert();
    }

    /// Otherwise `split_subcommands` could take an option's value for a subcommand, or miss one.
    #[test]
    fn an_option_takes_a_value_in_all_commands_or_in_none() {
        let root = Cli::command();
        let mut commands = vec![&root];
        while let Some(command) = commands.pop() {
            commands.extend(command.get_subcommands());
            for arg in command.get_arguments() {
                let has_value = arg.get_action().takes_values();
                assert!(arg.get_short().is_none() || !has_value, "{arg:?}");
                assert!(arg.get_long().is_none_or(|it| takes_value(&root, it) == has_value));
            }
        }
    }
}
