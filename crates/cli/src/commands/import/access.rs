//! Finds a restic repository and its password, from restic's own options and variables.

use std::{
    env,
    ffi::OsString,
    fs::File,
    io::Read,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Result, anyhow, bail};
use sealstore_agent::{escape, restic::Location};
use tokio::{io::AsyncReadExt, process::Command};
use zeroize::Zeroizing;

use crate::{
    exit::usage,
    options::path_variable,
    output::shown,
    passphrase::{self, Passphrase},
};

/// The most that is read of a password or a location.
const MAX_BYTES: u64 = 64 << 10;

#[derive(Debug, clap::Args)]
pub(super) struct AccessFlags {
    /// Read REPO from this file; by default $RESTIC_REPOSITORY_FILE
    #[arg(long, value_name = "FILE")]
    repository_file: Option<PathBuf>,
    /// Read the password from this file; by default $RESTIC_PASSWORD_FILE
    #[arg(long, short = 'p', value_name = "FILE")]
    password_file: Option<PathBuf>,
    /// Run this to get the password; by default $RESTIC_PASSWORD_COMMAND
    #[arg(long, value_name = "COMMAND")]
    password_command: Option<String>,
    /// The repository has an empty password
    #[arg(long)]
    insecure_no_password: bool,
}

impl AccessFlags {
    /// Whether an option or a variable says where the repository is.
    pub(super) fn has_location(&self) -> bool {
        let variables = ["RESTIC_REPOSITORY", "RESTIC_REPOSITORY_FILE"];
        self.repository_file.is_some()
            || variables.into_iter().any(|it| path_variable(it).is_some())
    }

    /// The location that was `given`, or else the one that the options or variables name.
    pub(super) fn location(&self, given: Option<OsString>) -> Result<Location> {
        let (text, file) = match (given, self.repository_file.clone()) {
            (None, None) => (
                path_variable("RESTIC_REPOSITORY").map(OsString::from),
                path_variable("RESTIC_REPOSITORY_FILE"),
            ),
            given => given,
        };
        let text = match (text, file) {
            (Some(_), Some(_)) => {
                return Err(usage(
                    "the repository is given both directly and in a file; use only one of them",
                ));
            }
            (None, Some(file)) => read_text(&file, "the repository's location")?.as_str().into(),
            (text, None) => text.unwrap_or_default(),
        };
        if text.is_empty() {
            return Err(usage("name the restic repository, or set $RESTIC_REPOSITORY"));
        }
        Ok(Location::parse(text)?)
    }

    /// As in restic, a command or a file comes before `$RESTIC_PASSWORD`, and that before a prompt.
    pub(super) async fn password(&self, location: &Location) -> Result<Passphrase> {
        let file = self.password_file.clone().or_else(|| path_variable("RESTIC_PASSWORD_FILE"));
        let command = self.password_command.clone().or(variable("RESTIC_PASSWORD_COMMAND")?);
        let given = match (file, command) {
            (Some(_), Some(_)) => {
                return Err(usage(
                    "both a password file and a password command are given; use only one, and check $RESTIC_PASSWORD_FILE and $RESTIC_PASSWORD_COMMAND",
                ));
            }
            (Some(file), None) => Some(read_text(&file, "the password")?),
            (None, Some(command)) => Some(output_of(&command).await?),
            (None, None) => variable("RESTIC_PASSWORD")?.map(Into::into),
        };
        let password = match given {
            Some(password) => password,
            None if self.insecure_no_password => Passphrase::default(),
            None => passphrase::ask(&format!("Password of {location}")).await?.ok_or_else(|| {
                anyhow!(
                    "the repository needs its password; set $RESTIC_PASSWORD, $RESTIC_PASSWORD_FILE or $RESTIC_PASSWORD_COMMAND"
                )
            })?,
        };
        match (password.is_empty(), self.insecure_no_password) {
            (true, false) => {
                bail!("the password is empty; if that is right, pass --insecure-no-password")
            }
            (false, true) => {
                Err(usage("--insecure-no-password cannot go with a password; unset that"))
            }
            _ => Ok(password),
        }
    }
}

fn variable(name: &str) -> Result<Option<String>> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    value.map(OsString::into_string).transpose().map_err(|_| anyhow!("${name} must be UTF-8"))
}

fn read_text(file: &Path, what: &str) -> Result<Passphrase> {
    let mut bytes = Zeroizing::new(Vec::new());
    let read = File::open(file).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
    read.map_err(Into::into)
        .and_then(|_| decode(&bytes))
        .map_err(|error| anyhow!("cannot read {what} from {}: {error}", shown(file)))
}

/// Like restic, this runs no shell. It names only the program, since an argument may be the password.
async fn output_of(line: &str) -> Result<Passphrase> {
    let words = shell_words::split(line).unwrap_or_default();
    let Some((program, arguments)) = words.split_first() else {
        return Err(usage("the password command is empty, or has a quote that is not closed"));
    };
    let run = async {
        let mut command = Command::new(program);
        command.args(arguments).env_remove(passphrase::VARIABLE);
        let mut child =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut bytes = Zeroizing::new(Vec::new());
        if let Some(output) = child.stdout.take() {
            output.take(MAX_BYTES + 1).read_to_end(&mut bytes).await?;
        }
        let password = decode(&bytes)?;
        match child.wait().await? {
            status if status.success() => Ok(password),
            status => bail!("{status}"),
        }
    };
    run.await.map_err(|error| anyhow!("the password command {} failed: {error}", escape(program)))
}

/// The whole text without the white space around it. A byte order mark can make it UTF-16.
fn decode(bytes: &[u8]) -> Result<Passphrase> {
    if bytes.len() as u64 > MAX_BYTES {
        bail!("the text exceeds 64 KiB");
    }
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        bail!("the text is not UTF-8; `restic key add` can add a password that is");
    }
    Ok(Zeroizing::new(text.into_owned()).trim().to_owned().into())
}
