//! The `key-server` command.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sd_notify::NotifyState;
use sealstore_client::PublicKey;
use sealstore_server::{BackendKind, KeyServerOptions, Readiness};
use serde_json::json;

use super::listening::{allow_many_connections, bind};
use crate::{context::CommandContext, exit::usage, interrupt, output::logging, systemd::notify};

#[derive(Debug, Args)]
pub(crate) struct KeyServerArgs {
    /// Where it keeps its keys; by default $SEALSTORE_HOME/key-server
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The address to listen on; port 0 takes any free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7458")]
    listen: String,
    /// While it has no secrets, take them from the holder of this owner key
    #[arg(long, value_name = "PUBLIC_KEY")]
    owner: Option<PublicKey>,
}

impl KeyServerArgs {
    pub(super) async fn run(self, context: &CommandContext) -> Result<()> {
        let given = &context.options;
        let folder = self.dir.unwrap_or_else(|| given.home.join("key-server"));
        let options = KeyServerOptions::new(folder).settings(given.settings.clone());
        let options = self.owner.into_iter().fold(options, KeyServerOptions::owner);
        allow_many_connections();
        let listener = bind(&self.listen, "--listen").await?;
        let server =
            tokio::task::spawn_blocking(|| sealstore_server::KeyServer::open(options)).await??;

        let (bound, host_key, backend) =
            (listener.local_addr()?, server.host_key(), server.backend());
        let is_ready = matches!(server.readiness(), Readiness::Ready { .. });
        if !is_ready && self.owner.is_none() {
            return Err(usage(
                "this key server has no secrets that it can unseal; pass --owner with the `public` line of the owner's key file",
            ));
        }
        logging::notice(format!("The key server's host key is {host_key}. Back end: {backend}."));
        if !is_ready {
            let proof = match given
                .settings
                .enclave
                .as_deref()
                .filter(|_| backend == BackendKind::Hardware)
            {
                Some(file) => format!(
                    "--measurement {}",
                    hex::encode(sealstore_ecall::measure(file)?.measurement)
                ),
                None => "--allow-unshielded".into(),
            };
            let address = if bound.ip().is_unspecified() {
                format!("HOST:{}", bound.port())
            } else {
                bound.to_string()
            };
            logging::notice(
                "It waits for its secrets. The owner must run, with --store or --server:",
            );
            logging::notice(format!(
                "  sealstore encryption key-server https://{address} --host-key {host_key} {proof}"
            ));
        }
        let object = json!({
            "address": bound.to_string(),
            "url": format!("https://{bound}"),
            "state": if is_ready { "ready" } else { "blank" },
            "host_key": host_key.to_string(),
        });
        context.print.result(object, format!("listening on https://{bound}")).ok();
        notify(NotifyState::Ready);
        server.serve(listener, interrupt::wait()).await?;
        logging::note("stopped");
        Ok(())
    }
}
