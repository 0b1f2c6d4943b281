//! Queues draws on the device and fetches their tokens.

mod kernels;

use cubecl::server::Handle;
use cuca_graph::sampling::Adjustment;
use cuca_graph::{Draw, Error, Result, Rows, Sampled};

use super::common::rows::NONE;
use super::{buffer, grid, units};
use crate::cubecl_ext::reading::{Reading, start_reading};
use crate::cubecl_ext::waiting::block_on;
use crate::device::Waiter;
use crate::device::memory::{failed, part, stride};
use crate::exec::resident::{Resident, Scratch};
use kernels::{DRAW_WORDS, GROUPS, Spec};

struct Pending {
    reading: Reading,
    wait: Option<Box<dyn FnOnce()>>,
    draws: Vec<Draw>,
}

pub struct Sampler {
    waiter: Option<Waiter>,
    pending: Option<Pending>,
    /// The latest draws' results, once they have arrived.
    arrived: Vec<Sampled>,
}

/// The draws' words, then their masks, then their adjustments; and where those start.
fn encode(draws: &[Draw], stride: usize) -> (Vec<u32>, usize) {
    let mut words = vec![0; draws.len() * DRAW_WORDS];
    for (row, draw) in draws.iter().enumerate() {
        let mask_at = draw.mask.as_ref().map_or(NONE, |_| words.len() as u32);
        let [temperature, top_p, min_p] =
            [draw.temperature, draw.top_p, draw.min_p.ln().max(-1e30)].map(f32::to_bits);
        words[row * DRAW_WORDS..][..7].copy_from_slice(&[
            temperature,
            draw.top_k,
            top_p,
            min_p,
            draw.key[0],
            draw.key[1],
            mask_at,
        ]);
        words.extend(draw.mask.iter().flat_map(|mask| mask.iter()));
    }
    let adjustments_at = words.len();
    for (row, draw) in draws.iter().enumerate() {
        for change in &draw.adjustments {
            words.extend([
                (row * stride) as u32 + change.token,
                change.penalty.to_bits(),
                change.bias.to_bits(),
            ]);
        }
    }
    (words, adjustments_at)
}

fn logits(model: &Resident) -> (&Handle, usize) {
    let value = model.graph.outputs[0].value;
    (&model.values[value], model.graph.values[value].width)
}

impl Sampler {
    pub fn new(waiter: Option<Waiter>) -> Self {
        Self { waiter, pending: None, arrived: vec![] }
    }

    /// Meets every kernel that a draw can need, if the graph gives logits.
    pub fn warm_up(&mut self, model: &Resident) -> Result<()> {
        let rows = model.graph.outputs.first().map(|logits| model.graph.values[logits.value].rows);
        if rows == Some(Rows::Outputs) && !model.hardware.software {
            let adjustments = vec![Adjustment { token: 0, penalty: 1.0, bias: 0.0 }];
            self.queue(model, &[Draw { adjustments, ..Draw::default() }])?;
            self.results(model)?;
        }
        Ok(())
    }

    pub fn queue(&mut self, model: &Resident, draws: &[Draw]) -> Result<()> {
        self.arrived.clear();
        if draws.is_empty() {
            return Ok(());
        }
        let ((logits, vocabulary), client, rows) =
            (logits(model), &model.memory.client, draws.len());
        let (words, adjustments_at) = encode(draws, stride(vocabulary));
        let (adjustments, bytes) =
            ((words.len() - adjustments_at) / 3, 4 * rows * stride(vocabulary));
        let table = model.scratch(Scratch::Draws, 4 * words.len().next_power_of_two())?;
        let runs = model.scratch(Scratch::Runs, 8 * GROUPS * model.limits.output_rows)?;
        let changed = words.len() > rows * DRAW_WORDS;
        let source = if changed {
            model.scratch(Scratch::Adjusted, bytes.next_power_of_two())?
        } else {
            logits.clone()
        };
        model.memory.write(&table, 0, words);
        let (scanners, choosers) = (model.hardware.block(128), model.hardware.block(1024));
        let spec = Spec { block: scanners, vocabulary };
        // SAFETY: each buffer was sized above for these rows, and the engine checks every token id.
        unsafe {
            if changed {
                let cubes = grid([vocabulary.div_ceil(256), rows, 1]);
                kernels::mask::launch_unchecked(
                    client,
                    cubes,
                    units(256),
                    buffer(logits),
                    buffer(&table),
                    buffer(&source),
                    vocabulary,
                );
            }
            if adjustments > 0 {
                let cubes = grid([adjustments.div_ceil(256), 1, 1]);
                kernels::adjust::launch_unchecked(
                    client,
                    cubes,
                    units(256),
                    buffer(&table),
                    buffer(&source),
                    adjustments_at,
                    adjustments,
                );
            }
            let cubes = grid([spec.groups().div_ceil(scanners.teams()), rows, 1]);
            kernels::block_max::launch_unchecked(
                client,
                cubes,
                units(scanners.units),
                buffer(&source),
                buffer(&table),
                buffer(&runs),
                spec,
            );
            kernels::choose::launch_unchecked(
                client,
                grid([1, rows, 1]),
                units(choosers.units),
                buffer(&source),
                buffer(&table),
                buffer(&runs),
                buffer(&model.sampled),
                Spec { block: choosers, ..spec },
            );
        }
        let mut wanted = vec![part(&model.sampled, 0, 4 * rows)];
        let row_bytes = bytes / rows;
        let reported = draws.iter().enumerate().filter(|(_, draw)| draw.logprobs.is_some());
        wanted.extend(reported.map(|(row, _)| part(logits, row * row_bytes, row_bytes)));
        let reports = draws.iter().map(|draw| Draw { logprobs: draw.logprobs, ..Draw::default() });
        let reading = start_reading(client.clone(), wanted);
        let wait = self.waiter.as_ref().map(|mark| mark());
        self.pending = Some(Pending { reading, wait, draws: reports.collect() });
        Ok(())
    }

    /// Waits for the latest draws.
    pub fn results(&mut self, model: &Resident) -> Result<&[Sampled]> {
        if let Some(Pending { reading, wait, draws }) = self.pending.take() {
            wait.into_iter().for_each(|wait| wait());
            let buffers = block_on(reading).map_err(failed)?;
            let mut rows = buffers[1..]
                .iter()
                .map(|row| &bytemuck::cast_slice::<u8, f32>(row)[..logits(model).1]);
            for (draw, &token) in draws.iter().zip(bytemuck::cast_slice::<u8, u32>(&buffers[0])) {
                let row = draw.logprobs.and_then(|_| rows.next()).unwrap_or_default();
                self.arrived.push(draw.report(row, (token != NONE).then_some(token)));
            }
        }
        Ok(&self.arrived)
    }

    /// The token of a draw, for an embedding that the host looks up.
    pub fn token(&mut self, model: &Resident, draw: u32) -> Result<u32> {
        let result = self.results(model)?.get(draw as usize);
        result
            .map(|result| result.token.unwrap_or(0))
            .ok_or_else(|| Error::Internal(format!("there is no draw {draw}")))
    }
}
