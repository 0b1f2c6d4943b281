//! Keeps each of a pool's threads on one NUMA node.
//!
//! A thread takes the same rows of a weight in every step, and Linux puts a page where it is used. So
//! threads that stay on a node come to read its own memory. Neighbours share a node, since they take
//! over each other's tasks first.

use crate::cores::{allowed, numbers};

/// For each thread, the processors that it may run on. Empty where there is one node.
pub fn homes(threads: usize) -> Vec<Vec<usize>> {
    share_out(threads, |path| std::fs::read_to_string(path).ok()).unwrap_or_default()
}

/// Nodes get threads in proportion to their processors in this thread's affinity mask.
fn share_out(threads: usize, read: impl Fn(&str) -> Option<String>) -> Option<Vec<Vec<usize>>> {
    let (own, online) = (allowed(&read)?, numbers(&read("/sys/devices/system/node/online")?));
    let processors = |node| {
        let all = numbers(&read(&format!("/sys/devices/system/node/node{node}/cpulist"))?);
        Some(all.into_iter().filter(|cpu| own.contains(cpu)).collect::<Vec<_>>())
    };
    let nodes: Vec<_> =
        online.into_iter().filter_map(processors).filter(|it| !it.is_empty()).collect();
    let of_each: Vec<_> = nodes.iter().flat_map(|node| node.iter().map(move |_| node)).collect();
    let home = |thread: usize| of_each[(2 * thread + 1) * of_each.len() / (2 * threads)].clone();
    (nodes.len() > 1).then(|| (0..threads).map(home).collect())
}

/// Binds the calling thread. If the system refuses, it runs anywhere, as before.
#[allow(unused_variables)]
pub fn stay_on(processors: &[usize]) {
    #[cfg(target_os = "linux")]
    {
        unsafe extern "C" {
            fn sched_setaffinity(thread: i32, bytes: usize, mask: *const u64) -> i32;
        }
        let mut mask = vec![0u64; processors.iter().max().map_or(0, |last| last / 64 + 1)];
        processors.iter().for_each(|cpu| mask[cpu / 64] |= 1 << (cpu % 64));
        // SAFETY: it reads just that many bytes.
        unsafe { sched_setaffinity(0, size_of_val(&mask[..]), mask.as_ptr()) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first processor of each thread's home, on two nodes of 8 with a third that has only memory.
    fn firsts(allowed: &str, threads: usize) -> Option<Vec<usize>> {
        let read = |path: &str| {
            let text = match path.trim_start_matches("/sys/devices/system/node/") {
                "online" => "0-2",
                "node0/cpulist" => "0-3,8-11",
                "node1/cpulist" => "4-7,12-15",
                "node2/cpulist" => "",
                _ => &format!("Cpus_allowed_list:\t{allowed}"),
            };
            Some(format!("{text}\n"))
        };
        Some(share_out(threads, read)?.iter().map(|home| home[0]).collect())
    }

    #[test]
    fn neighbours_share_a_node_within_the_affinity_mask() {
        assert_eq!(firsts("0-15", 4), Some(vec![0, 0, 4, 4]));
        assert_eq!(firsts("1-4", 4), Some(vec![1, 1, 1, 4]));
        assert_eq!(firsts("0-3,8", 4), None);
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_thread_is_bound() {
        let own = || allowed(|path| std::fs::read_to_string(path).ok()).unwrap();
        let last = own().split_off(own().len() - 1);
        let bound = || {
            stay_on(&last);
            own()
        };
        assert_eq!(std::thread::scope(|scope| scope.spawn(bound).join().unwrap()), last);
    }
}
