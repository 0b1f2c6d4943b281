//! How results get from the engine's thread to a caller.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use cuca_graph::{Result, Sampled};

use crate::engine::{Message, Shared};
use crate::{Client, Request, Signal, Task, lock};

/// A stream with this many unread tokens is paused.
pub(crate) const MOST_UNREAD: usize = 256;
/// Tokens with log-probabilities are slow to read, so even a whole reply's come in runs of so many,
/// which its reader takes while the next steps run.
const LOGPROBS_AT_ONCE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Stop,
    Length,
    Cancelled,
}

/// What has come since the last one was taken, and the figures so far.
#[derive(Clone, Debug, Default)]
pub struct Update {
    pub tokens: Vec<u32>,
    /// One list a token, where they were asked for.
    pub logprobs: Vec<Vec<(u32, f32)>>,
    /// Whole rows, for [`Task::Read`]; one log-probability a token, for [`Task::Score`].
    pub rows: Vec<f32>,
    /// Whether tokens were held back to come together, as the engine has many streams.
    pub gathered: bool,
    pub cached_tokens: usize,
    /// The tokens that were drafted, and those accepted.
    pub drafts: (usize, usize),
    /// Time in the queue, on the prompt, and decoding.
    pub timings: [Duration; 3],
    pub outcome: Option<Result<Finish>>,
}

#[derive(Default)]
struct Mailbox {
    client: Client,
    update: Mutex<Update>,
    signal: Signal,
    /// Whether the request has stopped counting as open.
    dismissed: AtomicBool,
}

impl Mailbox {
    /// True the first time.
    fn dismiss(&self, shared: &Shared) -> bool {
        let first = !self.dismissed.swap(true, Ordering::AcqRel);
        if first {
            lock(&shared.open).remove(self.client);
        }
        first
    }
}

/// The caller's end of a request. Dropping it cancels the request.
pub struct Ticket {
    id: u64,
    mailbox: Arc<Mailbox>,
    shared: Arc<Shared>,
    stream: bool,
}

impl Ticket {
    pub fn signal(&self) -> &Signal {
        &self.mailbox.signal
    }

    pub fn take(&self) -> Update {
        self.mailbox.signal.lower();
        let mut held = lock(&self.mailbox.update);
        let Update { cached_tokens, drafts, timings, .. } = *held;
        let outcome = held.outcome.clone();
        let kept = Update { cached_tokens, drafts, timings, outcome, ..Update::default() };
        let update = std::mem::replace(&mut *held, kept);
        drop(held);
        if self.stream && update.tokens.len() >= MOST_UNREAD {
            self.shared.send(Message::Resume(self.id));
        }
        update
    }

    /// The outcome follows within a step.
    pub fn cancel(&self) {
        if self.mailbox.dismiss(&self.shared) {
            self.shared.send(Message::Cancel(self.mailbox.client, self.id));
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// The engine's end. However it goes, a panic included, the caller gets an outcome.
pub(crate) struct Outlet {
    mailbox: Arc<Mailbox>,
    shared: Arc<Shared>,
    stream: bool,
    /// An index into [`Update::timings`], and when that phase began.
    phase: (usize, Instant),
    /// When a stream's reader was last told of tokens.
    told: Option<Instant>,
    pub outcome: Option<Result<Finish>>,
}

/// Counts a request as open and gives both its ends, unless its client finds no `room`.
pub(crate) fn connect(
    id: u64,
    request: &Request,
    room: usize,
    shared: &Arc<Shared>,
) -> Option<(Ticket, Outlet)> {
    let (client, mut open) = (request.client, lock(&shared.open));
    open.admits(&client, room).then(|| open.add(client))?;
    let stream = matches!(&request.task, Task::Generate(generation) if generation.stream);
    let (mailbox, shared) = (Arc::new(Mailbox { client, ..Mailbox::default() }), shared.clone());
    let ticket = Ticket { id, mailbox: mailbox.clone(), shared: shared.clone(), stream };
    let phase = (0, Instant::now());
    Some((ticket, Outlet { mailbox, shared, stream, phase, told: None, outcome: None }))
}

impl Outlet {
    /// Brings the timings up to date, and goes on to `phase`.
    fn clock(&mut self, phase: usize) -> std::sync::MutexGuard<'_, Update> {
        let now = Instant::now();
        let mut update = lock(&self.mailbox.update);
        update.timings[self.phase.0] += now - self.phase.1;
        self.phase = (phase, now);
        update
    }

    /// Only the first admission counts.
    pub fn start(&mut self, cached_tokens: usize) {
        if self.phase.0 == 0 {
            self.clock(1).cached_tokens = cached_tokens;
        }
    }

    pub fn push(&mut self, token: u32, sampled: Sampled) {
        let mut update = self.clock(2);
        update.tokens.push(token);
        if !sampled.logprobs.is_empty() {
            update.logprobs.push(sampled.logprobs);
        }
    }

    /// Tells a stream's reader of its tokens, unless it was told less than `quiet` ago.
    pub fn announce(&mut self, quiet: Duration) {
        let (now, mut update) = (self.phase.1, lock(&self.mailbox.update));
        if !self.stream || update.tokens.is_empty() {
            let due = update.logprobs.len().min(update.tokens.len()) >= LOGPROBS_AT_ONCE;
            drop(update);
            if due {
                self.mailbox.signal.raise();
            }
            return;
        }
        update.gathered |= !quiet.is_zero();
        drop(update);
        if self.told.is_none_or(|told| now - told >= quiet) {
            self.told = Some(now);
            self.mailbox.signal.raise();
        }
    }

    pub fn count_draft(&self, drafted: usize, accepted: usize) {
        let drafts = &mut lock(&self.mailbox.update).drafts;
        *drafts = (drafts.0 + drafted, drafts.1 + accepted);
    }

    pub fn push_rows(&mut self, rows: &[f32]) {
        lock(&self.mailbox.update).rows.extend_from_slice(rows);
        self.mailbox.signal.raise();
    }

    pub fn push_scores(&mut self, scores: &[f32], alternatives: Vec<Vec<(u32, f32)>>) {
        lock(&self.mailbox.update).logprobs.extend(alternatives);
        self.push_rows(scores);
    }

    pub fn streams(&self) -> bool {
        self.stream
    }

    pub fn reader_lags(&self) -> bool {
        self.stream && lock(&self.mailbox.update).tokens.len() >= MOST_UNREAD
    }

    pub fn dismiss(&self) {
        self.mailbox.dismiss(&self.shared);
    }
}

impl Drop for Outlet {
    fn drop(&mut self) {
        self.dismiss();
        let outcome = self.outcome.take().unwrap_or_else(|| Err(self.shared.why_ended()));
        self.clock(self.phase.0).outcome = Some(outcome);
        self.mailbox.signal.raise();
    }
}
