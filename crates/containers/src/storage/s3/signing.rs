//! Signs what `object_store` has no way to send: more headers on a put, and whole other requests.
//!
//! Amazon wants a checksum on each put that falls under Object Lock. `object_store` offers only the
//! `x-amz-checksum-` headers, which some servers refuse, while all of them take `Content-MD5`. That
//! header has to be signed, so this layer under `object_store` adds it and signs the request again.

use std::sync::{Arc, OnceLock, Weak};

use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::BoxFuture;
use md5::{Digest, Md5};
use object_store::{
    ClientOptions, CredentialProvider, HeaderValue,
    aws::{AmazonS3, AwsAuthorizer, AwsCredential},
    client::{
        HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
        HttpService, ReqwestConnector,
    },
};
use parking_lot::Mutex;
use reqwest::StatusCode;

/// A request that carries this as an extension gets these headers, and is then signed.
#[derive(Clone, Debug, Default)]
pub(super) struct Headers(pub(super) Vec<(&'static str, String)>);

impl Headers {
    /// The checksum of a request's body.
    pub(super) fn checksum_of(body: &[u8]) -> Self {
        Self(vec![("content-md5", BASE64_STANDARD.encode(Md5::digest(body)))])
    }
}

#[derive(Debug)]
struct Signer {
    region: String,
    is_requester_paying: bool,
    /// This is weak because a source of credentials may have an HTTP client of its own.
    credentials: OnceLock<Weak<dyn CredentialProvider<Credential = AwsCredential>>>,
}

/// Makes the HTTP clients of one bucket's client.
#[derive(Clone, Debug)]
pub(super) struct Connector {
    signer: Arc<Signer>,
    last: Arc<Mutex<Option<HttpClient>>>,
}

impl Connector {
    pub(super) fn new(region: String, is_requester_paying: bool) -> Self {
        let signer = Signer { region, is_requester_paying, credentials: OnceLock::new() };
        Self { signer: Arc::new(signer), last: Arc::default() }
    }

    /// Takes the credentials of a client that was built with this, and gives the HTTP client by
    /// which that reaches the bucket. The builder connects it last, after any for credentials.
    pub(super) fn finish(self, client: &AmazonS3) -> Option<HttpClient> {
        self.signer.credentials.set(Arc::downgrade(client.credentials())).ok()?;
        self.last.lock().take()
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let inner = ReqwestConnector::default().connect(options)?;
        let client = HttpClient::new(Signing { inner, signer: self.signer.clone() });
        *self.last.lock() = Some(client.clone());
        Ok(client)
    }
}

#[derive(Debug)]
struct Signing {
    inner: HttpClient,
    signer: Arc<Signer>,
}

impl HttpService for Signing {
    fn call<'a, 'b>(
        &'a self,
        mut request: HttpRequest,
    ) -> BoxFuture<'b, Result<HttpResponse, HttpError>>
    where
        'a: 'b,
    {
        Box::pin(async move {
            let mut added = request.extensions_mut().remove::<Headers>();
            // A bulk delete comes with both kinds of checksum, and keeps the one that all take.
            if request.headers().contains_key("content-md5")
                && request.headers_mut().remove("x-amz-checksum-sha256").is_some()
            {
                added.get_or_insert_default();
            }
            if let Some(headers) = added {
                let signed = self.signer.sign(&mut request, headers).await;
                signed.map_err(|error| HttpError::new_boxed(HttpErrorKind::Unknown, error))?;
            }
            let mut answer = self.inner.execute(request).await?;
            // `rclone serve s3` sends a range with the status of a whole object, which
            // `object_store` would refuse. It still checks that the range is the right one.
            if answer.status() == StatusCode::OK && answer.headers().contains_key("content-range") {
                *answer.status_mut() = StatusCode::PARTIAL_CONTENT;
            }
            Ok(answer)
        })
    }
}

impl Signer {
    async fn sign(
        &self,
        request: &mut HttpRequest,
        headers: Headers,
    ) -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
        for (name, value) in headers.0 {
            request.headers_mut().insert(name, HeaderValue::try_from(value)?);
        }
        // If the request was signed before, that has hashed the body or chosen not to.
        let hashed = request.headers().get("x-amz-content-sha256").map(hex::decode);
        let credentials = self.credentials.get().and_then(Weak::upgrade);
        let credential = credentials.ok_or("the client is closed")?.get_credential().await?;
        AwsAuthorizer::new(&credential, "s3", &self.region)
            .with_request_payer(self.is_requester_paying)
            .with_sign_payload(!matches!(hashed, Some(Err(_))))
            .try_authorize(request, hashed.and_then(Result::ok).as_deref())?;
        Ok(())
    }
}
