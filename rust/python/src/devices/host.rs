//! The processor's name, and the memory that this process may use.

pub struct Host {
    pub name: Option<String>,
    /// In bytes, as is `free_memory`, which counts the file cache as free.
    pub total_memory: Option<u64>,
    pub free_memory: Option<u64>,
}

/// What follows `key` on its line, in lines such as `MemTotal:  16 kB` or `file 4096`.
#[cfg(not(windows))]
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let separators = [':', ' ', '\t'];
    let mut rests = text.lines().filter_map(|line| line.strip_prefix(key));
    Some(rests.find(|rest| rest.starts_with(separators))?.trim_matches(separators))
}

/// The first run of digits.
#[cfg(not(windows))]
fn number(text: &str) -> Option<u64> {
    text.split(|c: char| !c.is_ascii_digit()).find(|run| !run.is_empty())?.parse().ok()
}

#[cfg(not(any(windows, target_os = "macos")))]
pub fn describe() -> Host {
    use std::path::Path;

    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let [processor, memory, groups] =
        ["/proc/cpuinfo", "/proc/meminfo", "/proc/self/cgroup"].map(|path| read(path.as_ref()));
    let bytes = |key| Some(number(field(&memory, key)?)? * 1024);
    let mut host = Host {
        name: field(&processor, "model name").map(str::to_owned),
        total_memory: bytes("MemTotal"),
        free_memory: bytes("MemAvailable"),
    };
    // A container or a job may have less: by cgroup 2, at any level, or by cgroup 1.
    let root = Path::new("/sys/fs/cgroup");
    let own = Path::new(field(&groups, "0").unwrap_or_default().trim_start_matches('/'));
    let new = own.ancestors().map(|group| (root.join(group), "memory.max", "anon"));
    for (group, limit, used) in new.chain([(root.join("memory"), "memory.limit_in_bytes", "rss")]) {
        let Some(limit) = number(&read(&group.join(limit))) else { continue };
        let used = field(&read(&group.join("memory.stat")), used).and_then(number).unwrap_or(0);
        host.total_memory = host.total_memory.map(|total| total.min(limit));
        host.free_memory = host.free_memory.map(|free| free.min(limit.saturating_sub(used)));
    }
    host
}

#[cfg(target_os = "macos")]
pub fn describe() -> Host {
    let run = |program: &str, arguments: &[&str]| {
        let output = std::process::Command::new(program).args(arguments).output();
        output
            .map(|output| String::from_utf8_lossy(&output.stdout).into_owned())
            .unwrap_or_default()
    };
    let facts = run("/usr/sbin/sysctl", &["machdep.cpu.brand_string", "hw.memsize", "hw.pagesize"]);
    let usage = run("/usr/bin/vm_stat", &[]);
    let kinds = ["Pages free", "Pages inactive", "Pages speculative"];
    let pages: Option<u64> = kinds.iter().map(|kind| number(field(&usage, kind)?)).sum();
    let page_size = field(&facts, "hw.pagesize").and_then(number);
    Host {
        name: field(&facts, "machdep.cpu.brand_string").map(str::to_owned),
        total_memory: field(&facts, "hw.memsize").and_then(number),
        free_memory: pages.zip(page_size).map(|(pages, size)| pages * size),
    }
}

#[cfg(windows)]
pub fn describe() -> Host {
    /// `MEMORYSTATUSEX`.
    #[repr(C)]
    #[derive(Default)]
    struct Status {
        length: u32,
        load: u32,
        total: u64,
        available: u64,
        virtual_memory: [u64; 5],
    }
    #[link(name = "kernel32")]
    unsafe extern "system" {
        fn GlobalMemoryStatusEx(status: *mut Status) -> i32;
    }
    let mut status = Status { length: size_of::<Status>() as u32, ..Status::default() };
    // SAFETY: `status` has the layout and the length that the call expects.
    let known = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    Host {
        name: std::env::var("PROCESSOR_IDENTIFIER").ok(),
        total_memory: known.then_some(status.total),
        free_memory: known.then_some(status.available),
    }
}
