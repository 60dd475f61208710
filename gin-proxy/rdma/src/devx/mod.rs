//! Queues that the firmware makes in memory of the caller's choice, such as a GPU's.

pub mod fields;
mod pair;
mod resources;

use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

pub use pair::{Endpoint, QueuePair, Rings};
pub use resources::{Uar, Umem};

use self::fields::{ANSWER_BYTES, BRIEF_COMMAND_BYTES, COMMAND_BYTES, Field};
use super::{Nic, done, made};
use crate::{entry, sys};

/// A command for the firmware.
#[derive(Clone)]
struct Command {
    name: &'static str,
    bytes: [u8; COMMAND_BYTES],
}

/// What a command made. It is destroyed on drop.
struct Object {
    handle: NonNull<sys::mlx5dv_devx_obj>,
    number: u32,
    nic: Arc<Nic>,
}

// SAFETY: DEVX objects may be used from any thread.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Command {
    fn new(name: &'static str, opcode: u16) -> Self {
        Self { name, bytes: [0; COMMAND_BYTES] }.with(fields::OPCODE, opcode)
    }

    fn with(mut self, field: Field, value: impl Into<u128>) -> Self {
        field.set(&mut self.bytes, value.into());
        self
    }

    /// The answer has the new object's `number`.
    fn create(self, nic: &Arc<Nic>, number: Field) -> io::Result<Object> {
        let (create, mut answer) = (entry!(nic.api(), mlx5dv_devx_obj_create)?, [0; ANSWER_BYTES]);
        let (input, output) = (self.bytes.as_ptr().cast(), answer.as_mut_ptr().cast());
        // SAFETY: the context is open, and the sizes are the buffers'.
        let handle = unsafe { create(nic.context(), input, COMMAND_BYTES, output, ANSWER_BYTES) };
        let handle = made(self.name, handle).map_err(|cause| explain(cause, &answer))?;
        Ok(Object { handle, number: number.get(&answer), nic: nic.clone() })
    }

    fn modify(self, object: &Object) -> io::Result<()> {
        self.send(object, COMMAND_BYTES)
    }

    /// For a command that has no context.
    fn modify_briefly(self, object: &Object) -> io::Result<()> {
        self.send(object, BRIEF_COMMAND_BYTES)
    }

    fn send(self, object: &Object, bytes: usize) -> io::Result<()> {
        let modify = entry!(object.nic.api(), mlx5dv_devx_obj_modify)?;
        let mut answer = [0; ANSWER_BYTES];
        let (input, output) = (self.bytes.as_ptr().cast(), answer.as_mut_ptr().cast());
        // SAFETY: the object is live, and the sizes are the buffers'.
        let status = unsafe { modify(object.handle.as_ptr(), input, bytes, output, ANSWER_BYTES) };
        done(self.name, status).map_err(|cause| explain(cause, &answer))
    }
}

fn explain(cause: io::Error, answer: &[u8]) -> io::Error {
    let (status, syndrome) = (fields::STATUS.get(answer), fields::SYNDROME.get(answer));
    let message =
        format!("{cause}; the firmware's status is {status:#x}, and its syndrome {syndrome:#x}");
    if status == 0 { cause } else { crate::explained(message, cause) }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the object is ours.
        self.nic
            .api()
            .mlx5dv_devx_obj_destroy
            .map(|destroy| unsafe { destroy(self.handle.as_ptr()) });
    }
}
