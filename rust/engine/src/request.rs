//! What callers ask for.

use cuca_graph::{Error, Result};

use crate::Grammar;

/// What the engine needs of a tokenizer. Ids from `size` on are padding rows of the model.
pub trait Vocabulary: Send + Sync {
    fn size(&self) -> usize;
    /// Empty for padding.
    fn bytes(&self, token: u32) -> &[u8];
    /// Whether a token is structure, which a grammar takes by its id and never as text.
    fn is_marker(&self, token: u32) -> bool;
}

#[derive(Clone, Debug)]
pub struct Sampling {
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub seed: u64,
    /// On tokens of the prompt and the reply.
    pub repetition_penalty: f32,
    /// Like `frequency_penalty`, on tokens of the reply alone.
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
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
    /// A prefix length that a later prompt is likely to go on from: worth a recurrent snapshot.
    pub checkpoint: Option<usize>,
    /// An index into [`Model::masks`](crate::Model); 0 is the model as it is.
    pub adapter: usize,
}

/// The rows of one of the model's outputs, for so many of the last tokens.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub output: usize,
    pub last: usize,
    pub adapter: usize,
}

#[derive(Clone)]
pub enum Request {
    Generate(Vec<u32>, Generation),
    /// It never touches the prefix cache.
    Read(Vec<u32>, Reading),
}

impl Request {
    pub(crate) fn adapter(&self) -> usize {
        match self {
            Self::Generate(_, generation) => generation.adapter,
            Self::Read(_, reading) => reading.adapter,
        }
    }

    /// `vocabulary` counts the ids that the model takes.
    pub(crate) fn check(&self, context_length: usize, vocabulary: usize) -> Result<()> {
        let (Self::Generate(tokens, _) | Self::Read(tokens, _)) = self;
        let prompt_tokens = tokens.len();
        if prompt_tokens > context_length {
            return Err(Error::ContextLength { prompt_tokens, context_length });
        }
        let biases = match self {
            Self::Generate(_, generation) => generation.sampling.logit_bias.as_slice(),
            Self::Read(..) => &[],
        };
        let mut ids = tokens.iter().chain(biases.iter().map(|(token, _)| token));
        let problem = match (ids.find(|&&token| token as usize >= vocabulary), self) {
            (Some(id), _) => format!("token id {id} is outside the vocabulary of {vocabulary}"),
            _ if tokens.is_empty() => "the prompt is empty: it needs at least one token".into(),
            (_, Self::Read(_, Reading { last, .. })) if !(1..=prompt_tokens).contains(last) => {
                format!("last must be from 1 to the {prompt_tokens} tokens given, not {last}")
            }
            _ => return Ok(()),
        };
        Err(Error::Config(problem))
    }
}
