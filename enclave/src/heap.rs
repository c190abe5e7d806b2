//! Rust's allocator, on the heap of Intel's trusted C library, which zstd uses too.

use core::alloc::{GlobalAlloc, Layout};
use core::hint::spin_loop;

use spin::mutex::SpinMutex;

use crate::boundary;

/// What `malloc` guarantees.
const MALLOC_ALIGNMENT: usize = 16;
/// About as long as leaving the enclave would take.
const SPINS_BEFORE_YIELDING: usize = 200;

unsafe extern "C" {
    safe fn malloc(size: usize) -> *mut u8;
    safe fn memalign(alignment: usize, size: usize) -> *mut u8;
    fn realloc(block: *mut u8, size: usize) -> *mut u8;
    fn free(block: *mut u8);
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

/// Intel's own lock spins for a whole time slice if its holder was preempted. This one goes first,
/// and lets the host run that thread.
fn in_turn<T>(work: impl FnOnce() -> T) -> T {
    static TURN: SpinMutex<()> = SpinMutex::new(());
    loop {
        for _ in 0..SPINS_BEFORE_YIELDING {
            if let Some(_turn) = TURN.try_lock() {
                return work();
            }
            spin_loop();
        }
        boundary::yield_now();
    }
}

// SAFETY: the C functions are thread-safe, and return null or a block as aligned as was asked.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        in_turn(|| match layout.align() {
            ..=MALLOC_ALIGNMENT => malloc(layout.size()),
            alignment => memalign(alignment, layout.size()),
        })
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from this allocator.
        in_turn(|| unsafe { free(block) })
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block came from this allocator, the caller vouches for the size, and the copy
        // fits both blocks.
        unsafe {
            // Growing may copy, which must not keep other threads waiting.
            if layout.align() <= MALLOC_ALIGNMENT && size <= layout.size() {
                return in_turn(|| realloc(block, size));
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}
