//! Queues draws on the device and fetches their tokens and log-probabilities.

pub mod accept;
mod band;
mod chain;
mod kernels;
mod loan;
mod report;

use cubecl::server::Handle;
use cuca_graph::sampling::Adjustment;
use cuca_graph::{Draw, Error, Filter, Guess, Result, Rows, Sampled, Step};

use super::common::rows::NONE;
use super::{buffer, grid, units};
use crate::cubecl_ext::reading::{Reading, start_reading};
use crate::cubecl_ext::waiting::block_on;
use crate::device::Waiter;
use crate::device::memory::{failed, part, stride};
use crate::exec::resident::{Resident, Scratch};
use crate::exec::table::StepShape;
use kernels::{DRAW_WORDS, GROUPS, Spec};
pub use loan::{borrow, lend};

struct Pending {
    reading: Reading,
    wait: Option<Box<dyn FnOnce()>>,
    /// With only `given` and `logprobs`.
    draws: Vec<Draw>,
}

pub struct Sampler {
    waiter: Option<Waiter>,
    pending: Option<Pending>,
    /// Guesses that are queued, and whose read is not.
    guessed: usize,
    /// The latest draws' results, once they have arrived.
    arrived: Vec<Sampled>,
}

/// A draw, and any [`Guess::earlier_keys`].
type Keyed<'a> = (&'a Draw, &'a [[u32; 2]]);

