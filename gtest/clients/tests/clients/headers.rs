//! Our headers and our Rust declarations against stock UCC's headers. What to compare is read from
//! the files, so no list here can fall behind.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::Path;
use std::process::Command;

use crate::support::{has_tool, open_mpi, repository, run, scratch};

/// A header and those beside it that it includes, after the preprocessor.
pub struct Header {
    /// Macros with a value and no parameters.
    macros: Vec<String>,
    tokens: Vec<String>,
}

impl Header {
    pub fn read(include: &Path, file: &str) -> Self {
        let text = run(Command::new("cc").args(["-E", "-dD", "-I"]).arg(include).arg(include.join(file)));
        let (mut macros, mut code, mut is_ours) = (Vec::new(), String::new(), false);
        for line in text.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["#", ..] => is_ours = line.contains(include.to_str().unwrap()),
                _ if !is_ours => {}
                ["#define", name, _, ..] if !name.contains('(') => macros.push(name.into()),
                ["#define", ..] => {}
                _ => code = code + line + " ",
            }
        }
        let spaced = |c: char| if c.is_alphanumeric() || c == '_' { c.into() } else { format!(" {c} ") };
        let code: String = code.chars().map(spaced).collect();
        Self { macros, tokens: code.split_whitespace().map(String::from).collect() }
    }

    fn names(&self) -> BTreeSet<&str> {
        let words = self.tokens.iter().chain(&self.macros).map(String::as_str);
        words.filter(|word| word.to_lowercase().starts_with("ucc_")).collect()
    }

    pub fn functions(&self) -> BTreeSet<&str> {
        let calls = self.tokens.windows(3).filter(|next| next[1] == "(" && next[2] != "*");
        let names = calls.map(|next| next[0].as_str());
        names.filter(|name| name.starts_with("ucc_") || name.starts_with("tutti_")).collect()
    }

    /// Each struct's tag, with the path of each of its innermost fields.
    fn structs(&self) -> BTreeMap<&str, Vec<String>> {
        let starts =
            self.tokens.windows(3).enumerate().filter(|(_, next)| next[0] == "struct" && next[2] == "{");
        starts.map(|(at, next)| (&*next[1], fields(&mut self.tokens[at + 3..].iter()))).collect()
    }
}

/// Reads fields up to the closing brace.
fn fields(tokens: &mut std::slice::Iter<'_, String>) -> Vec<String> {
    let (mut paths, mut inner, mut words) = (Vec::new(), None, Vec::<&str>::new());
    loop {
        match tokens.next().unwrap().as_str() {
            "}" => return paths,
            "{" => (inner, words) = (Some(fields(tokens)), Vec::new()),
            ";" => {
                let function_name = words.iter().position(|&word| word == "(").map(|at| &words[at + 2]);
                match (function_name.or(words.last()), inner.take()) {
                    (Some(name), Some(inner)) => {
                        paths.extend(inner.iter().map(|path| format!("{name}.{path}")))
                    }
                    (Some(name), None) => paths.push(name.to_string()),
                    (None, anonymous) => paths.extend(anonymous.unwrap()),
                }
                words.clear();
            }
            word => words.push(word),
        }
    }
}

