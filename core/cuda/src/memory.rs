//! Allocations, what a pointer is, and memory that other processes lend.

use std::ffi::c_void;
use std::ptr;

use bytemuck::{Pod, Zeroable};
use cudarc::driver::sys;
use tutti_component::{MemoryType, Result, Span, bail};

use crate::Gpu;
use crate::driver::{cu, driver};
use crate::gate::when_all_are_open;

/// One allocation of the driver. Host memory is pinned, and every GPU can reach it.
pub struct Block {
    gpu: &'static Gpu,
    span: Span,
    memory: MemoryType,
}

impl Block {
    /// Allocates `len` bytes, which must not be 0, on or for `gpu`.
    pub fn new(gpu: &'static Gpu, len: usize, memory: MemoryType) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the pointer is to a local, which is as wide as a host pointer.
        let mut allocate = || unsafe {
            match memory {
                MemoryType::Host => {
                    let flags = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;
                    cu!(cuMemHostAlloc((&raw mut address).cast(), len, flags))
                }
                MemoryType::Cuda => cu!(cuMemAlloc_v2(&mut address, len)),
                MemoryType::CudaManaged => {
                    cu!(cuMemAllocManaged(
                        &mut address,
                        len,
                        sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32
                    ))
                }
                _ => bail!(NotSupported, "CUDA has no {memory} memory"),
            }
        };
        gpu.enter(&mut allocate).or_else(|_| {
            when_all_are_open(None);
            gpu.enter(allocate)
                .map_err(|error| error.during(format_args!("allocating {len} bytes of {memory} memory")))
        })?;
        // SAFETY: the memory is this block's until it is dropped.
        Ok(Self { gpu, span: unsafe { Span::new(address as usize, len) }, memory })
    }

    /// Lends the whole block until it is dropped.
    pub fn span(&self) -> Span {
        self.span
    }

    /// Whether it is of this type, and as good as one allocated on or for `gpu`.
    pub fn suits(&self, gpu: &Gpu, memory: MemoryType) -> bool {
        self.memory == memory && (memory == MemoryType::Host || self.gpu.ordinal == gpu.ordinal)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let Self { gpu, span, memory } = *self;
        // SAFETY: `new` allocated it in this way, and the loan has ended.
        let free = move || unsafe {
            match memory {
                MemoryType::Host => cu!(cuMemFreeHost(span.as_ptr().cast())),
                _ => cu!(cuMemFree_v2(span.address() as u64)),
            }
        };
        when_all_are_open(Some(Box::new(move || _ = gpu.enter(free))));
    }
}

/// The allocation that a device address lies in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Region {
    /// The ordinal of its GPU.
    pub device: u32,
    /// No other allocation of this process has it, even at the same address.
    pub id: u64,
    start: usize,
    len: usize,
    is_exportable: bool,
}

/// What kind of memory a span is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// Host memory that no kernel can reach.
    Pageable,
    /// Host memory that every kernel can reach.
    Pinned,
    /// A GPU's own.
    Device(Region),
    /// Managed memory, with the ordinal of the GPU that it was allocated for.
    Managed(u32),
}

impl Location {
    /// The kind of the `len` bytes at `address`. It creates no context.
    pub fn of(address: usize, len: usize) -> Self {
        use sys::CUpointer_attribute::*;
        let mut wanted = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_BUFFER_ID,
            CU_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            CU_POINTER_ATTRIBUTE_RANGE_SIZE,
            CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
        ];
        // Each answer has at most 8 bytes, and every machine with CUDA is little-endian.
        let mut answers = [0u64; 7];
        let first = answers.as_mut_ptr();
        let mut places: [*mut c_void; 7] = std::array::from_fn(|index| first.wrapping_add(index).cast());
        // SAFETY: the pointers are to locals, and the address is not read through.
        let ask = |_| unsafe {
            cu!(cuPointerGetAttributes(7, wanted.as_mut_ptr(), places.as_mut_ptr(), address as u64))
        };
        if driver().and_then(ask).is_err() {
            return Self::Pageable;
        }
        let [memory, is_managed, device, id, start, size, is_exportable] = answers;
        let (device, start, size) = (device as u32, start as usize, size as usize);
        let is_within = address.checked_sub(start).is_some_and(|offset| offset.saturating_add(len) <= size);
        match memory as u32 {
            _ if is_managed != 0 => Self::Managed(device),
            kind if kind == sys::CUmemorytype::CU_MEMORYTYPE_DEVICE as u32 => Self::Device(Region {
                device,
                id,
                start,
                len: size,
                is_exportable: is_exportable != 0 && is_within,
            }),
            kind if kind == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32 && is_within => Self::Pinned,
            _ => Self::Pageable,
        }
    }

    /// The kind of a span.
    pub fn of_span(span: Span) -> Self {
        Self::of(span.address(), span.len())
    }

    /// The ordinal of its GPU, unless it is host memory.
    pub fn device(self) -> Option<u32> {
        match self {
            Self::Device(Region { device, .. }) | Self::Managed(device) => Some(device),
            Self::Pageable | Self::Pinned => None,
        }
    }
}

