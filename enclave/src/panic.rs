//! A panic stops the enclave for good, after telling the host where it happened.

use core::fmt::{self, Write};
use core::panic::PanicInfo;

unsafe extern "C" {
    safe fn abort() -> !;
}

/// Text on the stack: the panic may be the heap running out.
struct Place {
    bytes: [u8; 256],
    length: usize,
}

impl Write for Place {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        let end = self.length + text.len();
        self.bytes.get_mut(self.length..end).ok_or(fmt::Error)?.copy_from_slice(text.as_bytes());
        self.length = end;
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let mut place = Place { bytes: [0; _], length: 0 };
    // The message stays inside, because it may quote data.
    if let Some(location) = info.location() {
        let _ = write!(place, "{location}");
    }
    crate::boundary::report_panic(place.bytes.get(..place.length).unwrap_or_default());
    abort()
}

// The precompiled `alloc` refers to these two, though nothing here unwinds.

#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    abort()
}

#[unsafe(no_mangle)]
extern "C" fn _Unwind_Resume() -> ! {
    abort()
}