/// A program that prints every value, size and offset, and as C++ every type too.
fn probe(header: &Header) -> String {
    let mut source = String::from(
        r#"#include <ucc/api/ucc.h>
        #define VALUE(x) printf("%s = %lld\n", #x, (long long)(x));
        #ifdef __cplusplus
        #include <typeinfo>
        #define TYPE(x) printf("%s is %s\n", #x, typeid(x).name());
        #else
        #define TYPE(x)
        #endif
        int main(void) {
        puts(UCC_VERSION_STRING);
        VALUE(UCC_BIT(40)) VALUE(UCC_MASK(40)) VALUE(UCC_VERSION(2, 3))
        "#,
    );
    for name in header.names() {
        _ = match name {
            "UCC_VERSION_STRING" | "UCC_GIT_REVISION" | "ucc_dt_generic_t" => Ok(()),
            _ if name.starts_with("UCC_") => writeln!(source, "VALUE({name}) VALUE(sizeof({name}))"),
            _ if name.ends_with("_t") || name.ends_with("_h") => {
                writeln!(source, "VALUE(sizeof({name})) VALUE(__alignof__({name})) TYPE({name})")
            }
            _ => Ok(()),
        };
    }
    for function in header.functions() {
        _ = writeln!(source, "TYPE({function})");
    }
    for (tag, paths) in header.structs() {
        _ = writeln!(source, "VALUE(sizeof(struct {tag}))");
        for path in paths {
            let field = format!("((struct {tag} *)0)->{path}");
            _ = writeln!(
                source,
                "VALUE(offsetof(struct {tag}, {path})) VALUE(sizeof({field})) TYPE({field})"
            );
        }
    }
    source + "}\n"
}

fn compare_with_stock(compiler: &str, extension: &str) {
    let Some(stock) = open_mpi().map(|prefix| prefix.join("include")) else { return };
    let ours = repository("core/capi/include");
    let header = Header::read(&stock, "ucc/api/ucc.h");
    let our_header = Header::read(&ours, "ucc/api/ucc.h");
    assert_eq!(header.names().symmetric_difference(&our_header.names()).collect::<Vec<_>>(), [&""; 0]);

    let source = scratch().join("probe").with_extension(extension);
    fs::write(&source, probe(&header)).unwrap();
    let [expected, found] = [stock, ours].map(|include| {
        let program = scratch().join(format!("probe-{extension}"));
        run(Command::new(compiler).arg("-I").arg(include).arg(&source).arg("-o").arg(&program));
        run(&mut Command::new(program))
    });
    for known in ["UCC_OP_AVG = 12", "sizeof(ucc_coll_args_t) = 200", "args, active_set.stride) = 168"] {
        assert!(expected.contains(known), "the probe does not show {known}");
    }
    for (expected, found) in expected.lines().zip(found.lines()) {
        assert_eq!(found, expected);
    }
}

#[test]
fn match_stock_in_c() {
    compare_with_stock("cc", "c");
}

#[test]
fn match_stock_in_cpp_types_included() {
    if has_tool("c++") {
        compare_with_stock("c++", "cpp");
    }
}

#[test]
fn each_compiles_alone_as_strict_c() {
    let include = repository("core/capi/include");
    let files = fs::read_dir(include.join("ucc/api")).unwrap().map(|entry| entry.unwrap().path());
    let source = scratch().join("strict.c");
    fs::write(&source, "int unit;\n").unwrap();
    for file in files.chain([include.join("tutti.h")]) {
        let flags = ["-std=c11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-include"];
        run(Command::new("cc").args(flags).arg(file).arg("-I").arg(&include).arg(&source));
    }
}

/// The name and type of each field, for each struct and union of `abi.rs`.
type RustStructs<'a> = BTreeMap<&'a str, Vec<(&'a str, &'a str)>>;

/// Lists each field below `path` with its type, descending into the types that have no name in C.
fn rust_fields<'a>(structs: &RustStructs<'a>, name: &str, path: &str) -> Vec<(String, &'a str)> {
    let field = |&(field, field_type): &(&str, &'a str)| match structs.get(field_type) {
        Some(_) if !field_type.starts_with("ucc_") => {
            rust_fields(structs, field_type, &format!("{path}{field}."))
        }
        _ => vec![(format!("{path}{field}"), field_type)],
    };
    structs[name].iter().flat_map(field).collect()
}

#[test]
fn rust_declarations_match_stock() {
    let Some(stock) = open_mpi() else { return };
    let file = repository("core/capi/src/abi.rs");
    let text = fs::read_to_string(&file).unwrap();

    // Pairs of a C and a Rust expression that must be equal.
    let mut pairs = Vec::new();
    let (mut structs, mut current) = (RustStructs::new(), "");
    for line in text.lines() {
        match line.trim().splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["pub", "const", rest] => {
                pairs.extend(rest.split(':').next().map(|name| (name.into(), name.into())))
            }
            ["pub", "struct" | "union", rest] => current = rest.trim_end_matches(" {"),
            ["pub", field, rest] if field.ends_with(':') => {
                structs
                    .entry(current)
                    .or_default()
                    .push((field.trim_end_matches(':'), rest.trim_end_matches(',')));
            }
            _ => {}
        }
    }
    for name in structs.keys().filter(|name| name.starts_with("ucc_")) {
        pairs.push((format!("sizeof({name})"), format!("size_of::<{name}>()")));
        for (path, field_type) in rust_fields(&structs, name, "") {
            let c_path = path.replace("r#", "").replace("anonymous.", "");
            pairs.push((
                format!("offsetof({name}, {c_path})"),
                format!("std::mem::offset_of!({name}, {path})"),
            ));
            pairs.push((format!("sizeof((({name} *)0)->{c_path})"), format!("size_of::<{field_type}>()")));
        }
    }
    assert!(pairs.iter().any(|(c, _)| c == "offsetof(ucc_coll_args_t, active_set.stride)"));
    assert!(pairs.iter().any(|(c, _)| c == "UCC_ERR_TIMED_OUT"));

    // The Rust program prints the assertions that the C compiler then checks.
    let mut source = format!("{text}\nfn main() {{\n");
    for (c, rust) in pairs {
        _ = writeln!(source, r#"println!("_Static_assert({c} == {{}}, \"{c}\");", {rust});"#);
    }
    let program = scratch().join("declarations");
    fs::write(program.with_extension("rs"), source + "}\n").unwrap();
    run(Command::new("rustc")
        .arg("--edition=2024")
        .arg(program.with_extension("rs"))
        .arg("-o")
        .arg(&program));
    fs::write(program.with_extension("c"), run(&mut Command::new(&program))).unwrap();
    let flags = ["-fsyntax-only", "-include", "ucc/api/ucc.h", "-I"];
    run(Command::new("cc").args(flags).arg(stock.join("include")).arg(program.with_extension("c")));
}