/// What another process needs in order to map an allocation.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Export {
    /// See [`Region::id`].
    pub id: u64,
    /// Where it starts in its own process.
    pub start: u64,
    /// Its length, or 0 if it cannot be mapped.
    pub len: u64,
    handle: [u64; 8],
}

impl Region {
    /// Describes it for other processes. Memory from a pool or from `cuMemMap` has no such handle.
    pub fn export(&self) -> Export {
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the pointer is to a local.
        let ask = |gpu: &Gpu| gpu.enter(|| unsafe { cu!(cuIpcGetMemHandle(&mut handle, self.start as u64)) });
        let len =
            if self.is_exportable && Gpu::get(self.device).and_then(ask).is_ok() { self.len } else { 0 };
        Export {
            id: self.id,
            start: self.start as u64,
            len: len as u64,
            handle: bytemuck::cast(handle.reserved),
        }
    }
}

/// Another process's allocation, mapped for one GPU of this process.
pub struct Import {
    gpu: &'static Gpu,
    span: Span,
}

impl Import {
    /// Maps an allocation that still exists.
    pub fn new(gpu: &'static Gpu, export: &Export) -> Result<Self> {
        let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(export.handle) };
        let (mut address, mut len) = (0, 0);
        // SAFETY: the driver checks the handle, and the length is the driver's word and not the peer's.
        gpu.enter(|| unsafe {
            let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
            cu!(cuIpcOpenMemHandle_v2(&mut address, handle, flags))?;
            let mut import = Self { gpu, span: Span::new(address as usize, 0) };
            let mut start = 0;
            cu!(cuMemGetAddressRange_v2(&mut start, &mut len, address))?;
            import.span = Span::new(address as usize, len - (address - start) as usize);
            Ok(import)
        })
    }

    /// Lends the mapping until it is dropped.
    pub fn span(&self) -> Span {
        self.span
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let Self { gpu, span } = *self;
        // SAFETY: `new` opened it, and the loan has ended.
        let close = move || unsafe { cu!(cuIpcCloseMemHandle(span.address() as u64)) };
        when_all_are_open(Some(Box::new(move || _ = gpu.enter(close))));
    }
}

/// Host memory that GPUs can reach until this is dropped.
pub struct Registration {
    gpu: &'static Gpu,
    host: Span,
    owner: Option<Box<dyn Send>>,
}

impl Registration {
    /// Pins `host`, and keeps the `owner` of that memory until the driver has let go of it.
    pub fn new(gpu: &'static Gpu, host: Span, owner: impl Send + 'static) -> Result<Self> {
        let flags = sys::CU_MEMHOSTREGISTER_PORTABLE | sys::CU_MEMHOSTREGISTER_DEVICEMAP;
        // SAFETY: the span is on loan.
        gpu.enter(|| unsafe { cu!(cuMemHostRegister_v2(host.as_ptr().cast(), host.len(), flags)) })?;
        Ok(Self { gpu, host, owner: Some(Box::new(owner)) })
    }

    /// The memory as `gpu` sees it.
    pub fn seen_from(&self, gpu: &Gpu) -> Result<Span> {
        let mut address = 0;
        // SAFETY: the pointer is to a local, and the result is another address of the same loan.
        gpu.enter(|| unsafe {
            cu!(cuMemHostGetDevicePointer_v2(&mut address, self.host.as_ptr().cast(), 0))?;
            Ok(Span::new(address as usize, self.host.len()))
        })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (gpu, address, owner) = (self.gpu, self.host.address(), self.owner.take());
        when_all_are_open(Some(Box::new(move || {
            // SAFETY: `new` registered it, and the owner has kept it mapped.
            _ = gpu.enter(|| unsafe { cu!(cuMemHostUnregister(ptr::with_exposed_provenance_mut(address))) });
            drop(owner);
        })));
    }
}
