//! Builds and calls `long_double.c`.

use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs};

use libloading::Library;
use tutti_component::ReduceOp;

static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/executor/long_double.c");
    let built = format!("{}/long_double-{}.so", env!("CARGO_TARGET_TMPDIR"), process::id());
    let mut compiler = Command::new(env::var_os("CC").unwrap_or("cc".into()));
    compiler.args(["-shared", "-fPIC", "-ffp-contract=off", source, "-o", &built]);
    assert!(compiler.status().expect("the tests need a C compiler").success());
    // SAFETY: the library has no initialisers.
    let library = unsafe { Library::new(&built) }.unwrap();
    fs::remove_file(built).unwrap();
    library
});

/// A `long double` that uses all of its precision.
pub fn quotient(dividend: f64, divisor: f64) -> Vec<u8> {
    let mut result = vec![0; 16];
    // SAFETY: this is the function's signature, and it writes 16 bytes.
    unsafe {
        let quotient = LIBRARY.get::<unsafe extern "C" fn(*mut u8, f64, f64)>(b"quotient\0").unwrap();
        quotient(result.as_mut_ptr(), dividend, divisor);
    }
    result
}

pub fn reduce(op: ReduceOp, divisor: u32, column: &[&[u8]]) -> Vec<u8> {
    type Reduce = unsafe extern "C" fn(*mut u8, *const u8, usize, usize, i32, u32);
    let mut result = vec![0; column[0].len()];
    // SAFETY: this is the function's signature, and the counts describe the buffers.
    unsafe {
        let reduce = LIBRARY.get::<Reduce>(b"reduce\0").unwrap();
        reduce(
            result.as_mut_ptr(),
            column.concat().as_ptr(),
            column.len(),
            result.len() / 16,
            op as i32,
            divisor,
        );
    }
    result
}
