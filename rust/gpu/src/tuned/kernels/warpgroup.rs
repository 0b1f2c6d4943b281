//! The many-token product on Hopper's asynchronous matrix units, which only PTX reaches.
//!
//! Four planes, a *warpgroup*, multiply 64 rows by the cube's tokens. Each lane unpacks a chunk of
//! two rows straight into the registers that the instruction reads, so weights never pass through
//! shared memory; `prepare` has ordered the input's columns to match. The copy engine brings the
//! input in stages of 128 columns. Warpgroups run freely, so one unpacks while another multiplies,
//! and the last plane to leave a stage refills it.

use cubecl::prelude::*;

use super::Quad;
use super::gemm::{Batch, destination, expert_of, own_bias, own_steps, weight_chunk};
use super::math::{Join, join};
use super::reader::{self, Matrix};
use super::rows::{NONE, Sink, finish, operands};
use crate::tuned::layout::TILE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub tokens: usize,
    pub groups: usize,
    pub stages: usize,
    pub gate: Option<Join>,
}

impl Spec {
    pub fn units(&self) -> usize {
        128 * self.groups
    }

    pub fn rows(&self) -> usize {
        64 * self.groups
    }

    /// Half a stage: 64 columns of each token.
    fn half_bytes(&self) -> u32 {
        128 * self.tokens as u32
    }

    /// The eight products of a stage, on the registers that [`warpgroup`] declares.
    fn products(&self) -> String {
        let sums: Vec<_> = (0..self.tokens / 2).map(|i| format!("sum{i}")).collect();
        let product = |slice: u32| {
            let (word, quads) = (2 * slice, (slice / 4 * self.half_bytes() + slice % 4 * 32) / 16);
            // The high word says: 1024 bytes from 8 tokens to the next, swizzled by 128 bytes.
            format!(
                "add.u32 low, base, {quads}; mov.b64 tile, {{low, 0x40000040}}; \
                 wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {{{}}}, \
                 {{weight{word}, weight{}, weight{}, weight{}}}, tile, 1, 1, 1, 0;\n",
                self.tokens,
                sums.join(","),
                word + 16,
                word + 1,
                word + 17,
            )
        };
        (0..8).map(product).collect()
    }
}

/// Starts the copy of the columns of step `first + step`. A stage's barrier and counter follow the last stage.
#[cube]
fn refill(batch: &Batch, stages: u32, first: usize, step: usize, #[comptime] spec: Spec) {
    let (stage, half_bytes) = ((step % spec.stages) as u32, comptime![spec.half_bytes()]);
    let barrier = stages + comptime![2 * spec.stages as u32 * half_bytes] + 16 * stage;
    let bytes = comptime![2 * half_bytes];
    gpu_asm!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {bytes};", in(_) barrier);
    #[unroll]
    for half in 0..2usize {
        let from = batch.halves[((2 * (first + step) + half) * batch.places
            + CUBE_POS_X as usize * spec.tokens)
            * 8..]
            .as_ptr();
        let to = stages + (2 * stage + half as u32) * half_bytes;
        gpu_asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {half_bytes}, [{}];",
            in(_) to, mem_in(_) from, in(_) barrier, options(explicit_mem),
        );
    }
}

#[cube]
fn load_rows(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    step: usize,
    raw: &mut Array<u32>,
    #[comptime] spec: Spec,
) {
    let unit = UNIT_POS as usize;
    let (chunk, _) = weight_chunk(batch, 4 * step + unit % 4, comptime![matrix.layout.passes()]);
    #[unroll]
    for side in 0..2usize {
        let tile = CUBE_POS_Y as usize * comptime![spec.rows() / TILE] + unit / 32 * 2 + side;
        let tile = expert * batch.tiles + min(tile, batch.tiles - 1);
        let start = reader::tile_start(tile, batch.chunks, comptime![matrix.layout]);
        reader::load(matrix, start, unit % 32 / 4, chunk, batch.chunks, raw, side);
    }
}

#[cube]
fn sum_register(#[comptime] index: usize) -> f32 {
    let sum: f32;
    gpu_asm!("mov.f32 {}, sum{index};", out(_) sum, options(nomem));
    sum
}

/// A lane holds two rows, 8 apart, for two of every 8 tokens.
#[cube]
fn write_out(
    matrix: &Matrix,
    batch: &Batch,
    expert: usize,
    targets: &[u32],
    scales: &[f32],
    sink: &mut Sink,
    #[comptime] spec: Spec,
) {
    let unit = UNIT_POS as usize;
    let results = comptime![if spec.gate.is_some() { 1usize } else { 2usize }];
    let plane = CUBE_POS_Y as usize * comptime![4 * spec.groups] + unit / 32;
    let output = plane * comptime![results * TILE] + unit % 32 / 4;
    let mut biases = Array::<f32>::new(2usize);
    #[unroll]
    for side in 0..2usize {
        let tile = expert * batch.tiles + min(2 * plane + side, batch.tiles - 1);
        biases[side] = own_bias(matrix, tile * TILE + unit % 32 / 4);
    }
    let together = comptime![(spec.tokens / 4).min(16)];
    #[unroll]
    for round in 0..comptime![spec.tokens / 4 / together] {
        // All loads come first, so that their latencies overlap.
        let mut loaded = Array::<f32>::new(comptime![2 * together * results]);
        #[unroll]
        for i in 0..comptime![together * results] {
            let (own, side) = comptime![(round * together + i / results, i % results)];
            let target = targets[comptime![own / 2 * 8 + own % 2] + unit % 4 * 2];
            let column = batch.column + min(output + comptime![side * TILE], batch.outputs - 1);
            let (factor, residual) =
                operands(&*sink, select(target == NONE, 0usize, target as usize), column);
            loaded[comptime![2 * i]] = factor;
            loaded[comptime![2 * i + 1]] = residual;
        }
        #[unroll]
        for i in 0..comptime![together * results] {
            let (own, side) = comptime![(round * together + i / results, i % results)];
            let (token, register) =
                (comptime![own / 2 * 8 + own % 2] + unit % 4 * 2, comptime![own / 2 * 4 + own % 2]);
            let mut value =
                fma(sum_register(comptime![register + 2 * side]), scales[token], biases[side]);
            if comptime![spec.gate.is_some()] {
                let up = fma(sum_register(comptime![register + 2]), scales[token], biases[1usize]);
                value = join(value, up, comptime![spec.gate.unwrap()]);
            }
            let column = output + comptime![side * TILE];
            if (targets[token] != NONE) & (column < batch.outputs) {
                let (factor, residual) = (loaded[comptime![2 * i]], loaded[comptime![2 * i + 1]]);
                finish(
                    sink,
                    targets[token] as usize,
                    batch.column + column,
                    value,
                    factor,
                    residual,
                );
            }
        }
    }
}

