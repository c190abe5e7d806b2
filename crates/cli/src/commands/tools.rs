//! Commands that need no store.

use std::{fs, path::PathBuf};

use anyhow::{Result, anyhow};
use clap::{Args, Subcommand};
use clap_complete::Shell;
use sealstore_server::BackendKind;
use serde_json::json;

use crate::{
    context::CommandContext,
    output::{logging, print, shown},
};

#[derive(Debug, Subcommand)]
pub(crate) enum EnclaveCommand {
    /// Print the measurement that a signed enclave states
    Measure {
        /// The signed enclave
        file: PathBuf,
    },
}

#[derive(Debug, Args)]
pub(crate) struct CompletionsArgs {
    /// The shell
    shell: Shell,
}

#[derive(Debug, Args)]
pub(crate) struct ManArgs {
    /// Write a page for each command into this folder instead
    #[arg(long, value_name = "DIR")]
    out_dir: Option<PathBuf>,
}

impl EnclaveCommand {
    pub(super) fn run(self, context: &CommandContext) -> Result<()> {
        let Self::Measure { file } = self;
        let enclave = sealstore_ecall::measure(&file)?;
        let (measurement, version) = (hex::encode(enclave.measurement), enclave.security_version);
        let object = json!({
            "measurement": measurement,
            "role": enclave.role.to_string(),
            "security_version": version,
            "hardware": enclave.kind == BackendKind::Hardware,
            "debug": enclave.debug,
        });
        logging::note(format!(
            "Role: {}. Built for: {}. Security version: {version}.",
            enclave.role, enclave.kind
        ));
        if enclave.debug {
            logging::warning("this enclave allows debug mode, in which no client accepts it");
        }
        context.print.result(object, measurement)
    }
}

impl CompletionsArgs {
    pub(super) fn run(self, mut definition: clap::Command) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut definition, "sealstore", &mut script);
        print(&script)
    }
}

impl ManArgs {
    pub(super) fn run(self, definition: clap::Command) -> Result<()> {
        let Some(folder) = self.out_dir else {
            let mut page = Vec::new();
            clap_mangen::Man::new(definition).render(&mut page)?;
            return print(&page);
        };
        fs::create_dir_all(&folder)
            .and_then(|()| clap_mangen::generate_to(definition, &folder))
            .map_err(|error| anyhow!("cannot write the pages into {}: {error}", shown(&folder)))
    }
}
