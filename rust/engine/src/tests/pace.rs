//! The judgements that go by the clock, given made-up times.

use std::time::Duration;

use super::*;
use crate::scheduler::Flow;
use crate::speculate::{Acceptance, Lap, Load, Outlook, Pace};

/// The rate as a multiple of the plain one, and the mean draft. A guess is right so many times in
/// 100, and a step with drafts of some length takes `cost` plain ones.
fn simulate(sequences: usize, right: impl Fn(usize) -> usize, cost: fn(f64) -> f64) -> (f64, f64) {
    const STEPS: usize = 3000;
    let (mut pace, mut random) = (Pace::new(false), Random(0));
    let mut all: Vec<_> = (0..sequences).map(|_| (Acceptance::default(), 0)).collect();
    let (load, mut time, mut drafted) = (Load { sequences, context: 0 }, 0.0, 0);
    for step in 0..STEPS {
        let most = if pace.allows(load) { 5 } else { 0 };
        let outlook =
            |(own, len): &(Acceptance, _)| Outlook { chance: own.chance(*len, 0.7), most };
        let mut outlooks: Vec<_> = all.iter().map(outlook).collect();
        pace.choose(&mut outlooks);
        let mut lap = Lap { load, ..Lap::default() };
        for ((own, len), Outlook { most, .. }) in all.iter_mut().zip(outlooks) {
            let accepted = (0..most).take_while(|_| random.below(100) < right(step)).count();
            *len += 1 + accepted;
            own.record(*len, most, accepted);
            lap.longest = lap.longest.max(most);
            (lap.drafted, lap.accepted) = (lap.drafted + most, lap.accepted + accepted);
        }
        let taken = if lap.longest == 0 { 1.0 } else { cost(lap.longest as f64) };
        (time, drafted) = (time + taken, drafted + lap.drafted);
        pace.record(Lap { time: Duration::from_secs_f64(taken), plain: lap.longest == 0, ..lap });
    }
    let tokens: usize = all.iter().map(|(_, len)| len).sum();
    (tokens as f64 / sequences as f64 / time, drafted as f64 / (sequences * STEPS) as f64)
}

#[test]
fn drafts_never_cost_more_than_three_percent() {
    let costs: [fn(f64) -> f64; 4] = [|_| 1.4, |k| 1.3 + 0.15 * k, |k| 1.0 + k, |_| 7.0];
    for (sequences, cost) in [1, 16].into_iter().flat_map(|n| costs.map(|cost| (n, cost))) {
        for right in [0, 15, 30, 45, 60, 100] {
            let (rate, _) = simulate(sequences, |_| right, cost);
            assert!(rate > 0.97, "{sequences} sequences, {right}% right: {rate}");
        }
    }
}

/// The rates of a load's first replies, where a guess is `right` so many times in 100. The times are
/// like an MTP block's on a GPU, and each draft is chosen before the last is checked.
fn replies_on_a_gpu(right: usize, seed: u64) -> [f64; 12] {
    const FOLLOWING: f64 = 1.013;
    let (mut pace, mut random) = (Pace::new(true), Random(seed << 32));
    let load = Load { sequences: 1, context: 0 };
    std::array::from_fn(|_| {
        let mut len = 0;
        let (mut own, mut checking, mut before, mut time) = (Acceptance::default(), 0, 0, 0.0);
        while len < 192 {
            let most = if pace.allows(load) && pace.covers(1, checking, checking) { 5 } else { 0 };
            let mut outlooks = [Outlook { chance: own.chance(len, 0.7), most }];
            pace.choose(&mut outlooks);
            let drafted = std::mem::replace(&mut checking, outlooks[0].most);
            let starts = drafted > 0 && before == 0;
            let cost = 1.25 + 0.2 * drafted as f64 + 0.7 * f64::from(starts);
            let taken = FOLLOWING * if drafted == 0 { 1.0 } else { cost };
            (before, time) = (drafted, time + taken);
            let accepted = (0..drafted).take_while(|_| random.below(100) < right).count();
            len += 1 + accepted;
            own.record(len, drafted, accepted);
            let lap =
                Lap { load, plain: drafted == 0, longest: drafted, drafted, ..Lap::default() };
            pace.record(Lap { time: Duration::from_secs_f64(taken), accepted, ..lap });
        }
        len as f64 / time
    })
}

#[test]
fn on_a_gpu_no_reply_loses_three_percent_and_good_drafts_are_kept() {
    let useless = replies_on_a_gpu(0, 0);
    assert!(useless.iter().all(|&rate| rate > 0.97), "{useless:?}");
    let mean = (0..20).flat_map(|seed| replies_on_a_gpu(80, seed)).sum::<f64>() / 240.0;
    // Drafts of the best length would give 1.62.
    assert!(mean > 1.45, "{mean}");
}

#[test]
fn the_length_follows_acceptance_and_cost() {
    let cost = |k| 1.1 + 0.15 * k;
    for (right, lengths) in [(55, 1.0..3.2), (70, 2.0..4.3), (95, 4.5..5.0)] {
        let tokens = |k: i32| (0..=k).map(|n| (right as f64 / 100.0).powi(n)).sum::<f64>();
        let best = (1..=5).map(|k| tokens(k) / cost(k.into())).fold(0.0, f64::max);
        let (rate, length) = simulate(1, |_| right, cost);
        assert!(rate > 0.85 * best && lengths.contains(&length), "{right}: {rate} {best} {length}");
    }
    // Under load, a drafted token takes as long as any other.
    assert!(simulate(64, |_| 80, |k| 1.0 + k).1 < 0.2);
    // Guesses that become good are found again.
    assert!(simulate(1, |step| if step < 1500 { 0 } else { 100 }, cost).0 > 2.0);
}

