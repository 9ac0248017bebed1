//! A JIT code cache that frees single functions while threads and coroutines are parked inside them.
