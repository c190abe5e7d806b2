//! Compressed and joined archives, and input that is neither.

use std::fs;
use std::io::{self, Cursor, Read, Write};
use std::process::Command;

use sealstore_agent::ProblemKind::{Metadata, Notice, Skipped};
use sealstore_agent::{Error, Source};

use super::crafted::*;
use super::{assert_problems, assert_refused, files, import};
use crate::support::*;

type Packer = fn(&[u8]) -> Vec<u8>;
const PACKERS: [Packer; 3] = [gzip, zstd, xz];

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// A frame with the largest window, after a skippable one, as `pzstd` and `zstd --long=31` write.
fn zstd(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = zstd::Encoder::new(b"\x50\x2a\x4d\x18\x02\0\0\0ab".to_vec(), 1).unwrap();
    encoder.include_checksum(true).unwrap();
    encoder.window_log(31).unwrap();
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn xz(bytes: &[u8]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    Command::new("xz").arg("-0c").arg(file.path()).output().unwrap().stdout
}

/// A pipe that gives one byte at a time.
struct Trickle(Cursor<Vec<u8>>);

impl Read for Trickle {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(1).read(out)
    }
}

#[tokio::test]
async fn compressed_archives_are_told_by_content() {
    let bench = Bench::new().await;
    let content = random(1, 200_000);
    let plain = archive(&[member(b"a", b'0', &content, &[]), file("b", "b")]);
    for pack in PACKERS {
        let in_frames = [pack(&plain[..700]), pack(b""), pack(&plain[700..]), vec![0; 13]].concat();
        for input in [pack(&plain), in_frames] {
            let source = Source::tar(Trickle(Cursor::new(input)));
            let saved = bench.backup().run(&bench.client, source).await.unwrap();
            assert_problems(&saved, &[]);
            assert_eq!(files(&bench, &saved).await, ["a", "b"]);
            assert!(bench.cat(&saved, Some("a".as_ref())).await == content);
        }
    }
    for name in [&b"\x1f\x8b\x08"[..], b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"PK\x03\x04"] {
        let saved = import(&bench, archive(&[member(name, b'0', b"text", &[])])).await.unwrap();
        assert_eq!(bench.cat(&saved, None).await, b"text");
    }
}

#[tokio::test]
async fn a_cut_or_altered_compressed_archive_makes_no_snapshot() {
    let bench = Bench::new().await;
    // The zeros put each checksum far behind the end marker.
    let plain = [archive(&[member(b"a", b'0', &random(1, 3000), &[])]), vec![0; 300_000]].concat();
    for pack in PACKERS {
        let whole = pack(&plain);
        for len in [20, 2000].into_iter().chain(whole.len() - 14..whole.len()) {
            assert_refused(import(&bench, whole[..len].to_vec()).await, "ends too soon");
        }
        for at in [2000, whole.len() - 1] {
            let mut altered = whole.clone();
            altered[at] ^= 1;
            assert_refused(import(&bench, altered).await, "is damaged");
        }
        let broken = Cursor::new(whole[..2000].to_vec()).chain(fs::File::open("/").unwrap());
        let failed = bench.backup().run(&bench.client, Source::tar(broken)).await;
        assert!(matches!(failed, Err(Error::Input(_))), "{failed:?}");
    }
    assert!(bench.client.snapshots().await.unwrap().is_empty());
}

#[tokio::test]
async fn what_cannot_be_unpacked_is_refused_by_name() {
    let bench = Bench::new().await;
    let plain = archive(&[file("a", "a")]);
    // The block's header asks for a dictionary of 3 GiB and of 4 GiB.
    let greedy_xz = |size| {
        let mut bytes = xz(&plain);
        let end = 12 + 4 * usize::from(bytes[12]);
        let filter = bytes[12..end].windows(2).rposition(|it| it == [0x21, 1]).unwrap();
        bytes[12 + filter + 2] = size;
        let mut checksum = flate2::Crc::new();
        checksum.update(&bytes[12..end]);
        bytes[end..end + 4].copy_from_slice(&checksum.sum().to_le_bytes());
        bytes
    };
    for (input, text) in [
        (b"BZh91AY&SY".to_vec(), "bzip2 -dc"),
        (b"\x04\x22\x4d\x18\x64".to_vec(), "lz4 -dc"),
        (b"PK\x03\x04\x14".to_vec(), "zip format"),
        (gzip(&gzip(&plain)), "compressed twice"),
        (gzip(b"select 1;"), "no tar archive"),
        (gzip(b""), "empty"),
        (b"\x28\xb5\x2f\xfd\0\xb0\x01\0\0".to_vec(), "limit is 2 GiB"),
        (greedy_xz(39), "limit is 2 GiB"),
        (greedy_xz(40), "limit is 2 GiB"),
        ([member(b"rest", b'M', b"data", &[]), plain.clone()].concat(), "one volume"),
        ([pax(b'g', &["GNU.volume.offset=512"]), plain.clone()].concat(), "one volume"),
        ([file("a", "a"), pax(b'x', &["path=gone"])].concat(), "ends too soon"),
        ([pax(b'x', &["path=gone"]), END.into(), plain.clone()].concat(), "no header at byte 1024"),
        ([file("a", "a"), random(1, 512), plain.clone()].concat(), "no header at byte 1024"),
        (archive(&[member(b"a", b'0', b"a", &[(108, b"nobody")])]), "uid of 'a'"),
    ] {
        assert_refused(import(&bench, input).await, text);
    }
}

