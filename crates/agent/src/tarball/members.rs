//! Reads the members of a ustar, GNU or pax archive, which may be any bytes.

use std::io::{self, BufRead, BufReader, Read, Take};
use std::ops::Range;

use tar::{EntryType, GnuExtSparseHeader, GnuSparseHeader, Header};

use super::pax::{self, Records};
use super::{BLOCK_BYTES, padding};
use crate::manifest::MAX_HOLES;
use crate::{Device, Entry, Error, Kind, Result, Timestamp, TreePath, Xattr};

const MAX_EXTENSION_BYTES: u64 = 8 << 20;
const MAX_TARGET_BYTES: usize = 64 << 10;

pub(crate) const TRUNCATED: Error = Error::BadTar(std::borrow::Cow::Borrowed("it ends too soon"));
const NOT_TAR: Error = Error::BadTar(std::borrow::Cow::Borrowed(
    "it is damaged or no tar; if it is compressed, unpack it first",
));
const BAD_HEADER: Error = Error::BadTar(std::borrow::Cow::Borrowed("a header is malformed"));
const BAD_MAP: Error =
    Error::BadTar(std::borrow::Cow::Borrowed("a sparse file's map is malformed or too long"));

pub(crate) struct Member {
    pub name: Vec<u8>,
    /// Its metadata, without the path. The importer sets that once it has checked `name`.
    pub entry: Entry,
    pub hard_link_to: Option<Vec<u8>>,
    /// It has an ACL as text, whose names mean nothing away from the machine that made it.
    pub has_text_acl: bool,
}

pub(crate) struct Members<R> {
    /// The input, limited to the current member's content.
    pub content: Take<BufReader<R>>,
    padding: usize,
    global: Records,
}

impl<R: Read> Members<R> {
    pub(crate) fn new(reader: R) -> Self {
        let content = BufReader::with_capacity(128 << 10, reader).take(0);
        Self { content, padding: 0, global: Records::default() }
    }

    pub(crate) fn next(&mut self) -> Result<Option<Member>> {
        let mut records = self.global.clone();
        let mut extension_bytes = 0u64;
        while let Some(header) = self.header()? {
            let (kind, size) = (header.entry_type(), header.entry_size().map_err(|_| BAD_HEADER)?);
            if !matches!(kind.as_byte(), b'x' | b'g' | b'L' | b'K' | b'V') {
                return self.member(&header, size, &records).map(Some);
            }
            extension_bytes = extension_bytes.saturating_add(size);
            if extension_bytes > MAX_EXTENSION_BYTES {
                return Err(BAD_HEADER);
            }
            self.begin(size);
            let mut body = vec![0; size as usize];
            self.content.read_exact(&mut body).map_err(read_failed)?;
            let text = body.split(|&byte| byte == 0).next().unwrap_or_default();
            match kind.as_byte() {
                b'L' => records.add("path", text),
                b'K' => records.add("linkpath", text),
                b'x' => records.parse(&body).ok_or(BAD_HEADER)?,
                b'g' => {
                    records.parse(&body).ok_or(BAD_HEADER)?;
                    let defaults =
                        ["uid", "gid", "mtime"].map(|key| Some((key, records.get(key)?)));
                    self.global = Records::default();
                    defaults.into_iter().flatten().for_each(|(k, value)| self.global.add(k, value));
                }
                _ => {}
            }
        }
        // Read to the end, so that a program which writes the archive into a pipe can finish.
        io::copy(self.content.get_mut(), &mut io::sink()).map_err(read_failed)?;
        Ok(None)
    }

    fn begin(&mut self, size: u64) {
        self.content.set_limit(size);
        self.padding = padding(size);
    }

    /// Skips what is left of the last member, and reads the next header. Returns `None` at the end
    /// marker.
    fn header(&mut self) -> Result<Option<Header>> {
        io::copy(&mut self.content, &mut io::sink()).map_err(read_failed)?;
        let mut header = Header::new_old();
        let (reader, block) = (self.content.get_mut(), header.as_mut_bytes());
        reader.read_exact(&mut block[..self.padding]).map_err(read_failed)?;
        reader.read_exact(block).map_err(read_failed)?;
        if block.iter().all(|&byte| byte == 0) {
            return Ok(None);
        }
        let mut expected = header.clone();
        expected.set_cksum();
        if header.cksum().ok() == expected.cksum().ok() { Ok(Some(header)) } else { Err(NOT_TAR) }
    }

