//! The algorithms, one family a file.

pub(crate) mod one_shot;
