use std::fmt;

/// Each variant becomes the Python exception of the same name.
#[derive(Clone, Debug, PartialEq)]
pub enum Error {
    Config(String),
    ModelFile(String),
    Device(String),
    /// A driver refused to compile a kernel. The device still works.
    Kernel(String),
    /// Sizes in bytes; `available` is unknown where the driver does not say.
    OutOfMemory {
        message: String,
        needed: u64,
        available: Option<u64>,
    },
    ContextLength {
        prompt_tokens: usize,
        context_length: usize,
    },
    Busy(String),
    Closed(String),
    /// The caller cancelled a load.
    Cancelled,
    /// A broken invariant or a caught panic: a plain `CucaError`.
    Internal(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Runs `work`, turning a panic into the error that `wrap` makes of its message.
    pub fn catch<T>(wrap: impl Fn(String) -> Error, work: impl FnOnce() -> Result<T>) -> Result<T> {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied());
            Err(wrap(text.unwrap_or("a panic without a message").to_owned()))
        })
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Config(message)
            | Self::ModelFile(message)
            | Self::Device(message)
            | Self::Kernel(message)
            | Self::OutOfMemory { message, .. }
            | Self::Busy(message)
            | Self::Closed(message)
            | Self::Internal(message) => f.write_str(message),
            Self::ContextLength { prompt_tokens, context_length } => write!(
                f,
                "the prompt has {prompt_tokens} tokens, but the context length is {context_length}"
            ),
            Self::Cancelled => f.write_str("the load was cancelled"),
        }
    }
}

impl std::error::Error for Error {}