/// The draws' words, then their earlier keys, masks and chains, then their adjustments; and where
/// those start. They are numbered from `first` on.
fn encode(model: &Resident, draws: &[Keyed], first: usize) -> (Vec<u32>, usize) {
    let (mut words, stride) = (vec![0; draws.len() * DRAW_WORDS], stride(logits(model).1));
    for (row, (draw, keys)) in draws.iter().enumerate() {
        let mut keys_at = NONE;
        if !keys.is_empty() {
            keys_at = words.len() as u32;
            words.extend([(accept::moves_at(model) + row) as u32, keys.len() as u32]);
            words.extend(keys.as_flattened());
        }
        let mask_at = draw.mask.as_ref().map_or(NONE, |_| words.len() as u32);
        words.extend(draw.mask.iter().flat_map(|mask| mask.iter()));
        let (mut temperature, mut chain_at) = (draw.temperature, NONE);
        if !draw.chain.is_empty() {
            // A chain starts from the greedy choice.
            (temperature, chain_at) = (0.0, words.len() as u32);
            chain::encode(&draw.chain, &mut words);
        }
        let [temperature, top_p, min_p] =
            [temperature, draw.top_p, draw.min_p.ln().max(-1e30)].map(f32::to_bits);
        let ([key, other_key], top_k) = (draw.key, draw.top_k);
        let place = (first + row) as u32;
        let own =
            [temperature, top_k, top_p, min_p, key, other_key, mask_at, chain_at, place, keys_at];
        words[row * DRAW_WORDS..][..DRAW_WORDS].copy_from_slice(&own);
    }
    let adjustments_at = words.len();
    for (row, (draw, _)) in draws.iter().enumerate() {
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

/// The first `draws`, up to the last that meets `test`.
fn through_last(draws: &[Draw], test: impl Fn(&Draw) -> bool) -> &[Draw] {
    &draws[..draws.iter().rposition(test).map_or(0, |last| last + 1)]
}

/// Queues `block_max` for the first `rows` of `source`, at the temperatures in `table`.
fn scan_runs(model: &Resident, source: &Handle, table: &Handle, rows: usize) -> Result<Handle> {
    let runs = model.scratch(Scratch::Runs, 8 * GROUPS * model.limits.output_rows)?;
    let spec = Spec { block: model.hardware.block(128), vocabulary: logits(model).1 };
    // SAFETY: `Checked` holds the rows to the step's output rows, for which `runs` is sized.
    unsafe {
        kernels::block_max::launch_unchecked(
            &model.memory.client,
            grid([spec.groups().div_ceil(spec.block.teams()), rows, 1]),
            units(spec.block.units),
            buffer(source),
            buffer(table),
            buffer(&runs),
            spec,
        );
    }
    Ok(runs)
}

/// Queues the kernels that leave each draw's token in `model.sampled`, from `first` on.
fn choose(model: &Resident, draws: &[Keyed], first: usize) -> Result<()> {
    let ((logits, vocabulary), client, rows) = (logits(model), &model.memory.client, draws.len());
    let (words, adjustments_at) = encode(model, draws, first);
    let adjustments = (words.len() - adjustments_at) / 3;
    let table = model.scratch(Scratch::Draws, 4 * words.len().next_power_of_two())?;
    model.memory.write(&table, 0, words);
    let mut source = logits.clone();
    if adjustments > 0 || draws.iter().any(|(draw, _)| draw.mask.is_some()) {
        let bytes = 4 * rows * stride(vocabulary);
        source = model.scratch(Scratch::Adjusted, bytes.next_power_of_two())?;
        // SAFETY: both buffers hold these rows, and `Checked` has seen each mask and token id.
        unsafe {
            kernels::mask::launch_unchecked(
                client,
                grid([vocabulary.div_ceil(256), rows, 1]),
                units(256),
                buffer(logits),
                buffer(&table),
                buffer(&source),
                vocabulary,
            );
            if adjustments > 0 {
                kernels::adjust::launch_unchecked(
                    client,
                    grid([adjustments.div_ceil(256), 1, 1]),
                    units(256),
                    buffer(&table),
                    buffer(&source),
                    adjustments_at,
                    adjustments,
                );
            }
        }
    }
    let runs = scan_runs(model, &source, &table, rows)?;
    let spec = Spec { block: model.hardware.block(1024), vocabulary };
    // SAFETY: each buffer holds these rows, and the kernels index a row only within the vocabulary.
    unsafe {
        kernels::choose::launch_unchecked(
            client,
            grid([1, rows, 1]),
            units(spec.block.units),
            buffer(&source),
            buffer(&table),
            buffer(&runs),
            buffer(&model.sampled),
            spec,
        );
        if draws.iter().any(|(draw, _)| !draw.chain.is_empty()) {
            chain::follow_chain::launch_unchecked(
                client,
                grid([1, rows, 1]),
                units(spec.block.units),
                buffer(&source),
                buffer(&table),
                buffer(&model.sampled),
                spec,
            );
        }
    }
    Ok(())
}

/// Queues the draws' log-probabilities, after their tokens, and gives the bytes that will hold them.
fn report(model: &Resident, draws: &[Draw]) -> Result<Handle> {
    let (logits, vocabulary) = logits(model);
    let (words, reported) = report::encode(draws, vocabulary);
    let table = model.scratch(Scratch::Wanted, 4 * DRAW_WORDS * model.limits.output_rows)?;
    let reports = model.scratch(Scratch::Reported, 4 * reported.next_power_of_two())?;
    model.memory.write(&table, 0, words);
    let runs = scan_runs(model, logits, &table, draws.len())?;
    let spec = Spec { block: model.hardware.block(128), vocabulary };
    // SAFETY: `reports` has room for what `encode` laid out. `Checked` has seen each given token, and
    // a drawn one is within the vocabulary or `NONE`.
    unsafe {
        report::report::launch_unchecked(
            &model.memory.client,
            grid([1, draws.len(), 1]),
            units(spec.block.units),
            buffer(logits),
            buffer(&table),
            buffer(&runs),
            buffer(&model.sampled),
            buffer(&reports),
            spec,
        );
    }
    Ok(part(&reports, 0, 4 * reported))
}

/// Whether the host works out a draw's log-probabilities, from the whole row.
fn is_read_whole(draw: &Draw) -> bool {
    draw.logprobs.is_some() && report::listed(draw).is_none()
}

impl Sampler {
    pub fn new(waiter: Option<Waiter>) -> Self {
        Self { waiter, pending: None, guessed: 0, arrived: vec![] }
    }

    /// Meets every kernel that a draw can need, if the graph gives logits.
    pub fn warm_up(&mut self, model: &Resident) -> Result<()> {
        let rows = model.graph.outputs.first().map(|logits| model.graph.values[logits.value].rows);
        if rows == Some(Rows::Outputs) && !model.hardware.software {
            let adjustments = vec![Adjustment { token: 0, penalty: 1.0, bias: 0.0 }];
            let (chain, logprobs) = (vec![Filter::TopK(1)], Some(0));
            self.queue(model, &[Draw { adjustments, chain, logprobs, ..Draw::default() }])?;
            let empty = StepShape::of(&Step::default());
            lend(model, 1, &[], (empty, empty));
            accept::Checks::default().launch(model);
            self.results(model)?;
        }
        Ok(())
    }

    /// How many draws are under way.
    pub fn choosing(&self) -> Option<usize> {
        self.pending.as_ref().map(|pending| pending.draws.len())
    }

    pub fn queue(&mut self, model: &Resident, draws: &[Draw]) -> Result<()> {
        self.arrived.clear();
        if draws.is_empty() {
            return Ok(());
        }
        // A given token needs no choice, if its report says whether the logits are finite.
        let chosen = through_last(draws, |it| it.given.is_none() || report::listed(it).is_none());
        if !chosen.is_empty() {
            choose(model, &Vec::from_iter(chosen.iter().map(|draw| (draw, &[][..]))), 0)?;
        }
        self.start_reading(model, draws)
    }

    pub fn guess(&mut self, model: &Resident, guesses: &[Guess], first: usize) -> Result<()> {
        self.guessed = first + guesses.len();
        let draws = guesses.iter().map(|guess| (&guess.draw, guess.earlier_keys.as_slice()));
        choose(model, &Vec::from_iter(draws), first)
    }

    pub fn has_guessed(&self) -> bool {
        self.guessed > 0
    }

    /// Queues the read of all guesses so far.
    pub fn read_guesses(&mut self, model: &Resident) -> Result<()> {
        let draws = vec![Draw::default(); std::mem::take(&mut self.guessed)];
        self.arrived.clear();
        self.start_reading(model, &draws)
    }

    fn start_reading(&mut self, model: &Resident, draws: &[Draw]) -> Result<()> {
        let mut wanted = vec![part(&model.sampled, 0, 4 * draws.len())];
        let (logits, vocabulary) = logits(model);
        let row_bytes = 4 * stride(vocabulary);
        let whole = draws.iter().enumerate().filter(|(_, draw)| is_read_whole(draw));
        wanted.extend(whole.map(|(row, _)| part(logits, row * row_bytes, row_bytes)));
        let reported = through_last(draws, |draw| report::listed(draw).is_some());
        if !reported.is_empty() {
            wanted.push(report(model, reported)?);
        }
        let reading = start_reading(model.memory.client.clone(), wanted);
        let wait = self.waiter.as_ref().map(|mark| mark());
        let brief = |it: &Draw| Draw { given: it.given, logprobs: it.logprobs, ..Draw::default() };
        self.pending = Some(Pending { reading, wait, draws: draws.iter().map(brief).collect() });
        Ok(())
    }

    /// Waits for the latest draws.
    pub fn results(&mut self, model: &Resident) -> Result<&[Sampled]> {
        if let Some(Pending { reading, wait, draws }) = self.pending.take() {
            wait.into_iter().for_each(|wait| wait());
            // The tokens, then each row that is read whole, and last any reports.
            let (buffers, vocabulary) = (block_on(reading).map_err(failed)?, logits(model).1);
            let words = |index: usize| bytemuck::cast_slice::<u8, u32>(&buffers[index]);
            let mut rows = (1..).map(|index| bytemuck::cast_slice::<u32, f32>(words(index)));
            let mut reports = words(buffers.len() - 1).as_chunks().0;
            for (draw, &token) in draws.iter().zip(words(0)) {
                self.arrived.push(match report::listed(draw) {
                    Some(count) => report::decode(&mut reports, count.min(vocabulary)),
                    None => {
                        let row = draw.logprobs.and_then(|_| rows.next());
                        let token = (token != NONE).then_some(draw.given.unwrap_or(token));
                        draw.report(row.map_or(&[], |row| &row[..vocabulary]), token)
                    }
                });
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
