//! A small VM that recompiles and frees its code under a million green threads.
