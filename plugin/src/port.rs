//! The packet ports of `include/genever.h`, which states each function's contract.

use std::ffi::{CStr, c_char, c_uint};
use std::ptr::null_mut;
use std::sync::Arc;

use genever_gin_abi::nccl::{Opaque, Status};
use genever_packets::{DeviceHandle, Port, PortOptions};
use genever_transport::{Error, Result, Settings, Space};

use crate::capi::{call, close};
use crate::edge::{Output, input};
use crate::objects;

/// `genever_port_options`.
#[repr(C)]
struct Options {
    address: *const c_char,
    interface: *const c_char,
    filter: *const c_char,
    socket_bytes: usize,
    queues: c_uint,
    slots: c_uint,
    send_slots: c_uint,
    max_bytes: c_uint,
    gro: c_uint,
    promiscuous: c_uint,
    reserved: [u64; 4],
}

/// `genever_port_counts`.
#[repr(C)]
struct Counts {
    received: u64,
    received_bytes: u64,
    truncated: u64,
    released: u64,
    dropped_ring: u64,
    dropped_socket: u64,
    sent: u64,
    sent_bytes: u64,
    send_errors: u64,
    reserved: [u64; 7],
}

impl Options {
    /// # Safety
    /// Each pointer is null, or points to a C string.
    unsafe fn read(&self) -> Result<PortOptions> {
        if self.reserved != [0; 4] || self.gro > 1 || self.promiscuous > 1 {
            return Err(Error::Usage(
                "reserved must be 0, and gro and promiscuous 0 or 1: zero the options first"
                    .to_owned(),
            ));
        }
        let text = |text: *const c_char| {
            // SAFETY: passed on to the caller.
            let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) });
            text.map(|text| text.to_string_lossy().into_owned())
        };
        let parse = |text: String| {
            text.parse().map_err(|_| {
                Error::Usage(format!(
                    "{text:?} is not an address such as 192.0.2.1:5000 or [2001:db8::1]:5000"
                ))
            })
        };
        let mut options = PortOptions::default();
        options.address = text(self.address).map(parse).transpose()?;
        options.interface = text(self.interface);
        options.filter = text(self.filter);
        options.send_slots = self.send_slots;
        options.gro = self.gro == 1;
        options.promiscuous = self.promiscuous == 1;
        if self.socket_bytes != 0 {
            options.socket_bytes = self.socket_bytes;
        }
        for (field, given) in [
            (&mut options.queues, self.queues),
            (&mut options.slots, self.slots),
            (&mut options.max_bytes, self.max_bytes),
        ] {
            if given != 0 {
                *field = given;
            }
        }
        Ok(options)
    }
}

fn find(port: Opaque) -> Result<Arc<Port>> {
    objects::find(port, "port")
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_port_open(options: *const Options, port: *mut Opaque) -> Status {
    call("genever_port_open", || {
        // SAFETY: the caller follows `genever.h`.
        let (mut options, output) =
            unsafe { (input(options, "options")?.read()?, Output::new(port)?) };
        let settings = Settings::from_environment()?;
        options.send_timeout = settings.timeout;
        let port = Port::open(&Space::current(&settings)?, &options)?;
        output.set(objects::keep(null_mut(), Arc::new(port)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_port_get_device(port: Opaque, device: *mut DeviceHandle) -> Status {
    call("genever_port_get_device", || {
        // SAFETY: the caller follows `genever.h`.
        unsafe { Output::new(device)? }.set(find(port)?.device_handle()?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_port_get_number(port: Opaque, number: *mut c_uint) -> Status {
    call("genever_port_get_number", || {
        let address = find(port)?.address();
        let address =
            address.ok_or_else(|| Error::Usage("a port of frames has no number".to_owned()))?;
        // SAFETY: the caller follows `genever.h`.
        unsafe { Output::new(number)? }.set(address.port().into());
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn genever_port_get_counts(port: Opaque, counts: *mut Counts) -> Status {
    call("genever_port_get_counts", || {
        let all = find(port)?.counts();
        // SAFETY: the caller follows `genever.h`.
        unsafe { Output::new(counts)? }.set(Counts {
            received: all.received,
            received_bytes: all.received_bytes,
            truncated: all.truncated,
            released: all.released,
            dropped_ring: all.dropped_ring,
            dropped_socket: all.dropped_socket,
            sent: all.sent,
            sent_bytes: all.sent_bytes,
            send_errors: all.send_errors,
            reserved: [0; 7],
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn genever_port_check(port: Opaque) -> Status {
    call("genever_port_check", || find(port)?.check())
}

#[unsafe(no_mangle)]
extern "C" fn genever_port_abort(port: Opaque) -> Status {
    call("genever_port_abort", || find(port).map(|port| port.abort()))
}

#[unsafe(no_mangle)]
extern "C" fn genever_port_close(port: Opaque) -> Status {
    close::<Port>("genever_port_close", port, "port")
}
