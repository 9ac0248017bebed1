//! Tests of the whole system, through the `exuvia` command and library.

mod builtins;
mod cache;
mod command;
mod debuggers;
mod dump;
mod examples;
mod language;
mod library;
mod limits;
mod live;
#[cfg(feature = "planted-bugs")]
mod planted;
mod profile;
mod reload;
mod runtime_errors;
mod scheduling;
mod source_errors;
mod support;
#[cfg(feature = "planted-bugs")]
mod switch_steps;
mod trace;
mod watch;
