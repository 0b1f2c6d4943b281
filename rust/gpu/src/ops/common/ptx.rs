//! Single instructions of NVIDIA's Ampere and later cards, which only PTX reaches.

use cubecl::prelude::*;

use super::{Floats, Quad};

/// Declares `policy`, by which the L2 cache evicts what a load brings before anything else.
pub const EVICT_FIRST: &str =
    ".reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0";

/// The address that PTX knows shared memory by.
#[cube]
pub fn shared_address<T: CubePrimitive>(memory: &mut [T]) -> u32 {
    let address: u32;
    gpu_asm!(
        "{{ .reg .b64 wide; cvta.to.shared.u64 wide, {pointer}; cvt.u32.u64 {address}, wide; }}",
        address = out(_) address, pointer = mem_inout(_) memory.as_mut_ptr(), options(explicit_mem),
    );
    address
}

/// The float in shared memory at `address + bytes`.
#[cube]
pub fn load_float(address: u32, #[comptime] bytes: u32) -> f32 {
    let value: f32;
    gpu_asm!("ld.shared.f32 {}, [{}+{bytes}];", out(_) value, in(_) u32::reinterpret(address));
    value
}

/// Four 8 x 8 matrices of halves, each from the shared rows whose addresses eight lanes give.
#[cube]
pub fn load_matrices(address: u32, #[comptime] transposed: bool) -> Quad {
    let order = comptime![if transposed { ".trans" } else { "" }];
    let quad: Quad;
    gpu_asm!("ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {}, [{}];", out(_) quad, in(_) address);
    quad
}

#[cube]
pub fn quad_of(first: u32, second: u32, third: u32, fourth: u32) -> Quad {
    let mut quad = Quad::new(first);
    quad.insert(1usize, second);
    quad.insert(2usize, third);
    quad.insert(3usize, fourth);
    quad
}

/// Adds the product of halves [16, 16] x [16, 8] to the four sums from `at` on.
///
/// With lane `4g + c` and `k` for columns `2c` and `2c + 1`: `left` is rows `g` and `g + 8` at `k`,
/// then both at `k + 8`. `low` and `high` are the right side's column `g` at `k` and `k + 8`. The
/// sums are row `g` at `k`, then row `g + 8`.
#[cube]
pub fn mma(left: Quad, low: u32, high: u32, sums: &mut Array<f32>, #[comptime] at: usize) {
    let next: Floats;
    gpu_asm!(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {}, {{{}, {}, {}, {}}}, {{{}, {}}}, {{{}, {}, {}, {}}};",
        out(_) next,
        in(_) left.extract(0usize), in(_) left.extract(1usize),
        in(_) left.extract(2usize), in(_) left.extract(3usize),
        in(_) low, in(_) high,
        in(_) sums[at], in(_) sums[comptime![at + 1]],
        in(_) sums[comptime![at + 2]], in(_) sums[comptime![at + 3]],
        options(nomem),
    );
    #[unroll]
    for i in 0..4usize {
        sums[comptime![at + i]] = next.extract(i);
    }
}

#[cube]
fn to_tf32(x: f32) -> u32 {
    // The instruction drops the last 13 bits.
    u32::reinterpret(x) + 0x1000u32
}

/// As [`mma`], for floats [16, 4] x [4, 8] that it rounds to 11 bits. Lane `4g + c` has column `c` of
/// rows `g` and `g + 8`, and row `c` of the right side's column `g`.
#[cube]
pub fn mma_floats(
    upper: f32,
    lower: f32,
    right: f32,
    sums: &mut Array<f32>,
    #[comptime] at: usize,
) {
    let words = quad_of(to_tf32(upper), to_tf32(lower), to_tf32(right), 0u32);
    let next: Floats;
    gpu_asm!(
        "mma.sync.aligned.m16n8k4.row.col.f32.tf32.tf32.f32 {}, {{{}, {}}}, {{{}}}, {{{}, {}, {}, {}}};",
        out(_) next,
        in(_) words.extract(0usize), in(_) words.extract(1usize), in(_) words.extract(2usize),
        in(_) sums[at], in(_) sums[comptime![at + 1]],
        in(_) sums[comptime![at + 2]], in(_) sums[comptime![at + 3]],
        options(nomem),
    );
    #[unroll]
    for i in 0..4usize {
        sums[comptime![at + i]] = next.extract(i);
    }
}

