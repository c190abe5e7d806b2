//! Objects in a bucket of an S3-compatible server.

mod addresses;
mod conditions;
mod connect;
mod failure;
pub(crate) mod keys;
mod outage;
mod signing;
mod unordered;
pub(crate) mod versions;

use std::{
    cell::Cell,
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use backon::{BlockingRetryable, ExponentialBuilder};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use object_store::{
    GetOptions, GetRange, ObjectStore, ObjectStoreExt, PutMode, PutOptions,
    aws::AmazonS3,
    client::HttpClient,
    list::{PaginatedListOptions, PaginatedListStore},
    path::Path,
};
use tokio::runtime::{self, Runtime};

use self::{
    failure::Failure,
    outage::{Outage, TICK},
    signing::Headers,
};
use super::Storage;
use crate::{Error, ObjectId, ObjectKind, ObjectName, OpenError};

/// How many requests one call has under way.
const WIDTH: usize = 32;
/// The most keys that S3 lists or deletes at once.
pub(crate) const PAGE_KEYS: usize = 1000;
/// Keys with a slash among their digits are listed at least this many at a time. SeaweedFS counts
/// emptied folders against a listing's limit, and then says that there are no more keys.
const LEVEL_KEYS: usize = 256;
/// A request is repeated for this long, which outlasts a server's restart.
const RETRY_TIMEOUT: Duration = Duration::from_secs(60);
/// Until the server has answered once, a mistake in its address is likelier than an outage.
const FIRST_RETRY_TIMEOUT: Duration = Duration::from_secs(2);
/// The pauses between attempts double. Jitter makes each up to twice as long as this says, so the
/// first lasts up to 50 ms and the longest up to 4 s.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(25))
    .with_max_delay(Duration::from_secs(2))
    .with_jitter()
    .without_max_times();
/// A slow link can explain why a request that moves so many bytes takes seconds.
const BULK_BYTES: usize = 32 << 10;
const GIVEN_UP: &str = "the server does not answer, and this process is stopping";

/// One key of a listing.
struct Listed {
    /// It is without the store's prefix.
    key: String,
    size: u64,
    /// When it was written, in seconds since 1970 by the server's clock.
    second: i64,
}

pub(crate) struct S3Storage {
    client: AmazonS3,
    http: HttpClient,
    prefix: String,
    url: String,
    /// The storage has its own runtime, so that calls may block on any thread. It is absent only
    /// during the drop.
    runtime: Option<Runtime>,
    has_answered: AtomicBool,
    /// Whether `create` relies on the server to refuse a name that is taken.
    has_conditions: AtomicBool,
    /// Whether the server has been found to list keys out of order.
    is_unordered: AtomicBool,
    outage: Arc<Outage>,
}

impl S3Storage {
    /// `url` is the name of the bucket and the prefix in messages.
    pub(crate) fn new(
        bucket: &str,
        prefix: &str,
        url: String,
        variables: &BTreeMap<String, String>,
    ) -> Result<Self, OpenError> {
        let (client, http) = connect::client(bucket, variables)
            .map_err(|problem| OpenError::Bucket(format!("{url}: {problem}")))?;
        let threads = thread::available_parallelism().map_or(2, |count| count.get().min(8));
        let mut runtime = runtime::Builder::new_multi_thread();
        let runtime = runtime.worker_threads(threads).thread_name("sealstore-s3").enable_all();
        Ok(Self {
            client,
            http,
            prefix: prefix.into(),
            url,
            runtime: Some(runtime.build()?),
            has_answered: AtomicBool::new(false),
            has_conditions: AtomicBool::new(true),
            is_unordered: AtomicBool::new(false),
            outage: Arc::default(),
        })
    }

    /// Whether the first keys under the prefix include one that no store has.
    pub(crate) fn holds_foreign_keys(&self) -> Result<bool, OpenError> {
        use ObjectKind::{CatalogCopy, CopyNote, Lease, Suspect};
        let kinds = [ObjectKind::ALL, &[Lease, CatalogCopy, Suspect, CopyNote]].concat();
        let is_ours = |Listed { key, .. }: &Listed| {
            // A server's web console may create a key for the prefix itself.
            key.is_empty()
                || key.starts_with(conditions::FOLDER)
                || kinds.iter().any(|&kind| keys::parse(kind, key).is_some())
        };
        let (keys, _) = self.page("", None, None, PAGE_KEYS).map_err(OpenError::from_bucket)?;
        Ok(!keys.iter().all(is_ours))
    }

    fn path(&self, name: ObjectName) -> Path {
        self.path_of(&keys::key(name))
    }

    fn path_of(&self, key: &str) -> Path {
        format!("{}{key}", self.prefix).into()
    }

    /// Asks for something small, without waiting. An answer shows that the server does not hang.
    fn probe(&self) {
        let (client, outage) = (self.client.clone(), self.outage.clone());
        let path = Path::from(format!("{}probe", self.prefix));
        let Some(runtime) = &self.runtime else { return };
        runtime.spawn(async move {
            // The answer to a HEAD has no body, so a proxy's 404 would look like the server's.
            if !client.get(&path).await.is_err_and(|error| Failure::from(error).is_transient()) {
                outage.note_answer();
            }
        });
    }

    /// Makes a request once. `start` is the time of its first attempt. One that `may_be_slow` is
    /// not given up while the server answers other requests.
    fn attempt<T: Send + 'static>(
        &self,
        start: Instant,
        may_be_slow: bool,
        request: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> Result<T, Failure> {
        let runtime = self.runtime.as_ref().filter(|_| !self.outage.gives_up(start));
        let (sender, receiver) = mpsc::sync_channel(1);
        let task = runtime
            .ok_or_else(|| Failure::unanswered(GIVEN_UP))?
            .spawn(async move { sender.send(request.await).is_ok() });
        let outcome = loop {
            match receiver.recv_timeout(TICK) {
                Ok(outcome) => break outcome.map_err(Failure::from),
                Err(RecvTimeoutError::Timeout) if self.outage.gives_up(start) => {
                    task.abort();
                    return Err(Failure::unanswered(GIVEN_UP));
                }
                Err(RecvTimeoutError::Timeout) if may_be_slow && self.outage.takes_probe() => {
                    self.probe()
                }
                Err(RecvTimeoutError::Timeout) => {}
                Err(_) => return Err(Failure::unanswered("the request was not made")),
            }
        };
        let is_answer = outcome.as_ref().err().is_none_or(Failure::is_answer);
        self.has_answered.fetch_or(is_answer, Relaxed);
        outcome
    }

    /// Repeats a request after transient failures, and also says how many attempts it took.
    /// `bytes` is the most that it sends or fetches.
    fn with_retries<T: Send + 'static, F>(
        &self,
        bytes: usize,
        request: impl Fn(AmazonS3) -> F,
    ) -> (Result<T, Failure>, u32)
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let (start, attempts) = (Instant::now(), Cell::new(0));
        let attempt = || {
            let is_first = attempts.replace(attempts.get() + 1) == 0;
            self.attempt(start, is_first && bytes >= BULK_BYTES, request(self.client.clone()))
        };
        let is_worth_retrying = |failure: &Failure| {
            let timeout =
                if self.has_answered.load(Relaxed) { RETRY_TIMEOUT } else { FIRST_RETRY_TIMEOUT };
            // There is always a second attempt, since a first that hung can use up all the time.
            let has_time = attempts.get() == 1 || start.elapsed() <= timeout;
            failure.is_transient() && has_time && !self.outage.gives_up(start)
        };
        let outage = self.outage.clone();
        let sleep = move |pause| outage.sleep(start, pause);
        let outcome = attempt.retry(BACKOFF).sleep(sleep).when(is_worth_retrying).call();
        if !outcome.as_ref().is_err_and(Failure::is_transient) {
            self.outage.note_answer();
        }
        (outcome, attempts.get())
    }

    fn request<T: Send + 'static, F>(&self, request: impl Fn(AmazonS3) -> F) -> Result<T, Error>
    where
        F: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        self.with_retries(0, request).0.map_err(|failure| failure.into_error(&self.url))
    }

    /// Puts an object with its checksum and any `more` headers, and says how many attempts it took.
    fn put_key(
        &self,
        key: &str,
        bytes: &Bytes,
        mode: PutMode,
        more: &Headers,
    ) -> (Result<(), Failure>, u32) {
        let (mut options, mut headers) = (PutOptions::from(mode), Headers::checksum_of(bytes));
        headers.0.extend_from_slice(&more.0);
        options.extensions.insert(headers);
        self.with_retries(bytes.len(), |client| {
            let (path, bytes, options) = (self.path_of(key), bytes.clone(), options.clone());
            async move { client.put_opts(&path, bytes.into(), options).await.map(drop) }
        })
    }

    /// Reads a range that is not empty, of one version or else of the current one.
    fn read_range(
        &self,
        key: &str,
        version: Option<&str>,
        range: Range<u64>,
    ) -> Result<Vec<u8>, Error> {
        let (outcome, _) = self.with_retries((range.end - range.start) as usize, |client| {
            let options = GetOptions::new().with_range(Some(GetRange::Bounded(range.clone())));
            let (options, path) = (options.with_version(version), self.path_of(key));
            async move { client.get_opts(&path, options).await?.bytes().await }
        });
        match outcome {
            Ok(bytes) => Ok(bytes.into()),
            // The object ends before the range begins.
            Err(Failure { status: Some(416), .. }) => Ok(Vec::new()),
            Err(failure)
                if version.is_some() && failure.status == Some(404) && failure.is_answer() =>
            {
                Err(Error::NotFound)
            }
            Err(failure) => Err(failure.into_error(&self.url)),
        }
    }

    /// Lists one page of keys, and gives the token for the next.
    fn page(
        &self,
        start: &str,
        after: Option<&str>,
        token: Option<&str>,
        limit: usize,
    ) -> Result<(Vec<Listed>, Option<String>), Error> {
        let page = self.request(|client| {
            let start = format!("{}{start}", self.prefix);
            let options = PaginatedListOptions {
                offset: after.map(|key| format!("{}{key}", self.prefix)),
                page_token: token.map(Into::into),
                max_keys: Some(limit),
                ..Default::default()
            };
            async move { client.list_paginated(Some(&start), options).await }
        })?;
        let keys = page.result.objects.iter().map(|object| {
            let key = object.location.as_ref().strip_prefix(&self.prefix).unwrap_or_default();
            Listed {
                key: key.to_owned(),
                size: object.size,
                second: object.last_modified.timestamp(),
            }
        });
        Ok((keys.collect(), page.page_token))
    }
}

