//! Which requests run: arrival, admission, setting aside and departure.

use cuca_graph::{PAGE, Result};

use crate::memory::{FULL, State, WINDOWED};
use crate::prefix::common_prefix;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::{Finish, Stats, lock};

/// A shared prefix that no state serves gets a checkpoint if that would save this many tokens.
const WORTH_A_CHECKPOINT: usize = 16;

impl Scheduler {
    pub fn submit(&mut self, mut sequence: Sequence) {
        let layout = self.model.layout;
        if sequence.is_full() {
            sequence.outlet.outcome = Some(Ok(Finish::Length));
            return;
        }
        if !layout.recurrent {
            sequence.checkpoints.clear();
        }
        if !layout.keeps_every_position() && sequence.generator.is_some() {
            sequence.checkpoints.push(sequence.prompt_len);
        }
        self.waiting.insert(sequence.id, sequence);
    }

    pub fn cancel(&mut self, id: u64) {
        if let Some(index) = self.index(id) {
            self.finish(index, Ok(Finish::Cancelled));
        } else if let Some(mut sequence) = self.waiting.remove(&id).or(self.paused.remove(&id)) {
            sequence.outlet.outcome = Some(Ok(Finish::Cancelled));
            self.finished.push(sequence);
            self.blocked = false;
        }
    }

    pub fn resume(&mut self, id: u64) {
        self.waiting.extend(self.paused.remove_entry(&id));
        self.blocked = false;
    }

    pub fn index(&self, id: u64) -> Option<usize> {
        self.running.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    /// The most sequences that can run, each being sure of a token and a row in every step.
    pub fn seats(&self) -> usize {
        let limits = &self.model.limits;
        let slots = if self.model.layout.recurrent { limits.slots } else { usize::MAX };
        limits.sequences.min(limits.tokens).min(limits.output_rows).min(slots)
    }

    /// Takes a sequence out of those running. What it computed goes to the cache, if `sound`.
    fn vacate(&mut self, index: usize, sound: bool) -> Sequence {
        let mut sequence = self.running.remove(index);
        let state = std::mem::take(&mut sequence.state);
        if sound && sequence.generator.is_some() {
            self.memory.remember(&sequence.tokens, &state);
        }
        self.memory.release(state);
        if let Some(drafter) = &mut self.drafter {
            drafter.memory.retire(&sequence.tokens, std::mem::take(&mut sequence.drafter_state));
        }
        sequence.draft.clear();
        sequence.handover.clear();
        self.blocked = false;
        sequence
    }

    pub fn finish(&mut self, index: usize, outcome: Result<Finish>) {
        let mut sequence = self.vacate(index, outcome.is_ok());
        sequence.outlet.outcome = Some(outcome);
        self.finished.push(sequence);
    }

    /// It goes on later from what is left of it in the cache, and draws the same numbers.
    pub fn set_aside(&mut self, index: usize) {
        let sequence = self.vacate(index, true);
        self.waiting.insert(sequence.id, sequence);
    }

    /// Frees the seats of streams that nobody is reading.
    pub fn pause_lagging(&mut self) {
        for index in (0..self.running.len()).rev() {
            let sequence = &self.running[index];
            if sequence.pending.is_none() && sequence.outlet.reader_lags() {
                let sequence = self.vacate(index, true);
                self.paused.insert(sequence.id, sequence);
            }
        }
    }

    /// Starts the oldest waiting requests, but no sooner than the next step has tokens for them:
    /// the later one starts, the more of its prompt others may have computed.
    pub fn admit(&mut self) {
        let tokens = self.model.limits.tokens;
        let claim = |sequence: &Sequence| sequence.backlog().min(tokens.div_ceil(2));
        while !self.blocked
            && self.running.len() < self.seats()
            && self.running.iter().map(claim).sum::<usize>() < tokens
            && let Some((id, mut sequence)) = self.waiting.pop_first()
        {
            let shared = self.restore(&mut sequence);
            self.blocked = !self.running.is_empty() && !self.has_room(&sequence);
            if self.blocked || self.awaits_prefix(&sequence) {
                self.memory.release(std::mem::take(&mut sequence.state));
                self.waiting.insert(id, sequence);
                break;
            }
            if shared >= sequence.state.len + WORTH_A_CHECKPOINT {
                sequence.checkpoints.push(shared.min(sequence.prompt_len));
            }
            sequence.start();
            let index = self.running.partition_point(|other| other.id < id);
            self.running.insert(index, sequence);
        }
    }

    /// Gives it the best state there is. Returns the longest prefix that any other has had.
    fn restore(&mut self, sequence: &mut Sequence) -> usize {
        if sequence.generator.is_none() {
            return 0;
        }
        let others = self.running.iter().filter(|other| other.generator.is_some());
        let others = others.map(|other| (other.tokens.as_slice(), &other.state));
        // The last token is always computed, for its logits.
        let (state, shared) =
            self.memory.find(&sequence.tokens[..sequence.len() - 1], sequence.adapter, others);
        sequence.state = state;
        shared
    }

    /// Whether a running sequence is about to compute much of its prompt.
    fn awaits_prefix(&mut self, sequence: &Sequence) -> bool {
        let tokens = &sequence.tokens[..sequence.len() - 1];
        let readers = self.running.iter_mut().filter(|other| other.state.len < other.prompt_len);
        for other in
            readers.filter(|other| other.generator.is_some() && other.adapter == sequence.adapter)
        {
            let common = common_prefix(tokens, &other.tokens[..other.prompt_len]);
            let gains = common >= sequence.state.len + PAGE && sequence.generator.is_some();
            if gains && common > other.state.len {
                if !self.model.layout.keeps_every_position() {
                    other.checkpoints.push(common);
                }
                return true;
            }
        }
        false
    }

    /// Whether the pools hold the tokens of all that run and of `newcomer`, and a page more each.
    fn has_room(&self, newcomer: &Sequence) -> bool {
        let (layout, limits) = (self.model.layout, self.model.limits);
        let all = || self.running.iter().chain([newcomer]);
        let pages =
            |sequence: &Sequence| sequence.max_len.min(sequence.len() + PAGE).div_ceil(PAGE);
        let lacking = |sequence: &Sequence| {
            let held = &sequence.state.tables[FULL];
            pages(sequence).saturating_sub(held.pages.len()) + usize::from(held.borrowed)
        };
        let full = || {
            let held = self.memory.distinct(FULL, all().map(|sequence| &sequence.state));
            held + all().map(lacking).sum::<usize>()
        };
        let windowed = |window: usize| {
            let windows = all().map(|sequence| pages(sequence).min(window.div_ceil(PAGE) + 1));
            let whole = all().map(pages).sum::<usize>();
            whole.min(windows.sum::<usize>() + limits.tokens.div_ceil(PAGE))
        };
        (!layout.paged || full() <= limits.pages)
            && layout.window.map_or(0, windowed) <= limits.windowed_pages
    }

    /// Updates the figures, and only then tells callers that their requests have ended.
    pub fn publish(&mut self) {
        let pool = if self.model.layout.paged { FULL } else { WINDOWED };
        let states = self.running.iter().map(|sequence| -> &State { &sequence.state });
        self.finished.iter().for_each(|sequence| sequence.outlet.dismiss());
        *lock(&self.shared.stats) = Stats {
            active: self.running.len() + self.paused.len(),
            kv_tokens_used: self.memory.distinct(pool, states) * PAGE,
            kv_tokens: self.memory.pools[pool].size() * PAGE,
            seats: self.paused.len() + if self.blocked { self.running.len() } else { self.seats() },
            ..self.totals
        };
        self.finished.clear();
    }
}
