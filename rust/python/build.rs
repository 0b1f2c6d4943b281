//! The kernel cache tells builds apart by the linker's build id, which not every Linux linker writes.

fn main() {
    println!("cargo::rerun-if-changed=rust/python/build.rs");
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|system| system == "linux") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,--build-id=sha1");
    }
}
