//! Explanations and listings of a selection.

use tutti_component::CollType::{Allreduce, Barrier, Bcast};
use tutti_component::MemoryType::{Cuda, Host};

use crate::{assert_mentions, config, selection, with_file};

#[test]
fn an_explanation_names_the_rule_and_why_each_rival_lost() {
    let config = config(&[("UCC_TL_NEAR_TUNE", "bcast:0#allreduce:0-1k:@ring"), ("UCC_CLS", "basic")]);
    let expected = "\
allreduce of 8 bytes on host memory
CL: cl/basic score 10 (built in)
  not cl/staged (UCC_CLS=basic): a setting leaves it out
TL: tl/near @ring score 50 (UCC_TL_NEAR_TUNE=allreduce:0-1k:@ring)
  not tl/near @knomial score 50: the rule names another algorithm
  not tl/far @knomial score 10: its score is lower";
    assert_eq!(selection(&config, 4).explain(Allreduce, Host, 8).to_string(), expected);
}

#[test]
fn each_way_of_losing_has_its_reason() {
    for (variable, size, (collective, memory, bytes), reason) in [
        (("UCC_TL_NEAR_TUNE", "bcast:0"), 4, (Bcast, Host, 8), "a rule turns it off"),
        (("UCC_TL_NEAR_TUNE", "10"), 4, (Bcast, Host, 8), "a tie"),
        (("UCC_TL_NEAR_MIN_TEAM_SIZE", "5"), 4, (Bcast, Host, 8), "a setting leaves it out"),
        (("UCC_MIN_TEAM_SIZE", "4"), 4, (Allreduce, Host, 8), "the winner's fallback"),
        (("", ""), 1, (Bcast, Host, 8), "does not serve such a team"),
        (("", ""), 4, (Barrier, Cuda, 8), "does not offer barrier on such a team"),
        (("", ""), 4, (Bcast, Cuda, 8), "on cuda memory"),
        (("", ""), 4, (Bcast, Host, 2 << 20), "at this size"),
    ] {
        let explanation = selection(&config(&[variable]), size).explain(collective, memory, bytes);
        assert_mentions(&explanation.transport.rivals[0].reason, &[reason]);
    }
}

#[test]
fn a_rule_from_the_file_is_cited_by_line() {
    let config = with_file("# tuned\n[team_size=4]\nUCC_TL_FAR_TUNE=bcast:0#allreduce:99\n", &[]);
    let winner = selection(&config, 4).explain(Allreduce, Host, 8).transport.winner.unwrap();
    assert_mentions(&winner.rule.unwrap().to_string(), &["ucc.conf:3: UCC_TL_FAR_TUNE=allreduce:99"]);
}

#[test]
fn the_listing_has_the_winners_by_size() {
    let expected = "\
allreduce on host: 0-4K tl/near @knomial score 50 | 4097-inf tl/near @ring score 50
barrier on host: tl/far @tree score 10
bcast on host: 0-1M tl/near @knomial score 50 | 1048577-inf tl/far @knomial score 10
";
    let config = config(&[("UCC_TL_FAR_TUNE", "cuda,cuda_managed,rocm,rocm_managed:0")]);
    assert_eq!(selection(&config, 4).transports.to_string(), expected);
}
