//! The installed `libnccl-tuner-tutti.so`, under a stand-in for NCCL.

use std::fs;

use crate::install::install;
use crate::support::{command, compile, has_tool, library, repository, run};

/// What `c/nccl_tuner.c` expects.
const ROWS: &str = "\
allreduce,0,-1,two_shot,simple,9,-1,-1
allreduce,8,64K,Tree,LL,4,2,16   # 100%s, or so
allreduce,8,-1,collnet_direct,simple,9,-1,-1
allreduce,8,-1,nvls,simple,16,-1,-1
allreduce,8,-1,ring,ll128,-1,-1,-1
broadcast,0,-1,tree,simple,9,-1,-1
broadcast,0,-1,ring,simple,2,-1,-1
reduce,0,-1,ring,ll,3,-1,-1,3
allgather,0,-1,pat,simple,-1,-1,-1
allgather,0,-1,ring,simple,0,-1,-1
reducescatter,0,-1,ring,ll,6,-1,-1,-1,1
reducescatter,0,-1,ring,ll,5,-1,-1,-1,0
reduce,0,-1,ring,%n%s,1,-1,-1
";

#[test]
fn every_version_of_the_abi_serves_the_file() {
    if !has_tool("make") {
        return;
    }
    let (root, prefix) = install();
    let program = compile("nccl_tuner", &["nccl_tuner.c"], &repository("gtest/clients/c"), &library());
    fs::write(root.path().join("rows.csv"), ROWS).unwrap();
    for version in ["2", "3", "4", "5", "6"] {
        let log = |expectation, variables: &[(&str, &str)]| {
            let mut command = command(&program);
            command.current_dir(&root).env_remove("NCCL_TUNER_CONFIG_FILE").envs(variables.iter().copied());
            run(command.arg(prefix.join("lib/libnccl-tuner-tutti.so")).args([version, expectation]))
        };
        let served = log("rows", &[("NCCL_TUNER_CONFIG_FILE", "rows.csv")]);
        for line in [
            "WARN TUNER/tutti: rows.csv:13: protocol `%n%s` is not ll, ll128 or simple; the row is skipped\n",
            "INFO TUNER/tutti: 65536 bytes go by rows.csv:2: allreduce,8,65536,tree,ll,4,2,16,-1,-1\n",
        ] {
            assert!(served.contains(line), "{served}");
        }
        let absent = log("none", &[("UCC_TUNER_FILE", "absent.csv"), ("NCCL_TUNER_CONFIG_FILE", "rows.csv")]);
        assert!(absent.starts_with("WARN TUNER/tutti: cannot use the tuner file absent.csv"), "{absent}");
        assert!(log("none", &[]).starts_with("INFO TUNER/tutti: neither"));
    }
}
