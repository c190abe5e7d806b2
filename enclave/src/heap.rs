//! Rust's allocator, on the heap of Intel's trusted C library, which zstd uses too.

use core::alloc::{GlobalAlloc, Layout};

/// What `malloc` guarantees.
const MALLOC_ALIGNMENT: usize = 16;

unsafe extern "C" {
    safe fn malloc(size: usize) -> *mut u8;
    safe fn memalign(alignment: usize, size: usize) -> *mut u8;
    fn realloc(block: *mut u8, size: usize) -> *mut u8;
    fn free(block: *mut u8);
}

struct Heap;

#[global_allocator]
static HEAP: Heap = Heap;

// SAFETY: the C functions are thread-safe, and return null or a block as aligned as was asked.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        match layout.align() {
            ..=MALLOC_ALIGNMENT => malloc(layout.size()),
            alignment => memalign(alignment, layout.size()),
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from this allocator.
        unsafe { free(block) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the block came from this allocator, and the copy fits both blocks.
        unsafe {
            if layout.align() <= MALLOC_ALIGNMENT {
                return realloc(block, size);
            }
            let moved = memalign(layout.align(), size);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, layout.size().min(size));
                free(block);
            }
            moved
        }
    }
}
