//! The draws for a step's output rows. Grammars' masks are the costly part, and each is its own
//! sequence's, so threads share them.

use std::thread;
use std::time::{Duration, Instant};

use cuca_graph::{Draw, Result};

use super::Sequence;
use crate::Vocabulary;
use crate::engine::STACK_BYTES;

/// Work that is worth starting a thread for, and the most threads.
const SHARE: Duration = Duration::from_micros(600);
const MOST_THREADS: usize = 8;

/// A sequence, its rows in the step, and then their draws.
pub struct Job<'a> {
    pub sequence: &'a mut Sequence,
    pub rows: usize,
    pub draws: Result<Vec<Draw>>,
}

pub struct Drawing {
    threads: usize,
    /// What the next step's are likely to take on one thread.
    work: Duration,
}

impl Default for Drawing {
    fn default() -> Self {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MOST_THREADS);
        Self { threads, work: Duration::ZERO }
    }
}

fn make(jobs: &mut [&mut Job], vocabulary: &dyn Vocabulary) -> Duration {
    let started = Instant::now();
    jobs.iter_mut().for_each(|job| job.draws = job.sequence.draws(job.rows, vocabulary));
    started.elapsed()
}

impl Drawing {
    pub fn fill(&mut self, jobs: &mut [Job], vocabulary: &dyn Vocabulary) {
        let (mut masked, mut plain): (Vec<_>, Vec<_>) =
            jobs.iter_mut().partition(|job| job.sequence.has_grammar());
        let threads = (self.work.div_duration_f32(SHARE) as usize).clamp(1, self.threads);
        let share = masked.len().div_ceil(threads).max(1);
        let shares = std::sync::Mutex::new(masked.chunks_mut(share));
        let work = || {
            let next = || crate::lock(&shares).next();
            std::iter::from_fn(next).map(|own| make(own, vocabulary)).sum::<Duration>()
        };
        let taken = thread::scope(|scope| {
            // Where one cannot be started, the others do its share.
            let start =
                |_| thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
            let others: Vec<_> = (1..threads).flat_map(start).collect();
            make(&mut plain, vocabulary);
            let own = work();
            let joined = others.into_iter().map(|other| other.join());
            let theirs = joined.map(|it| it.unwrap_or_else(|why| std::panic::resume_unwind(why)));
            own + theirs.sum::<Duration>()
        });
        self.work = (self.work + taken) / 2;
    }
}
