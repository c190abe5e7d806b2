//! Turns the `AWS_` variables into a client.

use std::{collections::BTreeMap, fs, sync::Arc, time::Duration};

use object_store::{
    Certificate, ClientOptions, RetryConfig,
    aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey, S3ConditionalPut},
    client::HttpClient,
};

use super::{addresses::Resolver, signing::Connector};

/// This is long enough for a container on a slow link that many requests share.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// The values of `AWS_REQUEST_PAYER` that turn it on.
const YES: [&str; 6] = ["requester", "1", "true", "on", "yes", "y"];
/// Each of these sets of variables is a source of credentials.
const CREDENTIALS: [&[&str]; 4] = [
    &["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"],
    &["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    &["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    &["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
];

/// Builds a client for a bucket, and gives its HTTP client too. An error says what to change.
pub(super) fn client(
    bucket: &str,
    variables: &BTreeMap<String, String>,
) -> Result<(AmazonS3, HttpClient), String> {
    check(variables)?;
    let mut options = ClientOptions::new().with_timeout(REQUEST_TIMEOUT);
    if endpoint(variables).is_some_and(|url| url.starts_with("http://")) {
        options = options.with_allow_http(true);
        // Loading the certificates takes as long as several requests, and only a web identity would
        // need them.
        if variables.contains_key("AWS_ACCESS_KEY_ID") {
            options = options.with_no_system_certificates(true);
        }
    } else if let Some(path) = variables.get("AWS_CA_BUNDLE") {
        let problem =
            |error: &dyn ToString| format!("cannot use AWS_CA_BUNDLE: {}", error.to_string());
        let pem = fs::read(path).map_err(|error| problem(&error))?;
        let roots = Certificate::from_pem_bundle(&pem).map_err(|error| problem(&error))?;
        let only_these = options.with_no_system_certificates(true);
        options = roots.into_iter().fold(only_these, ClientOptions::with_root_certificate);
    }
    let url = endpoint(variables).map_or("https://amazonaws.com", String::as_str);
    if let Ok(url) = reqwest::Url::parse(url)
        && let Some((host, port)) = url.host_str().zip(url.port_or_known_default())
    {
        options = options.with_dns_resolver(Arc::new(Resolver::new(host, port)));
    }
    let mut builder = AmazonS3Builder::new().with_client_options(options);
    for (name, value) in variables {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = builder.with_config(key, value);
        }
    }
    // The HTTP client takes its cryptography from here. If the program has chosen one, that stays.
    #[allow(deprecated)]
    rustls::crypto::ring::default_provider().install_default().ok();
    let setting = |key| builder.get_config_value(&key);
    let region = setting(AmazonS3ConfigKey::Region).unwrap_or_else(|| "us-east-1".into());
    let is_yes = |text: String| YES.contains(&&*text.to_ascii_lowercase());
    let connector =
        Connector::new(region, setting(AmazonS3ConfigKey::RequestPayer).is_some_and(is_yes));
    let client = builder
        .with_http_connector(connector.clone())
        .with_bucket_name(bucket)
        .with_conditional_put(S3ConditionalPut::ETagMatch)
        // Retrying is left to the caller, who must know if a put may have met its own first
        // attempt.
        .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
        .build()
        .map_err(|error| format!("{error}: check the AWS_ variables"))?;
    let http = connector.finish(&client).ok_or("the S3 client has no HTTP client")?;
    Ok((client, http))
}

fn endpoint(variables: &BTreeMap<String, String>) -> Option<&String> {
    let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
    names.into_iter().find_map(|name| variables.get(name))
}

/// Refuses variables that would make the client hang or panic.
fn check(variables: &BTreeMap<String, String>) -> Result<(), String> {
    let has_all = |names: &[&str]| names.iter().all(|name| variables.contains_key(*name));
    let has_role = variables.get("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it == "false");
    if !CREDENTIALS.into_iter().any(has_all) && !has_role {
        return Err(
            "there are no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
                    AWS_EC2_METADATA_DISABLED=false for the role of an EC2 instance"
                .into(),
        );
    }
    let is_url = |text: &String| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~:/[]".contains(&byte);
        text.bytes().all(is_plain)
            && (text.starts_with("http://") || text.starts_with("https://"))
            && reqwest::Url::parse(text).is_ok()
            && text.split('/').nth(2).is_some_and(|host| !host.is_empty())
    };
    if !endpoint(variables).is_none_or(is_url) {
        return Err("AWS_ENDPOINT_URL must be like https://HOST:PORT".into());
    }
    let is_region =
        |text: &String| text.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b));
    if !["AWS_REGION", "AWS_DEFAULT_REGION"].iter().flat_map(|it| variables.get(*it)).all(is_region)
    {
        return Err("AWS_REGION must be like eu-west-1".into());
    }
    for name in ["AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN"] {
        if variables.get(name).is_some_and(|text| !text.bytes().all(|b| b.is_ascii_graphic())) {
            return Err(format!("{name} holds a space, a line break or another odd character"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_variables_are_refused_by_name() {
        let with = |name: &str, value: &str| {
            let given =
                [("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "s"), (name, value)];
            check(&given.into_iter().map(|(name, value)| (name.into(), value.into())).collect())
        };
        assert_eq!(with("AWS_ENDPOINT_URL", "http://[::1]:9000/"), Ok(()));
        for (name, value) in [
            ("AWS_ENDPOINT_URL", "localhost:9000"),
            ("AWS_ENDPOINT_URL", "http://localhost:port"),
            ("AWS_ENDPOINT_URL", "http:///x"),
            ("AWS_REGION", "eu west"),
            ("AWS_ACCESS_KEY_ID", "id\n"),
        ] {
            assert!(with(name, value).is_err_and(|problem| problem.contains(name)), "{value}");
        }
    }
}
