//! The ways in which bytes reach a peer. A peer's route is fixed when the communicator is made.

pub(crate) mod direct;
pub(crate) mod gdaki;
mod inline;
pub(crate) mod one_writer;
pub(crate) mod proxy;
pub(crate) mod receive_ring;
pub(crate) mod ring;
mod staging;