/// The product of signed bytes [16, 16 * halves] x [16 * halves, 8], added to the sums `start`.
///
/// With lane `4g + c`, each word holds columns `4c..4c + 4` of a half. From `at` on, `left` has rows `g` and
/// `g + 8` of each half in turn; from `right_at` on, `right` has column `g`. The sums are as [`mma`] gives them.
#[cube]
pub fn mma_bytes(
    left: &Array<u32>,
    #[comptime] at: usize,
    right: &Array<u32>,
    #[comptime] right_at: usize,
    #[comptime] halves: usize,
    start: Quad,
) -> Quad {
    let (upper, lower, low) = (left[at], left[comptime![at + 1]], right[right_at]);
    let (first, second) = (start.extract(0usize), start.extract(1usize));
    let (third, fourth) = (start.extract(2usize), start.extract(3usize));
    if comptime![halves == 1] {
        let sums: Quad;
        gpu_asm!(
            "mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {}, {{{}, {}}}, {{{}}}, {{{}, {}, {}, {}}};",
            out(_) sums, in(_) upper, in(_) lower, in(_) low,
            in(_) first, in(_) second, in(_) third, in(_) fourth, options(nomem),
        );
        sums
    } else {
        let sums: Quad;
        gpu_asm!(
            "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {}, {{{}, {}, {}, {}}}, {{{}, {}}}, {{{}, {}, {}, {}}};",
            out(_) sums, in(_) upper, in(_) lower,
            in(_) left[comptime![at + 2]], in(_) left[comptime![at + 3]],
            in(_) low, in(_) right[comptime![right_at + 1]],
            in(_) first, in(_) second, in(_) third, in(_) fourth, options(nomem),
        );
        sums
    }
}

/// For each of the four lowest nibbles of `selectors`, that byte of `low` and then `high`. Every CUDA
/// card has this one.
#[cube]
pub fn permute(low: u32, high: u32, selectors: u32) -> u32 {
    let bytes: u32;
    gpu_asm!(
        "prmt.b32 {}, {}, {}, {};",
        out(_) bytes, in(_) u32::reinterpret(low), in(_) u32::reinterpret(high),
        in(_) u32::reinterpret(selectors), options(nomem, pure),
    );
    bytes
}

/// A constant that the assembler keeps in a register, where it would move it there again for each use.
/// It cannot know that cubes have one dimension. Each `copy`, from 1 on, has a register of its own.
#[cube]
pub fn in_register(#[comptime] constant: u32, #[comptime] copy: u32) -> u32 {
    let value: u32;
    gpu_asm!(
        "{{ .reg .u32 zero; mov.u32 zero, %%tid.y; mad.lo.u32 {}, zero, {copy}, {constant}; }}",
        out(_) value, options(nomem, pure),
    );
    value
}

/// The same value, from a shuffle that the assembler cannot repeat. It would work out what follows from a
/// lane's number again in each turn of a loop, to save a register. The whole plane must call this.
#[cube]
pub fn kept(value: u32) -> u32 {
    let same: u32;
    gpu_asm!(
        "shfl.sync.idx.b32 {}, {}, {}, 31, -1;",
        out(_) same, in(_) u32::reinterpret(value), in(_) UNIT_POS % 32, options(nomem),
    );
    same
}

/// The unit's plane. From a shuffle, the assembler knows that the lanes agree on it, and on what follows
/// from it. The whole plane must call this.
#[cube]
pub fn plane_number() -> usize {
    let plane: u32;
    gpu_asm!("shfl.sync.idx.b32 {}, {}, 0, 31, -1;", out(_) plane, in(_) UNIT_POS / 32, options(nomem));
    plane as usize
}

