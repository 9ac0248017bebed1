//! Tests of the whole system, through the `exuvia` command and library.

mod builtins;
mod cache;
mod command;
mod core_dumps;
mod debuggers;
mod dump;
mod examples;
mod generated;
mod growth;
mod held_carriers;
mod hostile;
mod imports;
mod invalidation;
mod jitdump;
mod language;
mod launcher;
mod library;
mod limits;
mod live;
mod machines;
#[cfg(feature = "planted-bugs")]
mod planted;
mod profile;
mod reload;
mod runtime_errors;
mod scheduling;
mod source_errors;
mod stress;
mod support;
#[cfg(feature = "planted-bugs")]
mod switch_steps;
mod system_calls;
mod trace;
mod troubleshooting;
mod watch;
