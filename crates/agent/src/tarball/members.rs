//! Reads the members of tar archives, which may be any bytes.

use std::io::{BufRead, Read};
use std::ops::Range;
use std::sync::Arc;

use super::attributes::{AttributeReader, SOLARIS_ACL_KEY};
use super::blocks::{Blocks, Tick};
use super::fields::{Fields, malformed};
use super::header::{self, Header, until_nul};
use super::pax::Records;
use super::remarks::{Remarks, WHOLE};
use super::{bad_tar, read_failed, sparse};
use crate::disk::accounts::Accounts;
use crate::manifest::MAX_OWNER_NAME_BYTES;
use crate::{Entry, Error, Kind, Problem, ProblemKind, Result, escape};

const MAX_EXTENSION_BYTES: u64 = 8 << 20;
/// Global records are copied to every member, so long ones would take memory by the square.
const MAX_GLOBAL_BYTES: usize = 4 << 10;
const MAX_TARGET_BYTES: usize = 64 << 10;

pub(crate) struct Member {
    pub name: Vec<u8>,
    /// Its metadata, without the path. The importer sets that once it has checked `name`.
    pub entry: Entry,
    pub hard_link_to: Option<Vec<u8>>,
    /// What the archive has for this member, and `entry` lacks.
    pub problems: Vec<Problem>,
}

pub(crate) struct Members<R: Read> {
    blocks: Blocks<R>,
    /// The records of the archive's last global header.
    global: Records,
    accounts: Accounts,
    /// Remarks on the input as a whole, and on the member that is being read.
    on_input: Remarks,
    on_member: Remarks,
}

/// What the headers before a member's own say about it.
#[derive(Default)]
struct Extensions {
    long_name: Option<Vec<u8>>,
    long_target: Option<Vec<u8>>,
    records: Records,
    bytes: u64,
    needs_member: bool,
}

impl<R: Read> Members<R> {
    pub(crate) fn new(reader: R) -> Self {
        Self {
            blocks: Blocks::new(reader),
            global: Records::default(),
            accounts: Accounts::default(),
            on_input: Remarks::default(),
            on_member: Remarks::default(),
        }
    }

    /// The content of the last member, without its holes.
    pub(crate) fn content(&mut self) -> &mut impl Read {
        &mut self.blocks.content
    }

    /// Takes the problems so far that belong to no member.
    pub(crate) fn take_problems(&mut self) -> Vec<Problem> {
        std::mem::take(&mut self.on_input.problems)
    }

    pub(crate) fn next(&mut self, tick: Tick<'_>) -> Result<Option<Member>> {
        let mut extensions = Extensions::default();
        loop {
            tick()?;
            let Some(header) = self.blocks.next_header(tick)? else {
                if extensions.needs_member {
                    return Err(self.blocks.damaged(self.blocks.position(), tick)?);
                }
                (self.global, extensions) = Default::default();
                match self.blocks.next_archive(&mut self.on_input, tick)? {
                    true => continue,
                    false => return Ok(None),
                }
            };
            match header.type_flag() {
                b'x' | b'X' | b'g' | b'L' | b'K' | b'A' => self.extend(&header, &mut extensions)?,
                b'V' => {
                    self.blocks.begin(header.number(header::SIZE).unwrap_or_default());
                    self.label(&extensions.long_name.take().unwrap_or_else(|| header.name()));
                    extensions = Extensions::default();
                }
                b'M' => return Err(multi_volume()),
                _ => return self.member(&header, extensions).map(Some),
            }
        }
    }

    fn extend(&mut self, header: &Header, extensions: &mut Extensions) -> Result<()> {
        let size = header.number(header::SIZE).ok_or_else(|| malformed(&header.name(), "size"))?;
        extensions.bytes = extensions.bytes.saturating_add(size);
        if extensions.bytes > MAX_EXTENSION_BYTES {
            return Err(bad_tar("a member's extended headers exceed 8 MiB"));
        }
        self.blocks.begin(size);
        let mut body = vec![0; size as usize];
        self.blocks.content.read_exact(&mut body).map_err(read_failed)?;
        let bad_records = || malformed(&header.name(), "pax header");
        match header.type_flag() {
            b'L' => extensions.long_name = Some(until_nul(&body).to_vec()),
            b'K' => extensions.long_target = Some(until_nul(&body).to_vec()),
            b'A' => extensions.records.add(SOLARIS_ACL_KEY, body),
            b'g' => {
                let mut records = Records::default();
                records.parse(&body).ok_or_else(bad_records)?;
                return self.set_global(&records);
            }
            _ => extensions.records.parse(&body).ok_or_else(bad_records)?,
        }
        extensions.needs_member = true;
        Ok(())
    }

    /// As in GNU tar, a global header replaces all of the one before it.
    fn set_global(&mut self, records: &Records) -> Result<()> {
        self.global = Records::default();
        for (key, value) in records.iter() {
            match key {
                b"comment" => {}
                b"GNU.volume.label" => self.label(value),
                _ if key.starts_with(b"GNU.volume.") => return Err(multi_volume()),
                _ => self.global.add(key, value),
            }
        }
        match self.global.encode().len() {
            0..=MAX_GLOBAL_BYTES => Ok(()),
            _ => Err(bad_tar("a global header exceeds 4 KiB")),
        }
    }