/// `sum` plus the products of four unsigned and four signed bytes.
#[cube]
pub fn unsigned_dot(unsigned: u32, signed: u32, sum: i32) -> i32 {
    let next: i32;
    gpu_asm!(
        "dp4a.u32.s32 {}, {}, {}, {};",
        out(_) next, in(_) unsigned, in(_) signed, in(_) u32::reinterpret(sum), options(nomem, pure),
    );
    next
}

/// `floats[at] = value`, if `wanted`, on any card. Under an `if`, NVIDIA's compiler would branch around
/// all that leads to it.
#[cube]
pub fn store_if(wanted: bool, floats: &mut [f32], #[comptime] at: usize, value: f32) {
    let device = cubecl::frontend::comptime::device_properties();
    if comptime![device.identity.fingerprint.starts_with("ptx")] {
        let bytes = comptime![4 * at];
        gpu_asm!(
            "{{ .reg .pred real; setp.ne.u32 real, {wanted}, 0; @real st.global.f32 [{to}+{bytes}], {value}; }}",
            wanted = in(_) u32::cast_from(wanted), to = mem_out(_) floats.as_mut_ptr(), value = in(_) value,
            options(explicit_mem),
        );
    } else if wanted {
        floats[at] = value;
    }
}

/// The four at `at` if `wanted`, and else zeros, on any card. NVIDIA's assembler keeps these loads in
/// their order. To save registers, it would move a plain one down to its use, and wait for each in turn.
#[cube]
pub fn load_in_order(wanted: bool, fours: &[Floats], at: usize) -> Floats {
    let device = cubecl::frontend::comptime::device_properties();
    let mut four = Floats::new(0.0f32);
    if wanted {
        if comptime![device.identity.fingerprint.starts_with("ptx")] {
            let loaded: Floats;
            gpu_asm!(
                "ld.volatile.global.v4.f32 {}, [{}];",
                out(_) loaded, mem_in(_) fours[at..].as_ptr(), options(explicit_mem),
            );
            four = loaded;
        } else {
            four = fours[at];
        }
    }
    four
}

/// Two to the power of `x`, in one instruction.
#[cube]
pub fn exp2(x: f32) -> f32 {
    let power: f32;
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) power, in(_) x, options(nomem));
    power
}

/// Whether this holds in any lane of the plane, all of which must call it.
#[cube]
pub fn in_any_lane(holds: bool) -> bool {
    let lanes: u32;
    gpu_asm!(
        "{{ .reg .pred own; setp.ne.u32 own, {holds}, 0; vote.sync.ballot.b32 {lanes}, own, -1; }}",
        lanes = out(_) lanes, holds = in(_) u32::cast_from(holds), options(nomem),
    );
    lanes != 0
}

#[cube]
pub fn zeroed(#[comptime] count: usize) -> Array<f32> {
    let mut floats = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        floats[i] = 0.0f32;
    }
    floats
}

/// Reads register `index` of an array that the kernel has declared by name. An asynchronous product
/// needs such registers, since it must find its operands where they were.
#[cube]
fn named_float(#[comptime] name: &'static str, #[comptime] index: usize) -> f32 {
    let value: f32;
    gpu_asm!("mov.f32 {}, {name}{index};", out(_) value, options(nomem));
    value
}

/// The first `count` registers of a named array.
#[cube]
pub fn read_named(#[comptime] name: &'static str, #[comptime] count: usize) -> Array<f32> {
    let mut floats = Array::<f32>::new(count);
    #[unroll]
    for i in 0..count {
        floats[i] = named_float(name, i);
    }
    floats
}

/// Sets the first `count` registers of a named array.
#[cube]
pub fn set_named(#[comptime] name: &'static str, words: &Array<u32>, #[comptime] count: usize) {
    #[unroll]
    for index in 0..count {
        gpu_asm!("mov.b32 {name}{index}, {};", in(_) words[index], options(nomem));
    }
}

/// `name0,name1,...`, for a range of a named array.
pub fn register_list(name: &str, indexes: std::ops::Range<usize>) -> String {
    indexes.map(|index| format!("{name}{index}")).collect::<Vec<_>>().join(",")
}
