//! Lays out `--help`: a command's own options, the few common ones that matter to it, and an example.

mod catalog;
pub(crate) mod habits;

use std::fmt::Write;

use clap::{Arg, Command};

use self::catalog::ALSO_SHOWN;
pub(crate) use self::catalog::{EXAMPLES, GROUPS};
use crate::options::is_honoured;

/// The common options that the help of every command shows, if the command takes them.
const EVERYDAY: &str = "store server identity tenant allow-unshielded json quiet";
/// In a narrower layout clap would give each option two lines.
const WIDTH: usize = 100;
const SETTINGS_HEADING: &str = "Daemon settings, for serve and --store";
const MORE: &str =
    "More options: `sealstore help options`, and for --store, `sealstore help settings`.";

const OVERVIEW_END: &str = "\
Examples:
  sealstore backup --store /mnt/backups --name home ~
  sealstore snapshots --store /mnt/backups
  sealstore restore --store /mnt/backups home /tmp/restored

Say where the backups are with --store DIR, or with --server URL --identity FILE.
Keys and config.toml are in $SEALSTORE_HOME, by default ~/.config/sealstore.
Exit status: 0 done, 1 failed, 2 wrong usage, 3 done in part.

  sealstore COMMAND --help   A command's options, with examples
  sealstore help options     The options that commands share
  sealstore help settings    The daemon's settings
  sealstore --version        The version
";

/// The help of the command or the topic that `names` spell, or of the program if there are none.
pub(crate) fn page(root: Command, names: &[String]) -> Option<String> {
    let name = names.join(" ");
    match &*name {
        "" | "help" => return Some(overview(&root)),
        "options" => return Some(topic(&root, false)),
        "settings" => return Some(topic(&root, true)),
        _ => {}
    }
    let mut root = with_examples(root, "");
    // clap only copies the common options into the subcommands when it builds them.
    root.build();
    let command = names.iter().try_fold(&root, |command, name| command.find_subcommand(name))?;
    let command = command.clone().mut_args(|arg| {
        let is_shown = !arg.is_global_set() || matters(&name, &arg);
        if is_shown { compact(arg) } else { arg.hide(true) }
    });
    let more = if is_honoured(&name, "store") { format!("\n{MORE}\n") } else { String::new() };
    Some(format!("{}{more}", command.term_width(WIDTH).render_help()))
}

/// Adds the examples to the definition of the whole command line.
pub(crate) fn definition(root: Command) -> Command {
    with_examples(root, "").after_help(OVERVIEW_END)
}

fn overview(root: &Command) -> String {
    let about = root.get_about().cloned().unwrap_or_default();
    let mut text = format!("{about}\n\nUsage: sealstore COMMAND [OPTIONS]\n\n");
    for (heading, names) in GROUPS {
        writeln!(text, "{heading}:").ok();
        for command in names.split(' ').filter_map(|name| root.find_subcommand(name)) {
            let about = command.get_about().cloned().unwrap_or_default();
            writeln!(text, "  {:17}{about}", command.get_name()).ok();
        }
        text.push('\n');
    }
    text + OVERVIEW_END
}

/// All the daemon's settings, or all the other common options.
fn topic(root: &Command, settings: bool) -> String {
    let intro = match settings {
        true => {
            "`serve` takes these, and so does a command that opens the store itself, with --store.\n\
            In config.toml they go under [daemon]."
        }
        false => {
            "These go before or after the command. A command refuses those that it has no use for.\n\
            A flag beats the environment, which beats config.toml."
        }
    };
    let is_wanted = |arg: &&Arg| (arg.get_help_heading() == Some(SETTINGS_HEADING)) == settings;
    let options = root.get_arguments().filter(is_wanted).cloned().map(compact);
    let page = Command::new("sealstore").args(options).disable_help_flag(true).term_width(WIDTH);
    format!("{intro}\n\n{}", page.help_template("{all-args}").render_help())
}

fn matters(command: &str, common: &Arg) -> bool {
    let option = common.get_long().unwrap_or_default();
    let lists = |options: &str| options.split_whitespace().any(|listed| listed == option);
    let is_own_setting = command == "serve" && common.get_help_heading() == Some(SETTINGS_HEADING);
    let is_also_shown = ALSO_SHOWN
        .iter()
        .any(|(lead, options)| command.split(' ').next() == Some(lead) && lists(options));
    is_honoured(command, option) && (lists(EVERYDAY) || is_own_setting || is_also_shown)
}

/// Makes `arg` show in the layout that has one line for each option.
fn compact(arg: Arg) -> Arg {
    let is_help = arg.get_long() == Some("help");
    if is_help { arg.hide(true) } else { arg.hide_short_help(false) }
}

/// Gives each command its examples. One that has subcommands shows the first of each.
fn with_examples(command: Command, name: &str) -> Command {
    let lead = format!("{name} ");
    let is_about_it = |line: &&&str| format!("{line} ").starts_with(&lead);
    let mut lines: Vec<&str> = EXAMPLES.iter().filter(is_about_it).copied().collect();
    if command.has_subcommands() {
        lines.dedup_by_key(|line| line.split(' ').nth(1));
    }
    let heading = if lines.len() == 1 { "Example:" } else { "Examples:" };
    let text = lines.iter().fold(heading.to_owned(), |text, line| text + "\n  sealstore " + line);
    command.after_help(text).mut_subcommands(|inner| {
        let name = format!("{lead}{}", inner.get_name());
        with_examples(inner, name.trim_start())
    })
}
