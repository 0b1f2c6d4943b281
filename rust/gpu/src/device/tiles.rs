//! The tile sizes that kernels may run at. `tiles.json` holds them, each kernel's in order of
//! preference, and a launch takes the first that suits its shape and fits the device.
//!
//! A card's profile may replace some lists, then what `cuca tune` found, and at last [`OVERRIDE`].

use cuca_graph::{Error, Result};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::ops::matmul::gemm::Tiling;
use crate::ops::matmul::nvidia::plan::Costs;
use crate::ops::matmul::nvidia::spread::Sizes;

/// JSON whose lists replace those of `tiles.json`. It is for developers: kernels trust these sizes as
/// they do their own source.
const OVERRIDE: &str = "CUCA_GPU_TILES";

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tiles {
    /// Products, from the largest tile to the smallest. No tile has over 256 tokens.
    pub wgmma: Vec<WarpgroupTile>,
    /// For up to 256 tokens the choice goes by these costs.
    pub wgmma_narrow: Vec<WarpgroupTile>,
    pub wgmma_costs: Costs,
    /// For experts, from narrow to wide.
    pub wgmma_grouped: Vec<WarpgroupTile>,
    pub mma_small_batch: Sizes,
    /// The most of a cube's narrow planes that it asks the L2 cache for at its start: see `ring`.
    pub strips_kib: usize,
    /// On Hopper, experts with up to so many tokens take that kernel.
    pub small_experts: usize,
    /// Cubes for each core that a product in other tiles of up to 32 tokens is split into.
    pub small_cubes: usize,
    /// With so many experts for each pair of a token and an expert, few pairs share one, and `matvec`
    /// reads an expert for each pair.
    pub experts_per_pair: usize,
    pub mma_pipelined: Vec<PlaneTile>,
    pub gemm: Vec<Tiling>,
    /// With matrix units of 8 rows, or under 48 KiB of shared memory.
    pub gemm_small_card: Vec<Tiling>,
    /// Without matrix units.
    pub gemm_lanes: Vec<Tiling>,
    pub gemm_software: Vec<Tiling>,
    /// For quantized weights at the levels `mma` and `lanes`. Where one is empty, halves are multiplied.
    pub int8_mma: Vec<PlaneTile>,
    pub int8_lanes: Vec<PlaneTile>,
    /// Of a cube of `attend` that has one head and a short context to itself.
    pub attend_units: usize,
    pub flash: Vec<AttentionTile>,
    /// These have 8 planes.
    pub flash_wgmma: Vec<AttentionTile>,
    pub flash_mma: Vec<AttentionTile>,
    pub decode_mma: Vec<AttentionTile>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WarpgroupTile {
    pub tokens: usize,
    /// Warpgroups, of 64 rows each.
    pub groups: usize,
    /// Of the input in shared memory, and the steps in each.
    pub stages: usize,
    pub depth: usize,
    /// The fewest tokens that it is for: a wide tile is partly empty, which costs a short step more.
    #[serde(default)]
    pub from: usize,
    /// KiB of shared memory for each plane's weights; with none they wait in registers.
    #[serde(default)]
    pub ring: usize,
    /// The parts that a step is unpacked in.
    pub parts: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PlaneTile {
    pub tokens: usize,
    /// Of 16 rows each, or for `gemm_int8` of 32.
    pub planes: usize,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttentionTile {
    /// The widest head that it is for, if any.
    head: Option<usize>,
    pub planes: usize,
    pub keys: usize,
    /// For `decode_mma`: only with a quantized cache, which takes fewer registers. With over 8 planes, any
    /// tile is only for up to 8 queries.
    #[serde(default)]
    pub light: bool,
    /// For `decode_mma`: only over a short context, with so many cubes for each core.
    #[serde(default)]
    pub crowd: usize,
}

/// The entries for heads of `columns` columns.
pub fn for_head(tiles: &[AttentionTile], columns: usize) -> impl Iterator<Item = &AttentionTile> {
    tiles.iter().filter(move |tile| tile.head.is_none_or(|widest| columns <= widest))
}

impl Tiles {
    /// With the lists of each of `replacements` in turn.
    pub fn load(replacements: [&Map<String, Value>; 2]) -> Result<Self> {
        Self::with(replacements, &std::env::var(OVERRIDE).unwrap_or_else(|_| "{}".into()))
            .map_err(|error| Error::Config(format!("{OVERRIDE} is no table of tiles: {error}")))
    }

    fn with(replacements: [&Map<String, Value>; 2], last: &str) -> serde_json::Result<Self> {
        let mut lists = table(replacements);
        lists.extend(serde_json::from_str::<Map<_, _>>(last)?);
        serde_json::from_value(lists.into())
    }
}

/// `tiles.json`, with the lists of each of `replacements` in turn.
pub fn table<const N: usize>(replacements: [&Map<String, Value>; N]) -> Map<String, Value> {
    let mut lists: Map<String, Value> =
        serde_json::from_str(include_str!("tiles.json")).expect("a test reads this table");
    lists.extend(replacements.into_iter().flat_map(Map::clone));
    lists
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_override_replaces_only_the_lists_that_it_names() {
        let with = |last| Tiles::with([&Map::new(); 2], last);
        let tiles = with(r#"{"flash": [{"head": 64, "planes": 2, "keys": 16}]}"#).unwrap();
        assert_eq!(for_head(&tiles.flash, 64).map(|tile| tile.planes).collect::<Vec<_>>(), [2]);
        assert_eq!(for_head(&tiles.flash, 80).count(), 0);
        assert_eq!(tiles.gemm, with("{}").unwrap().gemm);
        assert!(with(r#"{"flesh": []}"#).unwrap_err().to_string().contains("flesh"));
    }
}
