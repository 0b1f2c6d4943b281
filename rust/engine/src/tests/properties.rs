//! Random arrivals, cancellations and slow readers, in pools that are barely large enough.

use cuca_graph::{Limits, PAGE};

use super::*;
use crate::{Dry, Grammar, Grammars, Reading, Scoring};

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
fn any_request(
    random: &mut Random,
    earlier: &[Vec<u32>],
    limits: &Limits,
    grammar: &Grammar,
) -> Request {
    let mut prompt = earlier[random.below(earlier.len())].clone();
    if random.below(2) == 0 {
        prompt.truncate(random.below(prompt.len() + 1));
    }
    let more = random.below(2) * random.below(120) + usize::from(prompt.is_empty());
    prompt.extend(random.tokens(more));
    prompt.truncate(limits.context);
    let adapter = random.below(2) * random.below(fake::ADAPTERS + 1);
    let client = Client::new(&[random.below(2), random.below(3)]).unwrap();
    let task = any_task(random, prompt.len(), grammar);
    // Pictures are of few kinds and at few places, so that prompts often have the same ones.
    let (mut media, kind) = (vec![], random.below(12));
    let reads = matches!(task, Task::Read(_));
    let kind = if matches!(task, Task::Score(_)) { usize::MAX } else { kind };
    for (start, side) in [(30, 2), (60, 4), (76, 1), (120, 7)].into_iter().filter(|_| kind < 4) {
        let both_ways = kind < 2 && side * side <= limits.tokens && !reads;
        let picture = media::picture(start, side, random.below(5) / 4, kind % 2 == 0, both_ways);
        media.extend((picture.positions().end <= prompt.len()).then_some(picture));
    }
    Request { adapter, client, media, ..request(prompt, task) }
}

fn any_task(random: &mut Random, prompt_len: usize, grammar: &Grammar) -> Task {
    if random.below(8) == 0 {
        return Task::Read(Reading {
            output: Output::Logits,
            last: 1 + random.below(prompt_len),
            second: None,
        });
    }
    let scope = [Some("a"), Some("a"), Some("b"), None][random.below(4)].map(String::from);
    if prompt_len > 1 && random.below(5) == 0 {
        let most = [5, prompt_len][random.below(2)].min(prompt_len - 1);
        let (last, alternatives) = (1 + random.below(most), random.below(3));
        return Task::Score(Scoring { last, alternatives, scope });
    }
    let most = [3, 40, 400][random.below(3)];
    let mut asked = generation(random.below(most), random.below(3) as f32 / 3.0, random.0);
    asked.scope = scope;
    asked.stream = random.below(2) == 0;
    asked.checkpoints = (0..random.below(3)).map(|_| random.below(prompt_len + 2)).collect();
    if random.below(3) == 0 {
        asked.ends = vec![fake::END, 7];
        asked.sampling.frequency_penalty = 0.05;
        asked.sampling.repetition_penalty = 1.1;
        asked.sampling.repeat_last_n = Some(random.below(40)).filter(|&reach| reach < 20);
    } else if random.below(6) == 0 {
        let (multiplier, base, breakers) = (0.3, 1.5, vec!["ab".into()]);
        asked.sampling.dry =
            Some(Dry { multiplier, base, allowed_length: 1, last_n: 50, breakers });
        asked.sampling.filters.insert(0, Filter::Xtc { probability: 0.2, threshold: 0.1 });
    } else if random.below(6) == 0 {
        (asked.ends, asked.grammar) = (vec![fake::END], Some(grammar.fresh()));
    }
    // A reply that ends so may end among guesses that the device has accepted.
    asked.stop.extend((random.below(6) == 0).then(|| b"eeeeeee".to_vec()));
    // Long runs of one token, which lookup becomes sure of.
    asked.sampling.logit_bias.extend((random.below(3) == 0).then_some((5, 4.0)));
    Task::Generate(asked)
}

