//! Tells the system that a mapped file's pages are the first to drop when memory is short.

/// The bytes stay readable: a page that was dropped is read from its file again.
#[cfg(any(target_os = "linux", target_os = "macos"))]
pub fn give_up(bytes: &[u8]) {
    /// `MADV_COLD` on Linux, and `MADV_DONTNEED` on macOS. Neither changes any contents.
    const ADVICE: i32 = if cfg!(target_os = "linux") { 20 } else { 4 };
    /// A multiple of every system's page size.
    const PAGE: usize = 64 << 10;
    unsafe extern "C" {
        fn madvise(start: *const u8, len: usize, advice: i32) -> i32;
    }
    if let Some(pages) = bytes.get(bytes.as_ptr().align_offset(PAGE)..) {
        // SAFETY: the range lies within `bytes`, and the advice leaves it as it is.
        unsafe { madvise(pages.as_ptr(), pages.len() / PAGE * PAGE, ADVICE) };
    }
}

/// Windows drops the pages of a mapped file first by itself.
#[cfg(not(any(target_os = "linux", target_os = "macos")))]
pub fn give_up(_: &[u8]) {}
