//! What a `matvec` is compiled for, and the shared memory that follows from it.

use cuca_graph::Norm;

use crate::ops::common::Real;
use crate::ops::common::math::{BlockShape, Join};
use crate::ops::experts::route::Routing;
use crate::weights::layout::{Layout, TILE};

/// Fours from one chunk of [`Form::Staged`] to the next: the ninth keeps a team's chunks in different banks.
pub const STAGED_FOURS: usize = 9;

/// Which matrix a row of the output is a product with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// A token, by the matrix itself.
    Dense,
    /// A pair's token, by the expert that this kernel chooses for it.
    Route(Routing),
    /// A pair's own row, by its expert.
    Listed,
    /// Each of a token's this many pairs by its expert, summed by their shares.
    Summed(usize),
    /// One of a token's this many heads, by that head's matrix.
    Heads(usize),
}

impl Mode {
    /// The matrices that one token reads.
    pub fn copies(self) -> usize {
        match self {
            Self::Route(routing) => routing.used,
            Self::Summed(count) | Self::Heads(count) => count,
            Self::Dense | Self::Listed => 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct InputNorm {
    /// The columns before padding.
    pub width: usize,
    pub epsilon: Real,
    pub gain: bool,
}

impl InputNorm {
    pub fn of(norm: Norm) -> Self {
        Self { width: norm.group, epsilon: Real::new(norm.epsilon), gain: norm.gain.is_some() }
    }
}

/// How a cube holds its input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// In 8 bits, in shared memory. Any part of float weights still reads it in place.
    Rounded,
    /// As floats, in shared memory.
    Staged,
    InPlace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub block: BlockShape,
    pub chunks: usize,
    /// Chunks that a lane has in flight.
    pub steps: usize,
    /// The most tiles that a cube takes.
    pub tiles: usize,
    pub norm: Option<InputNorm>,
    pub form: Form,
    /// Fours of the input that a unit takes in a round: 1, 2 or 4.
    pub fours: usize,
    /// Words of shared memory for a part's codebook, or 0 if that is read in place.
    pub table: usize,
    /// Tiles alternate between gate and up.
    pub gate: Option<Join>,
    pub mode: Mode,
    /// The card takes hints for its L2 cache: see `stream`.
    pub hints: bool,
    /// Items for each team, if the cores share them evenly, up to 3.
    pub rounds: usize,
}

impl Spec {
    pub fn sides(&self) -> usize {
        1 + usize::from(self.gate.is_some())
    }

    pub fn is_summed(&self) -> bool {
        matches!(self.mode, Mode::Summed(_))
    }

    pub fn inputs(&self) -> usize {
        if let Mode::Summed(used) = self.mode { used } else { 1 }
    }

    /// Rows of the output for each row of the grid.
    pub fn choices(&self) -> usize {
        if let Mode::Route(routing) = self.mode { routing.used } else { 1 }
    }

    /// Chunks that a team covers in one step.
    pub fn across(&self) -> usize {
        self.block.lanes / TILE
    }

    pub fn item_chunks(&self) -> usize {
        self.across() * self.steps
    }

    /// Whether this step of a row's last item lies past its end, in any lane.
    pub fn may_overrun(&self, step: usize) -> bool {
        (self.segments() - 1) * self.item_chunks() + (step + 1) * self.across() > self.chunks
    }

    /// Items along one row of one matrix.
    pub fn segments(&self) -> usize {
        self.chunks.div_ceil(self.item_chunks())
    }

    pub fn tile_items(&self) -> usize {
        self.segments() * self.inputs()
    }

    /// Whether a cube asks for later weights before it multiplies, and not after. Its own are then in or on their way.
    pub fn asks_early(&self) -> bool {
        self.rounds <= 2
    }

    /// Whether the cube goes over its input before it multiplies.
    pub fn prepares(&self) -> bool {
        self.form != Form::InPlace || self.norm.is_some()
    }

    /// The input's *portions*, of which a unit takes one in a round.
    pub fn portions(&self) -> usize {
        8 * self.chunks * self.inputs() / self.fours
    }

    /// Words of a part's codebook that go to shared memory: all, or none.
    pub fn copied_words(&self, layout: Layout) -> usize {
        if self.table > 0 && layout.lookup().is_none() { layout.table_words() } else { 0 }
    }

    pub fn has_gain(&self) -> bool {
        self.norm.is_some_and(|norm| norm.gain)
    }

    pub fn gain_bytes(&self) -> usize {
        self.norm.filter(|norm| norm.gain).map_or(0, |norm| 4 * norm.width)
    }

    pub fn routing(&self) -> Routing {
        match self.mode {
            Mode::Route(routing) => routing,
            _ => Routing { experts: self.inputs(), used: self.inputs(), ..Routing::default() },
        }
    }

    /// The units that have a sum of squares: whole teams.
    pub fn squaring_units(&self) -> usize {
        self.portions().next_multiple_of(self.block.lanes).min(self.block.units)
    }
}

/// The lengths of a cube's shared arrays.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Room {
    /// Two quads for each rounded chunk.
    pub codes: usize,
    /// The measures of each rounded chunk, or the staged input.
    pub floats: usize,
    pub squares: usize,
    /// [item, row].
    pub sums: usize,
    pub table: usize,
    /// The experts' keys, or for [`Mode::Summed`] the choices' shares.
    pub keys: usize,
    pub chosen: usize,
}

impl Room {
    /// Enough for any one of the jobs.
    pub fn of(specs: &[Spec]) -> Self {
        let most = |length: fn(&Spec) -> usize| specs.iter().map(length).fold(1, usize::max);
        Self {
            codes: most(|it| 2 * it.chunks * it.inputs() * usize::from(it.form == Form::Rounded)),
            floats: most(|it| match it.form {
                Form::Rounded => it.chunks * it.inputs(),
                Form::Staged => STAGED_FOURS * it.chunks * it.inputs(),
                Form::InPlace => 0,
            }),
            squares: most(|it| it.norm.map_or(0, |_| it.squaring_units())),
            sums: most(|it| it.tiles * TILE * it.tile_items()),
            table: most(|it| it.table),
            keys: most(|it| it.routing().experts),
            chosen: most(|it| it.routing().used),
        }
    }

    pub fn bytes(&self) -> usize {
        let words = self.squares + self.sums + self.table + self.keys + self.chosen;
        16 * (self.codes + self.floats) + 4 * words + 128
    }
}
