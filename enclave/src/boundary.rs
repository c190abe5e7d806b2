//! Moves messages across `boundary.edl`.

use alloc::vec::Vec;

use bytes::Buf;
use sealstore_proto::Rope;

const MAX_MESSAGE_BYTES: usize = 64 << 20;
/// Intel's runtime puts each piece on the stack of the host's thread.
const PIECE_BYTES: usize = 128 << 10;
/// Copying less than this takes less time than leaving the enclave does.
const SHORT_BYTES: usize = 64 << 10;

/// Why a call failed; the host knows the numbers.
#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    OutOfMemory = 1,
    WrongSecurityVersion = 2,
    /// The host failed an OCall, or a message is too long.
    Broken = 3,
}

// The bridges that sgx_edger8r makes. Each returns an `sgx_status_t` of the host's choosing.
unsafe extern "C" {
    fn sealstore_pull(piece: *mut u8, size: usize) -> u32;
    fn sealstore_push(piece: *const u8, size: usize) -> u32;
    fn sealstore_call_host(reply_size: *mut usize) -> u32;
    fn sealstore_panicked(place: *const u8, size: usize) -> u32;
    safe fn sealstore_yield() -> u32;
}

pub(crate) fn pull(size: usize) -> Result<Rope, Refusal> {
    check(size <= MAX_MESSAGE_BYTES)?;
    let mut message = Vec::new();
    message.try_reserve_exact(size).map_err(|_| Refusal::OutOfMemory)?;
    while message.len() < size {
        let start = message.len();
        // Zeroed first, so that no status of the host's can turn old heap into a message.
        message.resize(size.min(start + PIECE_BYTES), 0);
        let piece = &mut message[start..];
        // SAFETY: the bridge writes at most the bytes of the slice.
        check(unsafe { sealstore_pull(piece.as_mut_ptr(), piece.len()) } == 0)?;
    }
    Ok(message.into())
}

/// Sends `message` out. Its short pieces are gathered first, since each OCall is dear.
pub(crate) fn push(message: Rope) -> Result<(), Refusal> {
    check(message.remaining() <= MAX_MESSAGE_BYTES)?;
    let mut gathered = Vec::new();
    for piece in message.into_pieces() {
        let is_short = piece.len() < SHORT_BYTES;
        if !is_short || gathered.len() + piece.len() > PIECE_BYTES {
            push_bytes(&gathered)?;
            gathered.clear();
        }
        if is_short { gathered.extend_from_slice(&piece) } else { push_bytes(&piece)? }
    }
    push_bytes(&gathered)
}

fn push_bytes(bytes: &[u8]) -> Result<(), Refusal> {
    bytes.chunks(PIECE_BYTES).try_for_each(|piece| {
        // SAFETY: the bridge reads the bytes of the slice.
        check(unsafe { sealstore_push(piece.as_ptr(), piece.len()) } == 0)
    })
}

pub(crate) fn call_host(request: Rope) -> Result<Rope, Refusal> {
    push(request)?;
    let mut reply_size = 0;
    // SAFETY: the bridge writes one number.
    check(unsafe { sealstore_call_host(&raw mut reply_size) } == 0)?;
    pull(reply_size)
}

pub(crate) fn report_panic(place: &[u8]) {
    // SAFETY: the bridge reads the bytes of the slice.
    unsafe { sealstore_panicked(place.as_ptr(), place.len()) };
}

/// Lets the host run another thread. It allocates nothing.
pub(crate) fn yield_now() {
    sealstore_yield();
}

fn check(sound: bool) -> Result<(), Refusal> {
    if sound { Ok(()) } else { Err(Refusal::Broken) }
}
