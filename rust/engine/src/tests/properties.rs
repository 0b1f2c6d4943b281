//! Random arrivals, cancellations and slow readers, in pools that are barely large enough.

use cuca_graph::{Limits, PAGE};

use super::*;
use crate::memory::{FULL, Memory};
use crate::{Grammar, Grammars, Reading};

struct Caller {
    request: Request,
    ticket: Ticket,
    got: Update,
    cancelled: bool,
    /// It reads about once in so many steps.
    laziness: usize,
}

fn tight_limits(random: &mut Random) -> Limits {
    let (context, tokens) = (384 + random.below(100), [3, 16, 50, 200][random.below(4)]);
    let whole = usize::div_ceil(context, PAGE);
    Limits {
        context,
        tokens,
        output_rows: tokens.min(1 + random.below(16)),
        sequences: 1 + random.below(6),
        pages: whole + random.below(3).pow(3),
        windowed_pages: whole.min(usize::div_ceil(130 + tokens, PAGE) + 1) + random.below(3).pow(3),
        slots: 1 + random.below(8),
    }
}

/// Prompts mostly begin like an earlier conversation, or go on from one.
fn request(
    random: &mut Random,
    earlier: &[Vec<u32>],
    context: usize,
    grammar: &Grammar,
) -> Request {
    let mut prompt = earlier[random.below(earlier.len())].clone();
    if random.below(2) == 0 {
        prompt.truncate(random.below(prompt.len() + 1));
    }
    let more = random.below(2) * random.below(120) + usize::from(prompt.is_empty());
    prompt.extend(random.tokens(more));
    prompt.truncate(context);
    let adapter = random.below(2) * random.below(fake::ADAPTERS + 1);
    if random.below(8) == 0 {
        let last = 1 + random.below(prompt.len());
        return Request::Read(prompt, Reading { output: 0, last, adapter });
    }
    let most = [3, 40, 400][random.below(3)];
    let mut asked = generation(random.below(most), random.below(3) as f32 / 3.0, random.0);
    asked.adapter = adapter;
    asked.stream = random.below(2) == 0;
    asked.checkpoint = Some(random.below(prompt.len() + 1)).filter(|&len| len % 3 == 0);
    if random.below(3) == 0 {
        asked.ends = vec![fake::END, 7];
        asked.sampling.frequency_penalty = 0.05;
        asked.sampling.repetition_penalty = 1.1;
    } else if random.below(6) == 0 {
        (asked.ends, asked.grammar) = (vec![fake::END], Some(grammar.fresh()));
    }
    Request::Generate(prompt, asked)
}

fn assert_nothing_leaked(memory: &mut Memory) {
    while memory.evict(FULL) {}
    assert!(memory.pools.iter().all(|pool| pool.free() == pool.size()));
}

