//! What a network can do to the sockets that the library has opened in this process.

use std::os::fd::{AsRawFd, BorrowedFd};

use socket2::{SockFilter, Socket};

/// Copies of this process's sockets.
pub fn all() -> Vec<Socket> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap().flatten();
    let entries = entries.filter(|entry| {
        entry.path().read_link().is_ok_and(|it| it.to_string_lossy().starts_with("socket:"))
    });
    let numbers: Vec<_> =
        entries.map(|entry| entry.file_name().to_str().unwrap().parse().unwrap()).collect();
    let copy = |number| {
        // SAFETY: this only duplicates the descriptor, which fails if it has been closed.
        let socket =
            Socket::from(unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned().ok()?);
        socket.r#type().is_ok().then_some(socket)
    };
    numbers.into_iter().filter_map(copy).collect()
}

fn tcp() -> impl Iterator<Item = Socket> {
    all().into_iter().filter(|socket| socket.local_addr().is_ok_and(|it| it.as_socket().is_some()))
}

/// The TCP connections.
pub fn connections() -> Vec<Socket> {
    tcp().filter(|socket| socket.peer_addr().is_ok()).collect()
}

/// Resets a connection at both ends. Returns true if it was reset.
pub fn reset(socket: &Socket) -> bool {
    let nowhere = libc::sockaddr { sa_family: libc::AF_UNSPEC as _, sa_data: [0; 14] };
    // SAFETY: the address has the stated size.
    unsafe { libc::connect(socket.as_raw_fd(), &nowhere, size_of_val(&nowhere) as _) == 0 }
}

/// Has each TCP connection send so many bytes a second, and hold few.
pub fn throttle(rate: u32) {
    for socket in connections() {
        socket.set_send_buffer_size(64 << 10).unwrap();
        let (socket, option) = (socket.as_raw_fd(), libc::SO_MAX_PACING_RATE);
        // SAFETY: the value has the stated size.
        let status = unsafe {
            libc::setsockopt(socket, libc::SOL_SOCKET, option, (&raw const rate).cast(), 4)
        };
        assert_eq!(status, 0);
    }
}

/// Drops every packet for the TCP sockets, as a partition does.
pub fn drop_all_packets() {
    let keep_nothing = [SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)];
    tcp().for_each(|socket| socket.attach_filter(&keep_nothing).unwrap());
}
