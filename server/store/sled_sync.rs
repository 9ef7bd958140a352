//! Makes sled's syncs real ones.
//!
//! On Linux sled takes `sync_file_range` for a sync, though that saves no metadata and flushes no disk
//! cache. A sync of our own after each commit would not be enough, since sled also acts on its belief: it
//! reuses a segment once the data that it moved out is "stable". So this program supplies that function.

use std::{
    ffi::{c_int, c_uint},
    sync::atomic::{AtomicBool, Ordering},
};

#[cfg(not(target_os = "linux"))]
compile_error!(
    "the cidrd server runs only on Linux, where it can make sled's writes durable; \
     for the command line alone, build with --no-default-features --features cli"
);

static WAS_CALLED: AtomicBool = AtomicBool::new(false);

/// Whether sled has used this and not the C library's.
pub fn is_in_force() -> bool {
    WAS_CALLED.load(Ordering::Relaxed)
}

// SAFETY: both signatures are the C library's, and `fdatasync` takes any number.
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
extern "C" fn sync_file_range(file: c_int, _offset: i64, _length: i64, _flags: c_uint) -> c_int {
    unsafe extern "C" {
        safe fn fdatasync(file: c_int) -> c_int;
    }
    WAS_CALLED.store(true, Ordering::Relaxed);
    fdatasync(file)
}
