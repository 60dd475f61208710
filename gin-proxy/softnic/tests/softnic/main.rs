//! The software NIC, through its table of C functions.

mod commands;
mod gpu;
mod processes;
mod rig;
mod rings;
mod verbs;
