//! The conformance suite, with every component loaded from a shared object.

use tutti::registry::{self, Entry};
use tutti_conformance::Subject;
use tutti_plugin_tests::{built, link};

fn main() -> std::process::ExitCode {
    let directory = tempfile::tempdir().unwrap();
    let load = |linked: &Entry| {
        let file = link(&built("bundle"), directory.path(), &linked.to_string());
        Entry::new(tutti_plugin::load(&file).unwrap())
    };
    let plugins = &*Vec::from_iter(registry::components().iter().map(load)).leak();
    let subjects = [
        Subject::new("shm").rounds_once_up_to(usize::MAX),
        Subject::new("tcp").set("UCC_TL_TCP_IFACE", "lo"),
    ];
    // The table carries an algorithm as a number, so those of one collective stand for all.
    let is_wanted =
        |name: &str| !name.contains("::algorithm::") || name.contains("shm::algorithm::allreduce::");
    tutti_conformance::run_only(subjects.map(|subject| subject.components(plugins)), is_wanted)
}
