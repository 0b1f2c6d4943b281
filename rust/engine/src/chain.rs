//! A model as the scheduler sees it: one backend, however many devices its runs are on.

use cuca_graph::{Backend, Draw, Error, Graph, Limits, PAGE, Pool, Result, Sampled, Step, Token};

/// The kinds of state that a model has, and the size of its output.
#[derive(Clone, Copy, Debug, Default)]
pub struct Layout {
    /// Whether any cache is in [`Pool::Full`].
    pub paged: bool,
    /// The widest window of any cache.
    pub window: Option<usize>,
    pub recurrent: bool,
    /// Floats in a row of the logits, and of the rows to pool where there are any.
    pub widths: [usize; 2],
}

impl Layout {
    fn include(&mut self, run: &Graph) {
        self.paged |= run.caches.iter().any(|cache| cache.window.is_none());
        self.window = run.caches.iter().map(|cache| cache.window).fold(self.window, Option::max);
        self.recurrent |= !run.recurrences.is_empty();
        self.widths =
            [0, 1].map(|n| run.outputs.get(n).map_or(0, |port| run.values[port.value].width));
    }

    /// Whether a state serves any prefix of its tokens.
    pub(crate) fn keeps_every_position(&self) -> bool {
        self.window.is_none() && !self.recurrent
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
}

impl Model {
    /// Opens each run, and chains them: a run's outputs are the next one's inputs.
    pub fn open<T>(
        runs: Vec<(Graph, T)>,
        limits: Limits,
        vocabulary: usize,
        mut open: impl FnMut(Graph, T) -> Result<Box<dyn Backend>>,
    ) -> Result<Self> {
        let mut layout = Layout::default();
        runs.iter().for_each(|(graph, _)| layout.include(graph));
        check(&layout, &limits)?;
        let opened = runs.into_iter().map(|(graph, target)| {
            let outputs = graph.outputs.len();
            Ok((open(graph, target)?, outputs))
        });
        let mut earlier = opened.collect::<Result<Vec<_>>>()?;
        let (mut backend, _) = earlier.pop().ok_or(Error::Internal("a model of no runs".into()))?;
        if !earlier.is_empty() {
            backend = Box::new(Chain { earlier, last: backend, sampled: vec![], drawing: false });
        }
        Ok(Self { backend, layout, limits, vocabulary, masks: vec![] })
    }
}

/// One request must always be able to run alone.
fn check(layout: &Layout, limits: &Limits) -> Result<()> {
    let context = limits.context.div_ceil(PAGE);
    let window = layout.window.map_or(0, |window| (window + limits.tokens).div_ceil(PAGE) + 1);
    let holds = limits.context.min(limits.tokens).min(limits.output_rows).min(limits.sequences) > 0
        && (limits.pages >= context || !layout.paged)
        && limits.windowed_pages >= window.min(context)
        && limits.slots >= layout.recurrent.into();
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
        for (run, outputs) in &mut self.earlier {
            run.forward(&step, &live)?;
            live = (0..*outputs).map(|output| run.read(output)).collect::<Result<_>>()?;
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

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        self.earlier.iter_mut().try_for_each(|(run, _)| run.copy_page(pool, from, to))?;
        self.last.copy_page(pool, from, to)
    }
}
