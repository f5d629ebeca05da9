//! The in-tree components as one shared object. Under the name `libtutti_<kind>_<name>.so` it is
//! the plugin of that component, so all of them cost one link and share one copy of the engine.

#[cfg(feature = "host")]
use tutti_builtin as _;
use tutti_extra as _;

tutti_plugin::export!();
