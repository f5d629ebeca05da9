//! The files of `tutti perf`. Users keep them, so a key or a column that is tested here never changes.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::{Outcome, tutti};

pub fn in_directory(directory: &Path, arguments: &str) -> Outcome {
    Outcome::of(tutti(arguments).current_dir(directory)).succeeded()
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[track_caller]
pub fn assert_keys(object: &Value, keys: &str) {
    let missing: Vec<_> = keys.split(' ').filter(|key| object.get(key).is_none()).collect();
    assert!(missing.is_empty(), "{missing:?} are not in {object}");
}

/// Requires a PNG file with something dark in the corner where its title goes.
pub fn assert_titled(path: impl AsRef<Path>) {
    let mut reader = png::Decoder::new(std::io::Cursor::new(fs::read(path).unwrap())).read_info().unwrap();
    let mut pixels = vec![0; reader.output_buffer_size().unwrap()];
    let line = reader.next_frame(&mut pixels).unwrap().line_size;
    let dark = pixels.chunks(line).take(80).flat_map(|row| &row[..900]).filter(|&&value| value < 100).count();
    assert!((1000..30000).contains(&dark), "{dark}");
}

#[test]
fn json_and_csv_hold_what_the_table_does() {
    let directory = tempfile::tempdir().unwrap();
    let command = "perf reduce -g 3 -r 1 -b 1K -e 4K -f 4 -n 2 -I 1 -R 2 --algorithm ring,default -J a.json --output a.CSV";
    let outcome = in_directory(directory.path(), command);
    let report = read_json(directory.path().join("a.json"));
    assert_keys(&report, "tutti_version start_time args settings groups cliffs average_bus_bandwidth");
    assert_keys(&report["config"], "nthreads ngpus minbytes maxbytes stepbytes stepfactor iters agg_iters");
    assert_keys(&report["config"], "warmup_iters run_cycles check blocking average unalign per_iter_skip");
    assert_keys(&report["ranks"][2], "rank hostname pid device");
    let about = ["format", "version", "collective", "memory_type", "out_of_bounds"].map(|key| &report[key]);
    assert_eq!(json!(about), json!(["tutti-perf", 1, "reduce", "host", {"count": 0, "okay": true}]));
    assert_eq!(json!([report["zero_copy"], report["config"]["local_register"]]), json!([true, 2]));
    let first = &report["results"][0];
    let case = ["candidate", "cycle", "size", "count", "type", "redop", "root", "component", "algorithm"];
    assert_eq!(
        json!(case.map(|key| &first[key])),
        json!(["tl/shm @ring", 0, 1024, 256, "float", "sum", 1, "tl/shm", "ring"])
    );
    assert_keys(&first["in_place"], "time alg_bw bus_bw nwrong cpu_time per_iter");
    assert_keys(&first["in_place"]["per_iter"], "min_us max_us p99_us cv_pct");

    let text = fs::read_to_string(directory.path().join("a.CSV")).unwrap();
    let lines: Vec<_> = text.lines().collect();
    assert_eq!(
        lines[0],
        "version,collective,memory_type,ranks,candidate,cycle,size,count,type,redop,root,component,algorithm,\
         in_place,time_us,alg_bw,bus_bw,nwrong,cpu_time_us,min_us,max_us,p99_us,cv_pct"
    );
    assert!(
        lines[2].starts_with("1,reduce,host,3,tl/shm @ring,0,1024,256,float,sum,1,tl/shm,ring,1,"),
        "{text}"
    );
    assert_eq!((lines.len(), outcome.rows().len()), (9, 4));
    for (index, row) in outcome.rows().iter().enumerate() {
        let time = report["results"][index]["out_of_place"]["time"].as_f64().unwrap();
        let in_csv: f64 = lines[1 + 2 * index].split(',').nth(14).unwrap().parse().unwrap();
        let in_table: f64 = row[5].parse().unwrap();
        assert!(
            (in_csv / time - 1.0).abs() < 1e-9 && (in_table - time).abs() < 0.01 + time / 100.0,
            "{row:?}"
        );
    }
}

#[test]
fn plots_have_their_text() {
    let directory = tempfile::tempdir().unwrap();
    let command =
        "perf allreduce -g 2 -b 0 -e 4K -f 8 -n 1 --algorithm ring,two_shot --plot a.svg --plot a.png";
    in_directory(directory.path(), command);
    let svg = fs::read_to_string(directory.path().join("a.svg")).unwrap();
    for text in [
        "tutti perf allreduce",
        "2 ranks on 1 host, host memory, float, sum, out of place",
        "tl/shm @two_shot",
    ] {
        assert!(svg.contains(&format!("\n{text}\n</text>")), "{text} is not in {svg}");
    }
    assert_titled(directory.path().join("a.png"));
    // One size on one rank has no range of sizes and no bus bandwidth.
    in_directory(directory.path(), "perf allreduce --ranks 1 -b 8 -e 8 --plot b.svg");
    assert!(!fs::read_to_string(directory.path().join("b.svg")).unwrap().contains("NaN"));
}

#[test]
fn a_file_that_exists_is_replaced_only_by_force() {
    let directory = tempfile::tempdir().unwrap();
    let name = "a \"b\"\n.json";
    let run = |flags: &str| {
        let mut command = tutti(&format!("perf barrier --ranks 1 {flags} -J"));
        Outcome::of(command.arg(name).current_dir(&directory)).succeeded()
    };
    fs::write(directory.path().join(name), "precious").unwrap();
    let outcome = run("");
    assert!(outcome.rows().len() == 1 && outcome.stdout.ends_with(".1.json\"\n"), "{}", outcome.stdout);
    assert_eq!(fs::read_to_string(directory.path().join(name)).unwrap(), "precious");
    run("--force");
    assert_eq!(read_json(directory.path().join(name))["args"].as_array().unwrap().last().unwrap(), name);
    assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
}
