//! `tl/sharp` takes the conformance suite on flat aggregators, and on uneven trees that are short of
//! memory. All jobs of a subject share its aggregators.

use std::process::ExitCode;

use tutti_aggregator::Limits;
use tutti_conformance::Subject;
use tutti_gtest_sharp::{Aggregator, KEY, ROOMY, key_file, wait_until};

/// Tests that each take seconds, and run only under `TUTTI_TEST_WHOLE`.
const SLOW: [&str; 2] = ["huge::", "than_16_bits_count"];
/// In a tree `star` stands aside, and partial sums are rounded.
const ONLY_FLAT: [&str; 3] = ["::star", "with_random_tuning", "round_once"];

fn main() -> ExitCode {
    let key = key_file(KEY);
    let subject = |label, aggregators: String| {
        (Subject::new("sharp").label(label).beside("shm").rounds_once_up_to(usize::MAX))
            .set("UCC_TL_SHARP_AGGREGATORS", &aggregators)
            .set("UCC_TL_SHARP_KEY_FILE", key.path().to_str().unwrap())
            .set("UCC_TL_SHARP_TIMEOUT", "100")
            .set("UCC_TL_SHARP_TUNE", "100")
    };
    let flat @ [a, b] = &Aggregator::several(ROOMY);
    let deep @ [p, q, r, s, t] = &Aggregator::several(Limits { memory: 400 << 10, ..ROOMY });
    // The two trees have the same aggregators at opposite levels.
    let tree = subject("tree", format!("{p}({q}({r},{s}),{t}),{r}({q},{p})"));
    // A partial sum between two levels could overflow 16 bits.
    let subjects =
        [subject("flat", format!("{a},{b}")), tree.declining(&["avg of float16", "avg of bfloat16"])];
    let for_rails @ [only] = &Aggregator::several(ROOMY);
    let under_hier = (Subject::layer("hier").set("UCC_TLS", "self,shm,tcp,sharp"))
        .set("UCC_TL_SHARP_AGGREGATORS", &only.to_string())
        .set("UCC_TL_SHARP_KEY_FILE", key.path().to_str().unwrap())
        .set("UCC_TL_SHARP_TIMEOUT", "100");
    let is_whole = std::env::var_os("TUTTI_TEST_WHOLE").is_some();
    let code = tutti_conformance::run_only(subjects.into_iter().chain([under_hier]), |name| {
        let is_among = |parts: &[&str]| parts.iter().any(|part| name.contains(part));
        (name.starts_with("flat") || name.starts_with("tree") && !is_among(&ONLY_FLAT))
            && (is_whole || !is_among(&SLOW))
            || name.starts_with("hier::algorithm")
                && is_among(&["::allreduce::", "::barrier::", "::reduce::"])
    });
    if code == ExitCode::SUCCESS {
        flat.iter()
            .chain(deep)
            .chain(for_rails)
            .for_each(|aggregator| wait_until(|| aggregator.statistics().open == 0));
        let is_filtered = std::env::args().len() > 1;
        assert!(is_filtered || only.statistics().completed > 0, "no stage of cl/hier went to tl/sharp");
    }
    code
}
