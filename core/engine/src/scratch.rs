//! Scratch memory, reused from one task to the next.

use tutti_component::{Allocation, Devices, MemoryType, Result};

/// The most bytes that idle scratch may hold on to.
const KEPT_BYTES: usize = 8 << 20;

/// Host memory that the device of each entry's memory type can reach too.
#[derive(Default)]
pub(crate) struct ScratchPool {
    idle: Vec<(MemoryType, Allocation)>,
}

impl ScratchPool {
    pub fn take(&mut self, devices: &Devices, memory: MemoryType, len: usize) -> Result<Allocation> {
        let fits =
            |(kind, allocation): &(MemoryType, Allocation)| *kind == memory && allocation.span().len() >= len;
        // The latest is the likeliest to be in the cache.
        match self.idle.iter().rposition(fits) {
            Some(index) => Ok(self.idle.remove(index).1),
            None => Allocation::new(devices.memory(memory)?, len.next_power_of_two(), MemoryType::Host),
        }
    }

    pub fn give_back(&mut self, memory: MemoryType, allocation: Allocation) {
        self.idle.push((memory, allocation));
        while self.idle.len() > 16
            || self.idle.iter().map(|(_, idle)| idle.span().len()).sum::<usize>() > KEPT_BYTES
        {
            self.idle.remove(0);
        }
    }
}
