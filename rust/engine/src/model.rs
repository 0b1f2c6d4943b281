//! A model as the scheduler sees it: one backend, however many devices its partitions are on.

use cuca_graph::{
    Backend, Draw, Error, Graph, Limits, Monitor, PAGE, Pool, Result, Sampled, Step, Token, pools,
};

use crate::parallel::Parallel;
use crate::pipeline::{Pipeline, Threads};
use crate::request::Bounds;
use crate::worker::Worker;

/// The kinds of state that a model has, and the size of its output.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// Whether any cache is in [`Pool::Full`].
    pub paged: bool,
    /// The widest window of any cache.
    pub window: Option<usize>,
    pub recurrent: bool,
    /// A sequence longer than this has LongRoPE's long factors at every position.
    pub long_rope_after: Option<usize>,
    /// Whether it keeps no K/V, as an encoder: a step takes all of a sequence or none of it.
    pub whole_sequences: bool,
    /// Floats in a row of given embeddings; 0 if it takes none.
    pub media_width: usize,
    /// For each kind of [`Output`] that it has: its number in the graph, and the floats in a row.
    pub outputs: [Option<(usize, usize)>; 2],
}

/// What a caller can read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Output {
    #[default]
    Logits,
    /// The rows that an embedding or a ranking score is pooled from.
    Pooled,
}

impl Output {
    const NAMES: [&str; 2] = ["logits", "pooled"];

    pub fn named(name: &str) -> Result<Self> {
        let found =
            [Self::Logits, Self::Pooled].into_iter().find(|&it| Self::NAMES[it as usize] == name);
        found.ok_or_else(|| Error::Config(format!("no output is named `{name}`")))
    }
}

impl Layout {
    fn include(&mut self, partition: &Graph) {
        self.paged |= partition.caches.iter().any(|cache| cache.window.is_none());
        self.window =
            partition.caches.iter().map(|cache| cache.window).fold(self.window, Option::max);
        self.recurrent |= !partition.recurrences.is_empty();
        self.long_rope_after = self.long_rope_after.or(partition.long_rope_after());
        self.whole_sequences |= partition.whole_sequences();
        self.media_width = self.media_width.max(partition.given_width());
        let width = |number: usize| partition.values[partition.outputs[number].value].width;
        self.outputs = Output::NAMES.map(|name| partition.output(name).map(|it| (it, width(it))));
    }

    /// The number of an output in the graph, and the floats in a row of it.
    pub fn output(&self, output: Output) -> Result<(usize, usize)> {
        self.outputs[output as usize]
            .ok_or_else(|| Error::Config("the model has no such output".into()))
    }

    /// Whether a sequence of `len` tokens has LongRoPE's long factors.
    pub(crate) fn is_long(&self, len: usize) -> bool {
        self.long_rope_after.is_some_and(|after| len > after)
    }

    /// How many more tokens a sequence of `len` can take with the factors that it has.
    pub(crate) fn rope_room(&self, len: usize) -> usize {
        self.long_rope_after.and_then(|after| after.checked_sub(len)).unwrap_or(usize::MAX)
    }

    /// The first windowed page that the token at `position` reads.
    pub(crate) fn first_visible_page(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE)
    }
}

pub struct Model {
    pub backend: Box<dyn Backend>,
    pub layout: Layout,
    pub limits: Limits,
    /// The ids that it takes are below this.
    pub vocabulary: usize,
    /// A token's row of the graph's one input: under no adapter, then under each. Empty where the
    /// model has neither adapters nor that input.
    pub masks: Vec<Vec<f32>>,
    /// How many there are, where `backend` is a [`Pipeline`].
    pub stages: Option<usize>,
    /// Whether a stage that is lost comes back, so that its loss does not end the model.
    pub restarts: bool,
}

/// The part of a model that one device holds.
pub struct Partition {
    pub graph: Graph,
    /// It is called on the thread that will use the backend.
    pub open: Box<Open>,
}

type Open = dyn FnOnce(Graph, Monitor) -> Result<Box<dyn Backend>> + Send;

impl Partition {
    fn here(self, monitor: Monitor) -> Result<Box<dyn Backend>> {
        (self.open)(self.graph, monitor)
    }

    fn on_a_thread(self, monitor: Monitor) -> Result<Worker> {
        Worker::start(Box::new(|monitor| self.here(monitor)), monitor)
    }
}

/// Opens each of `partitions`, and gives the number of its outputs too.
fn each<T>(
    partitions: Vec<Partition>,
    open: impl Fn(Partition) -> Result<T>,
) -> Result<Vec<(T, usize)>> {
    let opened = partitions.into_iter().map(|partition| {
        let outputs = partition.graph.outputs.len();
        Ok((open(partition)?, outputs))
    });
    opened.collect()
}

