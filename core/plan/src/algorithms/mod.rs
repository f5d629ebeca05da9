//! The algorithms, one family a file.

pub(crate) mod batched;
pub(crate) mod bruck;
pub(crate) mod butterfly;
pub(crate) mod circulant;
pub(crate) mod dbt;
pub(crate) mod gathered;
pub(crate) mod knomial;
pub(crate) mod linear;
pub(crate) mod neighbor;
pub(crate) mod pat;
pub(crate) mod ring;
pub(crate) mod star;
pub(crate) mod two_shot;
