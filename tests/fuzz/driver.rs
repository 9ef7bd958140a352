//! Runs a parser's fuzz target: on its samples in `cargo test`, and under libFuzzer in `tests/fuzz/run`.

#[cfg(not(fuzzing))]
pub fn run(samples: &[&[u8]], target: fn(&[u8])) {
    for sample in samples {
        target(sample);
        target(&sample[..sample.len() / 2]);
    }
}

/// libFuzzer ends the process. A panic cannot leave its callback, and so aborts, which it reports as a crash.
#[cfg(fuzzing)]
#[allow(unsafe_code)]
pub fn run(samples: &[&[u8]], target: fn(&[u8])) {
    use std::ffi::{CString, c_char, c_int};

    type Callback = extern "C" fn(*const u8, usize) -> c_int;
    unsafe extern "C" {
        fn LLVMFuzzerRunDriver(count: &mut c_int, arguments: &mut *const *const c_char, callback: Callback) -> c_int;
    }
    static TARGET: std::sync::OnceLock<fn(&[u8])> = std::sync::OnceLock::new();
    extern "C" fn call(data: *const u8, length: usize) -> c_int {
        // SAFETY: libFuzzer passes a buffer of this length, which is never null.
        TARGET.wait()(unsafe { std::slice::from_raw_parts(data, length) });
        0
    }

    TARGET.set(target).unwrap();
    for (at, sample) in samples.iter().enumerate() {
        std::fs::write(format!("corpus/sample-{at}"), sample).unwrap();
    }
    let line = std::env::var("CIDRD_FUZZ_ARGUMENTS").unwrap();
    let words = Vec::from_iter(["fuzz"].into_iter().chain(line.split_whitespace()).map(|it| CString::new(it).unwrap()));
    let pointers = Vec::from_iter(words.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]));
    // SAFETY: the list ends in a null pointer, and outlives the call.
    assert_eq!(unsafe { LLVMFuzzerRunDriver(&mut (words.len() as c_int), &mut pointers.as_ptr(), call) }, 0);
}
