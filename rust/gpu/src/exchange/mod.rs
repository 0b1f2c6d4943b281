//! The sums of a split by row. After a node that is `summed`, every GPU of the group replaces its
//! own result with the total of all.
//!
//! | Way | Where | The host |
//! |---|---|---|
//! | `nccl` | CUDA, with NCCL installed and a card for each member | only queues the work |
//! | `peer` | CUDA: each copies its terms to the others | only queues the work |
//! | `host` | Anywhere | reads the terms, adds them and writes the total |

#[cfg(feature = "cuda")]
mod nccl;
#[cfg(feature = "cuda")]
mod peer;

use cubecl::server::Handle;
use cuca_graph::{Error, Member, Result};

use crate::cubecl_ext::waiting::block_on;
use crate::device::memory::{Memory, failed, part, stride};
use crate::exec::capture::CapturedGraph;
use crate::exec::pace;
use crate::exec::resident::Resident;
use crate::exec::table::StepShape;
use crate::ops::{Purpose, run};

/// Names the only way to try.
const WAY: &str = "CUCA_EXCHANGE";
/// The fastest first.
const WAYS: [&str; 3] = ["nccl", "peer", "host"];

trait Way {
    /// Queues the sum of `floats`, a whole number of fours, in their place.
    fn sum(&mut self, memory: &Memory, member: &Member, floats: &Handle) -> Result<()>;
}

struct ThroughHost;

impl Way for ThroughHost {
    fn sum(&mut self, memory: &Memory, member: &Member, floats: &Handle) -> Result<()> {
        let total = member.sum(read(memory, floats)?)?;
        memory.write(floats, 0, total.into_iter().map(f32::to_bits).collect());
        Ok(())
    }
}

fn read(memory: &Memory, floats: &Handle) -> Result<Vec<f32>> {
    let bytes = block_on(memory.client.read_async(vec![floats.clone()])).map_err(failed)?;
    Ok(bytemuck::cast_slice(&bytes[0]).to_vec())
}

/// Fails for every member if it has for any, so that all go on alike.
fn agreed<T>(member: &Member, own: Result<T>) -> Result<T> {
    let errors = member.gather(own.as_ref().err().cloned())?;
    errors.iter().find_map(|error| Option::clone(error)).map_or(own, Err)
}

/// Sums known numbers. Behind some IOMMUs, a copy between cards succeeds and brings garbage.
fn try_out(way: &mut dyn Way, memory: &Memory, member: &Member) -> Result<()> {
    let times = |factor: usize| (0..1024).map(move |at| (at * factor) as f32);
    let terms = times(member.rank + 1).map(f32::to_bits).collect();
    let floats = agreed(member, memory.holding(terms, "a trial sum"))?;
    way.sum(memory, member, &floats)?;
    let expected = times((1..=member.size()).sum());
    let right = read(memory, &floats).map(|found| found.into_iter().eq(expected));
    let wrong = || Error::Device("a trial sum came out wrong".into());
    agreed(member, right.and_then(|right| right.then_some(()).ok_or_else(wrong)))
}

fn open(name: &str, memory: &Memory, member: &Member) -> Result<Box<dyn Way>> {
    #[cfg(feature = "cuda")]
    let all_cuda =
        member.gather(crate::device::cuda::is_cuda(&memory.client))?.iter().all(|it| **it);
    let mut way: Box<dyn Way> = match name {
        #[cfg(feature = "cuda")]
        "nccl" if all_cuda => Box::new(nccl::Nccl::open(memory, member)?),
        #[cfg(feature = "cuda")]
        "peer" if all_cuda => Box::new(peer::Peers::open(memory, member)?),
        "host" => Box::new(ThroughHost),
        _ => return Err(Error::Device("it needs CUDA".into())),
    };
    try_out(&mut *way, memory, member).map(|()| way)
}

pub struct Exchange {
    way: Box<dyn Way>,
    member: Member,
    /// Whether a step returns only once the device has done most of it.
    pub waits: bool,
}

impl Exchange {
    /// All the members call it at the same time, and get the first way that works for all.
    pub fn open(memory: &Memory, member: Member) -> Result<Self> {
        let asked = std::env::var(WAY).ok().filter(|name| !name.is_empty());
        let names = WAYS.into_iter().filter(|name| asked.as_ref().is_none_or(|it| it == name));
        let asked = asked.as_deref().unwrap_or_default();
        let mut error = Error::Config(format!("{WAY} must be nccl, peer or host, not `{asked}`"));
        for name in names {
            match open(name, memory, &member) {
                Ok(way) => return Ok(Self { way, member, waits: name == "host" }),
                Err(why) => {
                    error = Error::Device(format!("the GPUs cannot sum by way of {name}: {why}"));
                }
            }
        }
        Err(error)
    }

    /// Runs a step whose table and inputs are on the device. `shapes` are its own, and the one that
    /// it runs as. A stretch ends with each summed node.
    pub fn forward(
        &mut self,
        model: &Resident,
        (own, shape): (StepShape, StepShape),
        captured: Option<&CapturedGraph>,
    ) -> Result<()> {
        for (number, stretch) in model.stretches.iter().enumerate() {
            match captured {
                Some(captured) => captured.run(model, number)?,
                None => {
                    let nodes: Vec<_> = stretch.nodes.clone().collect();
                    let runs = pace::submissions(model, shape, &nodes);
                    pace::submit_each(model, &runs, |it| run(model, shape, Purpose::Run, it))?;
                }
            }
            let last = &model.graph.nodes[stretch.nodes.end - 1];
            let value = model.graph.values[last.out];
            let bytes = 4 * own.count(value.rows) * stride(value.width);
            if last.summed && bytes > 0 {
                let floats = part(&model.values[last.out], 0, bytes);
                self.way.sum(&model.memory, &self.member, &floats)?;
            }
        }
        Ok(())
    }
}
