//! Finds the files that running programs write through memory.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

/// The inode numbers of the files that are mapped shared and writable, in the processes that this
/// one may look at. The devices are left out, since btrfs and overlayfs show other ones here.
pub(crate) fn writably_mapped_inodes() -> HashSet<u64> {
    let processes = fs::read_dir("/proc").into_iter().flatten().flatten();
    let processes = processes.filter(|it| it.file_name().as_encoded_bytes()[0].is_ascii_digit());
    let maps = processes.filter_map(|process| File::open(process.path().join("maps")).ok());
    let lines = maps.flat_map(|maps| BufReader::new(maps).split(b'\n').map_while(Result::ok));
    lines.filter_map(|line| writable_inode(&line)).collect()
}

/// A line has the fields address, permissions, offset, device, inode and path.
fn writable_inode(line: &[u8]) -> Option<u64> {
    let mut fields = line.split(|&byte| byte == b' ');
    if !matches!(fields.nth(1)?, [_, b'w', _, b's']) || line.ends_with(b" (deleted)") {
        return None;
    }
    str::from_utf8(fields.nth(2)?).ok()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_shared_writable_mappings_of_named_files_count() {
        let inode = |permissions: &str, path: &str| {
            let line = format!("7f00-7f10 {permissions} 00000000 fe:00 4711      {path}");
            writable_inode(line.as_bytes())
        };
        assert_eq!(inode("rw-s", "/var/lib/a db"), Some(4711));
        assert_eq!([inode("rw-p", "/a"), inode("r--s", "/a")], [None; 2]);
        assert_eq!(inode("rw-s", "/dev/zero (deleted)"), None);
    }
}
