//! The greeting, and the options that come before transmission.

use std::io;

use bytes::Buf;
use sealstore_client::Volume;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::{CONTEXT_ID, MAX_PAYLOAD_BYTES, Negotiated, malformed, skip};

const OPTION_MAGIC: [u8; 8] = *b"IHAVEOPT";
const REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;
const MAX_OPTION_BYTES: u32 = 64 << 10;
const CONTEXT: &[u8] = b"base:allocation";

mod option {
    pub(super) const EXPORT_NAME: u32 = 1;
    pub(super) const ABORT: u32 = 2;
    pub(super) const LIST: u32 = 3;
    pub(super) const INFO: u32 = 6;
    pub(super) const GO: u32 = 7;
    pub(super) const STRUCTURED_REPLY: u32 = 8;
    pub(super) const LIST_META_CONTEXT: u32 = 9;
    pub(super) const SET_META_CONTEXT: u32 = 10;
}

#[derive(Clone, Copy)]
#[repr(u32)]
enum OptionReply {
    Ack = 1,
    Server = 2,
    Info = 3,
    MetaContext = 4,
    Unsupported = 1 << 31 | 1,
    Invalid = 1 << 31 | 3,
    UnknownExport = 1 << 31 | 6,
    TooBig = 1 << 31 | 9,
}

/// The replies that precede the acknowledgement of an option, or the error with which it is
/// refused.
type OptionReplies = Result<Vec<(OptionReply, Vec<u8>)>, OptionReply>;

/// Runs the handshake. Returns `None` if the client leaves before transmission.
pub(crate) async fn run(
    volume: &Volume,
    reading: &mut (impl AsyncRead + Unpin),
    writing: &mut (impl AsyncWrite + Unpin),
) -> io::Result<Option<Negotiated>> {
    let offered = FIXED_NEWSTYLE | NO_ZEROES;
    writing.write_all(&[&b"NBDMAGIC"[..], &OPTION_MAGIC, &offered.to_be_bytes()].concat()).await?;
    writing.flush().await?;
    let flags = reading.read_u32().await?;
    if flags & !u32::from(offered) != 0 {
        return Err(malformed("the client has flags that were not offered"));
    }
    let mut negotiated = Negotiated::default();
    loop {
        if reading.read_u64().await?.to_be_bytes() != OPTION_MAGIC {
            return Err(malformed("the client does not speak NBD's newstyle handshake"));
        }
        let (option, length) = (reading.read_u32().await?, reading.read_u32().await?);
        let mut data = None;
        match length {
            ..=MAX_OPTION_BYTES => {
                _ = reading.read_exact(data.insert(vec![0; length as usize])).await?
            }
            _ => skip(reading, length).await?,
        }
        if option == option::EXPORT_NAME {
            // The protocol has no error reply for this option, so a refusal has to close the
            // connection.
            if !data.is_some_and(|name| is_export(volume, &name)) {
                return Err(malformed("the client asked for another export"));
            }
            let padding = if flags & u32::from(NO_ZEROES) == 0 { &[0; 124][..] } else { &[] };
            writing.write_all(&[&export(volume, negotiated), padding].concat()).await?;
            return writing.flush().await.map(|()| Some(negotiated));
        }
        let answers = data
            .ok_or(OptionReply::TooBig)
            .and_then(|it| answer(volume, &mut negotiated, option, &it));
        let (is_accepted, last) = (answers.is_ok(), answers.as_ref().err().copied());
        for (kind, data) in
            answers.into_iter().flatten().chain([(last.unwrap_or(OptionReply::Ack), Vec::new())])
        {
            let head = [option, kind as u32, data.len() as u32].map(u32::to_be_bytes);
            writing
                .write_all(&[&REPLY_MAGIC.to_be_bytes(), head.as_flattened(), &data].concat())
                .await?;
        }
        let flushed = writing.flush().await;
        match option {
            // A client may close the connection without waiting for this reply, so a failed flush
            // is no error.
            option::ABORT => return Ok(None),
            option::GO if is_accepted => return flushed.map(|()| Some(negotiated)),
            _ => flushed?,
        }
    }
}

