//! The kernels of the examples and tests.
#![no_std]
