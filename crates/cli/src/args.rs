//! Reads the command line.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    process,
};

use anyhow::Result;
use clap::{
    CommandFactory, FromArgMatches, Parser,
    error::{ContextKind, ErrorKind},
};
use sealstore_agent::escape;

use crate::{
    commands::Command,
    exit::usage,
    help,
    options::{CommandLine, Flags},
    output,
};

/// Deduplicating backups for many tenants, on a server that none of them trusts
#[derive(Debug, Parser)]
#[command(name = "sealstore", version, max_term_width = 100)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub flags: Flags,
}

/// Exits at once for `--help` and `--version`.
pub(crate) fn parse() -> Result<Cli> {
    parse_words(env::args_os().skip(1).collect())
}

/// Like [`parse`], for these words after the program's name.
fn parse_words(words: Vec<OsString>) -> Result<Cli> {
    let command = Cli::command();
    let (names, rest) = split_subcommands(&command, words);
    let has_subcommands = names
        .iter()
        .try_fold(&command, |command, name| command.find_subcommand(name))
        .is_some_and(clap::Command::has_subcommands);
    if has_subcommands && rest.first().is_some_and(|word| word == "help") {
        let topic = rest[1..].iter().map(|word| word.to_string_lossy().into_owned());
        return Err(show_help(&[names, topic.collect()].concat()));
    }
    let words = ["sealstore".into()].into_iter().chain(names.iter().map(Into::into)).chain(rest);
    let parsed = command.clone().try_get_matches_from(words).and_then(|all| {
        let mut cli = Cli::from_arg_matches(&all)?;
        cli.flags.line = CommandLine::new(&command, &all);
        Ok(cli)
    });
    parsed.map_err(|error| match error.kind() {
        ErrorKind::DisplayHelp => show_help(&names),
        ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand => {
            write!(io::stderr(), "{}", help::page(Cli::command(), &names).unwrap_or_default()).ok();
            process::exit(2)
        }
        ErrorKind::DisplayVersion => error.exit(),
        _ => {
            let help = [&["sealstore".to_owned()], &names[..], &["--help".to_owned()]].concat();
            let problem = foreign_habit(&error, &names).unwrap_or_else(|| one_line(&error));
            usage(format!("{problem}; see `{}`", help.join(" ")))
        }
    })
}

/// The whole command line with its examples, for the manual pages and for completion.
pub(crate) fn definition() -> clap::Command {
    help::definition(Cli::command())
}

/// Prints a page of the help and exits, or returns why it cannot.
fn show_help(names: &[String]) -> anyhow::Error {
    let Some(page) = help::page(Cli::command(), names) else {
        let name = names.join(" ");
        return usage(format!("there is no command '{}'; see `sealstore --help`", escape(&name)));
    };
    match output::print(page.as_bytes()) {
        Ok(()) => process::exit(0),
        Err(error) => error,
    }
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
            let has_value = match text.strip_prefix("--") {
                Some(long) => {
                    let is_it = |arg: &clap::Arg| arg.get_long() == Some(long);
                    // `--remove` has a value in one command and none in another.
                    let precedes_command = words
                        .get(place + 1)
                        .is_some_and(|next| command.find_subcommand(next).is_some());
                    has_option(root, true, &is_it)
                        && !(precedes_command && has_option(root, false, &is_it))
                }
                // What follows such a letter in the same word is its value.
                None => text
                    .find(|letter| has_option(root, true, &|arg| arg.get_short() == Some(letter)))
                    .is_some_and(|at| at + 1 == text.len()),
            };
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

/// Whether any command has such an option, with a value or without.
fn has_option(
    command: &clap::Command,
    with_value: bool,
    is_it: &dyn Fn(&clap::Arg) -> bool,
) -> bool {
    command.get_arguments().any(|arg| is_it(arg) && arg.get_action().takes_values() == with_value)
        || command.get_subcommands().any(|subcommand| has_option(subcommand, with_value, is_it))
}

/// The error for a word that belongs to another backup program. clap would suggest whatever is
/// spelled most like it.
fn foreign_habit(error: &clap::Error, names: &[String]) -> Option<String> {
    let (what, word) = match error.kind() {
        ErrorKind::UnknownArgument => ("option", error.get(ContextKind::InvalidArg)?),
        ErrorKind::InvalidSubcommand => ("command", error.get(ContextKind::InvalidSubcommand)?),
        _ => return None,
    };
    let advice = help::habits::advice(&names.join(" "), &word.to_string())?;
    Some(format!("there is no {what} '{word}': {advice}"))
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

    #[test]
    fn an_options_value_is_not_taken_for_a_subcommand() {
        let names = |line: &str| {
            split_subcommands(&Cli::command(), line.split(' ').map(Into::into).collect())
                .0
                .join(" ")
        };
        assert_eq!(names("--name restore -C ls -nC ls backup x"), "backup");
        assert_eq!(names("--remove old tag web"), "tag");
        assert_eq!(names("key --remove passphrase"), "key passphrase");
    }

    fn all_commands() -> Vec<Vec<String>> {
        let root = Cli::command();
        let (mut found, mut left) = (Vec::new(), vec![(Vec::new(), &root)]);
        while let Some((names, command)) = left.pop() {
            let inner = command.get_subcommands();
            left.extend(inner.map(|it| ([&names[..], &[it.get_name().to_owned()]].concat(), it)));
            found.push(names);
        }
        found
    }

    #[test]
    fn each_page_has_an_example_and_at_most_80_lines() {
        for names in all_commands() {
            let page = help::page(Cli::command(), &names).unwrap_or_default();
            assert!(page.lines().count() <= 80, "{page}");
            assert!(page.contains(&format!("\n  sealstore {}", names.join(" "))), "{page}");
        }
    }

    #[test]
    fn each_command_is_in_one_group() {
        let root = Cli::command();
        for command in root.get_subcommands() {
            let names = help::GROUPS.iter().flat_map(|group| group.1.split(' '));
            assert_eq!(names.filter(|name| *name == command.get_name()).count(), 1, "{command}");
        }
    }

    #[test]
    fn each_example_is_a_command_line_that_is_accepted() {
        for example in help::EXAMPLES {
            let line = example.split(' ').take_while(|word| !matches!(*word, "|" | ">"));
            let line = line.collect::<Vec<_>>().join(" ");
            // What is between quotes is one word.
            let words = line.split('\'').enumerate().flat_map(|(index, part)| match index % 2 {
                0 => part.split_whitespace().collect(),
                _ => vec![part],
            });
            let parsed = parse_words(words.map(Into::into).collect());
            let checked = parsed.and_then(|cli| cli.flags.line.check(None));
            assert!(checked.is_ok(), "{example}: {checked:?}");
        }
    }
}
