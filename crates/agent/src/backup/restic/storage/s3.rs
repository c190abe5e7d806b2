//! A repository in a bucket of an S3-compatible server.

use std::ops::Range;

use bytes::Bytes;
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{ClientOptions, GetOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use reqwest::Url;
use rustic_core::{FileType, Id};

use super::{
    Failure, MAX_FILE_BYTES, Network, RETRIES, Storage, TIMEOUT, path_of, variable, with_cause,
};
use crate::{Error, Result};

pub(super) struct Bucket {
    client: AmazonS3,
    prefix: Path,
    network: Network,
}

impl Bucket {
    pub(super) fn new(url: &Url) -> Result<Self> {
        let refused = |reason: &str| Error::Import(reason.into());
        let (Some(key), Some(secret)) =
            (header_variable("AWS_ACCESS_KEY_ID")?, variable("AWS_SECRET_ACCESS_KEY"))
        else {
            return Err(refused("a bucket needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"));
        };
        let path = url.path().trim_start_matches('/');
        let (bucket, prefix) = path.split_once('/').unwrap_or((path, ""));
        let endpoint = url.origin().ascii_serialization();
        // The client panics over an address that it cannot put into a request.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._:/[]".contains(&byte);
        let prefix = Path::from_url_path(prefix)
            .ok()
            .filter(|_| endpoint.bytes().chain(bucket.bytes()).all(is_plain))
            .ok_or_else(|| refused("a bucket is given as s3:HOST/BUCKET/PREFIX"))?;
        let region = header_variable("AWS_DEFAULT_REGION")?.or(header_variable("AWS_REGION")?);
        let is_http = url.scheme() == "http";
        let options = ClientOptions::new().with_timeout(TIMEOUT).with_allow_http(is_http);
        let mut builder = AmazonS3Builder::new()
            .with_client_options(options.with_no_system_certificates(is_http))
            .with_retry(RetryConfig { max_retries: RETRIES, ..RetryConfig::default() })
            .with_endpoint(endpoint)
            .with_bucket_name(bucket)
            .with_region(region.as_deref().or(region_of(url)).unwrap_or("us-east-1"))
            .with_access_key_id(key)
            .with_secret_access_key(secret);
        if let Some(token) = header_variable("AWS_SESSION_TOKEN")? {
            builder = builder.with_token(token);
        }
        let network = Network::start()?;
        let client = builder.build().map_err(|error| refused(&with_cause(&error)))?;
        Ok(Self { client, prefix, network })
    }

    fn key(&self, path: &str) -> Path {
        self.prefix.parts().chain(path.split('/').map(Into::into)).collect()
    }

    async fn get(&self, path: &str, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        let (key, start) = (self.key(path), range.as_ref().map(|range| range.start));
        let options = GetOptions { range: range.map(Into::into), ..GetOptions::default() };
        match self.client.get_opts(&key, options).await {
            Ok(object) if object.range.end - object.range.start > MAX_FILE_BYTES => {
                Err(Failure::too_long(path))
            }
            Ok(object) => object.bytes().await.map_err(unreachable),
            Err(object_store::Error::NotFound { .. }) => Err(Failure::missing(path)),
            // The client has no error of its own for a range that starts after the object's end.
            Err(error) => match start {
                Some(start) if self.client.head(&key).await.is_ok_and(|it| it.size <= start) => {
                    Ok(Bytes::new())
                }
                _ => Err(unreachable(error)),
            },
        }
    }
}

impl Storage for Bucket {
    fn list(&self, kind: FileType) -> Result<Vec<String>, Failure> {
        let folder = self.key(kind.dirname());
        let listing =
            async { self.client.list_with_delimiter(Some(&folder)).await.map_err(unreachable) };
        let objects = self.network.run(listing)?.objects;
        Ok(objects.iter().filter_map(|it| it.location.filename().map(String::from)).collect())
    }

    fn read(&self, kind: FileType, id: &Id, range: Option<Range<u64>>) -> Result<Bytes, Failure> {
        self.network.run(self.get(&path_of(kind, id), range))
    }
}

/// The region in a host's name such as `s3.eu-west-1.amazonaws.com`.
fn region_of(url: &Url) -> Option<&str> {
    match url.host_str()?.split('.').collect::<Vec<_>>()[..] {
        ["s3", region, _, _, ..] => Some(region),
        _ => None,
    }
}

/// A variable whose value goes into a request's headers.
fn header_variable(name: &str) -> Result<Option<String>> {
    match variable(name) {
        Some(value) if !value.bytes().all(|byte| byte.is_ascii_graphic()) => {
            Err(Error::Import(format!("{name} holds a space or another odd character")))
        }
        value => Ok(value),
    }
}

fn unreachable(error: object_store::Error) -> Failure {
    Failure::Unreachable(format!(
        "the bucket cannot be read, so check its address, the AWS_ credentials and AWS_DEFAULT_REGION: {}",
        with_cause(&error)
    ))
}
