//! The C API. `include/exuvia.h` is made from `api`, whose comments are therefore written for C.
//!
//! C's side of the header's rules is what makes [`Handle`](handle::Handle) and [`Out`](pointers::Out) safe to use:
//! nothing in Rust can forge either.

#![allow(non_camel_case_types, reason = "the types have their C names")]
#![allow(unreachable_pub, reason = "cbindgen exports what is `pub`")]

mod api;
mod failure;
mod handle;
mod inlined;
mod pointers;
mod status;
mod tools;
