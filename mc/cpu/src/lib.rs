//! `mc/cpu`: host memory from the process's allocator.

#[allow(unsafe_code)]
mod allocator;

use std::sync::Arc;

use tutti_component::{Manifest, Memory, MemoryComponent, Result, Settings, register};

/// The memory component for host memory.
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

register!(Mc, Cpu);

impl MemoryComponent for Cpu {
    fn manifest(&self) -> Manifest {
        Manifest::new("cpu", "Allocates and copies host memory", 10)
    }

    fn open(&self, _: &Settings) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(allocator::Allocator))
    }
}
