//! Test doubles: a CL and two TLs that make offers and never open.

use tutti_component::CollType::{Allreduce, Barrier, Bcast};
use tutti_component::SettingType::{Bytes, Flag, Number, Pipeline, Ranged, Text};
use tutti_component::{
    AlgorithmInfo, Capabilities, CollectiveLayer, Composer, Manifest, MemoryTypes, Offer, Result, Setting,
    Settings, Setup, TeamShape, Transport, TransportLayer, bail, register,
};

pub const NAMES: [&str; 3] = ["staged", "far", "near"];

pub const RADIX: Setting = Setting::new("RADIX", Ranged { min: 2, max: 256 }, "auto", "A radix.").shared();
pub const PIPELINE: Setting = Setting::new("PIPELINE", Pipeline, "auto", "A pipeline.").shared();
pub const SMALL: Setting = Setting::new("SMALL", Bytes { min: 1, max: 1 << 30 }, "4096", "A limit.").shared();
pub const SPIN: Setting = Setting::new("SPIN", Flag, "y", "A flag.");
pub const IFACE: Setting = Setting::new("IFACE", Text, "", "A name.");
pub const RINGS: Setting =
    Setting::new("NCCL_MIN_NRINGS", Number { min: 1, max: 64 }, "auto", "A count.").foreign();

fn algorithms() -> Vec<AlgorithmInfo> {
    let rows =
        [(Allreduce, "knomial", 0), (Allreduce, "ring", 4), (Bcast, "knomial", 0), (Barrier, "tree", 0)];
    rows.map(|(collective, name, number)| AlgorithmInfo { collective, name, number, summary: "" }).into()
}

/// Serves host memory at 50: allreduce by `knomial` up to `SMALL` and by `ring` at any size, and
/// bcast up to 1 MiB.
struct Near;

impl TransportLayer for Near {
    fn manifest(&self) -> Manifest {
        let settings = vec![RADIX, PIPELINE, SMALL, SPIN, IFACE, RINGS];
        Manifest { settings, algorithms: algorithms(), ..Manifest::new("near", "", 50) }
    }

    fn offers(&self, shape: &TeamShape, _: Capabilities, settings: &Settings) -> Vec<Offer> {
        let small = settings.number(&SMALL).unwrap_or(4096) as usize;
        let rows = [(Allreduce, small, 0), (Allreduce, usize::MAX, 1), (Bcast, 1 << 20, 2)];
        let offers = rows.map(|(collective, last, algorithm)| Offer {
            memory: MemoryTypes::HOST,
            bytes: 0..=last,
            ..Offer::always(collective, 50, algorithm)
        });
        if shape.size > 1 { offers.into() } else { Vec::new() }
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Transport>> {
        bail!(NotSupported, "a double")
    }
}

/// Serves every memory type and size at 10.
struct Far;

impl TransportLayer for Far {
    fn manifest(&self) -> Manifest {
        Manifest { algorithms: algorithms(), ..Manifest::new("far", "", 10) }
    }

    fn offers(&self, _: &TeamShape, _: Capabilities, _: &Settings) -> Vec<Offer> {
        vec![Offer::always(Allreduce, 10, 0), Offer::always(Bcast, 10, 2), Offer::always(Barrier, 10, 3)]
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Transport>> {
        bail!(NotSupported, "a double")
    }
}

/// Offers allreduce at 50, and names no algorithm.
struct Staged;

impl CollectiveLayer for Staged {
    fn manifest(&self) -> Manifest {
        Manifest::new("staged", "", 50)
    }

    fn offers(&self, _: &TeamShape, _: &Settings) -> Vec<Offer> {
        vec![Offer::always(Allreduce, 50, 0)]
    }

    fn open(&self, _: &Setup<'_>) -> Result<Box<dyn Composer>> {
        bail!(NotSupported, "a double")
    }
}

register!(Tl, Near);
register!(Tl, Far);
register!(Cl, Staged);
