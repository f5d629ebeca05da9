//! Has a C compiler compare the declarations in `tutti-ucx-sys` with UCX's headers.

use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use libtest_mimic::Failed;
use tutti_ucx_sys::{CONSTANTS, FUNCTIONS, fields};

pub fn check(headers: &Path) -> Result<(), Failed> {
    let mut source = "#include <stddef.h>\n#include <ucp/api/ucp.h>\n".to_owned();
    let mut require = |claim: String| source += &format!("_Static_assert({claim}, \"{claim}\");\n");
    require("sizeof(ucs_status_t) == 1".into());
    CONSTANTS.iter().for_each(|(name, value)| require(format!("{name} == {value}")));
    for field in fields() {
        let (structure, name) = (field.structure, field.name);
        require(format!("offsetof({structure}, {name}) == {}", field.offset));
        require(format!("sizeof((({structure} *)0)->{name}) == {}", field.size));
    }
    for (name, arguments, result) in FUNCTIONS {
        let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
        let ours = format!("{} (*)({})", c_type(result), arguments.join(", "));
        require(format!("__builtin_types_compatible_p(__typeof__(&{name}), {ours})"));
    }
    compile(headers, &source)?;
    match compile(headers, &(source + "_Static_assert(UCS_OK == 1, \"\");\n")) {
        Ok(()) => Err("the compiler accepts a false claim".into()),
        Err(_) => Ok(()),
    }
}

fn c_type(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*const", target)) => format!("{} const *", c_type(target)),
        Some(("*mut", target)) => format!("{} *", c_type(target)),
        _ => match rust {
            "" => "void",
            "usize" => "size_t",
            "c_uint" => "unsigned",
            other => other.trim_start_matches("c_"),
        }
        .into(),
    }
}

fn compile(headers: &Path, source: &str) -> Result<(), Failed> {
    let mut cc = Command::new("cc");
    cc.args(["-fsyntax-only", "-xc", "-", "-I"]).arg(headers).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut cc = cc.spawn()?;
    cc.stdin.take().expect("it is piped").write_all(source.as_bytes())?;
    let output = cc.wait_with_output()?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}