fn answer(
    volume: &Volume,
    negotiated: &mut Negotiated,
    option: u32,
    mut data: &[u8],
) -> OptionReplies {
    let mut answers = Vec::new();
    match option {
        option::ABORT => data = &[],
        option::LIST => {
            let name = volume.name.as_bytes();
            answers
                .push((OptionReply::Server, [&(name.len() as u32).to_be_bytes(), name].concat()));
        }
        option::STRUCTURED_REPLY => negotiated.is_structured |= data.is_empty(),
        option::INFO | option::GO => {
            take_export(volume, &mut data)?;
            let requests = data.try_get_u16().map_err(|_| OptionReply::Invalid)?;
            data = data.get(2 * usize::from(requests)..).ok_or(OptionReply::Invalid)?;
            // Send the export's name, its size and flags, and the minimum, preferred and maximum
            // size of a request.
            let sizes = [1, 4096, MAX_PAYLOAD_BYTES].map(u32::to_be_bytes);
            let export = export(volume, *negotiated);
            for (kind, info) in
                [(1u16, volume.name.as_bytes()), (0, &export), (3, sizes.as_flattened())]
            {
                answers.push((OptionReply::Info, [&kind.to_be_bytes(), info].concat()));
            }
        }
        option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
            let is_listing = option == option::LIST_META_CONTEXT;
            negotiated.has_context &= is_listing;
            if !is_listing && !negotiated.is_structured {
                return Err(OptionReply::Invalid);
            }
            take_export(volume, &mut data)?;
            let queries = data.try_get_u32().map_err(|_| OptionReply::Invalid)?;
            let mut is_wanted = is_listing && queries == 0;
            for _ in 0..queries {
                let query = take_text(&mut data)?;
                is_wanted |= query == CONTEXT || (is_listing && query == b"base:");
            }
            negotiated.has_context |= is_wanted && !is_listing && data.is_empty();
            let id = if is_listing { 0 } else { CONTEXT_ID };
            answers.extend(
                is_wanted
                    .then(|| (OptionReply::MetaContext, [&id.to_be_bytes(), CONTEXT].concat())),
            );
        }
        _ => return Err(OptionReply::Unsupported),
    }
    if data.is_empty() { Ok(answers) } else { Err(OptionReply::Invalid) }
}

fn is_export(volume: &Volume, name: &[u8]) -> bool {
    name.is_empty() || name == volume.name.as_bytes()
}

fn take_export(volume: &Volume, data: &mut &[u8]) -> Result<(), OptionReply> {
    if is_export(volume, take_text(data)?) { Ok(()) } else { Err(OptionReply::UnknownExport) }
}

fn take_text<'a>(data: &mut &'a [u8]) -> Result<&'a [u8], OptionReply> {
    let length = data.try_get_u32().map_err(|_| OptionReply::Invalid)?;
    data.split_off(..length as usize).ok_or(OptionReply::Invalid)
}

/// The size and the transmission flags.
fn export(volume: &Volume, negotiated: Negotiated) -> Vec<u8> {
    const HAS_FLAGS: u16 = 1;
    const READ_ONLY: u16 = 1 << 1;
    const FLUSH_FUA_TRIM_ZEROES: u16 = 1 << 2 | 1 << 3 | 1 << 5 | 1 << 6;
    const DONT_FRAGMENT: u16 = 1 << 7;
    const MULTI_CONN: u16 = 1 << 8;
    const FAST_ZERO: u16 = 1 << 11;
    let writes = if volume.damaged { READ_ONLY } else { FLUSH_FUA_TRIM_ZEROES | FAST_ZERO };
    let flags =
        HAS_FLAGS | MULTI_CONN | writes | if negotiated.is_structured { DONT_FRAGMENT } else { 0 };
    [&volume.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
}
