//! See [`crate::fuzzing`].
#![allow(clippy::unwrap_used, reason = "a panic is a finding")]

use tar::{EntryType, Header};

use super::export::headers;
use super::members::Members;
use super::{BLOCK_BYTES, padding};
use crate::backup::{import, pack_in_memory};
use crate::fuzzing::sample_entries;
use crate::manifest::read_all;
use crate::{Entry, Patterns};

/// A tar archive, which first gets right checksums and an end marker. What is imported must be a
/// snapshot that can be read and exported.
pub fn tar(bytes: &[u8]) -> bool {
    let mut archive = [bytes, &vec![0; padding(bytes.len() as u64) + 2 * BLOCK_BYTES]].concat();
    for block in archive.as_chunks_mut::<BLOCK_BYTES>().0.iter_mut().filter(|it| it[257] == b'u') {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        *block = *header.as_bytes();
    }
    let excluder = Patterns::default().excluder(&[]).unwrap();
    let Ok((content, manifest)) =
        pack_in_memory(|packer| import(&archive[..], &excluder, true, packer))
    else {
        return false;
    };
    let kept = |it: &Entry| (it.size, it.content.holes.clone(), it.mtime, it.uid, it.gid, it.mode);
    for entry in read_all(&manifest, content.len() as u64).unwrap() {
        let exported = headers(&entry, None);
        let again = Members::new(&exported[..]).next(&mut || Ok(())).unwrap().unwrap().entry;
        assert_eq!((kept(&again), &again.xattrs), (kept(&entry), &entry.xattrs));
    }
    true
}

/// Valid archives: pax, and GNU's long names and sparse files.
pub fn tars() -> Vec<Vec<u8>> {
    let padded = |bytes: &[u8]| [bytes, &vec![0; padding(bytes.len() as u64)]].concat();
    let member = |entry: &Entry| match entry.hard_link_to() {
        None => [headers(entry, None), padded(&vec![b'x'; entry.stored_len() as usize])].concat(),
        to => headers(entry, to),
    };
    let gnu = |kind, body: &[u8]| {
        let mut header = Header::new_gnu();
        header.set_path("name").unwrap();
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_size(body.len() as u64);
        let fields = header.as_gnu_mut().unwrap();
        fields.set_real_size(9000);
        fields.sparse[0].set_offset(4096);
        fields.sparse[0].set_length(body.len() as u64);
        [header.as_bytes(), &padded(body)[..]].concat()
    };
    let members: Vec<_> = sample_entries().iter().map(member).collect();
    let map = b"24 GNU.sparse.size=9000\n22 GNU.sparse.map=9,2\n";
    let acl = b"53 SCHILY.acl.access=u::rw,u:root:r:0,g::-,m::r,o::-\n";
    vec![
        [gnu(EntryType::XHeader, acl), gnu(EntryType::Regular, b"ab")].concat(),
        members[..5].concat(),
        members[5].clone(),
        members[6].clone(),
        [gnu(EntryType::GNULongName, b"d/long\0"), gnu(EntryType::GNUSparse, b"ab")].concat(),
        [gnu(EntryType::XGlobalHeader, b"8 uid=5\n"), gnu(EntryType::Regular, &[1; 1025])].concat(),
        [gnu(EntryType::XHeader, map), gnu(EntryType::Regular, b"ab")].concat(),
    ]
}
