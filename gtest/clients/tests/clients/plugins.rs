//! Plugins in C, built outside the checkout against an installed prefix, under Open MPI.

use std::fs;

use crate::install::install;
use crate::open_mpi::launch;
use crate::support::{command, compile, has_tool, open_mpi, repository, run};

#[test]
fn plugins_of_each_kind_take_over_by_the_environment_alone() {
    let Some(mpi) = open_mpi().filter(|_| has_tool("make")) else { return };
    let (_root, prefix) = install();
    let program = compile("sums", &["sums.c"], &mpi.join("include"), &mpi.join("lib/libmpi.so"));
    let outside = tempfile::tempdir().unwrap();
    let doubles = ["cl_double", "mc_double", "ec_double"].map(|name| ("gtest/plugins/c/doubles.c", name));
    for (source, name) in [("plugins/example/c/dgram.c", "tl_dgram")].into_iter().chain(doubles) {
        fs::copy(repository(source), outside.path().join("plugin.c")).unwrap();
        let flags = ["-O2", "-shared", "-fPIC", "plugin.c", "-o", &format!("libtutti_{name}.so"), "-I"];
        run(command("cc").current_dir(&outside).args(flags).arg(prefix.join("include")));
    }
    let log_with = |variables: &[(&str, &str)]| {
        let mut mpirun = launch(&mpi, 3);
        mpirun.envs([("UCC_COLL_TRACE", "diag"), ("UCC_TL_TCP_IFACE", "lo")]).envs(variables.iter().copied());
        run(mpirun.arg("-x").arg(format!("LD_PRELOAD={}/lib/libucc.so.1", prefix.display())).arg(&program))
    };
    let assert_ran = |log: &str, components: &str| {
        let is_it = |line: &&str| line.contains("init allreduce of 400 bytes") && line.contains(components);
        assert_eq!(log.lines().filter(is_it).count(), 3, "{components} did not run:\n{log}");
        assert!(!log.contains("fallback") && !log.contains(" WARN "), "{log}");
    };
    let path = ("UCC_PLUGIN_PATH", outside.path().to_str().unwrap());

    assert_ran(&log_with(&[path, ("UCC_MODULES", "dgram")]), "cl/basic tl/dgram");
    assert_ran(&log_with(&[("OMPI_UCC_PLUGIN_PATH", path.1), ("UCC_MODULES", "cl/double")]), "cl/double");

    // This algorithm asks the MC for scratch.
    let algorithm = [("UCC_TL_SHM_TUNE", "allreduce:@gathered"), ("UCC_TL_SHM_KN_RADIX", "2")];
    let devices = [path, ("UCC_MODULES", "mc/double,ec/double"), ("UCC_LOG_LEVEL", "info")];
    let log = log_with(&[&algorithm[..], &devices].concat());
    assert_ran(&log, "cl/basic tl/shm");
    assert!(log.contains("mc/double INFO allocating") && log.contains("ec/double INFO reducing"), "{log}");

    let installed = prefix.join("lib/tutti");
    let files = Vec::from_iter(fs::read_dir(&installed).unwrap().map(|file| file.unwrap().file_name()));
    assert!(files.contains(&"libtutti_tl_ucp.so".into()) && !files.contains(&"libtutti_tl_shm.so".into()));
    fs::copy(outside.path().join("libtutti_tl_dgram.so"), installed.join("libtutti_tl_dgram.so")).unwrap();
    assert_ran(&log_with(&[]), "cl/basic tl/dgram");
}