impl Storage for S3Storage {
    fn create(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        let bytes = Bytes::from(pieces.concat());
        if !self.has_conditions.load(Relaxed) {
            return self.create_unconditionally(name, &bytes);
        }
        let (outcome, attempts) =
            self.put_key(&keys::key(name), &bytes, PutMode::Create, &Headers::default());
        // Recovery adds these to a copy with no lease. Their ids are random, so no other process
        // can want the name.
        if name.kind.original() == ObjectKind::SealedKeys
            && outcome.as_ref().is_err_and(Failure::may_be_unsupported)
        {
            return self.create_unconditionally(name, &bytes);
        }
        match (outcome.map_err(|failure| failure.into_error(&self.url)), attempts) {
            // An earlier attempt may have landed with its answer lost.
            (Err(Error::AlreadyExists), 2..) => match self.read(name, 0, bytes.len() + 1) {
                Ok(found) if found == bytes => Ok(()),
                Ok(_) | Err(Error::NotFound) => Err(Error::AlreadyExists),
                Err(error) => Err(error),
            },
            (outcome, _) => outcome,
        }
    }

    fn replace(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<(), Error> {
        self.replace_counting_attempts(name, pieces).map(drop)
    }

    fn replace_counting_attempts(&self, name: ObjectName, pieces: &[&[u8]]) -> Result<u32, Error> {
        let (key, bytes) = (keys::key(name), pieces.concat().into());
        let (outcome, attempts) =
            self.put_key(&key, &bytes, PutMode::Overwrite, &Headers::default());
        outcome.map(|()| attempts).map_err(|failure| failure.into_error(&self.url))
    }

    fn read(&self, name: ObjectName, offset: u64, length: usize) -> Result<Vec<u8>, Error> {
        // Servers parse a range's ends as signed numbers.
        let end = offset.saturating_add(length as u64).min(1 << 62);
        if offset >= end {
            return self.size(name).map(|_| Vec::new());
        }
        self.read_range(&keys::key(name), None, offset..end)
    }

    fn size(&self, name: ObjectName) -> Result<u64, Error> {
        let size = self.request(|client| {
            let path = self.path(name);
            async move {
                match client.head(&path).await {
                    // This answer has no body to name the error.
                    Err(object_store::Error::NotFound { .. }) => Ok(None),
                    found => Ok(Some(found?.size)),
                }
            }
        });
        size?.ok_or(Error::NotFound)
    }

    fn list(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        if self.is_unordered.load(Relaxed) {
            return self.list_unordered(kind, below, limit);
        }
        let after = below.map(|id| keys::key(ObjectName { kind, id }));
        let (mut ids, mut token) = (Vec::new(), None::<String>);
        while ids.len() < limit {
            let (start, slash) = keys::layout(kind);
            let wanted = (limit - ids.len()).clamp(slash.map_or(1, |_| LEVEL_KEYS), PAGE_KEYS);
            let (keys, next) = self.page(start, after.as_deref(), token.as_deref(), wanted)?;
            ids.extend(keys.iter().filter_map(|listed| keys::parse(kind, &listed.key)));
            if next.is_none() || next == token {
                break;
            }
            token = next;
        }
        // The store takes the first id for the newest, so a wrong order could hide log entries.
        if !below.iter().chain(&ids).is_sorted_by(|earlier, later| earlier > later) {
            let problem = "the server does not list keys in order: use another kind of bucket";
            return Err(std::io::Error::other(format!("{}: {problem}", self.url)).into());
        }
        ids.truncate(limit);
        Ok(ids)
    }

    fn remove(&self, name: ObjectName) -> Result<(), Error> {
        self.remove_all(&[name])
    }

    fn remove_all(&self, names: &[ObjectName]) -> Result<(), Error> {
        names.chunks(PAGE_KEYS).try_for_each(|names| {
            self.request(|client| {
                let paths: Vec<_> = names.iter().map(|&name| Ok(self.path(name))).collect();
                let deleted = client.delete_stream(stream::iter(paths).boxed());
                deleted.try_for_each(|_| async { Ok(()) })
            })
        })
    }

    fn total_size(&self, kind: ObjectKind) -> Result<u64, Error> {
        let (mut total, mut token) = (0u64, None::<String>);
        loop {
            let (keys, next) =
                self.page(keys::layout(kind).0, None, token.as_deref(), PAGE_KEYS)?;
            total = keys.iter().fold(total, |total, listed| total.saturating_add(listed.size));
            if next.is_none() || next == token {
                return Ok(total);
            }
            token = next;
        }
    }

    fn begin_stopping(&self) {
        self.outage.begin_stopping();
    }

    fn width(&self) -> usize {
        WIDTH
    }
}

impl Drop for S3Storage {
    fn drop(&mut self) {
        // A plain drop panics inside another runtime.
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
