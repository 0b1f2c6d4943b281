mod ahead;
mod behaviour;
mod block;
mod deferred;
mod draws;
mod fairness;
mod fake;
mod media;
mod mtp;
mod pace;
mod prefixes;
mod properties;
mod refusals;
mod stages;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use cuca_graph::{Draw, Filter, Limits};

use crate::engine::{Message, Shared};
use crate::sampler::Sampler;
use crate::scheduler::{Scheduler, Sequence};
use crate::ticket::connect;
use crate::{
    Client, Drafter, Finish, Generation, Layout, Loaded, Model, Output, Request, Sampling,
    Settings, Stats, Task, Ticket, Update, Vocabulary,
};

const PLAIN: Layout = Layout {
    paged: true,
    window: None,
    recurrent: false,
    long_rope_after: None,
    whole_sequences: false,
    media_width: 0,
    outputs: [None; 2],
};
const LAYOUTS: [Layout; 5] = [
    PLAIN,
    Layout { window: Some(70), ..PLAIN },
    Layout { recurrent: true, ..PLAIN },
    Layout { paged: false, window: Some(20), ..PLAIN },
    Layout { window: Some(130), recurrent: true, ..PLAIN },
];
const ROOMY: Limits = Limits {
    context: 1024,
    tokens: 64,
    output_rows: 16,
    sequences: 4,
    pages: 64,
    windowed_pages: 64,
    slots: 16,
};

struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        (fake::mix(fake::mix(self.0, 1), 2) >> 8) as usize % bound
    }

    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| 1 + self.below(fake::WIDTH - 1) as u32).collect()
    }
}

fn generation(max_tokens: usize, temperature: f32, seed: u64) -> Generation {
    let sampling = Sampling {
        filters: vec![Filter::Temperature(temperature)],
        seed,
        seeded: true,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        repeat_last_n: None,
        dry: None,
        logit_bias: vec![],
    };
    Generation {
        max_tokens,
        sampling,
        ends: vec![],
        stop: vec![],
        logprobs: Some(1),
        grammar: None,
        stream: false,
        scope: Some(String::new()),
        checkpoints: vec![],
    }
}

fn greedy(max_tokens: usize) -> Generation {
    generation(max_tokens, 0.0, 0)
}

fn request(tokens: Vec<u32>, task: Task) -> Request {
    Request { tokens, media: vec![], adapter: 0, client: Client::default(), task }
}

fn generate(tokens: Vec<u32>, asked: Generation) -> Request {
    request(tokens, Task::Generate(asked))
}

fn loaded(model: Model, drafter: Drafter) -> Loaded {
    Loaded { model, drafter, vocabulary: Arc::new(fake::Letters), check_files: Box::new(|| Ok(())) }
}

fn each_rig() -> impl Iterator<Item = Rig> {
    let rigs = |layout| [false, true].map(|ahead| Rig::new(layout, ROOMY, ahead, Drafts::None));
    LAYOUTS.into_iter().flat_map(rigs)
}

/// What a request must give, worked out a token at a time with no scheduler.
fn expected(request: &Request, model: &Model) -> Update {
    let (prompt, context) = (request.tokens.clone(), model.limits.context);
    // As in transformers, the length of the whole input decides LongRoPE's factors.
    let logits = |tokens: &[u32], whole: usize| {
        let long_rope = model.layout.long_rope_after.is_some_and(|after| whole > after);
        fake::reference(
            &media::as_seen(tokens, &request.media),
            fake::variant(request.adapter, long_rope),
        )
    };
    let mut update = Update { outcome: Some(Ok(Finish::Stop)), ..Update::default() };
    let asked = match request.task.clone() {
        Task::Generate(asked) => asked,
        Task::Score(asked) => {
            for end in prompt.len() - asked.last..prompt.len() {
                let draw = Draw { logprobs: Some(asked.alternatives), ..Draw::default() };
                let all = draw.report(&logits(&prompt[..end], prompt.len()), Some(prompt[end]));
                update
                    .rows
                    .extend(all.logprobs.iter().find(|it| it.0 == prompt[end]).map(|it| it.1));
                update.logprobs.extend((asked.alternatives > 0).then_some(all.logprobs));
            }
            return update;
        }
        Task::Read(reading) => {
            let ends = prompt.len() - reading.last + 1..=prompt.len();
            update.rows = ends.flat_map(|end| logits(&prompt[..end], prompt.len())).collect();
            return update;
        }
    };
    let mut sampler = Sampler::new(asked.sampling, asked.logprobs, asked.grammar, &prompt);
    let mut tokens = prompt;
    while update.tokens.len() < asked.max_tokens && tokens.len() < context {
        let draw = sampler.draws(&tokens, &[], &[], &fake::Letters).unwrap().remove(0);
        let sampled = draw.run(&logits(&tokens, tokens.len()));
        let token = sampled.token.unwrap();
        tokens.push(token);
        update.tokens.push(token);
        update.logprobs.push(sampled.logprobs);
        if asked.ends.contains(&token) {
            return update;
        }
        sampler.push(token).unwrap();
        let bytes = update.tokens.iter().flat_map(|&token| fake::Letters.bytes(token));
        let text: Vec<_> = bytes.copied().collect();
        let stops = asked.stop.iter().any(|stop| text.ends_with(stop));
        if stops || sampler.grammar.as_ref().is_some_and(|grammar| grammar.is_complete()) {
            return update;
        }
    }
    Update { outcome: Some(Ok(Finish::Length)), ..update }
}

