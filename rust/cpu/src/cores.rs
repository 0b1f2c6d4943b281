//! How many threads to use when the caller does not say.

use std::collections::HashSet;
use std::fs::read_to_string;

/// The physical cores that the process may use, within its container's CPU quota.
pub fn default_threads() -> usize {
    // This counts logical processors, and honours affinity and cgroup quotas.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    physical_cores().map_or(allowed, |cores| cores.clamp(1, allowed))
}

/// Among the processors of this thread's affinity mask. Only Linux has these files.
fn physical_cores() -> Option<usize> {
    let status = read_to_string("/proc/thread-self/status").ok()?;
    let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?;
    count_cores(list, |cpu| {
        read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))
            .ok()
    })
}

/// `list` reads like `0-3,8`. Processors with the same `siblings` are one core; offline ones have none.
fn count_cores(list: &str, siblings: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let mut cores = HashSet::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend((first.parse().ok()?..=last.parse().ok()?).filter_map(&siblings));
    }
    (!cores.is_empty()).then_some(cores.len())
}

#[test]
fn sibling_processors_count_once() {
    let siblings = |cpu: usize| (cpu < 16).then(|| format!("{},{}", cpu % 8, cpu % 8 + 8));
    assert_eq!(count_cores("\t0-63\n", siblings), Some(8));
    assert_eq!(count_cores("0-2,8,15", siblings), Some(4));
    assert_eq!(count_cores("0-3", |_| None), None);
}
