//! Writing a firmware command, sending it, and reading the answer.

use std::ffi::{c_int, c_void};
use std::ptr::NonNull;
use std::sync::Arc;

use genever_verbs::{self as verbs, check, created, released};

use crate::layout::{Field, Operation, nop_in, nop_out};
use crate::{Error, Hca, Result};

/// A command or an answer, as big-endian words.
pub(crate) struct Message(Vec<u32>);

impl Message {
    fn zeroed(bytes: usize) -> Self {
        Self(vec![0; bytes / 4])
    }

    pub fn get(&self, field: Field) -> u32 {
        let (shift, mask) = position(field);
        u32::from_be(self.0[field.offset / 32]) >> shift & mask
    }
}

fn position(Field { offset, bits }: Field) -> (usize, u32) {
    (32 - offset % 32 - bits, u32::MAX >> (32 - bits))
}

/// A command whose fields are 0 until they are set.
pub(crate) struct Command {
    operation: Operation,
    input: Message,
}

type Call = unsafe extern "C" fn(*mut c_void, *const u32, usize, *mut u32, usize) -> c_int;

impl Command {
    pub fn new(operation: Operation) -> Self {
        let mut command = Self { operation, input: Message::zeroed(operation.input) };
        command.set(nop_in::opcode, operation.code);
        command
    }

    pub fn set(&mut self, field: Field, value: impl Into<u32>) -> &mut Self {
        let (shift, mask) = position(field);
        let value = value.into();
        assert!(value <= mask, "{value} does not fit {field:?} of {}", self.operation.name);
        self.input.0[field.offset / 32] |= (value << shift).to_be();
        self
    }

    pub fn set_bytes(&mut self, field: Field, bytes: &[u8]) -> &mut Self {
        assert_eq!(8 * bytes.len(), field.bits);
        for (offset, &byte) in (field.offset..).step_by(8).zip(bytes) {
            self.set(Field { offset, bits: 8 }, byte);
        }
        self
    }

    /// Sends a command that concerns no object.
    pub fn execute(&self, hca: &Hca) -> Result<Message> {
        self.call(
            hca,
            "mlx5dv_devx_general_cmd",
            hca.library.mlx5dv_devx_general_cmd,
            hca.context(),
        )
    }

    fn call(
        &self,
        hca: &Hca,
        name: &'static str,
        call: Call,
        subject: *mut c_void,
    ) -> Result<Message> {
        let send = |input, input_bytes, output, output_bytes| {
            // SAFETY: the subject is alive, and both buffers have the given lengths.
            check(name, unsafe { call(subject, input, input_bytes, output, output_bytes) })
        };
        self.exchange(hca, send).map(|((), answer)| answer)
    }

    fn exchange<T>(
        &self,
        hca: &Hca,
        send: impl FnOnce(*const u32, usize, *mut u32, usize) -> verbs::Result<T>,
    ) -> Result<(T, Message)> {
        let Operation { name: command, input, output, .. } = self.operation;
        let mut answer = Message::zeroed(output);
        match (
            send(self.input.0.as_ptr(), input, answer.0.as_mut_ptr(), output),
            answer.get(nop_out::status),
        ) {
            (Ok(value), _) => Ok((value, answer)),
            (Err(cause), 0) => Err(hca.driver_error(command, cause)),
            (Err(_), status) => Err(Error::Refused {
                nic: hca.nic.to_string(),
                command,
                status: status as u8,
                syndrome: answer.get(nop_out::syndrome),
            }),
        }
    }
}

/// A firmware object, such as a queue pair or a completion queue (`mlx5dv_devx_obj`).
pub(crate) struct Object {
    raw: NonNull<c_void>,
    pub hca: Arc<Hca>,
}

// SAFETY: every call on an object is a system call, which Linux serialises.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    pub fn create(hca: &Arc<Hca>, command: &Command) -> Result<(Self, Message)> {
        let create = hca.library.mlx5dv_devx_obj_create;
        let (raw, answer) = command.exchange(hca, |input, input_bytes, output, output_bytes| {
            // SAFETY: the context is open, and both buffers have the given lengths.
            let raw = unsafe { create(hca.context(), input, input_bytes, output, output_bytes) };
            created("mlx5dv_devx_obj_create", raw)
        })?;
        Ok((Self { raw, hca: hca.clone() }, answer))
    }

    pub fn as_ptr(&self) -> *mut c_void {
        self.raw.as_ptr()
    }

    pub fn modify(&self, command: &Command) -> Result<Message> {
        let modify = self.hca.library.mlx5dv_devx_obj_modify;
        command.call(&self.hca, "mlx5dv_devx_obj_modify", modify, self.raw.as_ptr())
    }

    pub fn query(&self, command: &Command) -> Result<Message> {
        let query = self.hca.library.mlx5dv_devx_obj_query;
        command.call(&self.hca, "mlx5dv_devx_obj_query", query, self.raw.as_ptr())
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: we own the object.
        released("mlx5dv_devx_obj_destroy", unsafe {
            (self.hca.library.mlx5dv_devx_obj_destroy)(self.raw.as_ptr())
        });
    }
}
