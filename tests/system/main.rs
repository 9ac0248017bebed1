//! Tests of the whole system, through the `exuvia` command and library.

mod builtins;
mod cache;
mod command;
mod debuggers;
mod examples;
mod language;
mod library;
mod limits;
mod profile;
mod runtime_errors;
mod scheduling;
mod source_errors;
mod support;
