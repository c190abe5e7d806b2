//! Buckets that earlier builds wrote.

use sealstore_authority::Digest;

use super::Gateway;
use crate::formats::{kept_stores, machine_with, recover};

#[test]
fn the_objects_in_a_store_of_each_format_are_read_and_brought_back() {
    let kept = Vec::from_iter(kept_stores().into_iter().filter(|it| it.join("objects").exists()));
    assert!(kept.len() >= 2);
    for machine in kept.iter().map(|kept| machine_with(kept)) {
        recover(&machine, "s");
        machine.ok("objects undo pail --store s --tenant web");
        let gateway = Gateway::start(&machine, "--store s --tenant web");
        for line in String::from_utf8(machine.read("objects")).unwrap().lines() {
            let (digest, path) = line.split_once(' ').unwrap();
            assert_eq!(Digest::of(&[&gateway.s3.get(path).ok().body]).to_string(), digest);
        }
        gateway.stop();
    }
}
