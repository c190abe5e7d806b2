//! The requests for versions and for Object Lock, which `object_store` does not have.
//!
//! Keys here are without the store's prefix.

use std::{io, time::Duration};

use bytes::Bytes;
use jiff::Timestamp;
use object_store::{PutMode, client::HttpRequest, signer::Signer};
use reqwest::{Method, Url};
use serde::{Deserialize, de::DeserializeOwned};

use super::{S3Storage, failure::Failure, signing::Headers};
use crate::Error;

/// Unlike governance mode, this holds against every account, so it does not matter what rights the
/// stolen credentials have.
const MODE: &str = "COMPLIANCE";

/// One version of a key, or a delete marker.
#[derive(Clone, Debug)]
pub(crate) struct Version {
    pub(crate) key: String,
    pub(crate) id: String,
    /// When it was written, by the server's clock.
    pub(crate) time: Timestamp,
    /// A delete marker has none.
    pub(crate) size: Option<u64>,
    pub(crate) tag: String,
}

/// The key, and perhaps the version of it, after which a listing goes on.
pub(crate) type Position = (String, Option<String>);

/// What a listing of versions gave.
pub(crate) enum Listing {
    /// The versions of each key come newest first.
    Page(Vec<Version>, Option<Position>),
    /// The server has no versions.
    Unsupported,
    /// The credentials may not list them.
    Denied(Error),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct VersionsAnswer {
    is_truncated: bool,
    encoding_type: String,
    next_key_marker: String,
    next_version_id_marker: String,
    version: Vec<ListedVersion>,
    delete_marker: Vec<ListedVersion>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ListedVersion {
    key: String,
    version_id: String,
    last_modified: String,
    size: u64,
    e_tag: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct LockAnswer {
    object_lock_enabled: String,
    mode: String,
    retain_until_date: String,
}

impl S3Storage {
    /// Whether the bucket has Object Lock turned on.
    pub(crate) fn has_object_lock(&self) -> Result<bool, Error> {
        match self.send(Method::GET, None, &[("object-lock", "")], "") {
            Ok(body) => Ok(self
                .parse(&body)
                .is_ok_and(|it: LockAnswer| it.object_lock_enabled == "Enabled")),
            Err(Failure { status: Some(400 | 404 | 405 | 501), .. }) => Ok(false),
            Err(failure) => Err(failure.into_error(&self.url)),
        }
    }

    /// Lists up to `limit` versions and delete markers of the keys that begin with `start`.
    pub(crate) fn versions(
        &self,
        start: &str,
        after: Option<&Position>,
        limit: usize,
    ) -> Result<Listing, Error> {
        let (start, limit) = (format!("{}{start}", self.prefix), limit.to_string());
        let key = after.map(|(key, _)| format!("{}{key}", self.prefix));
        // Whoever has the credentials can make keys that XML cannot hold unless they are encoded.
        let mut query = vec![("versions", ""), ("encoding-type", "url"), ("max-keys", &*limit)];
        query.push(("prefix", &start));
        query.extend(key.as_deref().map(|key| ("key-marker", key)));
        query.extend(after.and_then(|(_, id)| Some(("version-id-marker", id.as_deref()?))));
        let answer: VersionsAnswer = match self.send(Method::GET, None, &query, "") {
            Ok(body) => self.parse(&body)?,
            Err(failure) if failure.may_be_unsupported() => return Ok(Listing::Unsupported),
            Err(failure @ Failure { status: Some(403), .. }) => {
                return Ok(Listing::Denied(failure.into_error(&self.url)));
            }
            Err(failure) => return Err(failure.into_error(&self.url)),
        };
        let key = |text: &str| {
            let text = if answer.encoding_type == "url" { decoded(text) } else { text.into() };
            text.strip_prefix(&self.prefix).unwrap_or_default().to_owned()
        };
        let versions = answer.version.iter().map(|it| (it, Some(it.size)));
        let all = versions.chain(answer.delete_marker.iter().map(|it| (it, None)));
        let all = all.map(|(it, size)| {
            let (id, tag) = (it.version_id.clone(), it.e_tag.clone());
            Ok(Version { key: key(&it.key), id, time: self.time(&it.last_modified)?, size, tag })
        });
        let id = Some(answer.next_version_id_marker.clone()).filter(|id| !id.is_empty());
        let next = answer.is_truncated.then(|| (key(&answer.next_key_marker), id));
        if next.is_some() && next.as_ref() == after {
            return Err(self.odd("a listing of versions does not move on"));
        }
        Ok(Listing::Page(all.collect::<Result<_, Error>>()?, next))
    }

    /// Whether any key that begins with `start` has a current version.
    pub(crate) fn has_key_under(&self, start: &str) -> Result<bool, Error> {
        Ok(!self.page(start, None, None, 1)?.0.is_empty())
    }

    pub(crate) fn read_version(
        &self,
        version: &Version,
        offset: u64,
        length: usize,
    ) -> Result<Vec<u8>, Error> {
        let end = offset.saturating_add(length as u64).min(version.size.unwrap_or(0));
        if offset >= end {
            return Ok(Vec::new());
        }
        self.read_range(&version.key, Some(&version.id), offset..end)
    }

    /// Stores a new version that nobody can delete before `until`.
    pub(crate) fn put_locked(
        &self,
        key: &str,
        bytes: Bytes,
        until: Timestamp,
    ) -> Result<(), Error> {
        let headers = Headers(vec![
            ("x-amz-object-lock-mode", MODE.into()),
            ("x-amz-object-lock-retain-until-date", until.to_string()),
        ]);
        let put = self.put_key(key, &bytes, PutMode::Overwrite, &headers).0;
        put.map_err(|failure| failure.into_error(&self.url))
    }

    /// When a version's retention ends, and whether it holds against every account.
    pub(crate) fn retention(&self, version: &Version) -> Result<Option<(Timestamp, bool)>, Error> {
        let query = [("retention", ""), ("versionId", &*version.id)];
        let answer: LockAnswer = match self.send(Method::GET, Some(&version.key), &query, "") {
            Ok(body) => self.parse(&body)?,
            Err(Failure { status: Some(400 | 404), .. }) => return Ok(None),
            Err(failure) => return Err(failure.into_error(&self.url)),
        };
        if answer.retain_until_date.is_empty() {
            return Ok(None);
        }
        Ok(Some((self.time(&answer.retain_until_date)?, answer.mode == MODE)))
    }

    /// Locks a version until `until` at least.
    pub(crate) fn retain(&self, version: &Version, until: Timestamp) -> Result<(), Error> {
        let put = |until: Timestamp| {
            let body = format!(
                "<Retention xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\"><Mode>{MODE}</Mode>\
                 <RetainUntilDate>{until}</RetainUntilDate></Retention>"
            );
            let query = [("retention", ""), ("versionId", &*version.id)];
            self.send(Method::PUT, Some(&version.key), &query, &body).map(drop)
        };
        let outcome = match put(until) {
            // The server never shortens a retention, such as the bucket's default one.
            Err(refusal @ Failure { status: Some(400 | 403), .. }) => {
                match self.retention(version)? {
                    Some((end, true)) if end >= until => Ok(()),
                    Some((end, false)) if end > until => put(end),
                    _ => Err(refusal),
                }
            }
            outcome => outcome,
        };
        outcome.map_err(|failure| failure.into_error(&self.url))
    }

    /// Deletes a version for good, and returns false if its retention forbids that.
    pub(crate) fn delete_version(&self, version: &Version) -> Result<bool, Error> {
        match self.send(Method::DELETE, Some(&version.key), &[("versionId", &version.id)], "") {
            Ok(_) | Err(Failure { status: Some(404), .. }) => Ok(true),
            Err(Failure { status: Some(400 | 403 | 409), .. })
                if self.retention(version)?.is_some_and(|(end, _)| is_recent_or_later(end)) =>
            {
                Ok(false)
            }
            Err(failure) => Err(failure.into_error(&self.url)),
        }
    }

    /// Makes a request for a key or for the bucket, and gives the body of the answer.
    fn send(
        &self,
        method: Method,
        key: Option<&str>,
        query: &[(&str, &str)],
        body: &str,
    ) -> Result<Bytes, Failure> {
        let query = Vec::from_iter(query.iter().map(|&(k, v)| (k.to_owned(), v.to_owned())));
        let (outcome, _) = self.with_retries(0, |client| {
            let (http, method, query) = (self.http.clone(), method.clone(), query.clone());
            let (path, body) = (key.map(|key| self.path_of(key)), body.to_owned());
            async move {
                // Only a signed link shows how the client spells the address of a key.
                let path = path.unwrap_or_default();
                let mut url = client.signed_url(Method::GET, &path, Duration::from_secs(1)).await?;
                url.query_pairs_mut().clear().extend_pairs(query);
                let is_put = method == Method::PUT;
                let headers =
                    if is_put { Headers::checksum_of(body.as_bytes()) } else { Headers::default() };
                let mut request = HttpRequest::new(body.into());
                *request.method_mut() = method;
                *request.uri_mut() = url.as_str().parse().map_err(generic)?;
                request.extensions_mut().insert(headers);
                let answer = http.execute(request).await.map_err(generic)?;
                let (status, body) = (answer.status(), answer.into_body().bytes().await);
                let body = body.map_err(generic)?;
                if status.is_success() {
                    return Ok(body);
                }
                // This is how `object_store` words it, which `Failure` reads.
                let text = String::from_utf8_lossy(&body);
                Err(generic(format!("Server returned non-2xx status code: {status}: {text}")))
            }
        });
        outcome
    }

    fn parse<T: DeserializeOwned>(&self, body: &[u8]) -> Result<T, Error> {
        quick_xml::de::from_reader(body).map_err(|_| self.odd("an answer is not S3's XML"))
    }

    fn time(&self, text: &str) -> Result<Timestamp, Error> {
        text.parse().map_err(|_| self.odd("an answer has a malformed time"))
    }

    fn odd(&self, problem: &str) -> Error {
        io::Error::other(format!("{}: {problem}: check AWS_ENDPOINT_URL and the server", self.url))
            .into()
    }
}

/// A server takes requests from a clock that is up to 15 minutes ahead of its own.
fn is_recent_or_later(time: Timestamp) -> bool {
    time.as_second() > Timestamp::now().as_second() - 15 * 60
}

fn generic(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic { store: "S3", source: error.into() }
}

/// Undoes the encoding of a key in a listing, which is that of a value in a query.
fn decoded(key: &str) -> String {
    let url = Url::parse(&format!("s3:?key={key}")).ok();
    url.and_then(|url| Some(url.query_pairs().next()?.1.into_owned())).unwrap_or_default()
}
