//! Rotary position embeddings.

use serde::Deserialize;

use crate::check::{Verdict, Walk, entry, equal, positive, require};
use crate::*;

/// Turns pair `i` of each head by `(position + lead) * frequencies[i]` radians (an f32 product), and
/// multiplies it by `magnitude`. Columns from `2 * frequencies.len()` on are left alone. The position
/// is the row's [rotary one](crate::Span::rotary).
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    pub frequencies: ConstantId,
    pub pairs: Pairs,
    pub magnitude: f32,
    #[serde(default)]
    pub lead: u8,
    pub long: Option<LongRope>,
    /// For M-RoPE and 2-D RoPE: which of a row's rotary positions each pair takes. Else the first.
    pub axes: Option<ConstantId>,
    /// The gains of the queries' and keys' norms multiply the turned head, as in Hunyuan.
    #[serde(default)]
    pub before_gains: bool,
}

/// LongRoPE's second set of frequencies, which a span chooses with
/// [`Span::long_rope`](crate::Span). A sequence of more than `after` tokens uses it at every position.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct LongRope {
    /// As many as the first set has.
    pub frequencies: ConstantId,
    pub magnitude: f32,
    pub after: usize,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "snake_case")]
pub enum Pairs {
    /// Columns `2i` and `2i + 1`.
    Adjacent,
    /// Columns `i` and `i + frequencies.len()`.
    Halves,
}

impl Rope {
    /// On the host: for each pair of a head, its angle's cosine and sine, times the magnitude.
    pub fn turns<'a>(
        &self,
        graph: &'a Graph,
        span: &Span,
        position: usize,
    ) -> impl Iterator<Item = (f32, f32)> + 'a {
        let (frequencies, magnitude) = match self.long.filter(|_| span.long_rope) {
            Some(long) => (long.frequencies, long.magnitude),
            None => (self.frequencies, self.magnitude),
        };
        let positions = span.rotary_at(position).map(|at| at.wrapping_add(self.lead.into()) as f32);
        let axes = self.axes.map(|axes| &graph.constants[axes]);
        graph.constants[frequencies].iter().enumerate().map(move |(pair, frequency)| {
            let axis = axes.map_or(0, |axes| axes[pair] as usize);
            let (sine, cosine) = (positions[axis] * frequency).sin_cos();
            (cosine * magnitude, sine * magnitude)
        })
    }

    pub(super) fn check(&self, walk: &Walk, head_size: usize) -> Verdict {
        let pairs = entry("constant", &walk.graph.constants, self.frequencies)?.len();
        let fits = (1..=head_size / 2).contains(&pairs);
        require!(fits, "RoPE cannot turn {pairs} pairs in a head of {head_size}");
        if let Some(long) = self.long {
            walk.constant("LongRoPE's frequencies", Some(long.frequencies), pairs)?;
            positive("LongRoPE's magnitude", long.magnitude)?;
            let first = walk.graph.long_rope_after().unwrap_or(long.after);
            equal("the length at which LongRoPE starts", long.after, first)?;
        }
        walk.constant("RoPE's axes", self.axes, pairs)?;
        for &axis in self.axes.iter().flat_map(|&axes| &walk.graph.constants[axes]) {
            require!((0..AXES).any(|known| known as f32 == axis), "RoPE has no axis {axis}");
        }
        positive("RoPE's magnitude", self.magnitude)
    }
}
