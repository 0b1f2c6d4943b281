//! One request, as the scheduler holds it.

use cuca_graph::{Check, Draw, Error, Guess, HISTORY, Result, Rows, Sampled, Span, Step, Token};

use crate::kv::{Growth, Scope, State, Tokens};
use crate::media;
use crate::request::Bounds;
use crate::sampler::Sampler;
use crate::speculate::Acceptance;
use crate::ticket::Outlet;
use crate::{Client, Finish, Layout, Output, Request, Task, Vocabulary};

/// A recurrent model that defers no span takes accepted guesses again after a wrong one. A longer
/// backlog is a prompt's.
const MOST_REDONE: usize = 32;
/// Equals no draw.
const NO_TOKEN: u32 = u32::MAX - 1;

pub struct Generator {
    pub sampler: Sampler,
    ends: Vec<u32>,
    stop: Vec<Vec<u8>>,
    /// The reply's last bytes, as far back as a stop string can reach.
    tail: Vec<u8>,
}

/// What becomes of a sequence's output rows.
pub enum Purpose {
    Generate(Box<Generator>),
    /// Each gives the next token's log-probability, and those of so many alternatives.
    Score(usize),
    /// They go to the caller whole.
    Read(Output),
}

pub struct Sequence {
    /// Lower is older, and goes first in a step.
    pub id: u64,
    pub client: Client,
    pub outlet: Outlet,
    pub tokens: Tokens,
    pub prompt_len: usize,
    /// The length at which it ends.
    pub max_len: usize,
    pub adapter: usize,
    pub purpose: Purpose,
    /// The first position whose row is still to be read or scored.
    pub unread: usize,
    /// The first position whose token type is 1, and not 0.
    second: Option<usize>,
    pub state: State,
    /// Whether others may use what it computes.
    pub shares: bool,
    /// Lengths within the prompt that others are likely to go on from, the most wanted last.
    pub checkpoints: Vec<usize>,
    /// The row of the draw, not yet collected, that gives its next token.
    pub pending: Option<u32>,
    /// The guesses that that draw and the next ones check. Until then, all count as right.
    pub checking: Vec<u32>,
    /// Where their span is deferred: how many of them the reply can go on from.
    pub keepable: Option<usize>,
    /// Guesses at the tokens after all those, for the step that is being made.
    pub draft: Vec<u32>,
    /// While the proposer is still drawing those: the number of each one's draw.
    pub coming: Vec<u32>,
    pub acceptance: Acceptance,
    /// The model's, which says where a chunk may end.
    layout: Layout,
}

pub fn not_finite() -> Error {
    Error::Device("the model gave a NaN or an infinity; its weights may be damaged".into())
}

impl Sequence {
    pub fn new(id: u64, request: Request, bounds: &Bounds, outlet: Outlet) -> Self {
        let Request { tokens, media, adapter, client, task } = request;
        let prompt_len = tokens.len();
        let second = if let Task::Read(reading) = &task { reading.second } else { None };
        let (max_tokens, unread, purpose, scope, checkpoints) = match task {
            Task::Read(reading) => {
                (0, prompt_len - reading.last, Purpose::Read(reading.output), None, vec![])
            }
            Task::Score(asked) => {
                // Other continuations of the same prompt go on from its last token.
                let unread = prompt_len - asked.last - 1;
                (0, unread, Purpose::Score(asked.alternatives), asked.scope, vec![unread])
            }
            Task::Generate(asked) => {
                let sampler = Sampler::new(asked.sampling, asked.logprobs, asked.grammar, &tokens);
                let (ends, stop) = (asked.ends, asked.stop);
                let generator = Generator { sampler, ends, stop, tail: vec![] }.into();
                (asked.max_tokens, 0, Purpose::Generate(generator), asked.scope, asked.checkpoints)
            }
        };
        let within = scope.as_deref().map_or(Scope::Private(id), Scope::Named);
        let mut sequence = Self {
            id,
            client,
            outlet,
            tokens: Tokens::new(tokens, media, within, adapter),
            prompt_len,
            max_len: prompt_len.saturating_add(max_tokens).min(bounds.limits.context),
            adapter,
            purpose,
            unread,
            second,
            state: State::default(),
            shares: scope.is_some(),
            checkpoints: vec![],
            pending: None,
            checking: vec![],
            keepable: None,
            draft: vec![],
            coming: vec![],
            acceptance: Acceptance::default(),
            layout: bounds.layout,
        };
        [prompt_len].into_iter().chain(checkpoints).for_each(|len| sequence.add_checkpoint(len));
        sequence
    }

    pub fn add_checkpoint(&mut self, len: usize) {
        let len = self.tokens.boundary(len);
        if self.shares && (1..=self.prompt_len).contains(&len) && !self.checkpoints.contains(&len) {
            self.checkpoints.push(len);
        }
    }

    /// Until now its grammar has shared a lexer, so that a long queue takes little memory.
    pub fn start(&mut self, state: State) {
        self.outlet.start(state.len);
        self.state = state;
        if let Purpose::Generate(generator) = &mut self.purpose
            && let Some(grammar) = &mut generator.sampler.grammar
        {
            *grammar = grammar.fresh();
        }
    }

