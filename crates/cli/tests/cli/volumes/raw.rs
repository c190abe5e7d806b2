//! An NBD client that sends whatever it is told to.

use std::{
    io::{Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

pub(super) const READ: u16 = 0;
pub(super) const WRITE: u16 = 1;
pub(super) const FLUSH: u16 = 3;
pub(super) const FUA: u16 = 1;
pub(super) const EIO: u32 = 5;

pub(super) struct Nbd(pub UnixStream);

impl Nbd {
    /// Stops before the first option.
    pub(super) fn greet(socket: &Path) -> Self {
        let mut nbd = Self(UnixStream::connect(socket).unwrap());
        // The timeout only turns a hang into a failure.
        nbd.0.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        assert_eq!(nbd.take(18), b"NBDMAGICIHAVEOPT\0\x03");
        nbd.0.write_all(&[0, 0, 0, 1]).unwrap();
        nbd
    }

    /// Negotiates as the oldest clients do, with simple replies.
    pub(super) fn connect(socket: &Path) -> Self {
        let mut nbd = Self::greet(socket);
        nbd.0.write_all(b"IHAVEOPT\0\0\0\x01\0\0\0\0").unwrap();
        assert_eq!(nbd.take(134)[10..], [0; 124]);
        nbd
    }

    pub(super) fn take(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Returns the type of the option's last reply.
    pub(super) fn option(&mut self, option: u32, data: &[u8]) -> u32 {
        let head = [option, data.len() as u32].map(u32::to_be_bytes);
        self.0.write_all(&[b"IHAVEOPT", head.as_flattened(), data].concat()).unwrap();
        loop {
            let reply = self.take(20);
            self.take(number(&reply[16..]) as usize);
            assert_eq!(number(&reply[8..]), option);
            if !(2..=4).contains(&number(&reply[12..])) {
                return number(&reply[12..]);
            }
        }
    }

    pub(super) fn send(
        &mut self,
        command: u16,
        flags: u16,
        offset: u64,
        length: u32,
        payload: &[u8],
    ) {
        let kind = [flags, command].map(u16::to_be_bytes);
        let (offset, length) = (offset.to_be_bytes(), length.to_be_bytes());
        let parts =
            [b"\x25\x60\x95\x13", kind.as_flattened(), b"a cookie", &offset, &length, payload];
        self.0.write_all(&parts.concat()).unwrap();
    }

    /// Returns what was read, or the error's number.
    pub(super) fn ask(
        &mut self,
        command: u16,
        flags: u16,
        offset: u64,
        length: u32,
        payload: &[u8],
    ) -> Result<Vec<u8>, u32> {
        self.send(command, flags, offset, length, payload);
        let reply = self.take(16);
        assert!(reply.starts_with(b"\x67\x44\x66\x98") && reply.ends_with(b"a cookie"));
        match number(&reply[4..]) {
            0 => Ok(self.take(if command == READ { length as usize } else { 0 })),
            error => Err(error),
        }
    }

    pub(super) fn write(&mut self, flags: u16, offset: u64, bytes: &[u8]) -> Result<(), u32> {
        self.ask(WRITE, flags, offset, bytes.len() as u32, bytes).map(drop)
    }
}

pub(super) fn number(bytes: &[u8]) -> u32 {
    u32::from_be_bytes(*bytes.first_chunk().unwrap())
}
