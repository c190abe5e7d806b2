//! Requests and options that are wrong.

use std::io::{Read, Write};

use super::{
    Export,
    raw::{Nbd, READ, WRITE, number},
};
use crate::harness::Machine;

const EINVAL: u32 = 22;
const ENOSPC: u32 = 28;
const SIZE: u64 = 64 << 20;

#[test]
fn what_is_wrong_gets_an_error_and_the_connection_goes_on() {
    let machine = Machine::new();
    machine.ok("volume create v --size 64MiB --store s");
    let export = Export::start(&machine, "v --socket sock --store s");
    let mut nbd = Nbd::connect(&machine.path("sock"));
    let (trim, zeroes, status, too_long) = (4, 6, 7, (32 << 20) + 1);
    for (command, flags, offset, length, error) in [
        (READ, 0, SIZE, 1, EINVAL),
        (READ, 0, u64::MAX, 2, EINVAL),
        (READ, 0, 0, u32::MAX, EINVAL),
        (READ, 1 << 2, 0, 1, EINVAL),
        (WRITE, 0, SIZE - 1, 2, ENOSPC),
        (WRITE, 1 << 9, 0, 1, EINVAL),
        (WRITE, 0, 0, too_long, EINVAL),
        (trim, 0, 1, SIZE as u32, EINVAL),
        (zeroes, 0, 1, SIZE as u32, ENOSPC),
        (status, 0, 0, 1, EINVAL),
        (999, 0, 0, 1, EINVAL),
    ] {
        let payload = vec![1; if command == WRITE { length as usize } else { 0 }];
        assert_eq!(
            nbd.ask(command, flags, offset, length, &payload),
            Err(error),
            "{command} {length}"
        );
    }
    assert_eq!([0, SIZE - 1].map(|at| nbd.ask(READ, 0, at, 1, &[])), [Ok(vec![0]), Ok(vec![0])]);
    // After this the server cannot tell where the next request starts.
    nbd.0.write_all(&[0; 28]).unwrap();
    assert_eq!(nbd.0.read(&mut [0]).unwrap(), 0);

    let mut nbd = Nbd::greet(&machine.path("sock"));
    let (start_tls, go, structured, set_context) = (5, 7, 8, 10);
    let [unsupported, invalid, unknown, too_big] = [1, 3, 6, 9].map(|code| 1 << 31 | code);
    for (option, data, answer) in [
        (start_tls, &b""[..], unsupported),
        (999, b"?", unsupported),
        (go, b"\0\0\0\x01w\0\0", unknown),
        (go, b"\xff\xff\xff\xff", invalid),
        (go, b"\0\0\0\0\0\x01", invalid),
        (go, &[0; 70_000], too_big),
        (set_context, &[0; 8], invalid),
        (structured, b"?", invalid),
        (structured, b"", 1),
        (go, b"\0\0\0\x01v\0\0", 1),
    ] {
        assert_eq!(nbd.option(option, data), answer, "{option} {}", data.len());
    }
    nbd.send(READ, 0, SIZE, 1, &[]);
    let reply = nbd.take(26);
    assert!(reply.starts_with(b"\x66\x8e\x33\xef\0\x01\x80\x01") && number(&reply[20..]) == EINVAL);
    export.stop();
}