    /// The most tokens that the step in flight can add.
    pub fn unknown(&self) -> usize {
        self.checking.len() + usize::from(self.pending.is_some())
    }

    /// Counts those.
    pub fn len(&self) -> usize {
        self.tokens.len() + self.unknown()
    }

    /// `checking`, as the device is told it. There a guess that ends the reply counts as wrong, so
    /// that recurrent state stops where a later prompt can go on from it.
    pub fn acceptable(&self) -> Vec<u32> {
        let mut guesses = self.checking.clone();
        guesses[self.keepable.unwrap_or(self.checking.len())..].fill(NO_TOKEN);
        guesses
    }

    pub fn generates(&self) -> bool {
        matches!(self.purpose, Purpose::Generate(_))
    }

    /// Whether its prompt is behind it, and it waits for one token at a time.
    pub fn decodes(&self) -> bool {
        self.generates() && self.state.len >= self.prompt_len && self.backlog() <= MOST_REDONE
    }

    pub fn has_grammar(&self) -> bool {
        matches!(&self.purpose, Purpose::Generate(it) if it.sampler.grammar.is_some())
    }

    pub fn scores(&self) -> bool {
        matches!(self.purpose, Purpose::Score(_))
    }

    /// The most tokens that it can take from the prefix cache, which holds no logits.
    pub fn reusable(&self) -> usize {
        if self.generates() { self.len() - 1 } else { self.unread }
    }

    /// Tokens that the model has yet to see.
    pub fn backlog(&self) -> usize {
        self.len() - self.state.len
    }

    /// Whether it has no use for another step.
    pub fn is_full(&self) -> bool {
        match self.purpose {
            Purpose::Generate(_) => self.len() >= self.max_len,
            // The last token's own logits would score nothing.
            Purpose::Score(_) => self.backlog() == 1,
            Purpose::Read(_) => false,
        }
    }

    /// Where its next chunk ends, given so many tokens and output rows. Only rows that cannot be
    /// split make it take more.
    fn chunk_end(&self, tokens: usize, rows: usize) -> usize {
        let start = self.state.len;
        if self.layout.whole_sequences {
            return self.len();
        }
        // Rows that see each other are a span of their own.
        let end = match self.tokens.unsplittable().find(|run| run.end > start) {
            Some(run) if run.start == start => return run.end,
            Some(run) => run.start,
            None => self.len() - usize::from(self.scores()),
        };
        // Recurrent state can be cached only where a chunk ends.
        let cuts =
            self.checkpoints.iter().copied().filter(|&len| self.layout.recurrent && len > start);
        // Rows before `start` that are still unread are those of steps in flight.
        let last_row = (!self.generates()).then_some(self.unread.max(start) + rows);
        cuts.chain(last_row).fold(end.min(start + tokens), usize::min)
    }

    /// Its share of a step that has so many tokens and output rows for it, at least one of each.
    pub fn growth(&mut self, tokens: usize, rows: usize) -> Growth {
        let (start, end) = (self.state.len, self.chunk_end(tokens, rows));
        if !self.generates() {
            let output_rows = end.saturating_sub(self.unread.max(start));
            return Growth { len: end - start, output_rows, tentative: false };
        }
        let draws = usize::from(end == self.len());
        self.draft.truncate(draws * (start + tokens).saturating_sub(end).min(rows - 1));
        let guesses = self.draft.len();
        Growth { len: end - start + guesses, output_rows: draws + guesses, tentative: guesses > 0 }
    }

    /// Adds `span` to a step, with the tokens that the model has yet to see and then the draft.
    pub fn join(&self, step: &mut Step, mut span: Span) {
        let known = self.tokens.ids().iter().skip(span.position).map(|&id| Token::Id(id));
        let drawn = self.pending.map(|first| Token::Sampled(first + self.checking.len() as u32));
        let guesses = self.draft.iter().enumerate().map(|(place, &id)| {
            self.coming.get(place).map_or(Token::Id(id), |&draw| Token::Sampled(draw))
        });
        let tokens = known.chain(drawn).chain(guesses);
        let first = step.tokens.len();
        step.tokens.extend(tokens.take(span.len));
        for placed in self.tokens.media() {
            let own = placed.positions();
            for position in own.start.max(span.position)..own.end.min(span.position + span.len) {
                step.embeddings.width = placed.width();
                let row = Token::Given(step.embeddings.rows() as u32);
                step.tokens[first + position - span.position] = row;
                step.embeddings.values.extend_from_slice(placed.row(position));
                span.both_ways = placed.both_ways();
            }
        }
        span.before = self.before(span.position);
        span.follows = self.acceptable();
        span.check = Check { draw: self.pending.unwrap_or(0), rows: 0 };
        span.seeded = !matches!(&self.purpose, Purpose::Generate(it) if !it.sampler.is_seeded());
        step.spans.push(self.with_rotary(span));
    }

