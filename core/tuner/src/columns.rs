//! Which cell of a line holds which field.

use std::array;

use crate::fields::{self, is_spelling_of};

pub const COLUMNS: usize = 10;
/// The first so many columns may not be left out.
pub const REQUIRED: usize = 8;

/// What a header may call each column. Messages use the first.
pub const NAMES: [&[&str]; COLUMNS] = [
    &["collective", "collective_type", "coll_type", "coll"],
    &["min_bytes", "min_size", "min"],
    &["max_bytes", "max_size", "max"],
    &["algorithm", "algo"],
    &["protocol", "proto"],
    &["channels", "nChannels"],
    &["nNodes", "nodes"],
    &["nRanks", "ranks"],
    &["numPipeOps", "pipeOps"],
    &["regBuff"],
];

/// NCCL's order of columns, or the one that a header gives.
pub struct Columns {
    places: [Option<usize>; COLUMNS],
    width: usize,
}

impl Columns {
    pub fn standard() -> Self {
        Self { places: array::from_fn(Some), width: COLUMNS }
    }

    /// `None` unless these cells are a header. It is an error if the order is not NCCL's and cannot be told.
    pub fn of_header(cells: &[String]) -> Option<Result<Self, String>> {
        let is_data =
            |cell: &String| cell.contains(|c: char| c.is_ascii_digit()) || fields::collective(cell).is_some();
        if cells.len() < REQUIRED || cells.iter().any(is_data) {
            return None;
        }
        let places = NAMES
            .map(|names| cells.iter().position(|cell| names.iter().any(|name| is_spelling_of(name, cell))));
        let width = cells.len().max(COLUMNS);
        if places.iter().all(Option::is_none) {
            None
        } else if (0..).zip(places).all(|(column, place)| place.is_none_or(|place| place == column)) {
            Some(Ok(Self { width, ..Self::standard() }))
        } else if let Some(missing) = places[..REQUIRED].iter().position(Option::is_none) {
            Some(Err(format!("the header is not in NCCL's order, and has no column {}", NAMES[missing][0])))
        } else {
            Some(Ok(Self { places, width: cells.len() }))
        }
    }

    /// The fields of a row in NCCL's order.
    pub fn fields<'a>(&self, cells: &'a [String]) -> Result<[&'a str; COLUMNS], String> {
        match cells.len() {
            count if count < REQUIRED => Err(format!("it has {count} field(s), and needs {REQUIRED}")),
            count if count > self.width => {
                Err(format!("it has {count} fields, and may have {}; a comment starts with #", self.width))
            }
            _ => Ok(self
                .places
                .map(|place| place.and_then(|place| cells.get(place)).map_or("", String::as_str))),
        }
    }
}
