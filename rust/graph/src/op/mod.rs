//! The operations. Each is declared once: its mathematics, what it needs of a backend, and its
//! check. Python sends one as a dictionary, `{"kind": "norm", ...}`.

// A new operation must be a compile error wherever it needs handling.
#![deny(clippy::wildcard_enum_match_arm)]

mod attention;
mod delta;
mod epilogue;
mod experts;
mod formula;
mod matmul;
mod ngrams;
mod rope;
mod scan;
mod select;

use serde::Deserialize;

use crate::check::{HUGE, Verdict, Walk, entry, require, sizes};
use crate::{AXES, ConstantId, Needs, RecurrenceId, Rows, State, View, WeightId};
pub use attention::{Attention, Blocks, CacheWrite, Mask, PositionScale, Relative, Storage};
pub use delta::Delta;
pub use epilogue::{Activation, Epilogue, Factor};
pub use experts::{Experts, Groups, Route, Score};
pub use formula::{Binary, Formula, Read, Term, Unary};
pub use matmul::{Gate, HeadMatmul, Matmul, Projection};
pub use ngrams::{NgramHead, Ngrams};
pub use rope::{LongRope, Pairs, Rope};
pub use scan::Scan;
pub use select::Select;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(tag = "kind", rename_all = "snake_case", deny_unknown_fields)]
#[allow(clippy::large_enum_variant)] // a graph has some hundreds, and backends match on them
pub enum Op {
    /// The table's row for each token; row 0 for a [`Token::Given`](crate::Token).
    Embed {
        table: WeightId,
    },
    /// `x`, but for the rows of a [`Token::Given`](crate::Token). Those are their embedding's
    /// columns from `start` on: in place of `x`'s row, or `added` to it.
    Given {
        x: View,
        start: usize,
        added: bool,
    },
    /// Row `min(p, last)` of a table [rows, width], where `p` is the token's rotary position on `axis`:
    /// learned positions, and token types.
    Lookup {
        table: ConstantId,
        width: usize,
        axis: usize,
    },
    /// `x` itself: with an epilogue, any activation, sum or product.
    Map {
        x: View,
    },
    /// From [`Rows::Tokens`](crate::Rows) to the output rows.
    Pick {
        x: View,
    },
    /// Each output row is the `mean` of its span's token rows, or else the first of them.
    Pool {
        x: View,
        mean: bool,
    },
    /// A span's output row `r` is its token rows `r * rows..(r + 1) * rows`, side by side or else
    /// their `mean`: an image's patches become its tokens. Rows past the span's end repeat its last.
    Merge {
        x: View,
        rows: usize,
        mean: bool,
    },
    /// `out[t, j] = x[t, columns[j]]`: to repeat or reorder heads, or spread a gate over its head.
    Gather {
        x: View,
        columns: ConstantId,
    },
    /// Here the norm's gain may instead have a value for every column of `x`.
    Norm {
        x: View,
        norm: Norm,
    },
    /// `norm(x - mean(x)) + bias`, for each of the norm's groups apart.
    LayerNorm {
        x: View,
        norm: Norm,
        /// A value for each column of a group.
        bias: Option<ConstantId>,
    },
    Formula(Formula),
    Ngrams(Ngrams),
    Select(Select),
    Matmul(Matmul),
    HeadMatmul(HeadMatmul),
    Attention(Attention),
    Route(Route),
    Experts(Experts),
    /// Causal, by column: `out[t, c] = sum over j of kernel[c * taps + j] * x[t - taps + 1 + j, c]`,
    /// plus `bias[c]`. The state holds the last `taps - 1` rows of `x`.
    Conv {
        x: View,
        kernel: ConstantId,
        taps: usize,
        state: RecurrenceId,
        bias: Option<ConstantId>,
    },
    Delta(Delta),
    Scan(Scan),
}

