//! Constrained output, through llguidance.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::{Duration, Instant};

use cuca_graph::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use crate::Vocabulary;

const GRAMMAR_BYTES: usize = 2 << 20;
/// Stack that is reserved for each byte of a grammar. Only what is used takes memory.
const STACK_PER_BYTE: usize = 2 << 10;
/// Parses that may be open at one point. An object takes four for each of up to 1,024 optional keys.
const MOST_ALTERNATIVES: usize = 5000;
/// Compiling cannot be stopped half way, only left to end unread. A caller leaves it so only while
/// at most this many are under way, so that clients who come and go cannot pile them up.
const MOST_LEFT: usize = 2;

/// Compiles grammars for one vocabulary. Making it takes a while; keep it.
pub struct Grammars(Arc<ParserFactory>);

impl Grammars {
    /// `width` is the number of logits, which padding may make larger than the vocabulary.
    /// Any of `ends` may follow a whole match.
    pub fn new(vocabulary: &dyn Vocabulary, width: usize, ends: &[u32]) -> Result<Self> {
        let word = |token| match vocabulary.bytes(token) {
            _ if token as usize >= vocabulary.size() => vec![],
            name if vocabulary.is_marker(token) || ends.contains(&token) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], name].concat()
            }
            bytes => bytes.to_vec(),
        };
        let words: Vec<_> = (0..width as u32).map(word).collect();
        let ends: Vec<_> = ends.iter().copied().filter(|&id| id < width as u32).collect();
        let problem = "output cannot be constrained, as the model has no token that ends a reply";
        let end = *ends.first().ok_or(Error::Config(problem.into()))?;
        let trie = TokTrie::from(&TokRxInfo::new(width as u32, end), &words).with_eos_tokens(&ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(refusal)?;
        let limits = factory.quiet().limits_mut();
        (limits.verbose_errors, limits.max_items_in_row) = (false, MOST_ALTERNATIVES);
        Ok(Self(factory.into()))
    }

    /// From llguidance's dialect of Lark, which can hold JSON schemas and regular expressions.
    /// `poll` is called while it waits, and its error ends the wait.
    pub fn compile(&self, lark: &str, poll: &dyn Fn() -> Result<()>) -> Result<Grammar> {
        if lark.len() > GRAMMAR_BYTES {
            let size = lark.len();
            return Err(refusal(format!("it has {size} bytes; the limit is {GRAMMAR_BYTES}")));
        }
        // llguidance recurses along a chain of rules or `$ref`s, which only the length bounds.
        let thread = thread::Builder::new().stack_size((1 << 20) + STACK_PER_BYTE * lark.len());
        let (factory, lark, (sender, receiver)) = (self.0.clone(), lark.to_owned(), channel());
        let work = move || sender.send(Error::catch(refusal, || compile(&factory, lark))).is_ok();
        thread.spawn(work).map_err(refusal)?;
        loop {
            match receiver.recv_timeout(Duration::from_millis(10)) {
                Err(RecvTimeoutError::Timeout) => {}
                ended => return ended.map_err(refusal)?,
            }
            if let Err(error) = poll() {
                // Each thread that compiles holds the factory.
                if Arc::strong_count(&self.0) - 1 > MOST_LEFT {
                    let _ = receiver.recv();
                }
                return Err(error);
            }
        }
    }
}

fn compile(factory: &ParserFactory, lark: String) -> Result<Grammar> {
    let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
    // A warning is of something that was left out, such as an unknown format.
    if let Some(warning) = matcher.grammar_warnings().first() {
        return Err(refusal(warning));
    }
    matcher.compute_mask_or_eos().map_err(refusal)?;
    Ok(Grammar { matcher: matcher.into(), overrun: Overrun::default() })
}

fn refusal(cause: impl std::fmt::Display) -> Error {
    // llguidance may quote a whole line of the grammar, and append a backtrace.
    let cause = cause.to_string();
    let cause = cause.split("Stack backtrace").next().unwrap_or_default().trim_end();
    let cause: String = cause.chars().take(600).collect();
    Error::Config(format!("the constraint on the output cannot be enforced: {cause}"))
}

/// How far a grammar has run over its time. Every other request waits while it is followed, and an
/// ambiguous one takes longer with each token.
#[derive(Clone, Default)]
pub(crate) struct Overrun(Duration);

impl Overrun {
    /// For each mask and each token, of which a usual one takes under a millisecond.
    const ALLOWED: Duration = Duration::from_millis(20);
    const MOST: Duration = Duration::from_secs(2);

    pub fn add(&mut self, taken: Duration) -> Result<()> {
        // One long pause may be the system's doing.
        self.0 = (self.0 + taken.min(Self::MOST / 4)).saturating_sub(Self::ALLOWED);
        let cause = "each token takes too long, as it does where a grammar is ambiguous";
        if self.0 > Self::MOST { Err(refusal(cause)) } else { Ok(()) }
    }
}

/// A grammar, and how far a reply has come in it. Clones share a lexer, and so its limits.
#[derive(Clone)]
pub struct Grammar {
    matcher: Box<Matcher>,
    overrun: Overrun,
}

impl Grammar {
    /// A copy that shares nothing, for another request.
    pub(crate) fn fresh(&self) -> Self {
        Self { matcher: self.matcher.deep_clone().into(), overrun: self.overrun.clone() }
    }

    pub(crate) fn mask(&mut self) -> Result<Arc<[u32]>> {
        let started = Instant::now();
        let mask = self.matcher.compute_mask_or_eos().map_err(refusal)?;
        self.overrun.add(started.elapsed())?;
        Ok(mask.as_slice()[..mask.len().div_ceil(32)].into())
    }

    pub(crate) fn push(&mut self, token: u32) -> Result<()> {
        let started = Instant::now();
        self.matcher.consume_token(token).map_err(refusal)?;
        self.overrun.add(started.elapsed())
    }

    /// Whether nothing more can follow.
    pub(crate) fn is_complete(&self) -> bool {
        self.matcher.is_stopped()
    }
}
