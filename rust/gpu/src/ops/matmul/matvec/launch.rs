//! Launches a `matvec`, with whatever it does for its node's neighbours.

use cubecl::prelude::*;

use super::sizing::{self, Wanted};
use super::spec::Room;
use super::{InputNorm, JobLaunch, Mode, PartLaunch, ResultsLaunch, Spec, matvec};
use crate::device::hardware::Level;
use crate::ops::common::math::Join;
use crate::ops::matmul::{Operand, Routes};
use crate::ops::{Pass, Target, matrix, units};
use crate::weights::{Piece, Product};

/// The most matrices that one job takes.
pub const PARTS: usize = 3;

/// Without overlapping kernels, an input of so many chunks is sooner rounded by a few teams than spread over all.
const WIDE: usize = 128;

/// A job as the host sees it.
pub struct Task<'a> {
    pub pass: Pass<'a>,
    pub pieces: &'a [Piece],
    pub x: Operand,
    pub spec: Spec,
    pub out: Target,
}

impl Task<'_> {
    fn job(
        &self,
        first_cube: usize,
        shares: &mut impl Iterator<Item = usize>,
        bake: bool,
    ) -> (JobLaunch, usize) {
        let (mut parts, mut end) = (SequenceArg::new(), 0);
        for (piece, share) in self.pieces.iter().zip(shares) {
            let cubes = piece.tiles.div_ceil(share);
            let part = PartLaunch::new(
                matrix(piece),
                end,
                cubes,
                share,
                piece.tiles,
                piece.outputs,
                piece.column,
                piece.first_expert,
                piece.experts,
                piece.bias_at != 0,
            );
            parts.push((part, bake));
            end += cubes;
        }
        let columns = self.pass.norm_before().map_or(self.x.columns.clone(), |norm| norm.x);
        let x = self.pass.input(&Operand { columns, norm: self.x.norm });
        let cubes = end * self.spec.choices();
        (JobLaunch::new(parts, (x, bake), first_cube, cubes, self.spec), cubes)
    }

    fn results(&self, bake: bool) -> ResultsLaunch {
        let (mut folded, mut convolved) = (SequenceArg::new(), SequenceArg::new());
        self.pass.norm_before().into_iter().for_each(|norm| folded.push(norm.rest));
        self.pass.convolution_after().into_iter().for_each(|node| convolved.push(node));
        ResultsLaunch::new((self.pass.sink(&self.out), bake), folded, convolved)
    }
}

impl Pass<'_> {
    pub(super) fn wanted(
        &self,
        product: &Product,
        norm: Option<InputNorm>,
        gate: Option<Join>,
        mode: Mode,
    ) -> Wanted {
        // A unit waits for a folded norm's operands. Where that holds up its weights, few units should.
        let fours = match self.norm_before() {
            Some(before) if self.hardware.level == Level::Wgmma => {
                before.norm.fewest_fours(self.hardware.lanes)
            }
            Some(_) => 4,
            None if self.hardware.level < Level::Mma && product.chunks >= WIDE => 4,
            None => 1,
        };
        Wanted { chunks: product.chunks, norm, gate, mode, fours, cores: self.hardware.cores }
    }

    /// One for each launch; nothing where `matvec` cannot take this product.
    pub fn matvec_specs(
        &self,
        product: &Product,
        x: &Operand,
        gate: Option<Join>,
        mode: Mode,
    ) -> Option<Vec<Spec>> {
        let wanted = self.wanted(product, x.norm, gate, mode);
        let spec = |pieces| sizing::spec(self.hardware, pieces, wanted);
        product.pieces.chunks(PARTS).map(spec).collect()
    }

    /// `rows` are the output's.
    pub fn matvec(
        &self,
        product: &Product,
        x: &Operand,
        specs: &[Spec],
        routes: Option<&Routes>,
        rows: usize,
        out: &Target,
    ) {
        let second = matches!(specs[0].mode, Mode::Listed | Mode::Summed(_));
        let mut beside = self.product_before().filter(|_| !second);
        for (pieces, &spec) in product.pieces.chunks(PARTS).zip(specs) {
            let x = Operand { columns: x.columns.clone(), norm: x.norm };
            let own = Task { pass: *self, pieces, x, spec, out: out.clone() };
            let tasks: Vec<_> = [own].into_iter().chain(beside.take()).collect();
            let kernel = if second { "matvec down" } else { "matvec" };
            self.launch_tasks(kernel, &tasks, routes, rows / spec.choices());
        }
    }

    fn launch_tasks(&self, kernel: &str, tasks: &[Task], routes: Option<&Routes>, rows: usize) {
        let pieces = tasks.iter().flat_map(|task| task.pieces.iter().map(|it| (it, &task.spec)));
        let pieces: Vec<_> = pieces.collect();
        let mut shares = sizing::shares(self.hardware, &pieces, rows).into_iter();
        let (mut jobs, mut results, mut ends) = (SequenceArg::new(), SequenceArg::new(), vec![0]);
        // The shares depend on the rows, so more rows would each need a kernel.
        let bake = rows == 1 && self.client.name().contains("spirv");
        for task in tasks {
            let first = ends[ends.len() - 1];
            let (job, cubes) = task.job(first, &mut shares, bake);
            jobs.push((job, bake));
            results.push(task.results(bake));
            ends.push(first + cubes);
        }
        let reads = |spec: &Spec| match spec.mode {
            Mode::Dense => 1,
            _ => rows * spec.inputs() * spec.choices(),
        };
        let bytes = pieces.iter().map(|(piece, spec)| piece.bytes * reads(spec)).sum();
        let specs: Vec<_> = tasks.iter().map(|task| task.spec).collect();
        let (first, cubes) = (specs[0], ends[tasks.len()]);
        // SAFETY: see the note in `ops`.
        self.launch(kernel, bytes, [cubes, rows, 1], |grid| unsafe {
            matvec::launch_unchecked(
                self.client,
                grid,
                units(first.block.units),
                jobs,
                results,
                (self.router(routes), bake),
                self.ahead(&first, cubes * rows),
                Room::of(&specs),
            );
        });
    }
}
