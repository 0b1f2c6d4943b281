//! Which sequences run: arrival, admission, preemption and departure.

use std::time::Duration;

use cuca_graph::{PAGE, Result};

use super::queue::over_its_share;
use super::{Scheduler, Sequence};
use crate::client::Tally;
use crate::kv::{FULL, State};
use crate::{Client, Finish};

/// A shared prefix that no state serves gets a checkpoint if that would save this many tokens.
const WORTH_A_CHECKPOINT: usize = 16;
/// How many clients that await a prefix are passed over in a step, to admit those behind them.
const MOST_PASSED: usize = 8;

impl Scheduler {
    pub fn submit(&mut self, mut sequence: Sequence) {
        if sequence.is_full() {
            sequence.outlet.outcome = Some(Ok(Finish::Length));
            return;
        }
        self.waiting.push(sequence);
        self.blocked = false;
    }

    pub fn cancel(&mut self, client: &Client, id: u64) {
        if let Some(index) = self.index(id) {
            self.finish(index, Ok(Finish::Cancelled));
        } else if let Some(mut sequence) =
            self.waiting.remove(client, id).or(self.paused.remove(&id))
        {
            sequence.outlet.outcome = Some(Ok(Finish::Cancelled));
            self.finished.push(sequence);
            self.blocked = false;
        }
    }

    pub fn resume(&mut self, id: u64) {
        if let Some(sequence) = self.paused.remove(&id) {
            self.submit(sequence);
        }
    }

    /// The most sequences that can run, each being sure of a token and a row in every step.
    pub(super) fn capacity(&self) -> usize {
        let limits = &self.model.limits;
        let slots = if self.model.layout.recurrent { limits.slots } else { usize::MAX };
        limits.sequences.min(limits.tokens).min(limits.output_rows).min(slots)
    }

    /// Gives back all that a running sequence holds. With `cache`, the prefix cache gets it.
    fn release(&mut self, index: usize, cache: bool) {
        let sequence = &mut self.running[index];
        let mut state = std::mem::take(&mut sequence.state);
        // A step in flight may hold guesses.
        self.memory.conclude(&mut state, sequence.tokens.len());
        let cache = cache && (sequence.generates() || sequence.scores());
        if cache {
            self.memory.checkpoint(&sequence.tokens, &state);
            for &len in sequence.checkpoints.iter().filter(|&&len| len != sequence.prompt_len) {
                self.memory.keep(&sequence.tokens, len, state.long_rope);
            }
        }
        self.memory.release(state);
        self.speculation.forget(sequence, cache);
        self.blocked = false;
    }

    pub(super) fn finish(&mut self, index: usize, outcome: Result<Finish>) {
        self.release(index, outcome.is_ok() && self.running[index].shares);
        let mut sequence = self.running.remove(index);
        sequence.outlet.outcome = Some(outcome);
        self.finished.push(sequence);
    }

    /// It goes on later from what is left of it in the cache, and draws the same numbers.
    pub(super) fn preempt(&mut self, index: usize) {
        let sequence = self.set_aside(index);
        self.waiting.push(sequence);
    }

    /// Its scores in flight are dropped, since it will compute them again.
    fn set_aside(&mut self, index: usize) -> Sequence {
        self.release(index, true);
        let mut sequence = self.running.remove(index);
        sequence.outlet.announce(Duration::ZERO);
        for batch in &mut self.in_flight {
            batch.parts.retain(|part| part.id != sequence.id);
        }
        sequence
    }

    /// Frees the places of streams that nobody is reading.
    pub(super) fn pause_lagging(&mut self) {
        for index in (0..self.running.len()).rev() {
            let sequence = &self.running[index];
            if sequence.pending.is_none() && sequence.outlet.reader_lags() {
                let sequence = self.set_aside(index);
                self.paused.insert(sequence.id, sequence);
            }
        }
    }

    /// A sequence that has outgrown LongRoPE's short factors needs the long ones at every position,
    /// so all of it is computed again.
    pub(super) fn restart_outgrown(&mut self) {
        for index in 0..self.running.len() {
            let sequence = &self.running[index];
            let long_rope = self.model.layout.is_long(sequence.len());
            if long_rope != sequence.state.long_rope && !sequence.is_full() {
                self.release(index, self.running[index].shares);
                let sequence = &mut self.running[index];
                sequence.state = self.memory.find(&sequence.tokens, sequence.reusable(), true).0;
            }
        }
    }

