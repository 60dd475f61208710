//! The proxy without a GPU or a host runtime. The tests are one program, because linking is slow.

mod chaos;
mod engine;
mod fuzz;
mod support;
mod tcp;