/// The most of `request` that it may find cached: what it shares with another of its scope.
fn entitlement(request: &Request, others: &[(Request, Update)]) -> usize {
    let scope = |request: &Request| match &request.task {
        Task::Generate(asked) => Some((asked.scope.clone()?, request.adapter)),
        Task::Score(asked) => Some((asked.scope.clone()?, request.adapter)),
        Task::Read(_) => None,
    };
    let kin =
        others.iter().filter(|(other, _)| scope(other).is_some() && scope(other) == scope(request));
    let shared = kin.map(|(other, reply)| {
        let theirs = other.tokens.iter().chain(&reply.tokens);
        theirs.zip(&request.tokens).take_while(|(theirs, ours)| theirs == ours).count()
    });
    shared.max().unwrap_or(0)
}

fn any_layout(random: &mut Random, kind: usize) -> Layout {
    let long_rope_after = Some(20 + random.below(300)).filter(|_| random.below(3) == 0);
    Layout { long_rope_after, ..LAYOUTS[kind % LAYOUTS.len()] }
}

/// Returns how many tokens were cached, drafted and accepted.
fn scenario(seed: u64, grammar: &Grammar) -> [usize; 3] {
    let mut random = Random(seed << 32);
    let limits = tight_limits(&mut random);
    let layout = any_layout(&mut random, seed as usize);
    let drafts = match random.below(5) {
        0 => Drafts::None,
        2 => Drafts::Mtp(1 + random.below(6)),
        3 if layout.paged => Drafts::Block(1 + random.below(6)),
        1 => Drafts::Lookup(1 + random.below(6)),
        _ => Drafts::Model(
            1 + random.below(6),
            any_layout(&mut random, seed as usize / LAYOUTS.len()),
        ),
    };
    let mut rig =
        Rig::with_pace(layout, limits, seed.is_multiple_of(2), drafts, seed.is_multiple_of(3));
    if seed % 7 < 3 {
        rig.put_on_stages(1 + random.below(4));
    }
    let (mut earlier, mut callers) = (vec![random.tokens(150), vec![]], Vec::<Caller>::new());
    let (mut arrivals, mut ended) = (24, vec![]);
    for step in 0.. {
        assert!(step < 200_000, "seed {seed}: a request starves");
        if arrivals > 0 && random.below(1 + seed as usize % 30) == 0 {
            let request = any_request(&mut random, &earlier, &limits, grammar);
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
            let (got, wanted) = (caller.got, expected(&caller.request, &rig.scheduler.model));
            if caller.cancelled && got.outcome == Some(Ok(Finish::Cancelled)) {
                assert!(wanted.logprobs.starts_with(&got.logprobs), "seed {seed}");
            } else {
                assert_eq!(results(&got), results(&wanted), "seed {seed}");
            }
            earlier.push([&caller.request.tokens[..], &got.tokens].concat());
            ended.push((caller.request, got));
        }
        if arrivals == 0 && callers.is_empty() {
            break;
        }
    }
    rig.settle();
    let stats = rig.stats();
    assert_eq!((stats.active, stats.kv_tokens_used), (0, 0));
    assert_eq!(crate::lock(&rig.scheduler.shared.open).total(), 0);
    assert!(rig.scheduler.memory.is_clear() && rig.scheduler.speculation.is_clear());
    let cached = ended.iter().map(|(_, got)| got.cached_tokens).sum();
    for _ in 0..ended.len() {
        ended.rotate_left(1);
        let (request, got) = &ended[0];
        assert!(got.cached_tokens <= entitlement(request, &ended[1..]), "seed {seed}");
    }
    [cached, stats.drafted as usize, stats.accepted as usize]
}

/// `CUCA_SEEDS` sets how many scenarios run.
#[test]
fn every_request_gets_its_solo_result_and_nothing_leaks() {
    let grammars = Grammars::new(&fake::Letters, fake::WIDTH, &[fake::END]).unwrap();
    let grammar = grammars.compile("start: /[a-k]{2,30}(ab|no)/", &|| Ok(())).unwrap();
    let seeds = std::env::var("CUCA_SEEDS").map_or(300, |count| count.parse().unwrap());
    let add = |sum: [usize; 3], new: [usize; 3]| std::array::from_fn(|n| sum[n] + new[n]);
    let [cached, drafted, accepted] =
        (0..seeds).map(|seed| scenario(seed, &grammar)).fold([0; 3], add);
    assert!(cached > 0 && accepted > 0 && drafted > accepted, "{cached} {drafted} {accepted}");
    assert!(draws::MOVED_BACK.get() > 0 && fake::CUT_SHORT.get() > 0);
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