fn pipeline(
    earlier: Vec<Partition>,
    last: Partition,
    monitor: Monitor,
) -> Result<Box<dyn Backend>> {
    let earlier = each(earlier, |partition| partition.on_a_thread(monitor))?;
    Ok(Box::new(Pipeline::new(Threads::new(earlier, last.on_a_thread(monitor)?))))
}

fn chain(
    mut earlier: Vec<Partition>,
    last: Partition,
    monitor: Monitor,
) -> Result<Box<dyn Backend>> {
    let others: Vec<_> = earlier.extract_if(.., |it| it.graph.has_sums()).collect();
    let earlier = each(earlier, |partition| partition.here(monitor))?;
    let others = others.into_iter().map(|partition| partition.on_a_thread(monitor));
    let (others, by_row) = (others.collect::<Result<_>>()?, last.graph.has_sums());
    let mut last = last.here(monitor)?;
    if by_row {
        last = Box::new(Parallel::new(last, others)?);
    }
    if !earlier.is_empty() {
        last = Box::new(Chain { earlier, last, sampled: vec![], drawing: false });
    }
    Ok(last)
}

impl Model {
    /// One partition's outputs are the next one's inputs. Each is a stage if they are `pipelined`, and
    /// else they work in turn. But those with sums come last and work as one, the main one at the end.
    pub fn open(
        mut partitions: Vec<Partition>,
        limits: Limits,
        vocabulary: usize,
        pipelined: bool,
        monitor: Monitor,
    ) -> Result<Self> {
        let mut layout = Layout::default();
        partitions.iter().for_each(|partition| layout.include(&partition.graph));
        check(&layout, &limits)?;
        let stages = pipelined.then_some(partitions.len());
        let last = partitions.pop().ok_or(Error::Internal("a model of no partitions".into()))?;
        let backend = if pipelined { pipeline } else { chain }(partitions, last, monitor)?;
        Ok(Self { backend, layout, limits, vocabulary, masks: vec![], stages, restarts: false })
    }

    /// Whether its spans with guesses are [deferred](cuca_graph::Span::deferred).
    pub(crate) fn defers(&self) -> bool {
        self.layout.recurrent && self.backend.accepts_guesses()
    }

    pub(crate) fn bounds(&self) -> Bounds {
        let Self { limits, layout, vocabulary, .. } = *self;
        Bounds { limits, layout, vocabulary, adapters: self.masks.len().saturating_sub(1) }
    }
}

/// One request must always be able to run alone.
fn check(layout: &Layout, limits: &Limits) -> Result<()> {
    let context = limits.context.div_ceil(PAGE);
    let holds = limits.context.min(limits.tokens).min(limits.output_rows).min(limits.sequences) > 0
        && (limits.pages >= context || !layout.paged)
        && limits.windowed_pages >= pools::windowed_pages(limits, layout.window).least
        && limits.slots >= pools::slots(limits, layout.recurrent).least;
    let problem = || Error::Config(format!("the pools cannot hold one whole context: {limits:?}"));
    holds.then_some(()).ok_or_else(problem)
}

struct Chain {
    /// Each with the number of its outputs.
    earlier: Vec<(Box<dyn Backend>, usize)>,
    last: Box<dyn Backend>,
    /// The latest draws, once they are known.
    sampled: Vec<Sampled>,
    drawing: bool,
}

impl Chain {
    fn drawn(&mut self) -> Result<&[Sampled]> {
        if std::mem::take(&mut self.drawing) {
            self.sampled = self.last.collect()?;
        }
        Ok(&self.sampled)
    }
}

impl Backend for Chain {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        let mut step = step.clone();
        for token in &mut step.tokens {
            if let Token::Sampled(row) = *token {
                *token = Token::Id(self.drawn()?[row as usize].token.unwrap_or(0));
            }
        }
        let mut live = inputs.to_vec();
        for (partition, outputs) in &mut self.earlier {
            partition.forward(&step, &live)?;
            live = (0..*outputs).map(|output| partition.read(output)).collect::<Result<_>>()?;
        }
        self.last.forward(&step, &live)
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.last.read(output)
    }

    fn wait(&mut self) -> Result<()> {
        self.last.wait()
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.drawing = true;
        self.last.sample(draws)
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.drawn().map(<[_]>::to_vec)
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        let partitions = self.earlier.iter().map(|(partition, _)| partition).chain([&self.last]);
        partitions.filter_map(|partition| partition.step_tokens(depth)).min()
    }

    fn expert_uses(&self) -> cuca_graph::ExpertUses {
        let partitions = self.earlier.iter().map(|(partition, _)| partition).chain([&self.last]);
        partitions.map(|partition| partition.expert_uses()).sum()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.earlier
            .iter_mut()
            .try_for_each(|(partition, _)| partition.copy_page(pool, from, to))?;
        self.last.copy_page(pool, from, to)
    }
}