#[test]
fn catching_up_is_not_taken_for_the_cost_of_a_draft() {
    let length = |catches_up| {
        let (mut pace, load) = (Pace::new(false), Load { sequences: 1, context: 0 });
        let plain = Lap { time: Duration::from_millis(10), load, plain: true, ..Lap::default() };
        (0..3).for_each(|_| pace.record(plain));
        let slow = Lap { time: 3 * plain.time, plain: false, catches_up, ..plain };
        (0..2).for_each(|_| pace.record(Lap { longest: 1, drafted: 1, accepted: 1, ..slow }));
        let mut outlooks = [Outlook { chance: 0.9, most: 1 }];
        pace.choose(&mut outlooks);
        outlooks[0].most
    };
    assert_eq!([false, true].map(length), [0, 1]);
}

#[test]
fn a_first_draft_that_is_slow_does_not_end_drafting() {
    let (mut pace, load) = (Pace::new(false), Load { sequences: 1, context: 0 });
    let plain = Lap { time: Duration::from_millis(10), load, plain: true, ..Lap::default() };
    (0..3).for_each(|_| pace.record(plain));
    let draft = Lap { plain: false, longest: 1, drafted: 1, ..plain };
    for time in [20 * plain.time, plain.time * 6 / 5] {
        pace.record(Lap { time, ..draft });
        assert!(pace.allows(load));
    }
    let mut outlooks = [Outlook { chance: 0.7, most: 5 }];
    pace.choose(&mut outlooks);
    assert_eq!(outlooks[0].most, 2);
}

/// Each reply of 200 tokens has a prompt that takes the proposer 6 steps to read, and the proposer is
/// behind again after any step without it.
#[test]
fn a_slow_proposer_is_found_out_cheaply_and_a_quick_one_is_kept() {
    let rate = |replies: usize, each: f64| {
        let (mut pace, mut random, mut time) = (Pace::new(false), Random(0), 0.0);
        let load = Load { sequences: 1, context: 0 };
        for _ in 0..replies {
            let (mut own, mut len, mut behind) = (Acceptance::default(), 0, 6.0);
            while len < 200 {
                let most = if pace.allows(load) { 5.min(199 - len) } else { 0 };
                let mut outlooks = [Outlook { chance: own.chance(len, 0.7), most }];
                pace.choose(&mut outlooks);
                let drafted = outlooks[0].most;
                let accepted = (0..drafted).take_while(|_| random.below(100) < 60).count();
                len += 1 + accepted;
                own.record(len, drafted, accepted);
                let (plain, catches_up) = (drafted == 0, drafted > 0 && behind > 0.0);
                let taken = 1.0 + if plain { 0.0 } else { each * drafted as f64 + behind };
                behind = if plain { f64::max(behind, 0.5) } else { 0.0 };
                time += taken;
                let (time, longest) = (Duration::from_secs_f64(taken), drafted);
                pace.record(Lap { time, load, plain, catches_up, longest, drafted, accepted });
            }
        }
        200.0 * replies as f64 / time
    };
    let rates = [rate(3, 1.0), rate(30, 1.0), rate(30, 0.1)];
    assert!(rates[0] > 0.97 && rates[1] > 0.985 && rates[2] > 1.45, "{rates:?}");
}

#[test]
fn a_step_beside_streams_is_cut_to_its_time() {
    // Milliseconds for a step, and for each 1,000 tokens in it.
    let settled = |base: f64, each: f64| {
        let (mut flow, time) = (Flow::default(), |tokens| base + each * tokens as f64 / 1000.0);
        for _ in 0..20 {
            flow.record(flow.tokens(), Duration::from_secs_f64(time(flow.tokens()) / 1000.0));
        }
        (flow.tokens(), time(flow.tokens()))
    };
    for (base, each) in [(2.0, 30.0), (10.0, 30.0), (5.0, 80.0), (1.0, 5.0)] {
        assert!((45.0..=70.0).contains(&settled(base, each).1), "{base} {each}");
    }
    // With experts, a step takes long however few its tokens.
    assert!(matches!(settled(35.0, 23.5), (1536, ..80.0)));
    assert_eq!(settled(50.0, 2000.0).0, 512);
}

#[test]
fn prompts_fill_whole_tiles_but_wait_no_more_than_two_steps() {
    let mut flow = Flow::default();
    let wanted = [(268, 127), (370, 127), (140, 3), (60, 3), (140, 127), (140, 127), (140, 127)];
    let taken = wanted.map(|(wanted, decoding)| flow.whole_tiles(wanted, decoding));
    assert_eq!(taken, [256, 370, 128, 60, 127, 127, 140]);
}

/// The fake takes the part of a GPU, whose steps have time for all the tokens that they hold.
#[test]
fn a_prompt_that_is_put_off_gets_the_same_result() {
    let context = fake::TIMED_CONTEXT;
    let limits =
        Limits { context, tokens: 512, output_rows: 128, sequences: 128, pages: 512, ..ROOMY };
    let mut rig = Rig::new(PLAIN, limits, true, Drafts::None);
    let _crowd: Vec<_> = (0..120).map(|_| rig.submit(generate(vec![1], greedy(20)))).collect();
    (0..3).for_each(|_| rig.step());
    let late = generate(Random(1).tokens(30), greedy(3));
    let ticket = rig.submit(late.clone());
    rig.work.store(0, Ordering::Relaxed);
    let sizes = [(); 4].map(|()| {
        rig.step();
        rig.work.swap(0, Ordering::Relaxed)
    });
    assert_eq!(sizes, [120, 120, 150, 121]);
    rig.settle();
    assert_same(&ticket.take(), &expected(&late, &rig.scheduler.model));
}
