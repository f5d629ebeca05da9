//! The shared object itself: its name, what it needs and what it exports.

use std::collections::BTreeSet;
use std::process::Command;

use crate::headers::Header;
use crate::support::{library, repository, run};

fn dynamic_entries(tag: &str) -> Vec<String> {
    let listing = run(Command::new("readelf").arg("--dynamic").arg(library()));
    let lines = listing.lines().filter(|line| line.contains(tag));
    lines.map(|line| line.split(['[', ']']).nth(1).unwrap().into()).collect()
}

#[test]
fn has_the_soname_of_ucc() {
    assert_eq!(dynamic_entries("(SONAME)"), ["libucc.so.1"]);
}

#[test]
fn needs_only_the_c_runtime() {
    let runtime = ["ld-linux", "libc.", "libdl.", "libgcc_s.", "libm.", "libpthread.", "librt."];
    let needed = dynamic_entries("(NEEDED)");
    assert!(needed.iter().any(|name| name == "libc.so.6"));
    assert!(needed.iter().all(|name| runtime.iter().any(|part| name.starts_with(part))), "{needed:?}");
}

#[test]
fn exports_what_the_headers_declare_and_nothing_else() {
    let listing = run(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library()));
    let exported: BTreeSet<_> = listing.lines().map(|line| line.rsplit(' ').next().unwrap()).collect();
    let header = Header::read(&repository("core/capi/include"), "tutti.h");
    let is_inline = |name: &&str| ["ucc_init", "ucc_collective_test"].contains(name);
    assert_eq!(exported, header.functions().into_iter().filter(|name| !is_inline(name)).collect());
    assert_eq!(exported.iter().filter(|name| name.starts_with("ucc_")).count(), 38);
}
