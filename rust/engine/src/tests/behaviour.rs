use std::time::Duration;

use cuca_graph::Error;

use super::*;
use crate::grammar::Overrun;
use crate::speculate::Lookup;
use crate::ticket::MOST_UNREAD;
use crate::{Engine, Reading};

#[test]
fn no_step_runs_past_max_tokens() {
    for mut rig in each_rig() {
        let _ticket = rig.submit(generate(Random(0).tokens(100), greedy(7)));
        assert_eq!(rig.settle(), 100 + 6);
    }
}

#[test]
fn a_long_prompt_stalls_no_stream_and_is_cancelled_within_a_chunk() {
    for mut rig in each_rig() {
        let stream = rig.submit(generate(vec![1], greedy(50)));
        let long = rig.submit(generate(Random(0).tokens(1000), greedy(1)));
        (0..5).for_each(|_| rig.step());
        assert!(stream.take().tokens.len() >= 4);
        stream.cancel();
        long.cancel();
        assert_eq!(rig.settle(), 0);
        assert_eq!(long.take().outcome, Some(Ok(Finish::Cancelled)));
    }
}

#[test]
fn a_short_prompt_does_not_wait_for_a_long_one() {
    for mut rig in each_rig() {
        let long = rig.submit(generate(Random(0).tokens(1000), greedy(1)));
        let short = rig.submit(generate(vec![1; 60], greedy(2)));
        (0..5).for_each(|_| rig.step());
        assert!(short.take().outcome.is_some() && long.take().outcome.is_none());
    }
}

#[test]
fn a_stream_that_is_not_read_gives_up_its_place() {
    for ahead in [false, true] {
        let mut rig = Rig::new(PLAIN, Limits { sequences: 1, ..ROOMY }, ahead, Drafts::None);
        let slow = rig.submit(generate(vec![1], Generation { stream: true, ..greedy(400) }));
        rig.run(&[2], greedy(5));
        let first = slow.take();
        assert!(first.outcome.is_none() && first.tokens.len() <= MOST_UNREAD + 1);
        assert!(rig.settle() <= 400 - MOST_UNREAD);
        assert_eq!(first.tokens.len() + slow.take().tokens.len(), 400);
    }
}

#[test]
fn many_streams_are_told_of_their_first_token_at_once_and_of_later_ones_together() {
    for (streams, gathered) in [(16, false), (17, true)] {
        let limits = Limits { sequences: 20, output_rows: 20, ..ROOMY };
        let mut rig = Rig::new(PLAIN, limits, false, Drafts::None);
        let asked = generate(vec![1], Generation { stream: true, ..greedy(50) });
        let tickets: Vec<_> = (0..streams).map(|_| rig.submit(asked.clone())).collect();
        rig.step();
        assert!(tickets.iter().all(|it| it.signal().is_raised() && it.take().gathered == gathered));
        rig.step();
        assert!(gathered || tickets.iter().all(|ticket| ticket.signal().is_raised()));
        rig.settle();
        assert!(tickets.iter().all(|it| it.signal().is_raised() && it.take().tokens.len() == 49));
    }
}

#[test]
fn a_stop_string_may_span_tokens() {
    let mut rig = Rig::new(PLAIN, ROOMY, true, Drafts::None);
    let free = rig.run(&[1], generation(30, 1.0, 5)).tokens;
    let stop = free[10..14].iter().map(|&token| b'a' - 1 + token as u8).collect();
    let asked = Generation { stop: vec![b"zz".into(), stop], ..generation(30, 1.0, 5) };
    let ticket = rig.submit(generate(vec![1], asked));
    rig.settle();
    let end = 4 + free.windows(4).position(|run| run == &free[10..14]).unwrap();
    let update = ticket.take();
    assert_eq!((update.tokens, update.outcome), (free[..end].to_vec(), Some(Ok(Finish::Stop))));
}

#[test]
fn a_nan_fails_only_its_own_request() {
    for mut rig in each_rig() {
        let bad = rig.submit(generate(vec![1, 2, 3, 4, fake::POISON], greedy(9)));
        rig.run(&[1, 2, 3, 4, 5], greedy(9));
        let update = bad.take();
        assert!(update.tokens.is_empty() && matches!(update.outcome, Some(Err(Error::Device(_)))));
    }
}

#[test]
fn lookup_continues_the_latest_match_and_repeats_a_loop() {
    assert_eq!(Lookup::default().draft(&[1, 2, 3, 4, 1, 2, 3, 5, 6, 1, 2, 3], 0, 2), [5, 6]);
    assert_eq!(Lookup::default().draft(&[1, 2, 1, 2, 1], 0, 5), [2, 1]);
    assert_eq!(Lookup::default().draft(&[1, 2].repeat(9), 0, 5), [1, 2, 1, 2, 1]);
    assert_eq!(Lookup::default().draft(&[1, 2].repeat(9), 3, 4), [2, 1, 2, 1]);
    assert!(Lookup::default().draft(&[1, 2, 3, 4], 0, 5).is_empty());
}

