//! The ways in which bytes reach a peer.

pub(crate) mod direct;