impl Op {
    pub fn needs(&self) -> Needs {
        let every_token = Some(Rows::Tokens);
        match self {
            Self::Embed { table } => Needs {
                rows: every_token,
                reads_tokens: true,
                table: Some(*table),
                ..Needs::on(&[])
            },
            Self::Given { x, start, .. } => {
                let given = start.saturating_add(x.width);
                Needs { rows: every_token, reads_tokens: true, given, ..Needs::on(&[*x]) }
            }
            Self::Map { x } => Needs::on(&[*x]),
            Self::Lookup { table, .. } => Needs {
                rows: every_token,
                reads_tokens: true,
                constants: vec![Some(*table)],
                ..Needs::on(&[])
            },
            Self::Pick { x } | Self::Pool { x, .. } | Self::Merge { x, .. } => {
                Needs { rows: Some(Rows::Outputs), reads_tokens: true, ..Needs::on(&[*x]) }
            }
            Self::Gather { x, columns } => {
                Needs { constants: vec![Some(*columns)], ..Needs::on(&[*x]) }
            }
            Self::Norm { x, norm } => Needs { constants: vec![norm.gain], ..Needs::on(&[*x]) },
            Self::LayerNorm { x, norm, bias } => {
                Needs { constants: vec![norm.gain, *bias], ..Needs::on(&[*x]) }
            }
            Self::Formula(op) => op.needs(),
            Self::Ngrams(op) => op.needs(),
            Self::Select(op) => op.needs(),
            Self::Matmul(op) => op.needs(),
            Self::HeadMatmul(op) => op.needs(),
            Self::Attention(op) => op.needs(),
            Self::Route(op) => op.needs(),
            Self::Experts(op) => op.needs(),
            Self::Conv { x, kernel, state, bias, .. } => Needs {
                rows: every_token,
                constants: vec![Some(*kernel), *bias],
                state: Some(State::Recurrence(*state)),
                ..Needs::on(&[*x])
            },
            Self::Delta(op) => op.needs(),
            Self::Scan(op) => op.needs(),
        }
    }

    /// Its shapes against each other and against the graph. Gives the width of its result.
    pub(crate) fn check(&self, walk: &mut Walk) -> Verdict<usize> {
        match self {
            Self::Embed { table } => Ok(entry("weight", &walk.graph.weights, *table)?.cols),
            Self::Given { x, start, .. } => {
                sizes("its embedding", &[start.saturating_add(x.width)]).map(|()| x.width)
            }
            Self::Lookup { table, width, axis } => {
                let len = entry("constant", &walk.graph.constants, *table)?.len();
                let whole = len > 0 && len.checked_rem(*width) == Some(0);
                require!(whole, "its table of {len} values has no rows of {width}");
                require!(*axis < AXES, "there is no axis {axis}");
                Ok(*width)
            }
            Self::Map { x } | Self::Pick { x } | Self::Pool { x, .. } => Ok(x.width),
            Self::Merge { x, rows, mean } => {
                require!((1..=1 << 12).contains(rows), "it merges {rows} rows");
                Ok(if *mean { x.width } else { x.width * rows })
            }
            Self::Gather { x, columns } => {
                let columns = entry("constant", &walk.graph.constants, *columns)?;
                let exists = |&at: &f32| at == (at as usize) as f32 && (at as usize) < x.width;
                require!(columns.iter().all(exists), "it takes a column outside {}", x.width);
                Ok(columns.len())
            }
            Self::Norm { x, norm } => {
                let by_column = walk.constant("its gain", norm.gain, x.width).is_ok();
                Norm { gain: norm.gain.filter(|_| !by_column), ..*norm }.check(walk, *x)
            }
            Self::LayerNorm { x, norm, bias } => {
                walk.constant("its bias", *bias, norm.group).and(norm.check(walk, *x))
            }
            Self::Formula(op) => op.check(walk),
            Self::Ngrams(op) => op.check(walk),
            Self::Select(op) => op.check(walk),
            Self::Matmul(op) => op.check(walk),
            Self::HeadMatmul(op) => op.check(walk),
            Self::Attention(op) => op.check(walk),
            Self::Route(op) => op.check(walk),
            Self::Experts(op) => op.check(walk),
            Self::Conv { x, kernel, taps, state, bias } => {
                require!((2..HUGE).contains(taps), "it has {taps} taps");
                walk.constant("its kernel", Some(*kernel), x.width * taps)?;
                walk.constant("its bias", *bias, x.width)?;
                walk.recurrence(*state, x.width * (taps - 1)).map(|()| x.width)
            }
            Self::Delta(op) => op.check(walk),
            Self::Scan(op) => op.check(walk),
        }
    }
}

/// `x / sqrt(mean(x²) + epsilon) * gain`, for each `group` columns apart.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Norm {
    pub group: usize,
    /// `group` values, the same for every group.
    pub gain: Option<ConstantId>,
    pub epsilon: f32,
}

impl Norm {
    fn gain_of(norm: Option<Self>) -> Option<ConstantId> {
        norm?.gain
    }

    /// As a node of its own, over `x`.
    fn check(self, walk: &Walk, x: View) -> Verdict<usize> {
        let divides = x.width.checked_rem(self.group) == Some(0);
        require!(divides, "{} columns are not groups of {}", x.width, self.group);
        walk.norm(Some(self), self.group).map(|()| x.width)
    }
}