#[tokio::test]
async fn joined_archives_are_all_read() {
    let bench = Bench::new().await;
    let [a, b, c] = ["a", "b", "c"].map(|name| archive(&[directory("."), file(name, name)]));
    for parts in [
        [a.clone(), b.clone(), c.clone()],
        [[&a[..], &[0; 8192]].concat(), [&b[..], &[0; 77]].concat(), c.clone()],
        [gzip(&a), gzip(&b), gzip(&c)],
        [gzip(&a), xz(&b), zstd(&c)],
        [a.clone(), zstd(&b), c.clone()],
        [END.into(), gzip(&[&a[..], &b].concat()), [&[0; 5], &xz(&c)[..]].concat()],
    ] {
        let saved = import(&bench, parts.concat()).await.unwrap();
        assert_problems(&saved, &[]);
        assert_eq!(files(&bench, &saved).await, ["a", "b", "c"]);
    }
}

#[tokio::test]
async fn no_input_is_dropped_in_silence() {
    let bench = Bench::new().await;
    let (a, b, zeros) = (file("a", "a"), file("b", "b"), vec![0; 512]);
    let whole = archive(&[a.clone(), b.clone()]);
    let link = |content| member(b"b", b'2', content, &[(157, b"a")]);
    let with_a = |members: &[Vec<u8>]| [a.clone(), archive(members)].concat();
    let cases = [
        ([&whole[..], b"junk"].concat(), Skipped, "4 more bytes after byte 3072"),
        ([&gzip(&whole)[..], b"junk"].concat(), Skipped, "4 more bytes"),
        ([&whole[..], b"BZh9"].concat(), Skipped, "bzip2 -dc"),
        ([&a[..], &b].concat(), Skipped, "no end marker"),
        (gzip(&[&a[..], &b].concat()), Skipped, "no end marker"),
        ([&a[..], &b, &zeros].concat(), Notice, "end marker is short"),
        (with_a(&[zeros.clone(), b.clone()]), Skipped, "lone block of zeros at byte 1024"),
        ([&zeros[..], &whole].concat(), Skipped, "lone block of zeros at byte 0"),
        (with_a(&[member(b"b", b'Q', b"b", &[])]), Notice, "b: its type 'Q'"),
        (with_a(&[link(b"hidden")]), Metadata, "b: it is no regular file, so its 6 bytes"),
        (with_a(&[b.clone(), member(b"d/", b'0', b"hidden", &[])]), Metadata, "6 bytes"),
        (with_a(&[b.clone(), link(b"")]), Notice, "b: a later member of another type"),
        (with_a(&[b.clone(), file("b", "new"), a.clone()]), Notice, "b: the archive has it more"),
        (with_a(&[b.clone(), member(b"c", b'2', b"", &[])]), Skipped, "c: no link can have"),
        (with_a(&[pax(b'x', &["VENDOR.x=1"]), b.clone()]), Notice, "'VENDOR.x'"),
        (with_a(&[member(b"May", b'V', b"", &[]), b.clone()]), Notice, "label 'May'"),
    ];
    for (input, kind, text) in cases {
        let saved = import(&bench, input).await.unwrap();
        assert_problems(&saved, &[(kind, text)]);
        assert_eq!(files(&bench, &saved).await, ["a", "b"], "{text}");
    }
    let saved = import(&bench, archive(&[file("d/f", "f"), file("d", "d")])).await.unwrap();
    assert_problems(&saved, &[(Skipped, "d: an earlier member makes it a directory")]);
    assert_eq!(files(&bench, &saved).await, ["d/f"]);
}
