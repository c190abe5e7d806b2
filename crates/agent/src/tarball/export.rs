//! Writes a snapshot as a POSIX (pax) tar archive.

use std::io::Write;

use tar::{EntryType, Header};

use super::acl::{self, Acl};
use super::pax::{self, Records};
use super::{BLOCK_BYTES, UNLISTED_DIRECTORY_MODE, fflags, padding};
use crate::disk::xattrs::{ACCESS_ACL, DEFAULT_ACL};
use crate::event::Reporter;
use crate::extract::{Item, ItemReceiver, ORPHAN, PLACEHOLDER};
use crate::reader::fetcher::Fetched;
use crate::{Entry, Error, Kind, ProblemKind, Report, Result, TreePath};

/// The largest numbers that the header's short and long octal fields hold.
const SHORT_FIELD: u64 = 0o7_777_777;
const LONG_FIELD: u64 = 0o77_777_777_777;

pub(crate) fn export(
    mut out: impl Write,
    mut items: ItemReceiver,
    mut reporter: Reporter,
) -> Result<Report> {
    let mut write = |bytes: &[u8]| out.write_all(bytes).map_err(Error::Output);
    loop {
        match items.next()? {
            Item::Entry(entry) if is_invented(&entry) => reporter.entry(&entry),
            Item::Entry(entry) => {
                write(&headers(&entry, None))?;
                let mut stored = entry.stored();
                for piece in items.content(&entry) {
                    let Fetched::Content(bytes) = piece? else {
                        let rest = entry.ranges_stored_in(std::slice::from_ref(&stored));
                        let offset = rest.first().map_or(0, |range| range.start);
                        return Err(Error::ContentLost { path: entry.path.clone(), offset });
                    };
                    stored.start += bytes.len() as u64;
                    reporter.report.totals.bytes += bytes.len() as u64;
                    reporter.progress();
                    write(&bytes)?;
                }
                write(&vec![0; padding(entry.stored_len())])?;
                reporter.entry(&entry);
            }
            Item::Link(entry, to) => {
                write(&headers(&entry, Some(&to)))?;
                reporter.entry(&entry);
            }
            Item::Orphan(path) => reporter.problem(&path, ProblemKind::Skipped, ORPHAN),
            Item::Gap(gap) => return Err(Error::ListingLost(gap)),
            // This directory lies above all that is selected, and tar makes it by itself when
            // unpacking.
            Item::Placeholder(path) => reporter.problem(&path, ProblemKind::Metadata, PLACEHOLDER),
            Item::Piece(_) => return Err(Error::WorkerLost),
            Item::End => break,
        }
    }
    write(&[0; 2 * BLOCK_BYTES])?;
    out.flush().map_err(Error::Output)?;
    Ok(reporter.finish())
}

/// Whether this is a directory that an import made up, because its archive did not list it. Such a
/// one is left out again, or tar would give its mode and owner to a directory that exists.
fn is_invented(entry: &Entry) -> bool {
    let has_names = entry.user.is_some() || entry.group.is_some();
    let has_metadata = has_names || entry.flags != 0 || !entry.xattrs.is_empty();
    entry.invented || entry.implied && entry.mode == UNLISTED_DIRECTORY_MODE && !has_metadata
}

/// All that precedes the entry's content.
pub(super) fn headers(entry: &Entry, link: Option<&TreePath>) -> Vec<u8> {
    let (mut header, mut records) = (Header::new_ustar(), Records::default());
    let (entry_type, target, device) = match (link, &entry.kind) {
        (Some(to), _) => (EntryType::Link, to.as_bytes(), None),
        (None, Kind::File) => (EntryType::Regular, &[][..], None),
        (None, Kind::Directory) => (EntryType::Directory, &[][..], None),
        (None, Kind::Symlink(target)) => (EntryType::Symlink, &target[..], None),
        (None, Kind::Fifo) => (EntryType::Fifo, &[][..], None),
        (None, Kind::CharDevice(device)) => (EntryType::Char, &[][..], Some(device)),
        (None, Kind::BlockDevice(device)) => (EntryType::Block, &[][..], Some(device)),
    };
    let mut name = if entry.path.is_root() { b"." } else { entry.path.as_bytes() }.to_vec();
    name.extend(entry.is_directory().then_some(b'/'));
    let mut sparse_map = Vec::new();
    if link.is_none() && !entry.content.holes.is_empty() {
        sparse_map = describe_holes(entry, &mut records);
        // A tar that knows no sparse files must not write the map under the real name.
        name =
            [b"GNUSparseFile.0/", &entry.path.name()[..entry.path.name().len().min(80)]].concat();
    }
    let size = if link.is_some() { 0 } else { sparse_map.len() as u64 + entry.stored_len() };
    put_text(&mut header.as_old_mut().name, "path", &name, &mut records);
    put_text(&mut header.as_old_mut().linkname, "linkpath", target, &mut records);
    let mut fit = |key: &str, value: u64, most: u64| {
        if value > most {
            records.add(key, value.to_string());
        }
        value.min(most)
    };
    header.set_size(fit("size", size, LONG_FIELD));
    header.set_uid(fit("uid", entry.uid.into(), SHORT_FIELD));
    header.set_gid(fit("gid", entry.gid.into(), SHORT_FIELD));
    let seconds = entry.mtime.seconds.clamp(0, LONG_FIELD as i64);
    header.set_mtime(seconds as u64);
    if (seconds, 0) != (entry.mtime.seconds, entry.mtime.nanos) {
        records.add("mtime", pax::format_time(entry.mtime));
    }
    if let (Some(device), Some(fields)) = (device, header.as_ustar_mut()) {
        fields.set_device_major(device.major);
        fields.set_device_minor(device.minor);
    }
    if let Some(fields) = header.as_ustar_mut() {
        put_owner(&mut fields.uname, "uname", entry.user.as_deref(), &mut records);
        put_owner(&mut fields.gname, "gname", entry.group.as_deref(), &mut records);
    }
    header.set_mode(describe_attributes(entry, &mut records));
    header.set_entry_type(entry_type);
    header.set_cksum();
    [&extended_header(&records)[..], header.as_bytes(), &sparse_map].concat()
}

