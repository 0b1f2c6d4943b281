//! How many threads to use when the caller does not say.

use std::collections::HashMap;

/// With fewer performance cores, as in thin laptops, the efficiency cores do most of the work.
const ENOUGH_FAST_CORES: usize = 4;

/// A logical processor: which core it is of, and whether that is an efficiency core.
type Processor = (usize, bool);

/// The performance cores that the process may use, within its container's CPU quota. A hyperthread adds
/// nothing to kernels that fill a core, and every step waits for its slowest task.
pub fn default_threads() -> usize {
    // This counts logical processors, and honours affinity and cgroup quotas.
    let allowed = std::thread::available_parallelism().map_or(1, usize::from);
    processors().and_then(count_cores).map_or(allowed, |cores| cores.min(allowed))
}

fn count_cores(processors: Vec<Processor>) -> Option<usize> {
    let cores: HashMap<_, _> = processors.into_iter().collect();
    let fast = cores.values().filter(|&&slow| !slow).count();
    Some(if fast >= ENOUGH_FAST_CORES { fast } else { cores.len() }).filter(|&count| count > 0)
}

#[cfg(not(any(windows, target_os = "macos")))]
fn processors() -> Option<Vec<Processor>> {
    linux_processors(|path| std::fs::read_to_string(path).ok())
}

/// One of Linux's lists, which reads like `0-3,8`.
pub fn numbers(list: &str) -> Vec<usize> {
    let ranges = list.trim().split(',').map(|it| it.split_once('-').unwrap_or((it, it)));
    ranges.filter_map(|(from, to)| Some(from.parse().ok()?..=to.parse().ok()?)).flatten().collect()
}

/// On Linux, this thread's affinity mask.
pub fn allowed(read: impl Fn(&str) -> Option<String>) -> Option<Vec<usize>> {
    let status = read("/proc/thread-self/status")?;
    status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:")).map(numbers)
}

/// Those of this thread's affinity mask. Offline ones have no siblings.
#[cfg(any(not(any(windows, target_os = "macos")), test))]
fn linux_processors(read: impl Fn(&str) -> Option<String>) -> Option<Vec<Processor>> {
    let own = allowed(&read)?;
    let fact = |cpu: usize, name| read(&format!("/sys/devices/system/cpu/cpu{cpu}/{name}"));
    // Intel lists its efficiency cores. Arm's have under half of the full capacity, which is 1024.
    let atoms = read("/sys/devices/cpu_atom/cpus").map_or(vec![], |list| numbers(&list));
    let little = |cpu| fact(cpu, "cpu_capacity").is_some_and(|it| numbers(&it) < vec![512]);
    let processor = |cpu: usize| {
        let core = *numbers(&fact(cpu, "topology/thread_siblings_list")?).first()?;
        Some((core, atoms.contains(&cpu) || little(cpu)))
    };
    Some(own.into_iter().filter_map(processor).collect())
}

#[cfg(target_os = "macos")]
fn processors() -> Option<Vec<Processor>> {
    use std::ffi::{CStr, c_char};

    unsafe extern "C" {
        fn sysctlbyname(
            name: *const c_char,
            value: *mut u32,
            size: *mut usize,
            new: *const u8,
            new_size: usize,
        ) -> i32;
    }
    let count = |name: &CStr| {
        let (mut value, mut size) = (0, size_of::<u32>());
        // SAFETY: it writes no more than `size` bytes, and sets nothing.
        let status =
            unsafe { sysctlbyname(name.as_ptr(), &mut value, &mut size, std::ptr::null(), 0) };
        (status == 0).then_some(value as usize)
    };
    let all = count(c"hw.physicalcpu")?;
    let fast = count(c"hw.perflevel0.physicalcpu").unwrap_or(all);
    Some((0..all).map(|core| (core, core >= fast)).collect())
}

#[cfg(windows)]
fn processors() -> Option<Vec<Processor>> {
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GetSystemCpuSetInformation(
            records: *mut u64,
            size: u32,
            written: *mut u32,
            process: usize,
            flags: u32,
        ) -> i32;
    }
    let (mut records, mut written) = (vec![0u64; 1 << 14], 0);
    let size = size_of_val(&records[..]) as u32;
    // SAFETY: it writes no more than `size` bytes, which are aligned for its records.
    let done =
        unsafe { GetSystemCpuSetInformation(records.as_mut_ptr(), size, &mut written, 0, 0) };
    (done != 0).then(|| windows_processors(&bytemuck::cast_slice(&records)[..written as usize]))
}

/// From `SYSTEM_CPU_SET_INFORMATION` records. Each starts with its size, and has its processor group at
/// byte 12, its core in that group at byte 15, and at byte 18 a class that is highest for the fastest.
#[cfg(any(windows, test))]
fn windows_processors(bytes: &[u8]) -> Vec<Processor> {
    let size = bytes.first_chunk().map_or(0, |&size| u32::from_le_bytes(size) as usize);
    let records = bytes.chunks_exact(size.max(19));
    let fastest = records.clone().map(|record| record[18]).max().unwrap_or(0);
    records.map(|it| (usize::from(it[12]) << 8 | usize::from(it[15]), it[18] < fastest)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `fast` cores of two threads each, then eight efficiency cores.
    fn on_linux(allowed: &str, fast: usize) -> Option<usize> {
        let read = |path: &str| match path.split('/').collect::<Vec<_>>()[1..] {
            ["proc", ..] => Some(format!("Name:\tpython\nCpus_allowed_list:\t{allowed}\n")),
            [_, _, "cpu_atom", _] => Some(format!("{}-{}\n", 2 * fast, 2 * fast + 7)),
            [.., cpu, "topology", _] => match cpu[3..].parse::<usize>().ok()? {
                cpu if cpu < 2 * fast => Some(format!("{}-{}\n", cpu & !1, cpu | 1)),
                cpu => (cpu < 2 * fast + 8).then(|| format!("{cpu}\n")),
            },
            _ => None,
        };
        linux_processors(read).and_then(count_cores)
    }

    #[test]
    fn hyperthreads_count_once_and_efficiency_cores_only_beside_few_others() {
        assert_eq!(on_linux("0-63", 6), Some(6));
        assert_eq!(on_linux("0-63", 2), Some(10));
        assert_eq!(on_linux("0-2,8,15", 6), Some(4));
        assert_eq!(on_linux("40-43", 6), None);
    }

    #[test]
    fn windows_records_give_the_same() {
        let record = |(group, core, class)| {
            let mut bytes = [0; 32];
            (bytes[0], bytes[12], bytes[15], bytes[18]) = (32, group, core, class);
            bytes
        };
        let fast = (0..12).map(|cpu| (cpu / 6, cpu % 6 / 2, 1));
        let bytes: Vec<u8> =
            fast.chain((8..16).map(|core| (0, core, 0))).flat_map(record).collect();
        assert_eq!(count_cores(windows_processors(&bytes)), Some(6));
    }
}
