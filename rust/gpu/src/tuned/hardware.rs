//! What a device offers. Every size that the kernels run at is derived from this.

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::Client;
use cuca_graph::{Error, Result};

use super::kernels::gemm::MatrixUnit;
use super::kernels::math::Crew;
use super::layout::TILE;
use crate::{Card, Kind};

/// Set to 1 to multiply prompts on plain lanes, as a device without matrix units does.
const NO_MATRIX_UNITS: &str = "CUCA_NO_MATRIX_UNITS";

#[derive(Clone, Copy, Debug)]
pub struct Hardware {
    /// Lanes that are surely in one plane, at most 32.
    pub lanes: usize,
    pub max_units: usize,
    pub shared_bytes: usize,
    /// Multiprocessors.
    pub cores: usize,
    pub largest_buffer: usize,
    pub matrix_unit: Option<MatrixUnit>,
    /// Hopper's asynchronous matrix instructions.
    pub warpgroups: bool,
    /// The compiler fits a kernel's registers to the size of its cube, as CUDA's does.
    pub fits_registers: bool,
    /// A CPU that plays a GPU: compiling is slow there, and large cubes gain nothing.
    pub software: bool,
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
        let matrix_unit = shapes
            .max_by_key(|shape| shape.m * shape.n * shape.k)
            .filter(|_| std::env::var_os(NO_MATRIX_UNITS).is_none_or(|value| value != "1"))
            .map(|shape| MatrixUnit {
                m: shape.m as usize,
                n: shape.n as usize,
                k: shape.k as usize,
                plane: hardware.plane_size_max as usize,
                plane_is_fixed: hardware.plane_size_min == hardware.plane_size_max,
            });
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
            warpgroups: matrix_unit.is_some() && card.compute_capability == Some((9, 0)),
            fits_registers: card.compute_capability.is_some(),
            software,
        })
    }

    /// A cube of about `units`, as the device allows.
    pub fn crew(&self, units: usize) -> Crew {
        Crew { units: units.next_multiple_of(self.lanes).min(self.max_units), lanes: self.lanes }
    }
}
