//! Tuner files as people save them, and as they get them wrong.

use std::fs;
use std::path::Path;

use tutti_tuner::{HEADER, TunerFile};

const CLEAN: &str = "\
allreduce,0,65536,tree,ll,4,2,16,-1,-1
reducescatter,65537,4294967296,nvls_tree,ll128,-1,-1,-1,1,0
alltoall,1024,-1,tl/tcp@bruck,simple,2,-1,8,-1,-1
";

fn read(bytes: impl AsRef<[u8]>) -> Result<TunerFile, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    TunerFile::read(file.path())
}

fn each_line(change: impl Fn(&str) -> String) -> String {
    CLEAN.lines().map(|line| change(line) + "\n").collect()
}

#[test]
fn every_way_of_saving_reads_like_the_clean_file() {
    let quoted = |line: &str| format!("\"{}\"", line.replace(',', "\",\""));
    let reversed = |line: &str| line.rsplit(',').collect::<Vec<_>>().join(",");
    let texts = [
        CLEAN.trim_end().into(),
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.to_uppercase(),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', "\t,\t"),
        CLEAN.replace(',', ",\u{a0}"),
        CLEAN.replace("-1", "\u{2212}1"),
        CLEAN.replace(",-1,-1\n", "\n"),
        CLEAN.replace(",-1,-1\n", ",,\n"),
        CLEAN.replace("65536", "64K").replace("4294967296", "4 GiB").replace("1024,-1", "1kb,inf"),
        CLEAN.replace("4294967296", "\"4,294,967,296\"").replace("65536", "65536.0"),
        CLEAN.replace("reducescatter", "reduce_scatter").replace("nvls_tree", "NVLSTree"),
        format!("{HEADER}\n{CLEAN}"),
        format!("sep=;\nCollective;From;To;Algo;Proto;Channels;Nodes;Ranks\n{}", CLEAN.replace(',', ";")),
        format!("{}\n{}", reversed(HEADER), each_line(reversed)),
        format!("{HEADER},note\n{}", each_line(|line| format!("{line},\"seen, twice\""))),
        each_line(|line| format!("\u{feff}{line}")),
        each_line(|line| format!("{line}  # small, or so; 1,2,3,4,5,6,7,8")),
        each_line(|line| format!("  # {line}\n\n \t\n,,,,,,,,,\n;;;\n\t{line},,,")),
        each_line(|line| {
            format!("\"# a comment, with \"\"quotes\"\"\",,,\n{}", quoted(&format!("{line} # a")))
        }),
        each_line(|line| quoted(line).replace(',', ", ")),
    ];
    let utf16 =
        format!("\u{feff}{}", CLEAN.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# gr\xf6\xdfe\n", CLEAN.as_bytes()].concat();
    let digest = read(CLEAN).unwrap().digest();
    for bytes in texts.map(String::into_bytes).into_iter().chain([utf16, latin1]) {
        let (file, text) = (read(&bytes).unwrap(), String::from_utf8_lossy(&bytes));
        assert_eq!(file.skipped, [], "{text}");
        assert_eq!(file.rows.iter().map(|row| format!("{row}\n")).collect::<String>(), CLEAN, "{text}");
        assert_eq!(file.digest(), digest);
    }
    assert_ne!(read(CLEAN.replace(",16,", ",17,")).unwrap().digest(), digest);
}

#[test]
fn an_added_column_changes_no_row() {
    let header: Vec<_> = HEADER.split(',').collect();
    let row: Vec<_> = "allreduce,0,64K,ring,simple,-1,1,8,2,1".split(',').collect();
    let added =
        [("gain", "1"), ("p99_us", "40"), ("max", "7"), ("broadcast", ""), ("note", "\"run #3, again\"")];
    for width in 8..=10 {
        let plain = read(row[..width].join(",")).unwrap();
        for (place, (name, value)) in (0..=width).flat_map(|place| added.map(|column| (place, column))) {
            let with =
                |cells: &[&str], cell| [&cells[..place], &[cell], &cells[place..width]].concat().join(",");
            let text = format!("{}\n{} # 1,2,3\n", with(&header, name), with(&row, value));
            let file = read(&text).unwrap();
            assert_eq!((file.digest(), &file.skipped[..]), (plain.digest(), &[][..]), "{text}");
        }
    }
}

#[test]
fn a_bad_row_is_skipped_with_its_line_and_the_reason() {
    for (row, reason) in [
        ("allreduce,0,1,ring,simple,-1,-1", "it has 7 field(s), and needs 8"),
        ("My cluster", "it has 1 field(s)"),
        ("allreduce,0,65,536,ring,simple,1,1,1,1,1", "it has 11 fields"),
        ("allreduse,0,1,ring,simple,-1,-1,-1", "collective `allreduse` is no collective"),
        ("allreduce,0,,ring,simple,-1,-1,-1,-1", "max_bytes is empty"),
        ("allreduce,-1,1,ring,simple,-1,-1,-1", "min_bytes `-1` is not a size"),
        ("allreduce,0,64Q,ring,simple,-1,-1,-1", "max_bytes `64q` is not a size"),
        ("allreduce,0,1.024,ring,simple,-1,-1,-1", "max_bytes `1.024` is not a size"),
        ("allreduce;0;1,500M;ring;simple;-1;-1;-1", "max_bytes `1,500m` is not a size"),
        ("allreduce,0,4.29E+09,ring,simple,-1,-1,-1", "rounded by a spreadsheet"),
        ("allreduce,0,99999999T,ring,simple,-1,-1,-1", "is too large"),
        ("allreduce,2K,1K,ring,simple,-1,-1,-1", "min_bytes 2048 is above max_bytes 1024"),
        ("allreduce,0,1,-1,simple,-1,-1,-1", "algorithm `-1` is not a name"),
        ("allreduce,0,1,mc/cpu,simple,-1,-1,-1", "algorithm `mc/cpu` is not a name"),
        ("allreduce,0,1,ring,fast,-1,-1,-1", "protocol `fast` is not ll, ll128 or simple"),
        ("allreduce,0,1,ring,simple,-2,-1,-1", "channels `-2` is neither a count nor -1"),
        ("allreduce,0,1,ring,simple,1,2-4,-1", "nNodes `2-4` is neither"),
        ("allreduce,0,1,ring,simple,1,1,4294967295", "nRanks `4294967295` is neither"),
        ("allreduce,0,1,ring,simple,1,1,1,1,2", "regBuff `2` is not 0, 1 or -1"),
        ("allreduce,0,1,\u{1b}[2J,simple,1,1,1", "`\u{fffd}[2j`"),
    ] {
        let file = read(format!("# first\r\n\r\n{row}\r\n{CLEAN}")).unwrap();
        let [skipped] = &file.skipped[..] else { panic!("{row}: {:?}", file.skipped) };
        assert!(skipped.line == 3 && skipped.reason.contains(reason), "{row}: {skipped:?}");
        assert_eq!(file.rows.iter().map(|row| row.line).collect::<Vec<_>>(), [4, 5, 6]);
    }
}

#[test]
fn what_is_no_tuner_file_is_refused_whole() {
    let row = "reduce,0,1,ring,ll,1,1,1\n";
    assert_eq!(read(row.repeat(4096)).unwrap().rows.len(), 4096);
    for (outcome, reason) in [
        (read(row.repeat(4097)), "more than 4096 rows"),
        (TunerFile::read(Path::new("/dev/zero")), "larger than 1 MiB"),
        (TunerFile::read(Path::new("/")), "directory"),
        (read(b"PK\x03\x04\0\0"), "save it as CSV"),
        (
            read("coll,min,max,algo,proto,channels,ranks,hosts\n"),
            "on line 1, the header is not in NCCL's order",
        ),
    ] {
        let refusal = outcome.unwrap_err();
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn no_jumble_panics_and_every_row_reads_back() {
    let pieces =
        [",", ";", "\t", "\"", "#", "\n", "\r", "-1", "9", "k", " ", "@", "/", "é", "\u{feff}", ".0"];
    let (mut random, mut rows) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..1000 {
        let mut text = CLEAN.to_owned();
        let mut places: Vec<_> = (0..4).map(|_| random.usize(..CLEAN.len())).collect();
        places.sort();
        places.into_iter().rev().for_each(|place| text.insert_str(place, random.choice(pieces).unwrap()));
        let file = TunerFile::parse(&text).unwrap();
        let again =
            TunerFile::parse(&file.rows.iter().map(|row| format!("{row}\n")).collect::<String>()).unwrap();
        assert_eq!(again.digest(), file.digest(), "{text}");
        rows += file.rows.len();
    }
    assert!(rows > 500);
}
