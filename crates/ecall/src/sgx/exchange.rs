//! The host's half of `enclave/boundary.edl`, written out so that building needs no `sgx_edger8r`.
//!
//! Intel's runtime copies an OCall's buffer through the caller's stack, so messages cross in
//! pieces. The enclave pulls them from, and pushes them to, the exchange of the calling thread.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::c_void;
use std::io::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{mem, slice};

use bytes::Buf;
use prost::encoding::{decode_key, decode_varint};
use sgx_types::sgx_status_t;

use super::runtime::Enclave;
use crate::{CallError, Host, MAX_MESSAGE_BYTES, Rope};

const DONE: u32 = sgx_status_t::SGX_SUCCESS as u32;
const FAILED: u32 = sgx_status_t::SGX_ERROR_UNEXPECTED as u32;

struct Exchange {
    host: Arc<dyn Host>,
    /// What the enclave has yet to take of the message that is on its way in.
    inbound: Rope,
    outbound: Vec<u8>,
    /// A panic of the host, held until the thread has left the enclave.
    panic: Option<Box<dyn Any + Send>>,
}

thread_local! {
    static EXCHANGE: RefCell<Option<Exchange>> = const { RefCell::new(None) };
}

pub(super) fn call(
    enclave: &Enclave,
    host: &Arc<dyn Host>,
    request: Rope,
) -> Result<Rope, CallError> {
    let mut arguments = CallCore { outcome: u32::MAX, request_size: request.remaining() };
    let host = Arc::clone(host);
    let ours = Exchange { host, inbound: request, outbound: Vec::new(), panic: None };
    // The host of one enclave may itself call another.
    let outer = EXCHANGE.replace(Some(ours));
    // SAFETY: both follow the EDL, and the product id showed that the enclave does too.
    let entered = unsafe { enclave.ecall(&OCALLS, &mut arguments) };
    let (reply, panic) = EXCHANGE
        .replace(outer)
        .map(|ours| (Rope::from(ours.outbound), ours.panic))
        .unwrap_or_default();
    if let Some(panic) = panic {
        panic::resume_unwind(panic);
    }
    entered?;
    // The numbers are those of `Refusal` in the enclave.
    match arguments.outcome {
        0 => crate::check_size(&reply).map(|()| reply),
        1 => Err(CallError::OutOfMemory),
        2 => Err(CallError::WrongSecurityVersion),
        _ => Err(CallError::Runtime(FAILED)),
    }
}

#[repr(C)]
struct CallCore {
    outcome: u32,
    request_size: usize,
}

#[repr(C)]
struct Piece {
    bytes: *mut u8,
    size: usize,
}

#[repr(C)]
struct OcallTable {
    count: usize,
    functions: [unsafe extern "C" fn(*mut c_void) -> u32; 5],
}

static OCALLS: OcallTable =
    OcallTable { count: 5, functions: [pull, push, call_host, panicked, yield_now] };

fn with_exchange(step: impl FnOnce(&mut Exchange) -> Option<()>) -> u32 {
    EXCHANGE.with_borrow_mut(|exchange| exchange.as_mut().and_then(step)).map_or(FAILED, |()| DONE)
}

/// # Safety
///
/// `arguments` must point to a `Piece` whose buffer is ours until the OCall returns.
unsafe fn piece<'a>(arguments: *mut c_void) -> &'a mut [u8] {
    // SAFETY: the caller's promise; the bridge passes null for an empty buffer.
    unsafe {
        let Piece { bytes, size } = arguments.cast::<Piece>().read_unaligned();
        if bytes.is_null() { &mut [] } else { slice::from_raw_parts_mut(bytes, size) }
    }
}

unsafe extern "C" fn pull(arguments: *mut c_void) -> u32 {
    // SAFETY: the EDL gives this OCall one buffer.
    let piece = unsafe { piece(arguments) };
    with_exchange(|exchange| exchange.inbound.try_copy_to_slice(piece).ok())
}

unsafe extern "C" fn push(arguments: *mut c_void) -> u32 {
    // SAFETY: the EDL gives this OCall one buffer.
    let piece = unsafe { piece(arguments) };
    with_exchange(|exchange| {
        if exchange.outbound.is_empty() {
            // Growing piece by piece would copy a long message twice more.
            exchange.outbound.reserve(stated_length(piece).unwrap_or(0));
        }
        exchange.outbound.extend_from_slice(piece);
        Some(())
    })
}

/// The length of a message that begins with `start`. Each is one protobuf field, which states it.
fn stated_length(start: &[u8]) -> Option<usize> {
    let mut rest = start;
    let length = decode_key(&mut rest).and_then(|_| decode_varint(&mut rest)).ok()?;
    (length <= MAX_MESSAGE_BYTES as u64).then(|| start.len() - rest.len() + length as usize)
}

unsafe extern "C" fn call_host(reply_size: *mut c_void) -> u32 {
    // Taken out of the cell while the host runs, which may call another enclave.
    let Some(mut exchange) = EXCHANGE.take() else { return FAILED };
    let request = mem::take(&mut exchange.outbound);
    let answer = AssertUnwindSafe(|| exchange.host.call_vectored(request.into()));
    let status = match panic::catch_unwind(answer) {
        Ok(reply) if reply.remaining() > MAX_MESSAGE_BYTES => FAILED,
        Ok(reply) => {
            // SAFETY: this OCall's only argument is its return value, a `size_t`.
            unsafe { reply_size.cast::<usize>().write_unaligned(reply.remaining()) };
            exchange.inbound = reply;
            DONE
        }
        Err(panic) => {
            exchange.panic = Some(panic);
            FAILED
        }
    };
    EXCHANGE.set(Some(exchange));
    status
}

extern "C" fn yield_now(_: *mut c_void) -> u32 {
    std::thread::yield_now();
    DONE
}

/// The core cannot unwind, so its locks stay held and its other threads could spin for ever.
unsafe extern "C" fn panicked(arguments: *mut c_void) -> u32 {
    // SAFETY: the EDL gives this OCall one buffer.
    let place = unsafe { piece(arguments) }.escape_ascii();
    let _ = writeln!(std::io::stderr(), "sealstore: the trusted core panicked at {place}");
    std::process::abort()
}
