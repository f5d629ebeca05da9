//! Test doubles: plugins in Rust that compose, fail and panic.

mod panicky;
mod two_stage;

tutti_plugin::export!();
