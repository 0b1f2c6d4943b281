//! A step: plan, forward, collect the step before, sample.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cuca_graph::{Draw, Error, Result, Sampled, Span, Step};

use crate::draft::StepClock;
use crate::drafter::Drafter;
use crate::engine::Shared;
use crate::memory::{Growth, Memory};
use crate::sequence::{Sequence, not_finite};
use crate::{Finish, Follower, Loaded, Model, Stats, Vocabulary};

/// About the most work that is queued on a device unawaited, and so the wait of a cancellation.
const BURST: Duration = Duration::from_millis(100);

/// A sequence's output rows in a step.
struct Part {
    id: u64,
    row: usize,
    rows: usize,
}

#[derive(Default)]
struct Plan {
    step: Step,
    /// One for each span.
    parts: Vec<Part>,
    /// A row of the model's masks for each token.
    masks: Vec<f32>,
    /// Whether it holds more than decoding, so that its time says nothing about drafts.
    mixed: bool,
}

pub struct Scheduler {
    pub model: Model,
    pub memory: Memory,
    pub drafter: Option<Drafter>,
    follower: Option<Follower>,
    /// 0 is no drafting. Without a drafter or a follower, drafts come from lookup.
    draft_tokens: usize,
    vocabulary: Arc<dyn Vocabulary>,
    pub shared: Arc<Shared>,
    /// In the order of their ids.
    pub running: Vec<Sequence>,
    pub waiting: BTreeMap<u64, Sequence>,
    pub paused: BTreeMap<u64, Sequence>,
    /// Those whose callers are yet to be told.
    pub finished: Vec<Sequence>,
    /// The first that waits did not fit, and nothing has changed since.
    pub blocked: bool,
    pub totals: Stats,
    /// The step whose draws are not yet collected.
    flight: Option<Plan>,
    clock: StepClock,
    /// When the first of the unawaited prompt chunks was queued, and how many there are.
    burst: Option<(Instant, u32)>,
    chunk_time: Duration,
}