    fn label(&mut self, label: &[u8]) {
        let reason = format!("the archive's label '{}' is not kept", escape(label));
        self.on_input.notice_once(WHOLE, reason);
    }

    fn member(&mut self, header: &Header, extensions: Extensions) -> Result<Member> {
        let mut records = self.global.clone();
        records.append(extensions.records);
        let name = records.get("GNU.sparse.name").or(records.get("path")).map(Vec::from);
        let name = name.or(extensions.long_name).unwrap_or_else(|| header.name());
        let target = records.get("linkpath").map(Vec::from).or(extensions.long_target);
        let target = target.unwrap_or_else(|| header.target().to_vec());
        let fields = Fields { header, records: &records, name: &name };
        let kind = self.kind(&fields, &target)?;
        let mut entry = fields.entry(kind)?;
        (entry.user, entry.group) = (
            self.owner_name(&fields, "uname", header::USER),
            self.owner_name(&fields, "gname", header::GROUP),
        );
        let hard_link_to = (header.type_flag() == b'1').then_some(target);
        let size = fields.number::<i64>("size", header::SIZE)?;
        let size = u64::try_from(size).map_err(|_| malformed(&name, "size"))?;
        if entry.kind == Kind::File && hard_link_to.is_none() {
            self.blocks.begin(size);
            sparse::lay_out(&mut self.blocks, header, &records, &mut entry)?;
        } else if header.type_flag() == b'D' {
            self.blocks.begin(size);
            let is_partial = is_partial_dump(&mut self.blocks.content)?;
            self.note_dump(&name, is_partial);
        } else if size > 0 && self.blocks.is_at_data()? {
            // Many writers give links and directories a size, and yet no data follows.
            self.blocks.begin(size);
            let reason = format!("it is no regular file, so its {size} bytes of data are not kept");
            self.on_member.add(&name, ProblemKind::Metadata, reason);
        }
        if let Some(mut list) = records.get("GNU.dumpdir") {
            self.note_dump(&name, is_partial_dump(&mut list)?);
        }
        // A hard link has the attributes of the member that it links to.
        if hard_link_to.is_none() {
            let (accounts, remarks) = (&mut self.accounts, &mut self.on_member);
            AttributeReader { name: &name, records: &records, accounts, remarks }
                .apply_to(&mut entry);
        }
        // A notice that is given only once must not go missing with a member that is excluded.
        let notices = self.on_member.problems.extract_if(.., |it| it.kind == ProblemKind::Notice);
        self.on_input.problems.extend(notices);
        let problems = std::mem::take(&mut self.on_member.problems);
        Ok(Member { name, entry, hard_link_to, problems })
    }

    fn kind(&mut self, fields: &Fields<'_>, target: &[u8]) -> Result<Kind> {
        Ok(match fields.header.type_flag() {
            b'1' | b'S' => Kind::File,
            b'2' if target.len() > MAX_TARGET_BYTES => {
                return Err(malformed(fields.name, "target"));
            }
            b'2' => Kind::Symlink(target.to_vec()),
            b'3' => Kind::CharDevice(fields.device()?),
            b'4' => Kind::BlockDevice(fields.device()?),
            b'5' | b'D' => Kind::Directory,
            b'6' => Kind::Fifo,
            // The v7 format has no type for a directory.
            0 | b'0' | b'7' if fields.name.ends_with(b"/") => Kind::Directory,
            0 | b'0' | b'7' => Kind::File,
            other => {
                let reason =
                    format!("its type '{}' is unknown, so it is saved as a file", escape(&[other]));
                self.on_member.add(fields.name, ProblemKind::Notice, reason);
                Kind::File
            }
        })
    }

    fn owner_name(&mut self, of: &Fields<'_>, key: &str, field: Range<usize>) -> Option<Arc<str>> {
        let name = of.records.last(key).unwrap_or(of.header.text(field));
        let text = str::from_utf8(name).ok().filter(|text| text.len() <= MAX_OWNER_NAME_BYTES);
        if text.is_none() {
            let reason = format!("the {key} '{:.64}' is not kept, only its number", escape(name));
            self.on_member.notice_once(of.name, reason);
        }
        text.filter(|text| !text.is_empty()).map(Arc::from)
    }

    fn note_dump(&mut self, name: &[u8], is_partial: bool) {
        if is_partial {
            let reason = "the archive is an incremental dump: it lacks the files that had not \
                          changed, and nothing is deleted or renamed as it says";
            self.on_member.notice_once(name, reason.to_owned());
        }
    }
}

/// Whether the list that an incremental dump keeps for a directory refers to an earlier dump. Each
/// name in it ends with a NUL, and starts with `N` if the file is left out or `R` if it is renamed.
fn is_partial_dump(list: &mut impl BufRead) -> Result<bool> {
    loop {
        match list.fill_buf().map_err(read_failed)?.first() {
            None => return Ok(false),
            Some(b'N' | b'R') => return Ok(true),
            Some(_) => list.skip_until(0).map_err(read_failed)?,
        };
    }
}

fn multi_volume() -> Error {
    bad_tar("it is one volume of several: unpack them with `tar -xM`, and back that up")
}
