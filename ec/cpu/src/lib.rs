//! `ec/cpu`: copies and reductions of host memory, with SIMD kernels chosen at run time.
//!
//! A reduction reads all its sources in one pass and writes each result once. Every instruction
//! set gives the same bits, under these rules:
//!
//! - A result that is NaN is the positive quiet NaN with no payload.
//! - `max` and `min` give NaN if any operand is NaN, and order -0 below +0.
//! - A complex product is (*ac* − *bd*) + (*ad* + *bc*)*i*, with each step rounded.
//! - The six padding bytes of an x87 `long double` are written as zeros.
//!
//! A reduction rounds to nearest and keeps subnormals, whatever the calling thread's modes are.

#[allow(unsafe_code)]
mod executor;
mod fold;
#[allow(unsafe_code)]
mod generic;
mod isa;
#[allow(unsafe_code)]
mod kernel;
mod long_double;
#[allow(unsafe_code)]
mod modes;
mod table;
#[allow(unsafe_code)]
mod threads;
#[allow(unsafe_code)]
mod value_index;
#[allow(unsafe_code)]
mod vector;
mod wide;

use std::sync::Arc;

use strum::VariantNames;
use tutti_component::{
    ExecutionComponent, Executor, Manifest, Result, Setting, SettingType, Settings, error, register,
};

use isa::Isa;
pub use threads::with_threads;

const ISA: Setting = Setting::new(
    "ISA",
    SettingType::Choice(Isa::VARIANTS),
    "auto",
    "The widest instruction set that reductions use. Results are the same with each.",
);

/// The execution component for host memory.
#[derive(Clone, Copy, Debug)]
pub struct Cpu;

register!(Ec, Cpu);

impl ExecutionComponent for Cpu {
    fn manifest(&self) -> Manifest {
        let summary = "Reduces and copies host memory with SIMD instructions";
        Manifest { settings: vec![ISA], ..Manifest::new("cpu", summary, 10) }
    }

    fn open(&self, settings: &Settings) -> Result<Arc<dyn Executor>> {
        let name = settings.text(&ISA);
        let wanted: Isa = name.parse().map_err(|_| error!(InvalidParam, "{name} is no instruction set"))?;
        let (isa, table) = wanted.or_best();
        if isa != wanted && wanted != Isa::Auto {
            tracing::warn!("UCC_EC_CPU_ISA asks for {wanted}, which this processor lacks; using {isa}");
        }
        tracing::debug!("ec/cpu uses {isa} kernels");
        Ok(Arc::new(threads::Splitting(executor::CpuExecutor::new(table))))
    }
}
