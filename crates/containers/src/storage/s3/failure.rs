//! What a failed request means.

use std::{error::Error as _, io, iter};

use crate::Error;

const MAX_SHOWN_CHARS: usize = 300;

pub(super) struct Failure {
    /// It is absent if no whole answer came.
    pub(super) status: Option<u16>,
    /// S3's name for the error, such as `NoSuchKey`.
    code: String,
    cause: String,
}

impl Failure {
    pub(super) fn unanswered(cause: &str) -> Self {
        Self { status: None, code: String::new(), cause: cause.into() }
    }

    /// Whether the same request may succeed later. It may also have taken effect.
    pub(super) fn is_transient(&self) -> bool {
        let is_full = self.is_full();
        let is_busy = |status| matches!(status, 408 | 409 | 429 | 500 | 502..=599) && !is_full;
        !self.is_answer() || self.status.is_some_and(is_busy) || self.code == "RequestTimeout"
    }

    /// A 404 that names no error is from a proxy whose server is away, or from some other server.
    pub(super) fn is_answer(&self) -> bool {
        self.status.is_some_and(|status| status != 404 || !self.code.is_empty())
    }

    fn is_full(&self) -> bool {
        self.status == Some(507) || self.code.contains("QuotaExceeded")
    }

    pub(super) fn into_error(self, bucket: &str) -> Error {
        let advice = match (self.status, &*self.code) {
            (_, "NoSuchBucket") => "check the bucket's name, or create it",
            (Some(404), "NoSuchKey") => return Error::NotFound,
            // Stores differ in which they give to a put whose name is taken.
            (Some(304 | 412), _) => return Error::AlreadyExists,
            (_, "RequestTimeTooSkewed") => "set this machine's clock",
            (Some(300..=399), _) | (_, "AuthorizationHeaderMalformed") => "check AWS_REGION",
            (Some(401 | 403), _) => "check the credentials and the bucket's policy",
            (Some(501), _) => {
                "without conditional puts it can hold a copy but no store in use, so copy the store \
                 to a folder or to another server, and use it there"
            }
            (None, _) | (Some(404), "") => "check AWS_ENDPOINT_URL, the network and the server",
            _ => "check the server",
        };
        let kind = match (self.is_full(), self.is_transient()) {
            (true, _) => io::ErrorKind::StorageFull,
            (false, true) => io::ErrorKind::NotConnected,
            (false, false) => io::ErrorKind::Other,
        };
        // This text comes from the server, so it is shortened and cleared of control characters.
        let cause = self.cause.chars().filter(|it| !it.is_control()).take(MAX_SHOWN_CHARS);
        io::Error::new(kind, format!("{bucket}: {}: {advice}", String::from_iter(cause))).into()
    }
}

impl From<object_store::Error> for Failure {
    /// The type that holds the status is private to `object_store`, so this reads its text.
    fn from(error: object_store::Error) -> Self {
        let root = iter::successors(error.source(), |&cause| cause.source()).last();
        let (text, root) = (error.to_string(), root.map(ToString::to_string));
        let between =
            |before: &str, after: &str| Some(text.split_once(before)?.1.split_once(after)?.0);
        let status = between("non-2xx status code: ", " ").and_then(|digits| digits.parse().ok());
        let status = status.or(text.contains("redirect without LOCATION").then_some(301));
        // A bulk delete fails for one key within an answer of 200.
        if let Some(code) = between("(code: ", ")").filter(|_| text.contains("DeleteObjects")) {
            let status = if matches!(code, "InternalError" | "SlowDown") { 503 } else { 403 };
            return Self { status: Some(status), code: code.into(), cause: text.clone() };
        }
        let code = between("<Code>", "</Code>").unwrap_or_default().to_owned();
        let cause = match (status, between("<Message>", "</Message>")) {
            (Some(status), Some(message)) => format!("{status} {code} ({message})"),
            (Some(status), None) => format!("the server answered {status}"),
            (None, _) => root.unwrap_or_else(|| text.clone()),
        };
        Self { status, code, cause }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(text: &str) -> Failure {
        object_store::Error::Generic { store: "S3", source: text.to_owned().into() }.into()
    }

    #[test]
    fn only_the_server_itself_can_say_that_an_object_is_missing() {
        let missing = failure("non-2xx status code: 404 Not Found: <Code>NoSuchKey</Code>");
        assert!(!missing.is_transient() && matches!(missing.into_error("b"), Error::NotFound));
        let proxy = failure("non-2xx status code: 404 Not Found: no such page");
        assert!(proxy.is_transient() && proxy.into_error("b").is_outage());
    }

    #[test]
    fn a_key_that_may_not_be_deleted_is_not_tried_again() {
        let delete = |code| failure(&format!("DeleteObjects request failed: no (code: {code})"));
        assert!(!delete("AccessDenied").is_transient() && delete("SlowDown").is_transient());
    }
}
