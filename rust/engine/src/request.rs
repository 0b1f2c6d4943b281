//! What callers ask for.

use cuca_graph::{Error, Filter, Limits, Result};
use serde::Deserialize;

use crate::{Client, Dry, Grammar, Layout, Output, Placed};

/// What the engine needs of a tokenizer. Ids from `size` on are padding rows of the model.
pub trait Vocabulary: Send + Sync {
    fn size(&self) -> usize;
    /// Empty for padding.
    fn bytes(&self, token: u32) -> &[u8];
    /// Whether a token is structure, which a grammar takes by its id and never as text.
    fn is_marker(&self, token: u32) -> bool;
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    /// In the order that they act in, after the penalties and biases.
    pub filters: Vec<Filter>,
    #[serde(skip)]
    pub seed: u64,
    /// Whether the caller chose the seed, and so expects the reply to repeat.
    pub seeded: bool,
    /// On tokens of the prompt and the reply.
    pub repetition_penalty: f32,
    /// Like `frequency_penalty`, on tokens of the reply alone.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Those three see only so many of the latest tokens.
    pub repeat_last_n: Option<usize>,
    pub dry: Option<Dry>,
    pub logit_bias: Vec<(u32, f32)>,
}

#[derive(Clone)]
pub struct Generation {
    pub max_tokens: usize,
    pub sampling: Sampling,
    /// The tokens that end the reply.
    pub ends: Vec<u32>,
    /// The reply ends with the token that completes one of these.
    pub stop: Vec<Vec<u8>>,
    pub logprobs: Option<usize>,
    pub grammar: Option<Grammar>,
    /// Signal each token, and pause while too many are unread. Otherwise only the end is signalled.
    pub stream: bool,
    /// It shares cached prefixes with the requests of the same scope. With none, it neither finds
    /// nor leaves one.
    pub scope: Option<String>,
    /// Prefix lengths that later prompts are likely to go on from, the most wanted last. A model with
    /// recurrent state or windows keeps what it needs for that.
    pub checkpoints: Vec<usize>,
}

/// The rows of one of the model's outputs, for so many of the last tokens.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub output: Output,
    pub last: usize,
    /// For an encoder: where the tokens of type 1 start, which for a single text is at its end.
    pub second: Option<usize>,
}

/// The log-probability of each of the last tokens, given those before it.
#[derive(Clone, Debug)]
pub struct Scoring {
    pub last: usize,
    /// Also report so many of the likeliest tokens at each of those positions.
    pub alternatives: usize,
    /// As a [`Generation`]'s. What is scored is always computed; only what lies before it is not.
    pub scope: Option<String>,
}

#[derive(Clone)]
#[expect(clippy::large_enum_variant, reason = "nearly all are the large one, and move once")]
pub enum Task {
    Generate(Generation),
    Score(Scoring),
    /// It never touches the prefix cache.
    Read(Reading),
}

#[derive(Clone)]
pub struct Request {
    pub tokens: Vec<u32>,
    /// What takes the place of some of the tokens, in order.
    pub media: Vec<Placed>,
    /// An index into [`Model::masks`](crate::Model); 0 is the model as it is.
    pub adapter: usize,
    pub client: Client,
    pub task: Task,
}

/// What requests are checked against.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub limits: Limits,
    pub layout: Layout,
    /// How many token ids and adapters the model has.
    pub vocabulary: usize,
    pub adapters: usize,
}

fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::Config(problem()))
}

impl Request {
    pub(crate) fn check(&self, bounds: &Bounds) -> Result<()> {
        let &Bounds { limits, layout, vocabulary, adapters } = bounds;
        let (prompt_tokens, context_length) = (self.tokens.len(), limits.context);
        if prompt_tokens > context_length {
            return Err(Error::ContextLength { prompt_tokens, context_length });
        }
        let known = |&id: &u32| {
            let problem = || format!("token id {id} is outside the vocabulary of {vocabulary}");
            require((id as usize) < vocabulary, problem)
        };
        self.tokens.iter().try_for_each(known)?;
        require(prompt_tokens > 0, || "the prompt is empty: it needs at least one token".into())?;
        require(self.adapter <= adapters, || "the model has no such adapter".into())?;
        let last = match &self.task {
            Task::Generate(generation) => {
                require(!layout.whole_sequences, || "an encoder cannot generate text".into())?;
                generation.sampling.logit_bias.iter().try_for_each(|(token, _)| known(token))?;
                1
            }
            &Task::Score(Scoring { last, .. }) => {
                require(!layout.whole_sequences, || "an encoder cannot score text".into())?;
                require(self.media.is_empty(), || "given embeddings cannot be scored".into())?;
                require(last < prompt_tokens, || "the first token has no probability".into())?;
                last
            }
            &Task::Read(Reading { output, last, .. }) => {
                layout.output(output)?;
                last
            }
        };
        require((1..=prompt_tokens).contains(&last), || {
            format!("last must be from 1 to the {prompt_tokens} tokens given, not {last}")
        })?;
        self.check_media(&layout)?;
        self.check_unsplittable(bounds, prompt_tokens - last)
    }

    fn check_media(&self, layout: &Layout) -> Result<()> {
        let mut free = 0;
        for placed in &self.media {
            let (given, taken) = (placed.width(), layout.media_width);
            require(taken > 0, || "the model takes no given embeddings".into())?;
            require(given == taken, || format!("embeddings are {taken} wide, not {given}"))?;
            let len = self.tokens.len();
            let fits = (free..len).contains(&placed.start) && placed.positions().end <= len;
            require(fits, || "given embeddings must lie within the prompt, in order".into())?;
            let known = placed.digest().is_some() || matches!(self.task, Task::Read(_));
            require(known, || "the prefix cache needs the hash of given embeddings".into())?;
            free = placed.positions().end;
        }
        Ok(())
    }

    /// What cannot be split has to fit a step, with its output rows: those from `first_output` on.
    fn check_unsplittable(&self, bounds: &Bounds, first_output: usize) -> Result<()> {
        let Limits { tokens, output_rows, .. } = bounds.limits;
        let media = self.media.iter().filter(|placed| placed.both_ways()).map(Placed::positions);
        let whole = bounds.layout.whole_sequences.then_some(0..self.tokens.len());
        media.chain(whole).try_for_each(|run| {
            let (len, rows) = (run.len(), (run.start.max(first_output)..run.end).len());
            require(len <= tokens && rows <= output_rows, || {
                format!(
                    "{len} tokens with {rows} output rows must be computed together, but a step \
                     has room for {tokens} (batch_tokens) with {output_rows}"
                )
            })
        })
    }
}
