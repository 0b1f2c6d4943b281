//! What we know of each class of device, beyond what its driver says. `profiles.json` holds it.
//!
//! | Profile | Cards |
//! |---|---|
//! | `pascal` | NVIDIA's without matrix units, the GTX 16 series included |
//! | `turing`, `geforce`, `ampere`, `hopper` | On CUDA. `geforce` is RTX 30 and later, and `ampere` all others from then on |
//! | `nvidia` | On Vulkan, with matrix units |
//! | `gcn`, `cdna`, `rdna2`, `rdna3`, `rdna4` | AMD's. Some drivers list matrix units for `gcn` and `rdna2`, and emulate them |
//! | `xe`, `xe2` | Intel's up to Arc A, whose matrix units are slower than its lanes; and later ones |

use std::collections::BTreeMap;
use std::sync::LazyLock;

use cuca_graph::{Error, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Names a profile whose limits and kernels to use, so that one card can test those of another.
const LIKE: &str = "CUCA_GPU_LIKE";

/// What multiplies more than one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    #[default]
    Lanes,
    /// Matrix units, as CubeCL reaches them on every backend.
    Portable,
    /// The matrix instructions and asynchronous copies of Ampere and later cards.
    Mma,
    /// Hopper's asynchronous matrix instructions.
    Wgmma,
}

#[derive(Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// The highest that is worth using.
    pub level: Level,
    /// These three describe a small card of the class. They stand in where a driver does not tell
    /// its multiprocessors, and for [`LIKE`].
    pub cores: usize,
    pub shared_kib: usize,
    /// The driver picks a kernel's subgroup size from a range.
    #[serde(default)]
    pub subgroups_vary: bool,
    /// It has no instruction for a dot product of bytes, so one token is multiplied in floats.
    #[serde(default)]
    pub emulates_dots: bool,
    /// A submission that the system aborted is reported as done: see `cubecl_ext::receipts`.
    #[serde(default)]
    pub hides_aborts: bool,
    /// Lists that replace those of `tiles.json`.
    #[serde(default)]
    pub tiles: Map<String, Value>,
}

static PROFILES: LazyLock<BTreeMap<&str, Profile>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("profiles.json")).expect("a test reads this table")
});

impl Profile {
    pub fn named(name: &str) -> &'static Self {
        PROFILES.get(name).unwrap_or(&PROFILES["other"])
    }

    /// The one that [`LIKE`] names.
    pub fn imitated() -> Result<Option<&'static Self>> {
        let name = std::env::var(LIKE).ok().filter(|name| !name.is_empty());
        let unknown = |name| {
            Error::Config(format!("{LIKE} must be one of {:?}, not `{name}`", PROFILES.keys()))
        };
        name.map(|name| PROFILES.get(&*name).ok_or_else(|| unknown(name))).transpose()
    }
}

/// On CUDA by its compute capability, and on Vulkan without one.
#[cfg(any(feature = "cuda", feature = "vulkan", test))]
pub fn nvidia(name: &str, capability: Option<(i32, i32)>) -> &'static str {
    // Turing's smallest chips report the same capability, but have no matrix units.
    const PLAIN: [&str; 7] = ["GTX", " MX", " T400", " T500", " T600", " T1000", " T1200"];
    match capability {
        _ if PLAIN.iter().any(|part| name.contains(part)) => "pascal",
        None => "nvidia",
        Some((..7, _)) => "pascal",
        Some((7, _)) => "turing",
        Some((9, 0)) => "hopper",
        Some(_) if name.contains("GeForce") => "geforce",
        Some(_) => "ampere",
    }
}

/// By the leading digits of its `gfx` name: 11 for `gfx1100`.
pub fn amd(generation: i32, integrated: bool) -> &'static str {
    match generation {
        9 if !integrated => "cdna",
        ..10 => "gcn",
        10 => "rdna2",
        11 => "rdna3",
        _ => "rdna4",
    }
}

/// What a Vulkan driver tells of a card that sets its class apart.
#[cfg(any(feature = "vulkan", test))]
pub struct VulkanFacts<'a> {
    pub name: &'a str,
    /// Its PCI ids.
    pub ids: (u32, u32),
    pub smallest_subgroup: u32,
    /// It has an instruction for the dot product of signed with unsigned bytes.
    pub mixed_dots: bool,
}

#[cfg(any(feature = "vulkan", test))]
impl VulkanFacts<'_> {
    pub fn profile(&self) -> &'static str {
        match self.ids {
            (0x10de, _) => nvidia(self.name, None),
            (0x1002, _) if self.smallest_subgroup == 64 => "gcn",
            (0x1002, _) if !self.mixed_dots => "rdna2",
            (0x1002, 0x7550..0x75a0) => "rdna4",
            (0x1002, _) => "rdna3",
            (0x8086, _) if self.smallest_subgroup >= 16 => "xe2",
            (0x8086, _) => "xe",
            (0x106b, _) => "apple",
            _ => "other",
        }
    }
}

/// The fewest multiprocessors that a chip of this name has, where no driver tells them.
pub fn cores_by_name(profile: &str, name: &str, integrated: bool) -> usize {
    const APPLE: [(&str, usize); 3] = [("Ultra", 48), ("Max", 24), ("Pro", 14)];
    let (usual, size) =
        (Profile::named(profile).cores, APPLE.iter().find(|(size, _)| name.ends_with(size)));
    match size {
        Some(&(_, cores)) if profile == "apple" => cores,
        _ if integrated => usual.min(8),
        _ => usual,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn matrix_units_are_trusted_only_where_they_are_real_and_fast() {
        let level = |name, ids, smallest_subgroup, mixed_dots| {
            Profile::named(VulkanFacts { name, ids, smallest_subgroup, mixed_dots }.profile()).level
        };
        assert_eq!(level("AMD Radeon RX 6800", (0x1002, 0x73bf), 32, false), Level::Lanes);
        assert_eq!(level("AMD Radeon RX 7600", (0x1002, 0x7480), 32, true), Level::Portable);
        assert_eq!(level("Intel(R) Arc(TM) A770", (0x8086, 0x56a0), 8, true), Level::Lanes);
        assert_eq!(level("Intel(R) Arc(TM) B580", (0x8086, 0xe20b), 16, true), Level::Portable);
        assert_eq!(level("NVIDIA GeForce GTX 1660", (0x10de, 0x2184), 32, true), Level::Lanes);
        assert_eq!(level("NVIDIA H100 80GB HBM3", (0x10de, 0x2330), 32, true), Level::Portable);
        assert_eq!(Profile::named(amd(10, false)).level, Level::Lanes);
    }

    #[test]
    fn only_a_geforce_multiplies_prompts_in_bytes() {
        let bytes =
            |name| Profile::named(nvidia(name, Some((8, 9)))).tiles.contains_key("int8_mma");
        assert!(bytes("NVIDIA GeForce RTX 4060") && !bytes("NVIDIA L4"));
        assert_eq!(nvidia("Tesla T4", Some((7, 5))), "turing");
    }

    #[test]
    fn cores_follow_the_chip() {
        let apple = |name| cores_by_name("apple", name, true);
        assert_eq!([apple("Apple M2"), apple("Apple M3 Pro"), apple("Apple M4 Max")], [8, 14, 24]);
        assert!(cores_by_name("xe", "Iris", true) < cores_by_name("xe", "Arc", false));
    }
}
