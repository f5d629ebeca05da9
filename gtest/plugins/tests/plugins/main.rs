//! Jobs of real processes that find plugins by their environment alone.

mod faults;
mod files;
mod running;
mod site;
