//! The components that this process can use.

use std::fmt;
use std::sync::LazyLock;

use tutti_builtin as _;
use tutti_component::{Component, Kind, Manifest};

/// A component with its description.
#[derive(Clone)]
pub struct Entry {
    /// The component.
    pub component: Component,
    /// Its description.
    pub manifest: Manifest,
}

impl Entry {
    /// Reads the description of `component`.
    pub fn new(component: Component) -> Self {
        Self { component, manifest: component.manifest() }
    }

    /// The component's kind.
    pub fn kind(&self) -> Kind {
        self.component.kind()
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.kind(), self.manifest.name)
    }
}

/// Every component, sorted by kind and name so that ties break alike on all ranks.
pub fn components() -> &'static [Entry] {
    static COMPONENTS: LazyLock<Vec<Entry>> = LazyLock::new(|| {
        let mut entries: Vec<Entry> = Component::linked().map(Entry::new).collect();
        entries.sort_by_key(|entry| (entry.kind(), entry.manifest.name));
        entries
    });
    &COMPONENTS
}
