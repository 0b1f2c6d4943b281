//! What a device offers. Every size that the kernels run at is derived from this.

use std::sync::Arc;

use cubecl::ir::{ElemType, FloatKind};
use cubecl::prelude::Client;
use cuca_graph::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

pub use super::profile::Level;
use super::profile::{Profile, cores_by_name};
use super::tiles::Tiles;
use crate::ops::common::math::BlockShape;
use crate::ops::matmul::gemm::MatrixUnit;
use crate::weights::layout::TILE;
use crate::{Card, Kind};

/// Names the highest [`Level`] to use, so that one card can test the kernels of lesser ones.
const LEVEL: &str = "CUCA_GPU_LEVEL";

fn allowed_level() -> Result<Level> {
    let name = std::env::var(LEVEL).ok().filter(|name| !name.is_empty());
    name.map_or(Ok(Level::Wgmma), |name| {
        serde_json::from_value(name.as_str().into()).map_err(|_| {
            Error::Config(format!("{LEVEL} must be lanes, portable, mma or wgmma, not `{name}`"))
        })
    })
}

/// What was found out on this very card, by the self-check and by `cuca tune`.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct Tuning {
    /// The highest that works.
    pub level: Option<Level>,
    /// Lists that replace those of the card's profile.
    #[serde(default)]
    pub tiles: Map<String, Value>,
    /// Of a large product, in FLOP a second.
    pub rate: Option<f64>,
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
    /// A kernel can map a fragment's elements, and turn sums into an operand: `VK_NV_cooperative_matrix2`.
    pub maps_fragments: bool,
    pub level: Level,
    /// The compiler fits a kernel's registers to the size of its cube, as CUDA's does.
    pub fits_registers: bool,
    /// A CPU that plays a GPU: compiling is slow there, and large cubes gain nothing.
    pub software: bool,
    /// Its memory is the host's.
    pub unified: bool,
    /// These two are the [`Profile`]'s.
    pub emulates_dots: bool,
    pub hides_aborts: bool,
    /// See [`Tuning`]. Without one, steps and submissions are not cut.
    pub rate: Option<f64>,
    pub tiles: Arc<Tiles>,
}

impl Hardware {
    pub fn of(client: &Client, card: &Card, tuning: &Tuning) -> Result<Self> {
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
        let imitated = Profile::imitated()?;
        let profile = imitated.unwrap_or(Profile::named(card.profile));
        let level = allowed_level()?.min(card.level).min(profile.level);
        let level = tuning.level.map_or(level, |works| works.min(level));
        // A range that is wider than the true one takes the kernels through their other branch.
        let spread = if imitated.is_some_and(|other| other.subgroups_vary) { 2 } else { 1 };
        let widest = hardware.plane_size_max.max(spread * hardware.plane_size_min);
        let software = card.kind == Kind::Software;
        // Mesa's software driver offers matrices at any width, but can crash on them past 8 lanes.
        let has_matrices = level > Level::Lanes && !(software && lanes > 8);
        let matrix_unit = shapes
            .max_by_key(|shape| shape.m * shape.n * shape.k)
            .filter(|_| has_matrices)
            .map(|shape| MatrixUnit {
                m: shape.m as usize,
                n: shape.n as usize,
                k: shape.k as usize,
                plane: widest as usize,
                plane_is_fixed: hardware.plane_size_min == widest,
                stores_anywhere: card.device.starts_with("vulkan"),
            });
        let cores = hardware.num_streaming_multiprocessors.or(card.cores).map_or_else(
            || cores_by_name(card.profile, &card.name, card.kind == Kind::Integrated),
            |cores| cores as usize,
        );
        let shared_bytes = hardware.max_shared_memory_size;
        Ok(Self {
            lanes,
            max_units: 1
                << hardware.max_units_per_cube.min(if software { 64 } else { 1024 }).ilog2(),
            shared_bytes: imitated.map_or(shared_bytes, |it| shared_bytes.min(it.shared_kib << 10)),
            cores: imitated.map_or(cores, |it| cores.min(it.cores)),
            // Kernels index with 32 bits.
            largest_buffer: properties.memory.max_page_size.min((1 << 31) - 256) as usize,
            matrix_unit,
            maps_fragments: !properties.features.matmul.cube_mma.is_empty() && imitated.is_none(),
            level: if matrix_unit.is_some() { level } else { Level::Lanes },
            fits_registers: card.compute_capability.is_some(),
            software,
            unified: card.shared_memory,
            emulates_dots: profile.emulates_dots,
            hides_aborts: profile.hides_aborts,
            rate: tuning.rate,
            tiles: Arc::new(Tiles::load([&profile.tiles, &tuning.tiles])?),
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
