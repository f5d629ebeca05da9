//! The algorithms, one family a file.

pub(crate) mod linear;
pub(crate) mod star;
pub(crate) mod two_shot;