impl Scheduler {
    pub fn new(loaded: Loaded, draft_tokens: usize, shared: Arc<Shared>) -> Self {
        let Loaded { model, drafter, follower, vocabulary } = loaded;
        Self {
            memory: Memory::new(model.layout, &model.limits),
            drafter: drafter.map(|drafter| Drafter::new(drafter, model.vocabulary)),
            follower,
            model,
            draft_tokens,
            vocabulary,
            shared,
            running: vec![],
            waiting: BTreeMap::new(),
            paused: BTreeMap::new(),
            finished: vec![],
            blocked: false,
            totals: Stats::default(),
            flight: None,
            clock: StepClock::default(),
            burst: None,
            chunk_time: BURST,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.flight.is_none()
    }

    /// An error is the backend's, whose state is unknown after it.
    pub fn step(&mut self) -> Result<()> {
        self.pause_lagging();
        let before = self.running.len();
        self.admit();
        if self.running.len() != before || !self.finished.is_empty() {
            self.publish();
        }
        let mixed = !self.propose()?;
        let mut plan = self.plan(mixed);
        let started = Instant::now();
        self.forward(&plan)?;
        self.collect()?;
        let step = std::mem::take(&mut plan.step);
        let ids: Vec<_> = plan.parts.iter().map(|part| part.id).collect();
        if plan.parts.iter().any(|part| part.rows > 0) {
            self.burst = None;
            self.read(&plan)?;
            self.sample(plan)?;
        } else if !plan.parts.is_empty() {
            self.pace_chunks(started)?;
        }
        if let Some(follower) = self.follower.as_mut().filter(|_| !ids.is_empty()) {
            follower.follow(&mut *self.model.backend, step, &ids, &mut self.running)?;
        }
        if self.flight.is_some() && !self.may_run_ahead() {
            self.collect()?;
        }
        self.publish();
        Ok(())
    }

    /// How many tokens a sequence may draft now.
    fn draft_room(&self, sequence: &Sequence) -> usize {
        let ready = sequence.state.len >= sequence.prompt_len
            && sequence.backlog() <= 2 * self.draft_tokens
            && sequence.pace.is_ready(sequence.len())
            && self.clock.knows(self.running.len());
        let room = sequence.max_len.saturating_sub(sequence.len() + 1);
        if ready { room.min(self.draft_tokens) } else { 0 }
    }

    /// Whether the next step can be queued before this one's tokens are known.
    fn may_run_ahead(&mut self) -> bool {
        self.model.backend.queues_ahead()
            && self.follower.is_none()
            && self.running.iter().all(|sequence| sequence.draft.is_empty())
            && !self.expects_drafts()
    }

    /// Whether the next step may have drafts, and so must know this one's tokens.
    fn expects_drafts(&mut self) -> bool {
        (0..self.running.len()).any(|index| {
            let room = self.draft_room(&self.running[index]);
            let Sequence { lookup, tokens, .. } = &mut self.running[index];
            room > 0 && (self.drafter.is_some() || !lookup.draft(tokens, 1).is_empty())
        })
    }

    /// Fills the drafts. Returns false if the drafter had a prompt to read.
    fn propose(&mut self) -> Result<bool> {
        if self.draft_tokens == 0 || self.flight.is_some() {
            return Ok(true);
        }
        let mut spare = self.model.limits.output_rows - self.running.len();
        let rooms: Vec<_> = self.running.iter().map(|each| self.draft_room(each)).collect();
        let mut wanted = vec![];
        for (sequence, room) in self.running.iter_mut().zip(rooms) {
            match (room.min(spare), self.drafter.is_some() || self.follower.is_some()) {
                (0, _) => {}
                (count, true) => {
                    spare -= count;
                    wanted.push((sequence, count));
                }
                (count, false) => {
                    sequence.draft = sequence.lookup.draft(&sequence.tokens, count);
                    spare -= sequence.draft.len();
                }
            }
        }
        match (&mut self.drafter, &mut self.follower) {
            (Some(drafter), _) if !wanted.is_empty() => drafter.propose(wanted),
            (_, Some(follower)) => {
                follower.propose(&mut *self.model.backend, &mut self.memory, wanted).map(|()| true)
            }
            _ => Ok(true),
        }
    }

    /// Oldest first, each takes what it can use, leaving a token and a row for each of the rest.
    fn plan(&mut self, mixed: bool) -> Plan {
        let limits = self.model.limits;
        let mut plan = Plan { mixed, ..Plan::default() };
        let (mut index, mut row) = (0, 0);
        while index < self.running.len() {
            let later = self.running.len() - index - 1;
            let tokens = limits.tokens - plan.step.tokens.len() - later;
            let tokens = tokens - self.owed_to_shorter(index).min(tokens / 2);
            let sequence = &mut self.running[index];
            if sequence.is_full() || (sequence.pending.is_some() && sequence.outlet.reader_lags()) {
                index += 1;
                continue;
            }
            let growth = sequence.growth(tokens, limits.output_rows - row - later);
            if let Some(span) = self.grow(index, growth) {
                let sequence = &self.running[index];
                plan.mixed |= sequence.state.len < sequence.prompt_len || span.output_rows == 0;
                plan.step.tokens.extend(sequence.input().take(span.len));
                if let Some(mask) = self.model.masks.get(sequence.adapter) {
                    (0..span.len).for_each(|_| plan.masks.extend(mask));
                }
                plan.parts.push(Part { id: sequence.id, row, rows: span.output_rows });
                row += span.output_rows;
                plan.step.spans.push(span);
                index += 1;
            } else if growth.tentative {
                self.running[index].draft.clear();
            } else if later > 0 && self.running[index + later].pending.is_none() {
                self.set_aside(index + later);
            } else {
                if self.running.len() == 1 {
                    self.finish(0, Err(Error::Internal("the pools cannot hold a request".into())));
                }
                // The rest sit this step out. By the next, they have no draw in flight.
                self.running.iter_mut().skip(index).for_each(|sequence| sequence.draft.clear());
                break;
            }
        }
        plan
    }

    /// The further tokens that younger sequences want, of those with far less to read.
    fn owed_to_shorter(&self, index: usize) -> usize {
        let half = self.running[index].backlog() / 2;
        let younger = if half > 1 { &self.running[index + 1..] } else { &[] };
        let wants = younger.iter().map(|other| other.backlog() + other.draft.len());
        wants.filter(|&want| want <= half).map(|want| want.saturating_sub(1)).sum()
    }

    /// Takes free memory, then pages behind windows, then cached prefixes.
    fn grow(&mut self, index: usize, growth: Growth) -> Option<Span> {
        self.memory.grow(&mut self.running[index].state, growth, false).or_else(|| {
            self.running.iter_mut().for_each(|sequence| self.memory.shed(&mut sequence.state, 0));
            self.memory.grow(&mut self.running[index].state, growth, true)
        })
    }

    fn forward(&mut self, plan: &Plan) -> Result<()> {
        for (pool, from, to) in self.memory.copies.drain(..) {
            self.model.backend.copy_page(pool, from, to)?;
            self.follower.iter_mut().try_for_each(|it| it.backend.copy_page(pool, from, to))?;
        }
        if plan.parts.is_empty() {
            return Ok(());
        }
        let inputs = if plan.masks.is_empty() { &[] } else { std::slice::from_ref(&plan.masks) };
        self.model.backend.forward(&plan.step, inputs)?;
        // A prompt that has come further may be shared by the request that did not fit.
        self.blocked &= !plan.mixed;
        for (part, span) in plan.parts.iter().zip(&plan.step.spans) {
            let Some(index) = self.index(part.id) else { continue };
            let Sequence { tokens, state, draft, checkpoints, .. } = &mut self.running[index];
            self.memory.advance(state, span, !draft.is_empty());
            if checkpoints.contains(&state.len) {
                self.memory.remember(tokens, state);
            }
            checkpoints.retain(|&len| len > state.len);
        }
        Ok(())
    }

    /// Lets prompt chunks queue up back to back, but only for about [`BURST`].
    fn pace_chunks(&mut self, started: Instant) -> Result<()> {
        let (first, count) = self.burst.get_or_insert((started, 0));
        *count += 1;
        if self.chunk_time * *count >= BURST || *count >= 16 {
            self.model.backend.wait()?;
            self.chunk_time = first.elapsed() / *count;
            self.burst = None;
        }
        Ok(())
    }

    fn read(&mut self, plan: &Plan) -> Result<()> {
        let mut outputs = [None, None];
        for part in plan.parts.iter().filter(|part| part.rows > 0) {
            let index =
                self.index(part.id).filter(|&index| self.running[index].generator.is_none());
            let Some(index) = index else { continue };
            let wanted = self.running[index].output;
            let width = self.model.layout.widths[wanted];
            let output = match &mut outputs[wanted] {
                Some(output) => output,
                unread => unread.insert(self.model.backend.read(wanted)?),
            };
            let rows = &output[part.row * width..][..part.rows * width];
            if rows.iter().fold(false, |bad, value| bad | !value.is_finite()) {
                self.finish(index, Err(not_finite()));
                continue;
            }
            let sequence = &mut self.running[index];
            sequence.outlet.push_rows(rows);
            sequence.unread += part.rows;
            if sequence.unread == sequence.tokens.len() {
                self.finish(index, Ok(Finish::Stop));
            }
        }
        Ok(())
    }

    /// Masks are computed here, while a GPU is still busy with the forward pass.
    fn sample(&mut self, mut plan: Plan) -> Result<()> {
        let mut draws = vec![];
        plan.parts.retain(|part| {
            let index = self.index(part.id).filter(|_| part.rows > 0);
            let own = index.map(|index| (index, self.running[index].draws()));
            match own {
                Some((index, Ok(own))) if !own.is_empty() => {
                    self.running[index].pending = Some(part.row as u32);
                    draws.extend(own);
                }
                Some((index, Err(error))) => self.finish(index, Err(error)),
                _ => {}
            }
            let drawn = draws.len() > part.row;
            draws.resize_with(part.row + part.rows, Draw::default);
            drawn
        });
        if plan.parts.is_empty() {
            return Ok(());
        }
        self.model.backend.sample(&draws)?;
        self.flight = Some(plan);
        Ok(())
    }

    fn collect(&mut self) -> Result<()> {
        let Some(plan) = self.flight.take() else { return Ok(()) };
        let mut sampled = self.model.backend.collect()?;
        let lap = self.clock.lap().filter(|_| !plan.mixed);
        let drafted: usize = plan.parts.iter().map(|part| part.rows - 1).sum();
        if let (0, Some(lap)) = (drafted, lap) {
            self.clock.record_plain(plan.parts.len(), lap);
        }
        let cost = self.clock.cost(plan.parts.len(), drafted.max(1), lap);
        for part in &plan.parts {
            let Some(index) = self.index(part.id) else { continue };
            let ending = self.commit(index, &mut sampled[part.row..][..part.rows], cost);
            if let Some(outcome) = ending.transpose() {
                self.finish(index, outcome);
            }
        }
        if !self.finished.is_empty() {
            self.publish();
        }
        Ok(())
    }

    /// Takes each position's own draw for as long as the draft guessed the one before.
    fn commit(&mut self, index: usize, rows: &mut [Sampled], cost: f64) -> Result<Option<Finish>> {
        let sequence = &mut self.running[index];
        sequence.pending = None;
        let (draft, known) = (std::mem::take(&mut sequence.draft), sequence.tokens.len());
        let (mut accepted, mut ending) = (0, None);
        for sampled in rows {
            let guessed = sampled.token.is_some() && sampled.token.as_ref() == draft.get(accepted);
            ending = sequence.push(std::mem::take(sampled), &*self.vocabulary)?;
            accepted += usize::from(guessed);
            if !guessed || ending.is_some() {
                break;
            }
        }
        if !draft.is_empty() {
            self.memory.settle(&mut sequence.state, known + accepted);
            sequence.pace.record(sequence.tokens.len(), accepted, cost * draft.len() as f64);
            self.totals.drafted += draft.len() as u64;
            self.totals.accepted += accepted as u64;
        }
        Ok(ending)
    }
}
