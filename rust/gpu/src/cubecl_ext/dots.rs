//! The dot product of bytes, as one instruction on AMD's cards too.
//!
//! CubeCL emulates it on HIP, in about 8 instructions, and has no inline code there. So this adds an
//! operation of our own to its compiler.

use cubecl::frontend::comptime::device_properties;
use cubecl::ir::Scope;
use cubecl::ir::prelude::*;
use cubecl::prelude::{IntoComptime, NativeExpand, ReadValue, comptime, cube};
use cubecl_cpp::shared::{CppValue, OpToCPP};
use cubecl_cpp::target::Hip;

/// `sum` plus the products of the four signed bytes of `a` and of `b`.
#[cube]
pub fn dp4a(a: i32, b: i32, sum: i32) -> i32 {
    let device = device_properties().comptime();
    if comptime![has_amd_dots(&device.identity.fingerprint)] {
        amd_dot(a, b, sum)
    } else {
        cubecl::prelude::dp4a(a, b, sum)
    }
}

/// Every chip from Vega 20 on has one, but for some integrated ones and the first of RDNA.
fn has_amd_dots(fingerprint: &str) -> bool {
    const CHIPS: [&str; 8] = ["906", "908", "90a", "94", "95", "103", "11", "12"];
    let chip = fingerprint.strip_prefix("hip-kernel_gfx");
    chip.is_some_and(|chip| CHIPS.iter().any(|start| chip.starts_with(start)))
}

#[pliron_op(name = "cuca.amd_dot", format, interfaces = [NResultsInterface<1>, OneResultInterface], verifier = "succ")]
struct AmdDot;

cubecl::ir::NoSideEffects!(AmdDot);
cubecl::ir::NoMemoryEffect!(AmdDot);

#[op_interface_impl]
impl OpToCPP<Hip> for AmdDot {
    fn to_cpp(&self, ctx: &Context) -> String {
        let operation = self.get_operation().deref(ctx);
        let [a, b, sum] = [0, 1, 2].map(|index| operation.get_operand(index).name(ctx));
        let result = self.get_result(ctx).fmt_left(ctx);
        format!(
            "\n#if defined(__GFX11__) || defined(__GFX12__)\n\
             {result} = __builtin_amdgcn_sudot4(true, {a}, true, {b}, {sum}, false);\n#else\n\
             {result} = __builtin_amdgcn_sdot4({a}, {b}, {sum}, false);\n#endif\n"
        )
    }
}

fn amd_dot(_: i32, _: i32, _: i32) -> i32 {
    unreachable!("a kernel calls `expand` in its place")
}

mod amd_dot {
    use super::*;

    type Int = NativeExpand<i32>;

    pub fn expand(scope: &Scope, a: Int, b: Int, sum: Int) -> Int {
        let operands = [a, b, sum].map(|operand| operand.read_value(scope)).to_vec();
        let (result, kind) = (operands[0].get_type(scope.ctx()), AmdDot::get_concrete_op_info());
        let op = Operation::new(scope.ctx_mut(), kind, vec![result], operands, vec![], 0);
        scope.register_with_result(&AmdDot { op }).into()
    }
}
