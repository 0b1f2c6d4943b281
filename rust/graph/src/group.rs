//! The backends of a split by row, as each sees the others from its own thread.

use std::any::Any;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// How long a wait polls before it sleeps. To wake a thread takes longer than most of them last.
const POLL: Duration = Duration::from_micros(200);

type Message = Arc<dyn Any + Send + Sync>;

/// One of a group. All its members make the same calls in the same order. Once one is dropped,
/// the calls of the others fail, so none waits for a device that has failed.
pub struct Member {
    pub rank: usize,
    /// To and from each rank, its own included.
    to: Vec<Sender<Message>>,
    from: Vec<Receiver<Message>>,
}

/// The next message, or `None` once there can be no more.
pub fn receive_promptly<T>(receiver: &Receiver<T>) -> Option<T> {
    let start = Instant::now();
    while start.elapsed() < POLL {
        if let Ok(message) = receiver.try_recv() {
            return Some(message);
        }
        std::thread::yield_now();
    }
    receiver.recv().ok()
}

impl Member {
    pub fn group(size: usize) -> Vec<Self> {
        let mut all: Vec<_> =
            (0..size).map(|rank| Self { rank, to: vec![], from: vec![] }).collect();
        for (from, to) in (0..size * size).map(|pair| (pair / size, pair % size)) {
            let (sender, receiver) = channel();
            all[from].to.push(sender);
            all[to].from.push(receiver);
        }
        all
    }

    pub fn size(&self) -> usize {
        self.to.len()
    }

    /// Waits until every member has come this far, and gives what each has brought, by rank.
    pub fn gather<T: Send + Sync + 'static>(&self, own: T) -> Result<Vec<Arc<T>>> {
        let own: Message = Arc::new(own);
        // One that has gone is noticed below.
        self.to.iter().for_each(|to| drop(to.send(own.clone())));
        let next = |from| {
            let gone = || Error::Device("another GPU of the split by row has failed".into());
            let apart = |_| Error::Internal("the GPUs of a split by row are out of step".into());
            receive_promptly::<Message>(from).ok_or_else(gone)?.downcast().map_err(apart)
        };
        self.from.iter().map(next).collect()
    }

    /// Each adds in the order of the ranks, so all get the same bits, and route tokens alike.
    pub fn sum(&self, own: Vec<f32>) -> Result<Vec<f32>> {
        let all = self.gather(own)?;
        let mut total = all[0].to_vec();
        for terms in &all[1..] {
            total.iter_mut().zip(terms.iter()).for_each(|(total, term)| *total += term);
        }
        Ok(total)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_get_one_sum_and_none_waits_for_one_that_has_gone() {
        let threads = Member::group(3).into_iter().map(|member| {
            std::thread::spawn(move || {
                // In another order these would give 1.
                let term = [1.0, 1e8, -1e8][member.rank];
                assert_eq!(member.sum(vec![term, 2.0]), Ok(vec![0.0, 6.0]));
                assert!(member.rank == 1 || matches!(member.gather(()), Err(Error::Device(_))));
            })
        });
        threads.collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
    }
}
