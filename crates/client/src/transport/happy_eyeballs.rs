//! Connects to a host that has several addresses, some of which may be dead, by trying them side by
//! side as "Happy Eyeballs" does.

use std::{io, net::SocketAddr, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, sleep_until};

/// How long an attempt has before the next address is tried beside it.
const HEAD_START: Duration = Duration::from_millis(300);
const TIMEOUT: Duration = Duration::from_secs(20);
/// How long the other attempts may go on once one server has answered with a refusal.
const TIMEOUT_AFTER_ANSWER: Duration = Duration::from_secs(3);

/// Returns the first connection that `connect` makes. If it makes none, the error is that of the
/// attempt which got furthest.
pub(super) async fn first_to_connect<T, F: Future<Output = io::Result<T>>>(
    addresses: impl IntoIterator<Item = SocketAddr>,
    connect: impl Fn(SocketAddr) -> F,
) -> io::Result<T> {
    let (mut addresses, mut attempts) = (addresses.into_iter(), FuturesUnordered::new());
    let (mut deadline, mut failure) = (Instant::now() + TIMEOUT, None::<io::Error>);
    loop {
        attempts.extend(addresses.next().map(&connect));
        let error = tokio::select! {
            biased;
            outcome = attempts.next() => match outcome {
                Some(Ok(connection)) => return Ok(connection),
                Some(Err(error)) => error,
                None => break,
            },
            () = sleep_until(deadline) => break,
            () = sleep(HEAD_START) => continue,
        };
        if is_answer(&error) {
            deadline = deadline.min(Instant::now() + TIMEOUT_AFTER_ANSWER);
        }
        let progress = |error: &io::Error| (is_answer(error), is_dropped(error));
        if failure.as_ref().is_none_or(|earlier| progress(&error) > progress(earlier)) {
            failure = Some(error);
        }
    }
    Err(failure.unwrap_or_else(|| io::ErrorKind::TimedOut.into()))
}

/// Whether a server accepted the connection, and then closed it without sending anything.
pub(super) fn is_dropped(error: &io::Error) -> bool {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// Whether the error comes from something that a server sent. Every TLS error arrives as
/// `InvalidData`.
fn is_answer(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::Other)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::{TcpListener, TcpSocket, TcpStream},
    };

    use super::*;

    /// Connects, and succeeds only if the server sends the byte 1.
    async fn greeted(address: SocketAddr) -> io::Result<SocketAddr> {
        match TcpStream::connect(address).await?.read_u8().await? {
            1 => Ok(address),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }

    async fn saying(byte: u8) -> SocketAddr {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(async move {
            while let Ok((mut stream, _)) = listener.accept().await {
                stream.write_u8(byte).await.ok();
            }
        });
        address
    }

    #[tokio::test]
    async fn dead_silent_and_wrong_addresses_neither_block_a_live_one_nor_hide_its_refusal() {
        let never_accepting = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let not_listening = TcpSocket::new_v4().unwrap();
        not_listening.bind("127.0.0.1:0".parse().unwrap()).unwrap();
        let [silent, dead] =
            [never_accepting.local_addr(), not_listening.local_addr()].map(Result::unwrap);
        let (live, wrong) = (saying(1).await, saying(0).await);
        for addresses in [[silent, dead, live], [dead, wrong, live], [live, silent, dead]] {
            assert_eq!(first_to_connect(addresses, greeted).await.unwrap(), live);
        }
        for addresses in [[dead, wrong], [wrong, dead]] {
            let error = first_to_connect(addresses, greeted).await.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
    }
}
