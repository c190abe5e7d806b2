//! Replies, simple and structured.

use bytes::{BufMut, Bytes};

use crate::{
    CONTEXT_ID, Negotiated,
    command::{Errno, Outcome, Request},
};

const SIMPLE_MAGIC: u32 = 0x6744_6698;
const STRUCTURED_MAGIC: u32 = 0x668e_33ef;
const LAST_CHUNK: u16 = 1;
const HOLE_OF_ZEROS: u32 = 3;

const NONE: u16 = 0;
const OFFSET_DATA: u16 = 1;
const BLOCK_STATUS: u16 = 5;
const ERROR: u16 = 1 << 15 | 1;

/// Encodes a reply as its header, followed by its content. A structured reply is always a single
/// chunk.
pub(crate) fn encode(
    request: Request,
    outcome: Result<Outcome, Errno>,
    negotiated: Negotiated,
) -> Vec<Bytes> {
    let (mut head, mut fields, mut content) = (Vec::with_capacity(32), Vec::new(), Vec::new());
    let error = outcome.as_ref().err().map_or(0, |&errno| errno as u32);
    let kind = match outcome {
        Ok(Outcome::Content(parts)) if parts.iter().any(|part| !part.is_empty()) => {
            fields.put_u64(request.offset);
            content = parts;
            OFFSET_DATA
        }
        Ok(Outcome::Done | Outcome::Content(_)) => NONE,
        Ok(Outcome::Extents(extents)) => {
            fields.put_u32(CONTEXT_ID);
            for extent in extents {
                fields.put_u32(extent.length as u32);
                fields.put_u32(if extent.is_hole { HOLE_OF_ZEROS } else { 0 });
            }
            BLOCK_STATUS
        }
        Err(_) => {
            fields.put_u32(error);
            // The error's message is empty, so its length is 0.
            fields.put_u16(0);
            ERROR
        }
    };
    if negotiated.is_structured {
        head.put_u32(STRUCTURED_MAGIC);
        head.put_u16(LAST_CHUNK);
        head.put_u16(kind);
        head.put_u64(request.cookie);
        head.put_u32((fields.len() + content.iter().map(Bytes::len).sum::<usize>()) as u32);
        head.append(&mut fields);
    } else {
        head.put_u32(SIMPLE_MAGIC);
        head.put_u32(error);
        head.put_u64(request.cookie);
    }
    content.insert(0, head.into());
    content
}