    /// For [`Span::before`]: the tokens before `position`, of which the last may be its draft's.
    pub fn before(&self, position: usize) -> Vec<Option<u32>> {
        let ids = self.tokens.ids().iter().chain(&self.draft).enumerate().take(position);
        let given = |at| self.tokens.media().iter().any(|placed| placed.positions().contains(&at));
        let last = ids.skip(position.saturating_sub(HISTORY));
        last.map(|(at, &id)| (!given(at)).then_some(id)).collect()
    }

    /// Media before or within `span` may have moved its rotary positions. Where tokens have
    /// types, those are on the second axis.
    pub fn with_rotary(&self, span: Span) -> Span {
        let positions = span.positions(Rows::Tokens);
        let rotary = if let Some(second) = self.second {
            positions.map(|at| [at as u32, u32::from(at >= second), 0]).collect()
        } else {
            media::rotary(self.tokens.media(), positions)
        };
        Span { rotary, ..span }
    }

    /// A proposer's draw for the place that is so many `later` than the end of its draft.
    pub fn guess(&self, later: usize) -> Guess {
        let position = self.len() + self.draft.len() + later;
        let at = |position| match &self.purpose {
            Purpose::Generate(generator) => generator.sampler.plain_draw(position),
            _ => Draw::default(),
        };
        let draw = at(position);
        let greedy = draw.temperature == 0.0 && draw.chain.is_empty();
        let moves = if greedy { 0 } else { self.checking.len() };
        Guess { draw, earlier_keys: (1..=moves).map(|back| at(position - back).key).collect() }
    }

    /// Lengthens its draft by the guess that this draw of the proposer will give.
    pub fn expect_guess(&mut self, draw: usize) {
        self.coming.push(draw as u32);
        self.draft.push(0);
    }

    /// At most one for each of its `rows` in a step; the other rows are never reached.
    pub fn draws(&mut self, rows: usize, vocabulary: &dyn Vocabulary) -> Result<Vec<Draw>> {
        let tokens = self.tokens.ids();
        match &mut self.purpose {
            Purpose::Generate(generator) => {
                generator.sampler.draws(tokens, &self.draft, &generator.ends, vocabulary)
            }
            &mut Purpose::Score(alternatives) => {
                let logprobs = Some(alternatives);
                let draw = |&token: &u32| Draw { given: Some(token), logprobs, ..Draw::default() };
                Ok(tokens[self.state.len + 1 - rows..][..rows].iter().map(draw).collect())
            }
            Purpose::Read(_) => Ok(vec![]),
        }
    }

    /// Hands over the scores of its next rows, and says whether those were the last.
    pub fn push_scores(&mut self, rows: &mut [Sampled]) -> Result<Option<Finish>> {
        let score = |row: &Sampled| {
            let own = row.logprobs.iter().find(|entry| Some(entry.0) == row.token);
            own.map(|entry| entry.1).ok_or_else(not_finite)
        };
        let scores = rows.iter().map(score).collect::<Result<Vec<_>>>()?;
        let listed = rows.iter_mut().filter(|_| matches!(self.purpose, Purpose::Score(1..)));
        let alternatives = listed.map(|row| std::mem::take(&mut row.logprobs)).collect();
        self.outlet.push_scores(&scores, alternatives);
        self.unread += scores.len();
        Ok((self.unread + 1 == self.tokens.len()).then_some(Finish::Stop))
    }

    /// Adds a token to the reply, and says whether that ends it.
    pub fn push(
        &mut self,
        sampled: Sampled,
        vocabulary: &dyn Vocabulary,
    ) -> Result<Option<Finish>> {
        let Purpose::Generate(generator) = &mut self.purpose else { return Ok(None) };
        let token = sampled.token.ok_or_else(|| generator.no_token())?;
        self.tokens.push(token);
        self.outlet.push(token, sampled);
        if generator.ends.contains(&token) {
            return Ok(Some(Finish::Stop));
        }
        generator.sampler.push(token)?;
        let complete = generator.sampler.grammar.as_ref().is_some_and(|g| g.is_complete());
        if complete || generator.meets_stop(vocabulary.bytes(token)) {
            return Ok(Some(Finish::Stop));
        }
        Ok((self.tokens.len() >= self.max_len).then_some(Finish::Length))
    }
}

impl Generator {
    fn no_token(&self) -> Error {
        if !self.sampler.bans_tokens() {
            return not_finite();
        }
        let cause = "or the constraint and logit_bias left no token to choose";
        Error::Device(format!("the model gave a NaN or an infinity, {cause}"))
    }

    fn meets_stop(&mut self, bytes: &[u8]) -> bool {
        let Some(longest) = self.stop.iter().map(Vec::len).max() else { return false };
        self.tail.drain(..self.tail.len().saturating_sub(longest));
        let old = self.tail.len();
        self.tail.extend_from_slice(bytes);
        let mut texts = (old + 1..=self.tail.len()).map(|end| &self.tail[..end]);
        texts.any(|text| self.stop.iter().any(|stop| text.ends_with(stop)))
    }
}
