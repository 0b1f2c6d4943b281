//! Has Metal compile our kernels as version 3.2 of its language, and without fast math.
//!
//! wgpu gives the compiler bare options. The language's version then follows the SDK that Python itself
//! was linked with, which in conda's is too old for the lambdas in CubeCL's loops. And fast math may drop
//! the tests that let a NaN through. wgpu has no setting for either, so we wrap the device's method that
//! compiles. The wrapper changes options only on our own device threads.

use std::cell::Cell;
use std::sync::OnceLock;

use objc2::runtime::{AnyObject, Imp, Sel};
use objc2::{msg_send, sel};

type Object = *mut AnyObject;
/// `newLibraryWithSource:options:error:`, with its receiver and its selector first.
type Compile = unsafe extern "C-unwind" fn(Object, Sel, Object, Object, *mut Object) -> Object;

/// `MTLLanguageVersion3_2` and `MTLMathModeSafe`.
const VERSION: usize = (3 << 16) + 2;
const SAFE_MATH: isize = 0;

static ORIGINAL: OnceLock<Compile> = OnceLock::new();

thread_local! {
    static IS_OURS: Cell<bool> = const { Cell::new(false) };
}

unsafe extern "C-unwind" fn compile(
    device: Object,
    selector: Sel,
    source: Object,
    options: Object,
    error: *mut Object,
) -> Object {
    // SAFETY: the arguments are the method's own. `options` is null or an `MTLCompileOptions`, which has
    // both setters from macOS 15 on, and CubeCL starts no device on an older one.
    unsafe {
        if let Some(options) = options.as_ref().filter(|_| IS_OURS.get()) {
            let () = msg_send![options, setLanguageVersion: VERSION];
            let () = msg_send![options, setMathMode: SAFE_MATH];
        }
        ORIGINAL.wait()(device, selector, source, options, error)
    }
}

/// Call it on the thread that compiles kernels for `device`, an `MTLDevice`.
pub fn adopt_this_thread(device: &AnyObject) {
    IS_OURS.set(true);
    if let Some(method) = device.class().instance_method(sel!(newLibraryWithSource:options:error:))
    {
        // SAFETY: both functions have that method's signature, and ours goes on to the other.
        ORIGINAL.get_or_init(|| unsafe {
            let ours = std::mem::transmute::<Compile, Imp>(compile);
            std::mem::transmute::<Imp, Compile>(method.set_implementation(ours))
        });
    }
}
