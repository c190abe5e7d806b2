//! Makes one signed S3 request, for what sealstore's own client never asks of a server.

use std::{
    io::{self, Read, Write},
    net::{SocketAddr, TcpStream},
    process::Command,
};

use ring::{digest, hmac};

use super::{PASSWORD, USER};

/// Returns the status and the body of the answer.
pub(super) fn request(
    server: SocketAddr,
    method: &str,
    target: &str,
    headers: &[(&str, &str)],
    body: &[u8],
) -> io::Result<(u16, Vec<u8>)> {
    let time = Command::new("date").args(["-u", "+%Y%m%dT%H%M%SZ"]).output()?.stdout;
    let (time, host, hash) = (String::from_utf8_lossy(&time), server.to_string(), sha256(body));
    let own = [("host", &*host), ("x-amz-content-sha256", &hash), ("x-amz-date", time.trim())];
    let mut headers = [headers, &own].concat();
    headers.sort_unstable();
    let lines = |end| String::from_iter(headers.iter().map(|(a, b)| format!("{a}:{b}{end}")));
    let names = Vec::from_iter(headers.iter().map(|(name, _)| *name)).join(";");

    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let with_value = |it: &str| if it.contains('=') { it.into() } else { format!("{it}=") };
    let mut query = Vec::from_iter(query.split_terminator('&').map(with_value));
    query.sort_unstable();
    let canonical = [method, path, &query.join("&"), &lines("\n"), &names, &hash].join("\n");
    let scope = format!("{}/us-east-1/s3/aws4_request", &time[..8]);
    let text = format!("AWS4-HMAC-SHA256\n{}\n{scope}\n{}", time.trim(), sha256(canonical));
    let sign = |key: Vec<u8>, text: &str| {
        hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), text.as_bytes()).as_ref().to_vec()
    };
    let signature = scope.split('/').chain([&*text]).fold(format!("AWS4{PASSWORD}").into(), sign);

    let head = format!(
        "{method} {target} HTTP/1.0\r\n{}content-length: {}\r\nauthorization: AWS4-HMAC-SHA256 \
         Credential={USER}/{scope}, SignedHeaders={names}, Signature={}\r\n\r\n",
        lines("\r\n"),
        body.len(),
        hex(&signature)
    );
    let (mut stream, mut answer) = (TcpStream::connect(server)?, Vec::new());
    stream.write_all(&[head.as_bytes(), body].concat())?;
    stream.read_to_end(&mut answer)?;
    let status = answer.get(9..12).and_then(|digits| str::from_utf8(digits).ok()?.parse().ok());
    let end = answer.windows(4).position(|bytes| bytes == b"\r\n\r\n");
    let (status, end) = status.zip(end).ok_or(io::ErrorKind::InvalidData)?;
    Ok((status, answer.split_off(end + 4)))
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex(digest::digest(&digest::SHA256, bytes.as_ref()).as_ref())
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
