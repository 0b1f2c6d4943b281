//! Every workaround for CubeCL. Each was last needed by version 0.11.4: on an upgrade, see which
//! of them can go.
//!
//! | File | What CubeCL lacks or gets wrong |
//! |---|---|
//! | `baked` | On Vulkan a launch's scalars are read from memory |
//! | `cache` | Its database of kernels has no checksums and no bound, and opens only on some systems |
//! | `compilers` | A server compiles one kernel at a time |
//! | `cubins` | It has each CUDA kernel assembled twice, in the one process |
//! | `dependent_launch` | A captured graph orders its kernels strictly |
//! | `dots` | It emulates the dot product of bytes on HIP |
//! | `fragments` | No kernel can call its cast from sums to an operand |
//! | `idle` | It cannot list a program's kernels without a device |
//! | `metal_options` | wgpu leaves Metal's language version to the executable, and fast math on |
//! | `pinned` | A write is staged anew each time, and waits for the kernels ahead of it |
//! | `queue` | A read waits for the newest submission, not for its own |
//! | `raw_stream` | It hides CUDA's streams, and its own transfers between cards all need NCCL |
//! | `reading` | A read cannot be queued without waiting for it |
//! | `receipts` | On Metal an aborted submission is reported as complete |
//! | `scalars` | Its cache of launch arguments overwrites entries that are in use |
//! | `shuffle` | On CUDA its shuffle branches first, and it never uses `redux`; its SPIR-V for a plane's size is invalid |
//! | `startup` | A device's thread hides its panic; some drivers get invalid SPIR-V |
//! | `streams` | It never frees a stream |
//! | `waiting` | A read from a lost device never ends |

pub mod baked;
pub mod cache;
#[cfg(any(feature = "cuda", feature = "vulkan"))]
pub mod compilers;
#[cfg(feature = "cuda")]
pub mod cubins;
#[cfg(feature = "cuda")]
pub mod dependent_launch;
pub mod dots;
pub mod fragments;
pub mod idle;
#[cfg(all(feature = "metal", target_vendor = "apple"))]
pub mod metal_options;
#[cfg(feature = "cuda")]
pub mod pinned;
#[cfg(any(feature = "vulkan", feature = "metal"))]
pub mod queue;
#[cfg(feature = "cuda")]
pub mod raw_stream;
pub mod reading;
pub mod receipts;
pub mod scalars;
pub mod shuffle;
pub mod startup;
pub mod streams;
pub mod waiting;
