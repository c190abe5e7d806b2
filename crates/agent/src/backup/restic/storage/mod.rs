//! Fetches the files of a repository, wherever it is. Nothing here can write to one.

mod folder;
mod rest;
mod s3;

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fmt};

use bytes::Bytes;
use reqwest::Url;
use rustic_core::{FileType, Id};
use tokio::runtime::{Builder, Runtime};

use crate::escape::shown;
use crate::{Error, Result, escape};

/// No file that is read whole is longer. restic's packs and index files stay far below this.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// How long a server may send nothing.
const TIMEOUT: Duration = Duration::from_secs(120);
/// How often a request is repeated after the network or the server has failed.
const RETRIES: usize = 4;

/// Why something could not be read, as text that is safe to print.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Failure {
    /// The repository no longer has it intact, so the import goes on without it.
    #[error("{0}")]
    Lost(String),
    /// It may well be intact. The import stops, rather than leave it out of every snapshot.
    #[error("{0}")]
    Unreachable(String),
}

impl Failure {
    fn missing(path: &str) -> Self {
        Self::Lost(format!("the repository's file {path} is missing"))
    }

    fn too_long(path: &str) -> Self {
        Self::Lost(format!("the repository's file {path} exceeds 1 GiB"))
    }
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        Self::Import(failure.to_string())
    }
}

pub(super) trait Storage: Send + Sync {
    /// The names of the keys, the snapshots or the index files.
    fn list(&self, kind: FileType) -> Result<Vec<String>, Failure>;

    /// A whole file, or as much of `range` as the file has.
    fn read(&self, kind: FileType, id: &Id, range: Option<Range<u64>>) -> Result<Bytes, Failure>;
}

/// A file's path in a repository.
pub(super) fn path_of(kind: FileType, id: &Id) -> String {
    let name = id.to_hex();
    match kind {
        FileType::Config => "config".into(),
        FileType::Pack => format!("data/{}/{}", &name[..2], name.as_str()),
        _ => format!("{}/{}", kind.dirname(), name.as_str()),
    }
}

/// Where a repository is. It displays without a password.
#[derive(Clone)]
pub struct Location(Place);

#[derive(Clone)]
enum Place {
    Folder(PathBuf),
    Rest(Url),
    S3(Url),
}

impl Location {
    /// Reads a location as restic spells it: a folder, `rest:URL` or `s3:HOST/BUCKET/PREFIX`.
    /// Servers take restic's variables for credentials. For restic's other kinds of location, the
    /// error says how to reach them.
    pub fn parse(text: impl AsRef<OsStr>) -> Result<Self> {
        let bytes = text.as_ref().as_bytes();
        let folder = |path| Ok(Self(Place::Folder(OsStr::from_bytes(path).into())));
        let Some(colon) = bytes.iter().position(|&byte| matches!(byte, b':' | b'/')) else {
            return folder(bytes);
        };
        let (scheme, rest) = bytes.split_at(colon + 1);
        let address = String::from_utf8_lossy(rest);
        let url = |text: &str| {
            Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
        };
        // None of these messages repeats the location, which may hold a password.
        let refusal = match scheme {
            [.., b'/'] => return folder(bytes),
            b"local:" => return folder(rest),
            b"rest:" => match url(&address) {
                Some(url) => return Ok(Self(Place::Rest(url))),
                None => "a REST server is given as rest:https://HOST:PORT/PATH".into(),
            },
            b"s3:" => {
                let bare = || url(&format!("https://{}", address.trim_start_matches('/')));
                match url(&address).or_else(bare).filter(|url| url.path().len() > 1) {
                    Some(url) => return Ok(Self(Place::S3(url))),
                    None => "a bucket is given as s3:HOST/BUCKET/PREFIX".into(),
                }
            }
            b"sftp:" => "an sftp: repository cannot be read directly: run the import on that host, \
                         or run `sshfs -o ro USER@HOST:PATH FOLDER` and import FOLDER"
                .into(),
            b"rclone:" | b"b2:" | b"azure:" | b"gs:" | b"swift:" => format!(
                "{} repositories cannot be read directly: with an rclone remote for it (see `rclone config`), \
                 run `rclone serve restic --append-only REMOTE:PATH` and import rest:http://127.0.0.1:8080/",
                escape(scheme)
            ),
            _ => "restic has no such kind of repository; for a folder with a colon in its name, put ./ before it"
                .into(),
        };
        Err(Error::Import(refusal))
    }

    pub(super) fn is_remote(&self) -> bool {
        !matches!(self.0, Place::Folder(_))
    }

    pub(super) fn connect(&self) -> Result<Box<dyn Storage>> {
        Ok(match &self.0 {
            Place::Folder(path) => Box::new(folder::Folder(path.clone())),
            Place::Rest(url) => Box::new(rest::RestServer::new(url)?),
            Place::S3(url) => Box::new(s3::Bucket::new(url)?),
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scheme, url) = match &self.0 {
            Place::Folder(path) => return shown(path).fmt(f),
            Place::Rest(url) => ("rest", url),
            Place::S3(url) => ("s3", url),
        };
        write!(f, "{scheme}:{}{}", url.origin().ascii_serialization(), url.path())
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// Runs the requests of an HTTP client for threads that block, as those of `rustic_core` do.
struct Network(Option<Runtime>);

impl Network {
    fn start() -> Result<Self> {
        // The HTTP client takes its cryptography from here. If the program has chosen one, that stays.
        #[allow(deprecated)]
        rustls::crypto::ring::default_provider().install_default().ok();
        let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build();
        Ok(Self(Some(runtime.map_err(|_| Error::WorkerLost)?)))
    }

    fn run<T>(&self, request: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        let runtime = self.0.as_ref().ok_or(Failure::Unreachable("the import has ended".into()))?;
        runtime.block_on(request)
    }
}

/// A runtime panics if async code drops it in the usual way.
impl Drop for Network {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// An HTTP client's error with its first cause, which is mostly the useful part.
fn with_cause(error: &(dyn std::error::Error + 'static)) -> String {
    let cause = std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error);
    let (text, cause) = (error.to_string(), cause.to_string());
    escape(&if text.contains(&cause) { text } else { format!("{text}: {cause}") }).to_string()
}

#[cfg(test)]
mod tests {
    use super::Location;

    #[test]
    fn locations_are_read_as_restic_reads_them_and_shown_without_passwords() {
        for (given, shown) in [
            ("repo", "repo"),
            ("/srv/a:b", "/srv/a:b"),
            ("local:a:b", "a:b"),
            ("rest:https://ann:secret@host:8000/web/", "rest:https://host:8000/web/"),
            ("s3:s3.example.com/bucket/web", "s3:https://s3.example.com/bucket/web"),
            ("s3://host:9000/bucket", "s3:https://host:9000/bucket"),
            ("s3:host:9000/bucket", "s3:https://host:9000/bucket"),
            ("s3:http://host:9000/bucket", "s3:http://host:9000/bucket"),
        ] {
            assert_eq!(Location::parse(given).unwrap().to_string(), shown);
        }
        for (given, advice) in [
            ("sftp:secret@host:/srv", "sshfs"),
            ("b2:secret:path", "rclone serve restic"),
            ("rest:ann:secret@host", "rest:https://HOST"),
            ("s3:secret", "s3:HOST/BUCKET"),
            ("https://ann:secret@host", "put ./ before it"),
        ] {
            let refusal = Location::parse(given).unwrap_err().to_string();
            assert!(refusal.contains(advice) && !refusal.contains("secret"), "{refusal}");
        }
    }
}
