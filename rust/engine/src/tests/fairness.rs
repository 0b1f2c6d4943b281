//! Whose requests run when there are more than there is room for.

use super::*;
use crate::client::Tally;

fn client(path: &str) -> Client {
    Client::new(&path.split('/').collect::<Vec<_>>()).unwrap()
}

fn of(path: &str, max_tokens: usize, seed: u64) -> Request {
    let prompt = Random(seed << 32).tokens(20);
    Request { client: client(path), ..generate(prompt, generation(max_tokens, 1.0, seed)) }
}

#[test]
fn a_flood_makes_way_at_every_level_and_still_gets_its_results() {
    for newcomer in ["other", "key/other", "key/user/other"] {
        for mut rig in each_rig() {
            let flood: Vec<_> = (0..12).map(|seed| of("key/user/flood", 100, seed)).collect();
            let tickets: Vec<_> = flood.iter().map(|each| rig.submit(each.clone())).collect();
            (0..5).for_each(|_| rig.step());
            assert_eq!(rig.stats().active, 4, "alone, it has every place");
            let small = rig.submit(of(newcomer, 3, 99));
            (0..5).for_each(|_| rig.step());
            assert_eq!(small.take().outcome, Some(Ok(Finish::Length)));
            // The one that was preempted goes on from the cache.
            assert!(rig.settle() <= 12 * 120);
            for (request, ticket) in flood.iter().zip(tickets) {
                assert_same(&ticket.take(), &expected(request, &rig.scheduler.model));
            }
        }
    }
}

#[test]
fn a_flood_that_fills_the_pool_makes_way() {
    let limits = Limits { context: 256, pages: 6, sequences: 8, ..ROOMY };
    let mut rig = Rig::new(PLAIN, limits, true, Drafts::None);
    let _flood: Vec<_> = (0..8).map(|seed| rig.submit(of("flood", 200, seed))).collect();
    (0..5).for_each(|_| rig.step());
    let small = rig.submit(of("other", 50, 99));
    (0..5).for_each(|_| rig.step());
    assert!(!small.take().tokens.is_empty());
}

/// The order in which requests of these clients end, one running at a time.
fn order(clients: &[&str]) -> Vec<usize> {
    let mut rig = Rig::new(PLAIN, Limits { sequences: 1, ..ROOMY }, false, Drafts::None);
    let tickets = clients.iter().map(|path| rig.submit(of(path, 3, 0)));
    let (mut open, mut ended): (Vec<_>, _) = (tickets.enumerate().collect(), vec![]);
    while !open.is_empty() {
        rig.step();
        ended.extend(open.extract_if(.., |(_, it)| it.take().outcome.is_some()).map(|it| it.0));
    }
    ended
}

#[test]
fn clients_take_turns_and_each_one_goes_oldest_first() {
    assert_eq!(order(&["a", "a", "a", "b", "b", "c"]), [0, 3, 5, 1, 4, 2]);
    assert_eq!(order(&["a/4", "a/3", "a/2", "a/1"]), [0, 1, 2, 3]);
    // More names under one key earn that key no more turns.
    assert_eq!(order(&["a/1", "a/2", "a/3", "b/1", "b/1"]), [0, 3, 1, 4, 2]);
}

#[test]
fn a_full_queue_refuses_the_flood_and_not_its_neighbours() {
    let flood: Tally = [client("key/flood"); 10].into_iter().collect();
    let admitted = ["key/flood", "key/other", "other"].map(|path| flood.admits(&client(path), 10));
    assert_eq!(admitted, [false, true, true]);
    let crowd: Tally = (0..10).map(|number| client(&format!("key/{number}"))).collect();
    assert!(!crowd.admits(&client("key/new"), 10) && crowd.admits(&client("key/new"), 11));
}