    fn member(&mut self, header: &Header, size: u64, records: &Records) -> Result<Member> {
        let number = |key, fixed: io::Result<u64>| match records.get(key) {
            Some(text) => pax::number(text).ok_or(BAD_HEADER),
            // Some writers leave the fields that they have no use for blank.
            None => Ok(fixed.unwrap_or_default()),
        };
        let id = |key, fixed| u32::try_from(number(key, fixed)?).map_err(|_| BAD_HEADER);
        let name = records.get("GNU.sparse.name").or(records.get("path"));
        let name = name.map_or_else(|| header.path_bytes().into_owned(), Vec::from);
        let fixed_target = header.link_name_bytes().unwrap_or_default();
        let target = records.get("linkpath").unwrap_or(&fixed_target).to_vec();
        let device = || match (header.device_major(), header.device_minor()) {
            (Ok(Some(major)), Ok(Some(minor))) => Ok(Device { major, minor }),
            _ => Err(BAD_HEADER),
        };
        let kind = match header.entry_type().as_byte() {
            b'5' | b'D' => Kind::Directory,
            b'2' if target.len() > MAX_TARGET_BYTES => return Err(BAD_HEADER),
            b'2' => Kind::Symlink(target.clone()),
            b'3' => Kind::CharDevice(device()?),
            b'4' => Kind::BlockDevice(device()?),
            b'6' => Kind::Fifo,
            b'M' => {
                return Err(Error::BadTar(std::borrow::Cow::Borrowed(
                    "it is one volume of several",
                )));
            }
            _ if name.ends_with(b"/") => Kind::Directory,
            _ => Kind::File,
        };
        let mut entry =
            Entry::new(TreePath::default(), kind, header.mode().map_err(|_| BAD_HEADER)?);
        (entry.uid, entry.gid) = (id("uid", header.uid())?, id("gid", header.gid())?);
        entry.mtime = match records.get("mtime") {
            Some(text) => pax::parse_time(text).ok_or(BAD_HEADER)?,
            // GNU's negative times are in two's complement.
            None => Timestamp { seconds: header.mtime().unwrap_or_default() as i64, nanos: 0 },
        };
        for (key, value) in &records.0 {
            let name = key.strip_prefix(pax::XATTR_PREFIX).map(pax::decode_name);
            entry.xattrs.extend(name.map(|name| Xattr { name, value: value.clone() }));
        }
        entry.xattrs.sort();
        entry.xattrs.dedup_by(|a, b| a.name == b.name);
        let has_no_content = matches!(header.entry_type().as_byte(), b'2'..=b'6');
        self.begin(if has_no_content { 0 } else { number("size", Ok(size))? });
        let hard_link_to = header.entry_type().is_hard_link().then_some(target);
        if entry.kind == Kind::File && hard_link_to.is_none() {
            self.lay_out(header, records, &mut entry)?;
        }
        let has_text_acl = records.0.iter().any(|(key, value)| {
            key.starts_with(b"SCHILY.acl.") && value.windows(5).any(|word| word == b"mask:")
        });
        Ok(Member { name, entry, hard_link_to, has_text_acl })
    }

    /// Sets a file's size and holes.
    fn lay_out(&mut self, header: &Header, records: &Records, entry: &mut Entry) -> Result<()> {
        let pax_size = records.get("GNU.sparse.realsize").or(records.get("GNU.sparse.size"));
        let (size, map) = if header.entry_type() == EntryType::GNUSparse {
            self.gnu_map(header).map_err(|_| BAD_MAP)?
        } else if let Some(size) = pax_size {
            (pax::number(size).ok_or(BAD_MAP)?, self.pax_map(records).ok_or(BAD_MAP)?)
        } else {
            (self.content.limit(), vec![0, self.content.limit()])
        };
        entry.size = size;
        entry.content.holes = holes(&map, size).ok_or(BAD_MAP)?;
        if entry.stored_len() == self.content.limit() { Ok(()) } else { Err(BAD_MAP) }
    }

    /// The size, and each extent's offset and length.
    fn gnu_map(&mut self, header: &Header) -> io::Result<(u64, Vec<u64>)> {
        let gnu = header.as_gnu().ok_or(io::ErrorKind::InvalidData)?;
        let mut map = Vec::new();
        let mut add = |extents: &[GnuSparseHeader]| {
            for extent in extents.iter().filter(|extent| !extent.is_empty()) {
                map.extend([extent.offset()?, extent.length()?]);
            }
            (map.len() <= 4 * MAX_HOLES).then_some(()).ok_or(io::Error::other("too long"))
        };
        add(&gnu.sparse)?;
        let mut is_extended = gnu.is_extended();
        while is_extended {
            let mut more = GnuExtSparseHeader::new();
            self.content.get_mut().read_exact(more.as_mut_bytes())?;
            add(more.sparse())?;
            is_extended = more.is_extended();
        }
        Ok((gnu.real_size()?, map))
    }

    /// The map in any of GNU's three pax formats.
    fn pax_map(&mut self, records: &Records) -> Option<Vec<u64>> {
        if let Some(list) = records.get("GNU.sparse.map") {
            return list.split(|&byte| byte == b',').map(pax::number).collect();
        }
        if records.get("GNU.sparse.major").is_none() {
            let keys: [&[u8]; 2] = [b"GNU.sparse.offset", b"GNU.sparse.numbytes"];
            let numbers = records.0.iter().filter(|(key, _)| keys.contains(&&key[..]));
            return numbers.map(|(_, value)| pax::number(value)).collect();
        }
        let before = self.content.limit();
        let mut line = || {
            let mut text = Vec::new();
            (&mut self.content).take(32).read_until(b'\n', &mut text).ok()?;
            pax::number(text.strip_suffix(b"\n")?)
        };
        let extents = line().filter(|&extents| extents <= 2 * MAX_HOLES as u64)?;
        let map = (0..2 * extents).map(|_| line()).collect();
        let rest = padding(before - self.content.limit());
        self.content.read_exact(&mut [0; BLOCK_BYTES as usize][..rest]).ok()?;
        map
    }
}

/// The holes that the extents in `map` leave in a file of `size` bytes.
fn holes(map: &[u64], size: u64) -> Option<Vec<Range<u64>>> {
    let (mut holes, mut position) = (Vec::new(), 0);
    let extents = map.as_chunks().0.iter().filter(|[_, len]| *len > 0);
    for &[offset, len] in extents.chain([&[size, 0]]) {
        if offset < position {
            return None;
        }
        holes.extend((offset > position).then_some(position..offset));
        position = offset.checked_add(len)?;
    }
    (holes.len() <= MAX_HOLES && i64::try_from(size).is_ok()).then_some(holes)
}

pub(crate) fn read_failed(cause: io::Error) -> Error {
    if cause.kind() == io::ErrorKind::UnexpectedEof { TRUNCATED } else { Error::Input(cause) }
}
