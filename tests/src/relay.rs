//! A loopback relay that lets a test step in between an HTTP client and its server.

use std::{
    io::{self, BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    sync::Arc,
    thread,
};

/// What becomes of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// It is passed on and answered.
    Pass,
    /// The server carries it out, and the client's connection is cut instead of an answer.
    LoseAnswer,
    /// The server never sees it, and the client is told to slow down.
    Refuse,
}

/// Passes each request to `server` as `fate` says, which is given the request's head.
pub fn relay(
    server: SocketAddr,
    fate: impl Fn(&str) -> Fate + Send + Sync + 'static,
) -> SocketAddr {
    let (listener, fate) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(fate));
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let fate = fate.clone();
            thread::spawn(move || pass_one(client, server, &*fate));
        }
    });
    address
}

fn pass_one(client: TcpStream, server: SocketAddr, fate: &dyn Fn(&str) -> Fate) -> io::Result<()> {
    let (mut reader, mut head) = (BufReader::new(&client), String::new());
    while reader.read_line(&mut head)? > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body)?;
    let (fate, mut answer) = (fate(&head), Vec::new());
    if fate == Fate::Refuse {
        answer.extend(b"HTTP/1.1 503 Slow Down\r\nconnection: close\r\ncontent-length: 0\r\n\r\n");
    } else {
        let mut server = TcpStream::connect(server)?;
        let head = head.replacen("\r\n", "\r\nconnection: close\r\n", 1);
        server.write_all(&[head.as_bytes(), &body].concat())?;
        server.read_to_end(&mut answer)?;
    }
    if fate == Fate::LoseAnswer { Ok(()) } else { (&client).write_all(&answer) }
}
