//! A repository behind restic's REST protocol, as `rest-server` and `rclone serve restic` speak it.

use std::ops::Range;

use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use reqwest::header::{ACCEPT, RANGE};
use reqwest::{Client, StatusCode, Url};
use rustic_core::{FileType, Id};
use serde::Deserialize;

use super::{
    Failure, MAX_FILE_BYTES, Network, RETRIES, Storage, TIMEOUT, path_of, variable, with_cause,
};
use crate::{Error, Result};

pub(super) struct RestServer {
    client: Client,
    /// The client sends the user and password of a URL as basic authentication.
    url: Url,
    /// The credentials from restic's variables, if the URL has none.
    login: Option<(String, Option<String>)>,
    network: Network,
}

/// An item of a listing, in version 1 or 2 of the protocol.
#[derive(Deserialize)]
#[serde(untagged)]
enum Listed {
    Name(String),
    File { name: String },
}

impl RestServer {
    pub(super) fn new(url: &Url) -> Result<Self> {
        let network = Network::start()?;
        let mut client = Client::builder().connect_timeout(TIMEOUT).read_timeout(TIMEOUT);
        if url.scheme() == "http" {
            // A machine that has no certificates can still reach such a server.
            client = client.tls_certs_only([]);
        }
        let client = client.build().map_err(|error| Error::Import(with_cause(&error)))?;
        let user = variable("RESTIC_REST_USERNAME").filter(|_| url.username().is_empty());
        let login = user.map(|user| (user, variable("RESTIC_REST_PASSWORD")));
        Ok(Self { client, url: url.clone(), login, network })
    }

    fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        let mut delays = ExponentialBuilder::new().with_max_times(RETRIES).build();
        let (status, body) = self.network.run(async {
            loop {
                let reason = match self.request(path, range.as_ref()).await {
                    Ok((status, _)) if status.is_server_error() => format!("it answers {status}"),
                    Ok(answer) => return Ok(answer),
                    Err(error) => with_cause(&error.without_url()),
                };
                let failure = || Failure::Unreachable(format!("the REST server failed: {reason}"));
                tokio::time::sleep(delays.next().ok_or_else(failure)?).await;
            }
        })?;
        let within = |at: u64| at.min(body.len() as u64) as usize;
        match (status, range) {
            _ if body.len() as u64 > MAX_FILE_BYTES => Err(Failure::too_long(path)),
            // A server may answer a request for a range with the whole file.
            (StatusCode::OK, Some(range)) => Ok(body.slice(within(range.start)..within(range.end))),
            (StatusCode::OK | StatusCode::PARTIAL_CONTENT, _) => Ok(body),
            (StatusCode::RANGE_NOT_SATISFIABLE, _) => Ok(Bytes::new()),
            (StatusCode::NOT_FOUND, _) => Err(Failure::missing(path)),
            (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
                Err(Failure::Unreachable(format!(
                    "the REST server answers {status}: check the user and password in its URL, or in \
                     RESTIC_REST_USERNAME and RESTIC_REST_PASSWORD"
                )))
            }
            _ => Err(Failure::Unreachable(format!("the REST server answers {status} for {path}"))),
        }
    }

    async fn request(
        &self,
        path: &str,
        range: Option<&Range<u64>>,
    ) -> reqwest::Result<(StatusCode, Bytes)> {
        let mut url = self.url.clone();
        url.set_path(&format!("{}/{path}", self.url.path().trim_end_matches('/')));
        let mut request = self.client.get(url).header(ACCEPT, "application/vnd.x.restic.rest.v2");
        if let Some((user, password)) = &self.login {
            request = request.basic_auth(user, password.as_ref());
        }
        if let Some(Range { start, end }) = range {
            request = request.header(RANGE, format!("bytes={start}-{}", end.saturating_sub(1)));
        }
        let (mut response, mut body) = (request.send().await?, Vec::new());
        while body.len() as u64 <= MAX_FILE_BYTES
            && let Some(piece) = response.chunk().await?
        {
            body.extend_from_slice(&piece);
        }
        Ok((response.status(), body.into()))
    }
}

impl Storage for RestServer {
    fn list(&self, kind: FileType) -> Result<Vec<String>, Failure> {
        let listing = match self.get(&format!("{}/", kind.dirname()), None) {
            Err(Failure::Lost(_)) => return Ok(Vec::new()),
            listing => listing?,
        };
        let listed: Option<Vec<Listed>> = serde_json::from_slice(&listing).map_err(|_| {
            Failure::Unreachable("the server does not speak restic's REST protocol".into())
        })?;
        let name = |(Listed::Name(name) | Listed::File { name })| name;
        Ok(listed.into_iter().flatten().map(name).collect())
    }

    fn read(&self, kind: FileType, id: &Id, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        match kind {
            // The protocol hides the subfolders of the packs.
            FileType::Pack => self.get(&format!("data/{}", id.to_hex().as_str()), range),
            _ => self.get(&path_of(kind, id), range),
        }
    }
}
