//! What a device offers. Every size that the kernels run at is derived from this.

use std::sync::Arc;

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::Client;
use cuca_graph::{Error, Result};

use super::tiles::Tiles;
use crate::ops::common::math::BlockShape;
use crate::ops::matmul::gemm::MatrixUnit;
use crate::weights::layout::TILE;
use crate::{Card, Kind};

/// Names the highest [`Level`] to use, so that one card can test the kernels of lesser ones.
const LEVEL: &str = "CUCA_GPU_LEVEL";

/// What multiplies more than one token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Lanes,
    /// Matrix units, as CubeCL reaches them on every backend.
    Portable,
    /// The matrix instructions and asynchronous copies of Ampere and later cards.
    Mma,
    /// Hopper's asynchronous matrix instructions.
    Wgmma,
}

impl Level {
    fn allowed() -> Result<Self> {
        match std::env::var(LEVEL).as_deref() {
            Ok("lanes") => Ok(Self::Lanes),
            Ok("portable") => Ok(Self::Portable),
            Ok("mma") => Ok(Self::Mma),
            Ok("wgmma" | "") | Err(_) => Ok(Self::Wgmma),
            Ok(other) => Err(Error::Config(format!(
                "{LEVEL} must be lanes, portable, mma or wgmma, not `{other}`"
            ))),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Hardware {
    /// Lanes that are surely in one plane, at most 32.
    pub lanes: usize,
    pub max_units: usize,
    pub shared_bytes: usize,
    /// Multiprocessors.
    pub cores: usize,
    pub largest_buffer: usize,
    pub matrix_unit: Option<MatrixUnit>,
    pub level: Level,
    /// The compiler fits a kernel's registers to the size of its cube, as CUDA's does.
    pub fits_registers: bool,
    /// A CPU that plays a GPU: compiling is slow there, and large cubes gain nothing.
    pub software: bool,
    pub tiles: Arc<Tiles>,
}

impl Hardware {
    pub fn of(client: &Client, card: &Card) -> Result<Self> {
        let properties = client.properties();
        let hardware = &properties.hardware;
        let lanes = hardware.plane_size_min.min(32) as usize;
        if lanes < TILE {
            return Err(Error::Device(format!(
                "{} has subgroups of {lanes} lanes, and the tuned kernels need {TILE}: \
                 use kernels=\"burn\"",
                card.name
            )));
        }
        let (half, single) = (ElemType::Float(FloatKind::F16), ElemType::Float(FloatKind::F32));
        let shapes = properties.features.matmul.cmma.iter().filter(|shape| {
            (shape.a_type, shape.b_type, shape.cd_type) == (half, half, single)
                && [shape.m, shape.n, shape.k].iter().all(|size| [8, 16].contains(size))
                && shape.m as usize <= lanes
        });
        let allowed = Level::allowed()?;
        let matrix_unit = shapes
            .max_by_key(|shape| shape.m * shape.n * shape.k)
            .filter(|_| allowed > Level::Lanes)
            .map(|shape| MatrixUnit {
                m: shape.m as usize,
                n: shape.n as usize,
                k: shape.k as usize,
                plane: hardware.plane_size_max as usize,
                plane_is_fixed: hardware.plane_size_min == hardware.plane_size_max,
            });
        let level = match card.compute_capability {
            _ if matrix_unit.is_none() => Level::Lanes,

            Some((9, 0)) => Level::Wgmma,
            Some((8.., _)) => Level::Mma,
            _ => Level::Portable,
        };
        let software = card.kind == Kind::Software;
        let cores = hardware.num_streaming_multiprocessors.or(card.cores);
        Ok(Self {
            lanes,
            max_units: 1
                << hardware.max_units_per_cube.min(if software { 64 } else { 1024 }).ilog2(),
            shared_bytes: hardware.max_shared_memory_size,
            cores: cores.map_or(if software { 4 } else { 48 }, |cores| cores as usize),
            // Kernels index with 32 bits.
            largest_buffer: properties.memory.max_page_size.min((1 << 31) - 256) as usize,
            matrix_unit,
            level: level.min(allowed),
            fits_registers: card.compute_capability.is_some(),
            software,
            tiles: Arc::new(Tiles::load()?),
        })
    }

    /// A cube of about `units`, as the device allows.
    pub fn block(&self, units: usize) -> BlockShape {
        BlockShape {
            units: units.next_multiple_of(self.lanes).min(self.max_units),
            lanes: self.lanes,
        }
    }
}
