//! The most that a program may ask for. Past one of these it gets an error that names the limit.
//!
//! The length of a function, an expression or an `else if` chain is limited only by that of the source.

/// Bytes in a source file.
pub const SOURCE_BYTES: usize = 64 << 20;
/// Blocks, parentheses, calls and unary operators inside one another.
pub const NESTING: usize = 256;
/// Functions in a program.
pub const FUNCTIONS: usize = 1 << 20;
/// Parameters of one function.
pub const PARAMETERS: usize = 64;
/// Variables in scope at once in one function, with the intermediate values of one expression.
pub const LOCALS: usize = 1 << 14;
/// Operators, constants, calls and the like in a function that is to be compiled. A longer one is
/// not an error: it is always interpreted.
pub const COMPILED_OPERATIONS: usize = 1 << 18;
/// Values that one channel may be made to hold.
pub const CHANNEL_CAPACITY: usize = 1 << 30;
/// Channels that have been made and not freed.
pub const CHANNELS: usize = 1 << 26;
/// Continuations that have been made and not freed.
pub const CONTINUATIONS: usize = 1 << 24;
/// Continuations that run inside one another. Parking or preempting a task switches out of each.
pub const CONTINUATION_DEPTH: usize = 1 << 14;
/// Tasks that have been spawned and have not returned.
pub const TASKS: usize = 1 << 24;
/// Scheduler threads.
pub const CARRIERS: usize = 1024;
/// Stacks that the tasks share.
pub const HOMES: usize = 1 << 14;
/// Bytes in the code cache.
pub const CODE_CACHE_BYTES: usize = codecache::Config::MAX_CAPACITY;
/// Samples per second of CPU time, in a profile.
pub const PROFILE_RATE: usize = 10_000;
