//! Has a `matvec` bring later weights into the L2 cache, since the memory would be idle between two
//! kernels. Only NVIDIA's cards can.

use cubecl::prelude::*;
use cuca_graph::Op;

use super::stream::request_line;
use super::{Mode, Spec};
use crate::ops::common::Quad;
use crate::ops::{Pass, buffer};
use crate::weights::Piece;

/// Bytes that one request brings.
const LINE: usize = 64;

/// About what the memory delivers while a kernel multiplies its last items and the next starts. A
/// kernel that asks only after those items asks for half, since more holds up its end.
const CORE_BYTES: usize = 32 << 10;

/// A launch asks for runs of this many matrices, used or not, so that its kernel is the same.
const RUNS: usize = 2;

/// Lines of a matrix from quad `first` on, `each` for a cube.
#[derive(CubeLaunch, CubeType)]
pub struct Ahead {
    quads: Box<[Quad]>,
    first: usize,
    lines: usize,
    each: usize,
}

#[cube]
pub fn request(ahead: &Sequence<Ahead>) {
    #[unroll]
    for i in 0..ahead.len() {
        let (run, unit) = (&ahead[i], UNIT_POS as usize);
        let line = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize * run.each + unit;
        if (unit < run.each) & (line < run.lines) {
            request_line(&run.quads, run.first + line * comptime![LINE / 16]);
        }
    }
}

struct Run<'a> {
    piece: &'a Piece,
    start: usize,
    bytes: usize,
}

impl<'a> Pass<'a> {
    /// What a launch of so many cubes should ask for, whose first job has this spec. The kernel after
    /// one that routes starts its own loads early enough.
    pub fn ahead(&self, spec: &Spec, cubes: usize) -> SequenceArg<Ahead> {
        let mut ahead = SequenceArg::new();
        if !spec.hints || matches!(spec.mode, Mode::Route(_)) {
            return ahead;
        }
        let most = CORE_BYTES * self.hardware.cores;
        let runs = self.next_weights(if spec.asks_early() { most } else { most / 2 });
        for number in 0..RUNS {
            ahead.push(match runs.get(number) {
                Some(&Run { piece, start, bytes }) => AheadLaunch::new(
                    buffer(&piece.handle),
                    (4 * piece.layout.table_words() + start) / 16,
                    bytes / LINE,
                    (bytes / LINE).div_ceil(cubes),
                ),
                None => AheadLaunch::new(self.nothing(), 0, 0, 0),
            });
        }
        ahead
    }

    /// The first `budget` bytes of the next products. A host node's weights have yet to arrive.
    fn next_weights(&self, budget: usize) -> Vec<Run<'a>> {
        let (nodes, mut runs, mut room) = (&self.model.nodes, vec![], budget);
        let later =
            (self.index + 1..nodes.len()).filter(|&index| !nodes[index].products.is_empty());
        let mut later = later.take_while(|&index| nodes[index].streamed.is_empty()).map(|index| {
            let piece = &nodes[index].products[0].pieces[0];
            (&self.model.graph.nodes[index].op, piece, piece.bytes * piece.experts)
        });
        while let Some((op, piece, bytes)) = later.next().filter(|_| runs.len() < RUNS) {
            if let Op::Matmul(_) | Op::HeadMatmul(_) = op {
                runs.push(Run { piece, start: 0, bytes: bytes.min(room) });
                room -= bytes.min(room);
                continue;
            }
            // A batch reads nearly all experts.
            if let Op::Experts(op) = op
                && self.count * op.used >= 2 * op.logits.width
            {
                runs.extend((room == budget).then(|| Run {
                    piece,
                    start: 0,
                    bytes: bytes.min(room),
                }));
                break;
            }
            // Else which will be read is not known. While they are chosen there is time for the
            // product after them, past what their own last kernel asks for.
            if let (Op::Experts(_), Some((Op::Matmul(_), piece, bytes))) = (op, later.next())
                && room > budget / 2
                && bytes >= 2 * budget
            {
                runs.push(Run { piece, start: budget, bytes: budget });
            }
            break;
        }
        runs
    }
}
