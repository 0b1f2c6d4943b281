//! Which instruction set the kernels use.

use cuca_graph::{Error, Result};

#[cfg(target_arch = "aarch64")]
use crate::simd::neon::Neon;
#[cfg(target_arch = "x86_64")]
use crate::simd::{avx2::Avx2, avx512::Avx512};

const VARIABLE: &str = "CUCA_CPU_LEVEL";

/// An instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Level(pub(crate) Kind);

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(Neon),
}

impl Level {
    /// The best first.
    pub fn available() -> Vec<Self> {
        let kinds = [
            #[cfg(target_arch = "x86_64")]
            Avx512::detect_amx().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Kind::Avx512),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect_vnni().map(Kind::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Kind::Avx2),
            #[cfg(target_arch = "aarch64")]
            Neon::detect_i8mm().map(Kind::Neon),
            #[cfg(target_arch = "aarch64")]
            Neon::detect().map(Kind::Neon),
            Some(Kind::Plain),
        ];
        kinds.into_iter().flatten().map(Self).collect()
    }

    /// The one that `CUCA_CPU_LEVEL` names, or else the best.
    pub fn chosen() -> Result<Self> {
        let levels = Self::available();
        let Some(wanted) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else {
            return Ok(levels[0]);
        };
        let found = levels.iter().find(|level| wanted.eq_ignore_ascii_case(level.name()));
        found.copied().ok_or_else(|| {
            let names: Vec<_> = levels.iter().map(|level| level.name()).collect();
            Error::Config(format!(
                "{VARIABLE} is {wanted:?}, but this processor's levels are: {}",
                names.join(", ")
            ))
        })
    }

    pub fn name(self) -> &'static str {
        match self.0 {
            Kind::Plain => "plain",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => simd.with_vnni().map_or("avx2", |_| "avxvnni"),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) if simd.has_amx() => "amx",
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(simd) => {
                if simd.has_i8mm() {
                    "i8mm"
                } else {
                    "neon"
                }
            }
        }
    }
}

/// The level that a load would use. Where `CUCA_CPU_LEVEL` would fail it, the processor's best.
pub fn simd_level() -> &'static str {
    Level::chosen().unwrap_or_else(|_| Level::available()[0]).name()
}
