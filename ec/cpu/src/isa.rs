//! Which instruction sets this processor has.

use crate::table::Table;
use crate::vector;

/// The values of the `ISA` setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "lowercase")]
pub(crate) enum Isa {
    Auto,
    Portable,
    Avx2,
    Avx512,
    Neon,
}

impl Isa {
    /// This set and its kernels if the processor has it, and otherwise the best that it has.
    pub fn or_best(self) -> (Self, Table) {
        let mut preferred = [self, Self::Avx512, Self::Avx2, Self::Neon, Self::Portable].into_iter();
        preferred.find_map(|isa| Some((isa, isa.table()?))).expect("portable kernels run anywhere")
    }

    fn table(self) -> Option<Table> {
        match self {
            Self::Portable => Table::new::<vector::Portable, vector::Portable>(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Table::new::<vector::Avx2, vector::Avx2>(),
            // Waking the 512-bit units costs more than they save on a few bytes.
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Table::new::<vector::Avx2, vector::Avx512>(),
            #[cfg(target_arch = "aarch64")]
            Self::Neon => Table::new::<vector::Neon, vector::Neon>(),
            _ => None,
        }
    }
}