/// The grid is [tiles of tokens, tiles of rows, splits].
#[cube(launch_unchecked)]
pub fn warpgroup(matrix: &Matrix, batch: &Batch, sink: &mut Sink, #[comptime] spec: Spec) {
    // Named registers, since an asynchronous instruction must find its operands where they were.
    let count = comptime![spec.tokens / 2];
    gpu_asm!(
        ".reg .f32 sum<{count}>; .reg .b32 weight<32>, base, low; .reg .b64 tile;",
        options(nomem)
    );
    let (unit, expert) = (UNIT_POS as usize, expert_of(batch));
    if expert >= batch.experts {
        terminate!();
    }
    let mut raw = Array::<u32>::new(comptime![2 * matrix.layout.loaded_words()]);
    let (first, end) = own_steps(batch, 4usize, comptime![matrix.layout.passes()]);
    load_rows(matrix, batch, expert, first, &mut raw, spec);

    let stage_bytes = comptime![2 * spec.half_bytes()];
    let mut memory =
        Shared::<[Quad]>::new_slice(comptime![spec.stages * (stage_bytes as usize / 16 + 1) + 64]);
    let address: u32;
    gpu_asm!(
        "{{ .reg .b64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = mem_inout(_) memory.as_mut_ptr(), options(explicit_mem),
    );
    let stages = (address + 1023) / 1024 * 1024;
    let (barriers, steps) = (stages + comptime![spec.stages as u32 * stage_bytes], end - first);
    if unit == 0 {
        for step in 0..min(steps, spec.stages) {
            gpu_asm!(
                "mbarrier.init.shared::cta.b64 [{at}], 1; st.shared.u32 [{at}+8], 0; fence.proxy.async.shared::cta;",
                at = in(_) barriers + 16 * step as u32,
            );
            refill(batch, stages, first, step, spec);
        }
    }
    let mut targets = Shared::<[u32]>::new_slice(spec.tokens);
    let mut scales = Shared::<[f32]>::new_slice(spec.tokens);
    for token in range_stepped(unit, spec.tokens, comptime![spec.units()]) {
        targets[token] = destination(batch, CUBE_POS_X as usize * spec.tokens + token);
        scales[token] = batch.scales[CUBE_POS_X as usize * spec.tokens + token];
    }
    let zeros = comptime![(0..count).map(|i| format!("mov.f32 sum{i}, 0.0;")).collect::<String>()];
    gpu_asm!("{zeros}", options(nomem));
    sync_cube();

    for step in 0..steps {
        let (chunk, low) =
            weight_chunk(batch, 4 * (first + step) + unit % 4, comptime![matrix.layout.passes()]);
        #[unroll]
        for side in 0..2usize {
            let record = reader::record(&raw, unit % 32 / 4, chunk, side, comptime![matrix.layout]);
            let words = reader::halves(matrix, &record, low);
            #[unroll]
            for i in 0..16usize {
                let register = comptime![16 * side + i];
                gpu_asm!("mov.b32 weight{register}, {};", in(_) words[i], options(nomem));
            }
        }
        load_rows(matrix, batch, expert, min(first + step + 1, end - 1), &mut raw, spec);
        let stage = (step % spec.stages) as u32;
        let (barrier, products) = (barriers + 16 * stage, comptime![spec.products()]);
        gpu_asm!(
            "{{ .reg .pred full; WAIT: mbarrier.try_wait.parity.shared::cta.b64 full, [{}], {}; @!full bra WAIT; }}\n",
            "mov.b32 base, {}; wgmma.fence.sync.aligned;\n{products}",
            "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
            in(_) barrier, in(_) (step / spec.stages % 2) as u32, in(_) (stages + stage * stage_bytes) / 16 % 0x4000 + 0x10000,
        );
        if (unit % 32 == 0) & (step + spec.stages < steps) {
            let left: u32;
            gpu_asm!("atom.shared.add.u32 {}, [{}+8], 1;", out(_) left, in(_) barrier);
            if (left + 1) % comptime![4 * spec.groups as u32] == 0 {
                refill(batch, stages, first, step + spec.stages, spec);
            }
        }
        sync_plane();
    }
    write_out(matrix, batch, expert, &targets, &scales, sink, spec);
}