/// Returns how many tokens were cached, drafted and accepted.
fn scenario(seed: u64, grammar: &Grammar) -> [usize; 3] {
    let mut random = Random(seed << 32);
    let limits = tight_limits(&mut random);
    let drafts = match random.below(4) {
        0 => Drafts::None,
        2 => Drafts::Follower(1 + random.below(6)),
        1 => Drafts::Lookup(1 + random.below(6)),
        _ => Drafts::Model(1 + random.below(6), LAYOUTS[random.below(LAYOUTS.len())]),
    };
    let mut rig =
        Rig::new(LAYOUTS[seed as usize % LAYOUTS.len()], limits, seed.is_multiple_of(2), drafts);
    let (mut earlier, mut callers) = (vec![random.tokens(150), vec![]], Vec::<Caller>::new());
    let (mut arrivals, mut cached) = (24, 0);
    for step in 0.. {
        assert!(step < 200_000, "seed {seed}: a request starves");
        if arrivals > 0 && random.below(1 + seed as usize % 30) == 0 {
            let request = request(&mut random, &earlier, limits.context, grammar);
            let (ticket, laziness) = (rig.submit(request.clone()), [1, 5, 600][random.below(3)]);
            callers.push(Caller {
                request,
                ticket,
                got: Update::default(),
                cancelled: false,
                laziness,
            });
            arrivals -= 1;
        }
        rig.step();
        for caller in &mut callers {
            if random.below(3000) == 0 {
                caller.ticket.cancel();
                caller.cancelled = true;
            }
            if random.below(caller.laziness) == 0 {
                let (news, got) = (caller.ticket.take(), &mut caller.got);
                got.tokens.extend(news.tokens);
                got.logprobs.extend(news.logprobs);
                got.rows.extend(news.rows);
                (got.outcome, got.cached_tokens) = (news.outcome, news.cached_tokens);
            }
        }
        for caller in callers.extract_if(.., |caller| caller.got.outcome.is_some()) {
            let (got, wanted) = (caller.got, expected(&caller.request, limits.context));
            if caller.cancelled && got.outcome == Some(Ok(Finish::Cancelled)) {
                assert!(wanted.logprobs.starts_with(&got.logprobs), "seed {seed}");
            } else {
                assert_eq!(results(&got), results(&wanted), "seed {seed}");
            }
            let (Request::Generate(prompt, _) | Request::Read(prompt, _)) = caller.request;
            earlier.push([prompt, got.tokens].concat());
            cached += got.cached_tokens;
        }
        if arrivals == 0 && callers.is_empty() {
            break;
        }
    }
    rig.settle();
    let stats = rig.stats();
    assert_eq!((stats.active, stats.kv_tokens_used), (0, 0));
    assert_eq!(rig.scheduler.shared.open.load(Ordering::Relaxed), 0);
    assert_nothing_leaked(&mut rig.scheduler.memory);
    if let Some(drafter) = &mut rig.scheduler.drafter {
        assert_nothing_leaked(&mut drafter.memory);
    }
    [cached, stats.drafted as usize, stats.accepted as usize]
}

/// `CUCA_SEEDS` sets how many scenarios run.
#[test]
fn every_request_gets_its_solo_result_and_nothing_leaks() {
    let grammars = Grammars::new(&fake::Letters, fake::WIDTH, &[fake::END]).unwrap();
    let grammar = grammars.compile("start: /[a-k]{2,30}(ab|no)/").unwrap();
    let seeds = std::env::var("CUCA_SEEDS").map_or(300, |count| count.parse().unwrap());
    let add = |sum: [usize; 3], new: [usize; 3]| std::array::from_fn(|n| sum[n] + new[n]);
    let [cached, drafted, accepted] =
        (0..seeds).map(|seed| scenario(seed, &grammar)).fold([0; 3], add);
    assert!(cached > 0 && accepted > 0 && drafted > accepted, "{cached} {drafted} {accepted}");
}

/// With one seed the tokens are equal, as above; this shows it for independent seeds.
#[test]
fn drafting_keeps_the_distribution() {
    const RUNS: u64 = 3000;
    let prompt = Random(1).tokens(40);
    let histogram = |drafts: Drafts, seeds: std::ops::Range<u64>| {
        let (mut rig, mut counts) = (Rig::new(PLAIN, ROOMY, false, drafts), [0.0f64; fake::WIDTH]);
        seeds.for_each(|seed| {
            counts[rig.run(&prompt, generation(5, 1.0, seed)).tokens[3] as usize] += 1.0
        });
        (counts, rig.stats().drafted)
    };
    let (plain, _) = histogram(Drafts::None, 0..RUNS);
    for drafts in [Drafts::Lookup(3), Drafts::Model(3, PLAIN)] {
        let (counts, drafted) = histogram(drafts, RUNS..2 * RUNS);
        let chi_square: f64 =
            plain.iter().zip(counts).map(|(a, b)| (a - b).powi(2) / (a + b).max(1.0)).sum();
        // The 99.9th percentile for 15 degrees of freedom.
        assert!(drafted > 100 && chi_square < 37.7, "{drafted} {chi_square}");
    }
}
