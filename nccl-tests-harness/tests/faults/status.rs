//! What `genever top` would show for this process.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

/// Returns the process's status as JSON.
pub fn read() -> String {
    // SAFETY: this changes no memory.
    let prefix = format!("genever-watch-{}-{}-", unsafe { libc::geteuid() }, std::process::id());
    let sockets = std::fs::read_to_string("/proc/thread-self/net/unix").unwrap();
    let name = sockets.split(['@', '\n']).find(|name| name.starts_with(&prefix)).unwrap();
    let address = SocketAddr::from_abstract_name(name).unwrap();
    let (mut socket, mut json) = (UnixStream::connect_addr(&address).unwrap(), String::new());
    socket.write_all(b"s").and_then(|()| socket.read_to_string(&mut json)).unwrap();
    json
}

/// Returns the entries of the process's paths.
pub fn paths() -> Vec<serde_json::Value> {
    let mut status: serde_json::Value = serde_json::from_str(&read()).unwrap();
    serde_json::from_value(status["process"]["paths"].take()).unwrap()
}

/// Returns the entry of the path to `address`, or null.
pub fn path_to(address: &str) -> serde_json::Value {
    paths().into_iter().find(|path| path["peer"] == address).unwrap_or_default()
}
