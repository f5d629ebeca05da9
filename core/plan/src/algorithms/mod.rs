//! The algorithms, one family a file. Every file of this directory is a module.

automod::dir!(pub(crate) "src/algorithms");
