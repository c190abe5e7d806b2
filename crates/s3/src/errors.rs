//! Why a server cannot start, and how the store's errors are put to S3 clients.

use std::{io, net::SocketAddr};

use hyper::StatusCode;
use s3s::{S3Error, S3ErrorCode, S3Result, s3_error};
use sealstore_client::{Error as ClientError, with_causes};
use sealstore_objects::Error;
use tokio::task::JoinError;

/// Why a [`Server`](crate::Server) cannot be set up.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// The access key cannot be written in a signature.
    #[error("an access key is 1 to 128 visible ASCII characters, without `/` or `,`")]
    AccessKey,
    /// The secret key is empty or holds a control character.
    #[error("a secret key must not be empty or hold control characters")]
    SecretKey,
    /// There is no certificate, and other machines could reach the address.
    #[error("{0} is not a loopback address, and plain HTTP would show the backups to the network")]
    NeedsTls(SocketAddr),
    /// The name is not that of a domain.
    #[error("{0:?} is not a domain name such as s3.example.com")]
    Domain(String),
    /// The listener has no address.
    #[error("cannot find the address of the listener")]
    Listener(#[source] io::Error),
}

/// Turns the error of a result into the one that an S3 client gets.
pub(crate) trait OrS3<T> {
    fn or_s3(self) -> S3Result<T>;
}

impl<T> OrS3<T> for Result<T, Error> {
    fn or_s3(self) -> S3Result<T> {
        self.map_err(from_store)
    }
}

impl<T> OrS3<T> for Result<T, JoinError> {
    fn or_s3(self) -> S3Result<T> {
        self.map_err(|error| s3_error!(InternalError, "a task of the gateway failed: {error}"))
    }
}

/// Clients retry after a status of 500 or 503, and stop after one from 400 to 499. Damage must never
/// look like a missing object, because a backup tool would act on that.
pub(crate) fn from_store(error: Error) -> S3Error {
    let message = with_causes(&error).to_string();
    let code = match error {
        Error::NoSuchBucket => S3ErrorCode::NoSuchBucket,
        Error::BucketExists => S3ErrorCode::BucketAlreadyOwnedByYou,
        Error::BucketNotEmpty => S3ErrorCode::BucketNotEmpty,
        Error::TooManyBuckets => S3ErrorCode::TooManyBuckets,
        Error::NoSuchKey => S3ErrorCode::NoSuchKey,
        Error::NoSuchUpload => S3ErrorCode::NoSuchUpload,
        Error::PartChanged => S3ErrorCode::InvalidPart,
        Error::PreconditionFailed => S3ErrorCode::PreconditionFailed,
        Error::InvalidInput(_) => S3ErrorCode::InvalidArgument,
        Error::Closed => S3ErrorCode::ServiceUnavailable,
        Error::Client(error) => return from_client(&error, message),
        _ => S3ErrorCode::InternalError,
    };
    S3Error::with_message(code, message)
}

fn from_client(error: &ClientError, message: String) -> S3Error {
    use ClientError::*;
    let code = match error {
        OverQuota => return custom("QuotaExceeded", StatusCode::FORBIDDEN, message),
        DiskFull => {
            return custom("InsufficientStorage", StatusCode::INSUFFICIENT_STORAGE, message);
        }
        Busy => S3ErrorCode::SlowDown,
        Locked | KeyServerUnready => S3ErrorCode::ServiceUnavailable,
        _ if error.is_transient() => S3ErrorCode::ServiceUnavailable,
        // The store refuses the gateway.
        MissingRight | UnknownIdentity | UnknownTenant | WrongOwnerKey | NoReadKey | ReadOnly => {
            S3ErrorCode::AccessDenied
        }
        // The gateway refuses the store, and only a person can change that.
        WrongStore | Unshielded | Downgraded | Impostor | Attestation(_) | RolledBack
        | ModeChanged | FormerOwnersPolicy => S3ErrorCode::AccessDenied,
        _ => S3ErrorCode::InternalError,
    };
    S3Error::with_message(code, message)
}

/// An error whose code `s3s` does not know.
pub(crate) fn custom(
    code: &'static str,
    status: StatusCode,
    message: impl Into<String>,
) -> S3Error {
    let mut error = S3Error::with_message(S3ErrorCode::Custom(code.into()), message.into());
    error.set_status_code(status);
    error
}

pub(crate) fn not_implemented(what: impl std::fmt::Display) -> S3Error {
    s3_error!(NotImplemented, "this gateway does not support {what}")
}

/// The message for an error that `s3s` reports with its code alone.
pub(crate) fn missing_message(code: &str) -> Option<&'static str> {
    Some(match code {
        "SignatureDoesNotMatch" => "the signature is wrong; check the secret key",
        "KeyTooLongError" => "a key can have at most 1,024 bytes",
        "InvalidBucketName" => {
            "a bucket's name is 3 to 63 lowercase letters, digits, dots and hyphens, with a letter \
             or digit at each end; if the bucket is in the host name, use path-style addressing"
        }
        "InvalidURI" => "the path or the query is not percent-encoded UTF-8",
        "MalformedXML" => "the body is not the XML that this operation takes",
        "MissingRequestBodyError" => "this operation needs a body",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clients_retry_what_may_pass_and_stop_at_what_will_not() {
        for (error, status, code) in [
            (ClientError::Unreachable("refused".into()), 503, "ServiceUnavailable"),
            (ClientError::Busy, 503, "SlowDown"),
            (ClientError::Damaged, 500, "InternalError"),
            (ClientError::SnapshotNotFound, 500, "InternalError"),
            (ClientError::DiskFull, 507, "InsufficientStorage"),
            (ClientError::OverQuota, 403, "QuotaExceeded"),
            (ClientError::MissingRight, 403, "AccessDenied"),
            (ClientError::RolledBack, 403, "AccessDenied"),
        ] {
            let answer = from_store(Error::Client(error.clone()));
            assert_eq!(answer.status_code().unwrap(), status, "{error}");
            assert_eq!(answer.code().as_str(), code);
            assert!(answer.message().unwrap().contains(&error.to_string()));
        }
    }
}
