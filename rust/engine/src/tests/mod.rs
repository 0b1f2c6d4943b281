mod behaviour;
mod fake;
mod follower;
mod properties;

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::Receiver;

use cuca_graph::Limits;

use crate::engine::{Message, Shared};
use crate::sampler::Sampler;
use crate::scheduler::Scheduler;
use crate::sequence::Sequence;
use crate::ticket::connect;
use crate::{Finish, Generation, Layout, Loaded, Request, Sampling, Stats, Ticket, Update};

const PLAIN: Layout = Layout { paged: true, window: None, recurrent: false, widths: [0; 2] };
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
        temperature,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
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
        checkpoint: None,
        adapter: 0,
    }
}

/// What a request must give, worked out a token at a time with no scheduler.
fn expected(request: &Request, context: usize) -> Update {
    let mut update = Update { outcome: Some(Ok(Finish::Stop)), ..Update::default() };
    let (prompt, asked) = match request.clone() {
        Request::Generate(prompt, asked) => (prompt, asked),
        Request::Read(tokens, reading) => {
            let ends = tokens.len() - reading.last + 1..=tokens.len();
            update.rows =
                ends.flat_map(|end| fake::reference(&tokens[..end], reading.adapter)).collect();
            return update;
        }
    };
    let mut sampler = Sampler::new(asked.sampling, asked.logprobs, asked.grammar, &prompt);
    let mut tokens = prompt;
    while update.tokens.len() < asked.max_tokens && tokens.len() < context {
        let draw = sampler.draws(tokens.len(), &[], &[]).unwrap().remove(0);
        let sampled = draw.run(&fake::reference(&tokens, asked.adapter));
        let token = sampled.token.unwrap();
        tokens.push(token);
        update.tokens.push(token);
        update.logprobs.push(sampled.logprobs);
        if asked.ends.contains(&token) {
            return update;
        }
        sampler.push(token).unwrap();
        if sampler.grammar.as_ref().is_some_and(|grammar| grammar.is_complete()) {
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
    work: Arc<AtomicUsize>,
}

#[derive(Clone, Copy)]
enum Drafts {
    None,
    Lookup(usize),
    Model(usize, Layout),
    Follower(usize),
}

impl Rig {
    fn new(layout: Layout, limits: Limits, ahead: bool, drafts: Drafts) -> Self {
        let (work, (shared, receiver)) = (Arc::default(), Shared::new());
        let (count, drafter) = match drafts {
            Drafts::None => (0, None),
            Drafts::Lookup(count) | Drafts::Follower(count) => (count, None),
            Drafts::Model(count, own) => {
                (count, Some(fake::model(own, limits, ahead, &Arc::default())))
            }
        };
        let model = fake::model(layout, limits, ahead, &work);
        let follower = matches!(drafts, Drafts::Follower(_)).then(|| follower::oracle(layout));
        let loaded = Loaded { model, drafter, follower, vocabulary: Arc::new(fake::Letters) };
        Self { scheduler: Scheduler::new(loaded, count, shared), receiver, next_id: 0, work }
    }

    fn submit(&mut self, request: Request) -> Ticket {
        let (shared, context) = (&self.scheduler.shared, self.scheduler.model.limits.context);
        self.next_id += 1;
        shared.open.fetch_add(1, Ordering::Relaxed);
        let stream = matches!(&request, Request::Generate(_, asked) if asked.stream);
        let (ticket, outlet) = connect(self.next_id, stream, shared);
        shared.send(Message::Submit(Box::new(Sequence::new(
            self.next_id,
            request,
            context,
            outlet,
        ))));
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
        let request = Request::Generate(prompt.to_vec(), asked);
        let ticket = self.submit(request.clone());
        self.settle();
        let update = ticket.take();
        assert_same(&update, &expected(&request, self.scheduler.model.limits.context));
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
