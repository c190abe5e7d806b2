//! Passphrases: from a file, from the environment, or from a prompt on a terminal.

use std::{
    env,
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read, Write},
    path::Path,
};

use anyhow::{Result, anyhow, bail};
use rustix::termios::{LocalModes, OptionalActions, Termios, tcgetattr, tcsetattr};
use zeroize::Zeroizing;

use crate::output::shown;

pub(crate) const VARIABLE: &str = "SEALSTORE_PASSPHRASE";
pub(crate) const NEW_VARIABLE: &str = "SEALSTORE_NEW_PASSPHRASE";

const MAX_BYTES: usize = 4096;

pub(crate) type Passphrase = Zeroizing<String>;

/// The first line of `file`, or else the value of `variable`.
pub(crate) fn given(file: Option<&Path>, variable: &str) -> Result<Option<Passphrase>> {
    let Some(file) = file else {
        return match env::var(variable) {
            Err(env::VarError::NotUnicode(_)) => bail!("${variable} must be UTF-8"),
            value => Ok(value.ok().filter(|value| !value.is_empty()).map(Into::into)),
        };
    };
    let passphrase = File::open(file)
        .and_then(first_line)
        .map_err(|error| anyhow!("cannot read a passphrase from {}: {error}", shown(file)))?;
    if passphrase.is_empty() {
        bail!("{} starts with an empty line; put the passphrase there", shown(file));
    }
    Ok(Some(passphrase))
}

/// Asks on the terminal, if there is one.
pub(crate) async fn ask(question: &str) -> Result<Option<Passphrase>> {
    let Some(terminal) = SilentTerminal::open() else { return Ok(None) };
    write!(&terminal.device, "{question}: ")?;
    let device = terminal.device.try_clone()?;
    let answer = tokio::task::spawn_blocking(|| first_line(device)).await?;
    Ok(Some(answer.map_err(|error| anyhow!("cannot read the passphrase: {error}"))?))
}

/// Asks twice, since a mistyped passphrase would lock the key for good.
pub(crate) async fn ask_for_new() -> Result<Passphrase> {
    let Some(first) = ask("New passphrase").await? else {
        bail!("there is no terminal to ask on; pass --new-passphrase-file or set ${NEW_VARIABLE}");
    };
    if ask("The same again").await?.as_ref() != Some(&first) {
        bail!("the passphrases differ, so nothing was changed; try again");
    }
    Ok(first)
}

fn first_line(file: File) -> io::Result<Passphrase> {
    let mut line = Zeroizing::new(String::with_capacity(MAX_BYTES + 1));
    if BufReader::with_capacity(1, file.take(MAX_BYTES as u64 + 1)).read_line(&mut line)?
        > MAX_BYTES
    {
        return Err(io::Error::other("its line is too long"));
    }
    Ok(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned().into())
}

/// The terminal with its echo turned off. Dropping this turns it on again, and Ctrl-C drops it too.
struct SilentTerminal {
    device: File,
    usual: Termios,
}

impl SilentTerminal {
    fn open() -> Option<Self> {
        io::stderr().is_terminal().then_some(())?;
        let device = File::options().read(true).write(true).open("/dev/tty").ok()?;
        let usual = tcgetattr(&device).ok()?;
        let mut silent = usual.clone();
        silent.local_modes.remove(LocalModes::ECHO);
        tcsetattr(&device, OptionalActions::Now, &silent).ok()?;
        Some(Self { device, usual })
    }
}

impl Drop for SilentTerminal {
    fn drop(&mut self) {
        tcsetattr(&self.device, OptionalActions::Now, &self.usual).ok();
        writeln!(self.device).ok();
    }
}
