//! One request, as the scheduler holds it.

use cuca_graph::{Draw, Error, Result, Sampled, Token};

use crate::draft::{Lookup, Pace};
use crate::follower::Handover;
use crate::memory::{Growth, State};
use crate::sampler::Sampler;
use crate::ticket::Outlet;
use crate::{Finish, Request, Vocabulary};

pub struct Generator {
    pub sampler: Sampler,
    ends: Vec<u32>,
    stop: Vec<Vec<u8>>,
    /// The reply's last bytes, as far back as a stop string can reach.
    tail: Vec<u8>,
}

pub struct Sequence {
    /// Lower is older, and goes first in everything.
    pub id: u64,
    pub outlet: Outlet,
    /// The prompt, and the reply so far.
    pub tokens: Vec<u32>,
    pub prompt_len: usize,
    /// The length at which it ends.
    pub max_len: usize,
    pub adapter: usize,
    /// Absent where rows are read instead.
    pub generator: Option<Generator>,
    /// The output that is read, and the first position whose row is still to be.
    pub output: usize,
    pub unread: usize,
    pub state: State,
    /// Lengths within the prompt at which a step ends, and the state is cached.
    pub checkpoints: Vec<usize>,
    /// The row of the draw, not yet collected, that gives its next token.
    pub pending: Option<u32>,
    /// Guesses at the next tokens, which the current step checks.
    pub draft: Vec<u32>,
    pub lookup: Lookup,
    pub pace: Pace,
    pub drafter_state: State,
    pub handover: Handover,
}

pub fn not_finite() -> Error {
    Error::Device("the model gave a NaN or an infinity; its weights may be damaged".into())
}

impl Sequence {
    pub fn new(id: u64, request: Request, context: usize, outlet: Outlet) -> Self {
        let adapter = request.adapter();
        let (tokens, max_tokens, (output, unread), generator, checkpoint) = match request {
            Request::Read(tokens, reading) => {
                let unread = tokens.len() - reading.last;
                (tokens, 0, (reading.output, unread), None, None)
            }
            Request::Generate(tokens, asked) => {
                let sampler = Sampler::new(asked.sampling, asked.logprobs, asked.grammar, &tokens);
                let (ends, stop) = (asked.ends, asked.stop);
                let generator = Generator { sampler, ends, stop, tail: vec![] };
                (tokens, asked.max_tokens, (0, 0), Some(generator), asked.checkpoint)
            }
        };
        let prompt_len = tokens.len();
        Self {
            id,
            outlet,
            tokens,
            prompt_len,
            max_len: prompt_len.saturating_add(max_tokens).min(context),
            adapter,
            generator,
            output,
            unread,
            state: State::default(),
            checkpoints: checkpoint.into_iter().filter(|&len| len < prompt_len).collect(),
            pending: None,
            draft: vec![],
            lookup: Lookup::default(),
            pace: Pace::default(),
            drafter_state: State::default(),
            handover: Handover::new(),
        }
    }

    /// Until now its grammar has shared a lexer, so that a long queue takes little memory.
    pub fn start(&mut self) {
        self.outlet.start(self.state.len);
        let sampler = self.generator.as_mut().map(|generator| &mut generator.sampler);
        if let Some(grammar) = sampler.and_then(|sampler| sampler.grammar.as_mut()) {
            *grammar = grammar.fresh();
        }
    }

    /// Counts the token that is being drawn.
    pub fn len(&self) -> usize {
        self.tokens.len() + usize::from(self.pending.is_some())
    }

    /// Tokens that the model has yet to see.
    pub fn backlog(&self) -> usize {
        self.len() - self.state.len
    }

    /// Whether it has no use for another step.
    pub fn is_full(&self) -> bool {
        self.generator.is_some() && self.len() >= self.max_len
    }

    /// Its share of a step that has so many tokens and output rows for it, at least one of each.
    pub fn growth(&mut self, tokens: usize, rows: usize) -> Growth {
        let start = self.state.len;
        let cuts = self.checkpoints.iter().copied().filter(|&len| len > start);
        let end = cuts.fold(self.len().min(start + tokens), usize::min);
        if self.generator.is_none() {
            let end = end.min(self.unread + rows);
            let output_rows = end.saturating_sub(self.unread);
            return Growth { len: end - start, output_rows, tentative: false };
        }
        let draws = usize::from(end == self.len());
        self.draft.truncate(draws * (start + tokens - end).min(rows - 1));
        let guesses = self.draft.len();
        Growth { len: end - start + guesses, output_rows: draws + guesses, tentative: guesses > 0 }
    }

    /// The tokens that the model has yet to see, then the draft.
    pub fn input(&self) -> impl Iterator<Item = Token> {
        let known = self.tokens[self.state.len..].iter().chain(&self.draft);
        known.map(|&id| Token::Id(id)).chain(self.pending.map(Token::Sampled))
    }

    /// For the drafter, after so many of its guesses.
    pub fn guessing_draw(&self, guesses: usize) -> Draw {
        let draw = |generator: &Generator| generator.sampler.plain_draw(self.len() + guesses);
        self.generator.as_ref().map_or_else(Draw::default, draw)
    }

    /// At most one for each output row; the other rows are never reached.
    pub fn draws(&mut self) -> Result<Vec<Draw>> {
        let Some(generator) = &mut self.generator else { return Ok(vec![]) };
        generator.sampler.draws(self.tokens.len(), &self.draft, &generator.ends)
    }

    /// Adds a token to the reply, and says whether that ends it.
    pub fn push(
        &mut self,
        sampled: Sampled,
        vocabulary: &dyn Vocabulary,
    ) -> Result<Option<Finish>> {
        let Some(generator) = &mut self.generator else { return Ok(None) };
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