/// A scheduler that is stepped by hand.
struct Rig {
    scheduler: Scheduler,
    receiver: Receiver<Message>,
    next_id: u64,
    /// Tokens that the model, and a draft model, have computed; or a block proposer's steps.
    work: Arc<AtomicUsize>,
    drafter_work: Arc<AtomicUsize>,
}

#[derive(Clone, Copy)]
enum Drafts {
    None,
    Lookup(usize),
    Model(usize, Layout),
    Mtp(usize),
    /// Only where the model is paged.
    Block(usize),
}

impl Rig {
    fn new(layout: Layout, limits: Limits, ahead: bool, drafts: Drafts) -> Self {
        Self::with_pace(layout, limits, ahead, drafts, false)
    }

    /// With `adaptive_drafts`, the clock decides what is drafted.
    fn with_pace(
        layout: Layout,
        limits: Limits,
        ahead: bool,
        drafts: Drafts,
        adaptive_drafts: bool,
    ) -> Self {
        let (work, drafter_work) = Default::default();
        let (shared, receiver) = Shared::new();
        let (draft_tokens, drafter) = match drafts {
            Drafts::None => (0, Drafter::Ngram),
            Drafts::Lookup(count) => (count, Drafter::Ngram),
            Drafts::Mtp(count) => (count, Drafter::Mtp(mtp::oracle(layout, limits, ahead))),
            Drafts::Block(count) => {
                (count, Drafter::Block(block::oracle(limits, ahead, &drafter_work)))
            }
            Drafts::Model(count, own) => {
                (count, Drafter::Model(fake::model(own, limits, ahead, &drafter_work)))
            }
        };
        let loaded = loaded(fake::model(layout, limits, ahead, &work), drafter);
        let settings = Settings { max_queue: None, draft_tokens, adaptive_drafts };
        Self {
            scheduler: Scheduler::new(loaded, settings, shared),
            receiver,
            next_id: 0,
            work,
            drafter_work,
        }
    }

    fn submit(&mut self, request: Request) -> Ticket {
        let (shared, bounds) = (&self.scheduler.shared, self.scheduler.model.bounds());
        request.check(&bounds).unwrap();
        self.next_id += 1;
        let (ticket, outlet) = connect(self.next_id, &request, usize::MAX, shared).unwrap();
        shared.send(Message::Submit(Sequence::new(self.next_id, request, &bounds, outlet).into()));
        ticket
    }

    fn step(&mut self) {
        self.receiver.try_iter().for_each(|message| assert!(self.scheduler.handle(message)));
        self.scheduler.step().unwrap();
    }

    /// Steps until nothing is left to do, and gives the number of tokens that took.
    fn settle(&mut self) -> usize {
        let before = self.work.load(Ordering::Relaxed);
        for _ in 0..100_000 {
            self.step();
            if self.scheduler.is_idle() {
                return self.work.load(Ordering::Relaxed) - before;
            }
        }
        panic!("the scheduler never became idle");
    }

    fn run(&mut self, prompt: &[u32], asked: Generation) -> Update {
        self.answer(generate(prompt.to_vec(), asked))
    }

    /// Runs one request to its end, and checks the result.
    fn answer(&mut self, request: Request) -> Update {
        let ticket = self.submit(request.clone());
        self.settle();
        let update = ticket.take();
        assert_same(&update, &expected(&request, &self.scheduler.model));
        update
    }

    fn stats(&self) -> Stats {
        *crate::lock(&self.scheduler.shared.stats)
    }
}

fn results(update: &Update) -> impl PartialEq + std::fmt::Debug {
    (update.outcome.clone(), update.tokens.clone(), update.logprobs.clone(), update.rows.clone())
}

#[track_caller]
fn assert_same(got: &Update, wanted: &Update) {
    assert_eq!(results(got), results(wanted));
}
