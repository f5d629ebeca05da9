//! Values that several commands take.

use strum::VariantArray;
use tutti::settings::parse_size;
use tutti_component::CollType;

/// A collective by UCC's name or by nccl-tests'.
pub fn collective(text: &str) -> Result<CollType, String> {
    let bare = |name: &str| name.to_ascii_lowercase().replace(['_', '-'], "").replace("broadcast", "bcast");
    let found = CollType::VARIANTS.iter().find(|kind| bare(&kind.to_string()) == bare(text));
    found.copied().ok_or_else(|| format!("the collectives are {}", listed(CollType::VARIANTS)))
}

/// A number of bytes such as `64K` or `1.5M`.
pub fn size(text: &str) -> Result<usize, String> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_alphabetic()).unwrap_or(text.len()));
    let bytes = match (number.parse::<f64>(), parse_size(&format!("1{unit}"))) {
        (Ok(number @ 0.0..), Ok(unit)) => number * unit as f64,
        _ => return Err("a size is a number such as 512, 64K, 1.5M or 2G".into()),
    };
    if bytes > (1u64 << 53) as f64 { Err("the largest size is 8192T".into()) } else { Ok(bytes as usize) }
}

/// `a, b, c`.
pub fn listed(items: impl IntoIterator<Item: ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_may_be_fractional() {
        assert_eq!(["8", "64k", "1.5M", "2GiB"].map(size), [8, 64 << 10, 3 << 19, 2 << 30].map(Ok));
        assert!(["", "-1", "K", "8Q", "inf", "1e9", "99999T"].map(size).iter().all(Result::is_err));
    }

    #[test]
    fn collectives_answer_to_both_spellings() {
        let kinds = ["all_reduce", "broadcast", "ReduceScatter"].map(collective);
        assert_eq!(kinds, [CollType::Allreduce, CollType::Bcast, CollType::ReduceScatter].map(Ok));
    }
}