fn put_text(field: &mut [u8; 100], key: &str, text: &[u8], records: &mut Records) {
    let len = text.len().min(field.len());
    field[..len].copy_from_slice(&text[..len]);
    if len < text.len() {
        records.add(key, text);
    }
}

/// A name that is too long stays out of the field, since the start of it may be someone else's.
fn put_owner(field: &mut [u8; 32], key: &str, name: Option<&str>, records: &mut Records) {
    match name {
        Some(name) if name.len() < field.len() => {
            field[..name.len()].copy_from_slice(name.as_bytes());
        }
        Some(name) => records.add(key, name),
        None => {}
    }
}

/// Describes the extended attributes, ACLs and flags. Returns the mode for the header.
///
/// With an ACL, a mode's group bits are the most that any entry may grant. A tar that ignores the
/// ACL would give them all to the owning group, so the header gets a mode that is safe alone. A tar
/// that sets the ACL gets the true mode back by that.
fn describe_attributes(entry: &Entry, records: &mut Records) -> u32 {
    let mut mode = entry.mode;
    let is_plain_file = entry.kind == Kind::File && mode & 0o6000 == 0;
    for xattr in &entry.xattrs {
        records.add(pax::encode_name(&xattr.name), &xattr.value[..]);
        let acl = Acl::decode(&xattr.value).filter(|_| !matches!(entry.kind, Kind::Symlink(_)));
        match (&xattr.name[..], acl) {
            (ACCESS_ACL, Some(acl)) => {
                records.add(acl::ACCESS_KEY, acl.text());
                mode &= !0o777 | acl.mode_without_acl(is_plain_file);
            }
            (DEFAULT_ACL, Some(acl)) => records.add(acl::DEFAULT_KEY, acl.text()),
            _ => {}
        }
    }
    if entry.flags != 0 {
        records.add(fflags::KEY, fflags::format(entry.flags));
    }
    mode
}

/// Describes the holes in GNU's sparse format 1.0. Returns the map that precedes the content.
fn describe_holes(entry: &Entry, records: &mut Records) -> Vec<u8> {
    records.add("GNU.sparse.major", "1");
    records.add("GNU.sparse.minor", "0");
    records.add("GNU.sparse.name", entry.path.as_bytes());
    records.add("GNU.sparse.realsize", entry.size.to_string());
    let extents: Vec<_> = entry.extents().chain(std::iter::once(entry.size..entry.size)).collect();
    let mut map = format!("{}\n", extents.len()).into_bytes();
    for extent in extents {
        map.extend(format!("{}\n{}\n", extent.start, extent.end - extent.start).bytes());
    }
    map.resize(map.len() + padding(map.len() as u64), 0);
    map
}

fn extended_header(records: &Records) -> Vec<u8> {
    let body = records.encode();
    if body.is_empty() {
        return body;
    }
    let mut header = Header::new_ustar();
    header.as_old_mut().name[..9].copy_from_slice(b"PaxHeader");
    header.set_entry_type(EntryType::XHeader);
    header.set_mode(0o600);
    header.set_uid(0);
    header.set_gid(0);
    header.set_size(body.len() as u64);
    header.set_cksum();
    [&header.as_bytes()[..], &body, &vec![0; padding(body.len() as u64)]].concat()
}