    /// Starts waiting sequences in their turn, but no sooner than the next step has tokens for them:
    /// the later one starts, the more of its prompt others may have computed. A client that has more
    /// than its share makes way.
    pub(super) fn admit(&mut self) -> Result<()> {
        let mut passed = vec![];
        while !self.blocked && !self.waiting.is_empty() && passed.len() < MOST_PASSED {
            let tally: Tally = self.running.iter().map(|sequence| sequence.client).collect();
            let Some(next) = self.waiting.next(&tally, &passed) else { break };
            let (client, id) = (next.client, next.id);
            let victim = over_its_share(&self.running, &tally, &client);
            if victim.is_none() && self.is_step_full() {
                break;
            }
            if self.running.len() < self.capacity() {
                let long_rope = self.model.layout.is_long(next.len());
                let (state, seen) = self.memory.find(&next.tokens, next.reusable(), long_rope);
                let awaited = self.awaited_prefix(next, &state);
                if awaited.is_none() && (self.running.is_empty() || self.has_room(next, &state)) {
                    self.start(&client, id, state, seen);
                    continue;
                }
                self.memory.release(state);
                if let Some((index, len)) = awaited {
                    self.running[index].add_checkpoint(len);
                    passed.push(client);
                    continue;
                }
            }
            match victim {
                None => self.blocked = true,
                // Its draw has to be known first, which may also free a place.
                Some(_) if !self.in_flight.is_empty() => drop(self.commit()?),
                Some(index) => self.preempt(index),
            }
        }
        Ok(())
    }

    /// Whether those that run have use for all of a step's tokens. One long prompt claims half.
    fn is_step_full(&self) -> bool {
        let tokens = self.model.limits.tokens;
        let claim = |sequence: &Sequence| sequence.backlog().min(tokens.div_ceil(2));
        self.running.iter().map(claim).sum::<usize>() >= tokens
    }

    /// `seen` is the longest prefix that an earlier sequence had too.
    fn start(&mut self, client: &Client, id: u64, state: State, seen: usize) {
        let mut sequence = self.waiting.take_turn(client, id).expect("it was next in the queue");
        if seen >= state.len + WORTH_A_CHECKPOINT {
            sequence.add_checkpoint(seen.min(sequence.prompt_len));
        }
        sequence.start(state);
        let index = self.running.partition_point(|other| other.id < id);
        self.running.insert(index, sequence);
    }

    /// A running sequence that is about to compute much of the prompt of `newcomer`, which would
    /// start from `state`; and the length of the prefix that the two share.
    fn awaited_prefix(&self, newcomer: &Sequence, state: &State) -> Option<(usize, usize)> {
        let reads = |other: &Sequence| {
            other.state.len < other.prompt_len && other.state.long_rope == state.long_rope
        };
        self.running.iter().enumerate().filter(|(_, other)| reads(other)).find_map(
            |(index, other)| {
                let most = other.prompt_len.min(newcomer.reusable());
                let common = other.tokens.boundary(newcomer.tokens.common(&other.tokens, most));
                (common >= state.len + PAGE && common > other.state.len).then_some((index, common))
            },
        )
    }

    /// Whether the pools hold the tokens of all that run and of `newcomer`, and a page more each.
    fn has_room(&self, newcomer: &Sequence, state: &State) -> bool {
        let (layout, limits) = (self.model.layout, self.model.limits);
        let all = || self.running.iter().map(|each| (each, &each.state)).chain([(newcomer, state)]);
        let pages = |(sequence, _): (&Sequence, &State)| {
            sequence.max_len.min(sequence.len() + PAGE).div_ceil(PAGE)
        };
        let lacking = |each: (&Sequence, &State)| {
            let held = &each.1.tables[FULL];
            pages(each).saturating_sub(held.pages.len()) + usize::from(held.borrowed)
        };
        let full = || {
            let held = self.memory.distinct(FULL, all().map(|(_, state)| state));
            held + all().map(lacking).sum::<usize>()
        };
        let windowed = |window: usize| {
            let windows = all().map(|each| pages(each).min(window.div_ceil(PAGE) + 1));
            let whole = all().map(pages).sum::<usize>();
            whole.min(windows.sum::<usize>() + limits.tokens.div_ceil(PAGE))
        };
        (!layout.paged || full() <= limits.pages)
            && layout.window.map_or(0, windowed) <= limits.windowed_pages
    }
}
