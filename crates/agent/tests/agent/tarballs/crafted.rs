//! Makes the members that no installed tar would write.

pub(super) const END: [u8; 1024] = [0; 1024];

/// A ustar member. Each of `patches` overwrites the header from its offset on.
pub(super) fn member(name: &[u8], kind: u8, content: &[u8], patches: &[(usize, &[u8])]) -> Vec<u8> {
    let size = format!("{:011o}", content.len());
    let fields: [(usize, &[u8]); 8] = [
        (0, name),
        (100, b"0000755"),
        (108, b"0000000"),
        (116, b"0000000"),
        (124, size.as_bytes()),
        (136, b"00000001750"),
        (156, &[kind]),
        (257, b"ustar\x0000"),
    ];
    let mut bytes = vec![0; 512];
    for (offset, field) in fields.iter().chain(patches) {
        bytes[*offset..][..field.len()].copy_from_slice(field);
    }
    set_checksum(&mut bytes, i32::from);
    bytes.extend(content);
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    bytes
}

pub(super) fn set_checksum(member: &mut [u8], value: fn(u8) -> i32) {
    member[148..156].fill(b' ');
    let sum: i32 = member[..512].iter().copied().map(value).sum();
    member[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
}

pub(super) fn file(name: &str, content: &str) -> Vec<u8> {
    member(name.as_bytes(), b'0', content.as_bytes(), &[])
}

pub(super) fn directory(name: &str) -> Vec<u8> {
    member(name.as_bytes(), b'5', b"", &[])
}

/// A pax header of the type `kind`. Each record is `KEY=VALUE`.
pub(super) fn pax(kind: u8, records: &[&str]) -> Vec<u8> {
    let with_length = |record: &&str| {
        let lines = (0..).map(|len| (len, format!("{len} {record}\n")));
        lines.skip(record.len()).find(|(len, line)| *len == line.len()).unwrap().1
    };
    member(b"pax", kind, records.iter().map(with_length).collect::<String>().as_bytes(), &[])
}

pub(super) fn archive(members: &[Vec<u8>]) -> Vec<u8> {
    [&members.concat(), &END[..]].concat()
}
