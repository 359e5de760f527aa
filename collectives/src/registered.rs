//! The buffers that the application has registered, and finding a call's buffers in them.

use genever_transport::{Error, Group, Result, Window};

use crate::plan::{InWindow, Mapping, Region};
use crate::{Call, Registration};

#[derive(Debug)]
struct Registered {
    name: Registration,
    window: Window,
    mapping: Mapping,
    address: u64,
    length: u64,
}

#[derive(Debug, Default)]
pub struct Registry {
    buffers: Vec<Registered>,
    registrations: u64,
}

impl Registry {
    /// Registers a buffer. If calls are to use it directly, `scratch` is the mapping of the scratch memory.
    ///
    /// # Safety
    /// As for [`Group::register`], until the buffer is removed.
    pub unsafe fn add(
        &mut self,
        group: &Group,
        address: u64,
        length: u64,
        scratch: Option<&Mapping>,
    ) -> Result<Registration> {
        // SAFETY: passed on to the caller.
        let window = unsafe { group.register(address, length, group.space().kind())? };
        let mapping = Mapping::new(group, &window, scratch.is_some()).and_then(|mapping| {
            // The buffer must be mapped wherever the scratch memory is. Otherwise data would go
            // through a queue, and its signal, which is stored directly, could overtake it.
            let is_missing = |rank| scratch.is_some_and(|it| it.has(rank)) && !mapping.has(rank);
            match (0..group.ranks() as u32).any(is_missing) {
                true => Err(Error::Usage(format!(
                    "peers cannot map the buffer at {address:#x}: allocate it with ncclMemAlloc"
                ))),
                false => Ok(mapping),
            }
        });
        let mapping = group.agree("mapping a buffer", mapping)?;
        self.registrations += 1;
        let name = Registration(self.registrations);
        self.buffers.push(Registered { name, window, mapping, address, length });
        Ok(name)
    }

    pub fn remove(&mut self, name: Registration) {
        self.buffers.retain(|registered| registered.name != name);
    }

    /// Locates the input and the output of a checked call.
    pub fn locate(&self, call: &Call, group: &Group) -> [Region<'_>; 2] {
        let (inputs, outputs) = call.collective.multiples(group.ranks());
        [(call.input, inputs), (call.output, outputs)].map(|(address, multiple)| {
            let length = (call.bytes() * multiple) as u64;
            let before =
                if multiple < inputs.max(outputs) { group.rank() as u64 * length } else { 0 };
            let base = address.wrapping_sub(before);
            let holder = self.buffers.iter().find(|it| it.holds(address, length));
            Region { base, window: holder.map(|it| it.locate(base)) }
        })
    }
}

impl Registered {
    fn holds(&self, address: u64, length: u64) -> bool {
        address.checked_sub(self.address).is_some_and(|at| at.saturating_add(length) <= self.length)
    }

    fn locate(&self, base: u64) -> InWindow<'_> {
        let offset = base.wrapping_sub(self.address);
        InWindow { window: &self.window, offset, mapping: &self.mapping }
    }
}