#[test]
fn lookup_stays_with_the_text_that_it_is_copying() {
    let (text, mut lookup) = ([7, 8, 9, 1, 2, 3, 4, 1, 2, 3, 5], Lookup::default());
    let copied = |len: usize| [&text[..], &text[..len]].concat();
    assert_eq!(lookup.draft(&copied(3), 0, 2), [1, 2]);
    assert_eq!(lookup.draft(&copied(6), 0, 2), [4, 1]);
}

#[test]
fn a_grammar_fails_only_if_it_stays_slow() {
    let lasts = |milliseconds: fn(u64) -> u64| {
        let mut overrun = Overrun::default();
        (0..1000).all(|token| overrun.add(Duration::from_millis(milliseconds(token))).is_ok())
    };
    assert!(lasts(|_| 15) && lasts(|token| if token % 100 == 0 { 60_000 } else { 1 }));
    assert!(!lasts(|token| token / 10));
}

#[test]
fn a_failure_wakes_every_caller_and_closes_the_engine() {
    let patience = Duration::from_secs(60);
    for (token, cause) in
        [(fake::FAULT, "the device was lost"), (fake::PANIC, "a kernel is broken")]
    {
        let engine = Engine::start(Settings::default(), |_| {
            let model = fake::model(PLAIN, ROOMY, true, &Arc::default());
            Ok(loaded(model, Drafter::Ngram))
        });
        let engine = engine.unwrap();
        assert_eq!(engine.loading(patience).outcome, Some(Ok(())));
        let endless = Generation { stream: true, ..greedy(1000) };
        let submit = |token| engine.submit(generate(vec![token], endless.clone()));
        let tickets = [1, 2, 3, 4, 5, 6, token].map(|token| submit(token).unwrap());
        assert!(engine.join(patience));
        for ticket in tickets {
            assert!(ticket.take().outcome.unwrap().unwrap_err().to_string().contains(cause));
        }
        assert!(matches!(submit(1), Err(Error::Closed(why)) if why.contains(cause)));
    }
}

#[test]
fn nothing_that_was_computed_from_a_changed_file_is_handed_over() {
    let patience = Duration::from_secs(60);
    let changed = Error::ModelFile("it has changed".into());
    for task in [
        Task::Generate(greedy(5)),
        Task::Read(Reading { output: Output::Logits, last: 1, second: None }),
    ] {
        let error = changed.clone();
        let engine = Engine::start(Settings::default(), |_| {
            let work = Arc::default();
            let model = fake::model(PLAIN, ROOMY, true, &work);
            let check =
                move || if work.load(Ordering::Relaxed) > 0 { Err(error.clone()) } else { Ok(()) };
            Ok(Loaded { check_files: Box::new(check), ..loaded(model, Drafter::Ngram) })
        });
        let engine = engine.unwrap();
        assert_eq!(engine.loading(patience).outcome, Some(Ok(())));
        let ticket = engine.submit(request(vec![1, 2], task)).unwrap();
        assert!(engine.join(patience));
        let nothing = Update { outcome: Some(Err(changed.clone())), ..Update::default() };
        assert_same(&ticket.take(), &nothing);
    }
}

#[test]
fn a_load_that_panics_or_is_cancelled_says_so() {
    let patience = Duration::from_secs(60);
    let engine = Engine::start(Settings::default(), |_| panic!("no such kernel")).unwrap();
    assert!(engine.join(patience));
    let failure = engine.loading(patience).outcome.unwrap().unwrap_err();
    assert!(matches!(failure, Error::Internal(why) if why.contains("no such kernel")));

    let endless = |monitor: cuca_graph::Monitor| loop {
        monitor(cuca_graph::Stage::Upload, 1, 2)?;
    };
    let engine = Engine::start(Settings::default(), endless).unwrap();
    assert!(!engine.loading(patience).progress.is_empty());
    engine.close();
    assert!(engine.join(patience));
}

#[test]
fn a_slow_device_gets_short_steps_and_the_same_results() {
    for layout in LAYOUTS {
        let limits = Limits { context: fake::SLOW_CONTEXT, ..ROOMY };
        let mut rig = Rig::new(layout, limits, true, Drafts::None);
        let request = generate(Random(1).tokens(400), greedy(5));
        let (ticket, mut sizes) = (rig.submit(request.clone()), vec![]);
        while sizes.iter().sum::<usize>() < 400 {
            rig.step();
            sizes.push(rig.work.swap(0, Ordering::Relaxed));
        }
        assert_eq!((sizes[0], sizes.iter().max(), sizes[sizes.len() - 2]), (16, Some(&16), 8));
        rig.settle();
        assert_same(&ticket.take(), &expected(&request, &rig.scheduler.model));
    }
}
