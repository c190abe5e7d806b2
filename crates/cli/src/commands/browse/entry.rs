//! How an entry of a snapshot is shown.

use sealstore_agent::{Entry, Kind, escape};
use serde_json::{Value, json};

use crate::output::{json, local_time};

pub(crate) fn line(entry: &Entry, is_long: bool) -> String {
    let path = escape(spelled(&entry.path));
    if !is_long {
        return path.to_string();
    }
    let size = match &entry.kind {
        Kind::CharDevice(it) | Kind::BlockDevice(it) => format!("{},{}", it.major, it.minor),
        _ => entry.size.to_string(),
    };
    let link = match (&entry.kind, entry.hard_link_to()) {
        (Kind::Symlink(target), _) => format!(" -> {}", escape(target)),
        (_, Some(first)) => format!(" link to {first}"),
        _ => String::new(),
    };
    let time = entry.mtime.to_system_time().map(local_time).unwrap_or_default();
    let (kind, mode) = (kind(entry).0, permissions(entry.mode));
    format!("{kind}{mode} {:>5} {:>5} {size:>12} {time} {path}{link}", entry.uid, entry.gid)
}

pub(crate) fn entry_json(entry: &Entry) -> Value {
    let mut object = json!({
        "type": kind(entry).1,
        "size": entry.size,
        "mode": entry.mode,
        "uid": entry.uid,
        "gid": entry.gid,
        "user": entry.user.as_deref(),
        "group": entry.group.as_deref(),
        "flags": entry.flag_letters(),
        "mtime": entry.mtime.to_system_time().map(json::time),
    });
    json::set_bytes(&mut object, "path", spelled(&entry.path));
    if let Kind::Symlink(target) = &entry.kind {
        json::set_bytes(&mut object, "target", target);
    }
    if let Some(first) = entry.hard_link_to() {
        json::set_bytes(&mut object, "hard_link_to", first.as_bytes());
    }
    object
}

pub(super) fn spelled(path: &sealstore_agent::TreePath) -> &[u8] {
    if path.is_root() { b"." } else { path.as_bytes() }
}

fn kind(entry: &Entry) -> (char, &'static str) {
    match entry.kind {
        Kind::File => ('-', "file"),
        Kind::Directory => ('d', "directory"),
        Kind::Symlink(_) => ('l', "symlink"),
        Kind::Fifo => ('p', "fifo"),
        Kind::CharDevice(_) => ('c', "char_device"),
        Kind::BlockDevice(_) => ('b', "block_device"),
        _ => ('?', "other"),
    }
}

/// Such as `rwsr-xr-x`.
fn permissions(mode: u32) -> String {
    let class = |(shift, special, letter): (u32, u32, char)| {
        let has = |bit: u32| mode >> shift & bit != 0;
        let execute = match (mode & special != 0, has(1)) {
            (true, true) => letter,
            (true, false) => letter.to_ascii_uppercase(),
            (false, true) => 'x',
            (false, false) => '-',
        };
        [if has(4) { 'r' } else { '-' }, if has(2) { 'w' } else { '-' }, execute]
    };
    [(6, 0o4000, 's'), (3, 0o2000, 's'), (0, 0o1000, 't')].into_iter().flat_map(class).collect()
}
