//! Whole-system tests: the `exuvia` command and library, used as their users do.
