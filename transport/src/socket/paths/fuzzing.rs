//! One peer's paths, whose probes meet any faults and any notices while connections come and go.
//!
//! The probes are real connections on the loopback interface, and the fuzzer's bytes drive the clock.

use std::io::Read;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use socket2::{Domain, SockFilter, Socket, Type};

use super::peer::{Host, PeerPaths};
use super::probe::{HeldProbe, TICK};
use super::{Route, listen_on_paths};
use crate::fuzzing::Input;
use crate::runtime::{Interest, Poller, Subscription};
use crate::socket::Handle;
use crate::topology::PathInterface;

/// A fault that has lasted this many ticks must have been noticed, even if it met a pause between two probes.
const TICKS_TO_NOTICE: u32 = 20;
/// A path must be in use this many ticks after its faults have ended: 16 s of pause and 32 s of distrust.
const TICKS_TO_RETURN: u32 = 200;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Condition {
    Sound,
    /// The peer's process does not run. Its host still acknowledges.
    Stopped,
    Silent,
    /// Long packets do not reach the peer.
    BlackHole,
    /// This host's interface has no carrier.
    Unplugged,
}

/// The peer's end of a path.
struct FarEnd {
    address: IpAddr,
    listener: Socket,
    /// The latest probe once it has been answered, and its socket.
    held: Option<(Option<HeldProbe>, Socket)>,
    condition: Condition,
    /// For how many ticks it has been in that condition, without a reset of its probe.
    ticks: u32,
    /// Whether anything has happened that may take the path down.
    is_struck: bool,
}

impl FarEnd {
    fn enter(&mut self, condition: Condition) {
        let longest = match condition {
            Condition::Sound | Condition::Stopped => u32::MAX,
            Condition::BlackHole => 1000,
            Condition::Silent | Condition::Unplugged => 0,
        };
        self.is_struck |= longest < u32::MAX;
        (self.condition, self.ticks) = (condition, 0);
        // Classic BPF: load the length, and drop the packet if it is over `longest`.
        let filter = [(0x80, 0, 0), (0x25, 1, longest), (0x06, 0, 0), (0x06, 0, u32::MAX)]
            .map(|(code, skip_if_false, value)| SockFilter::new(code, 0, skip_if_false, value));
        for socket in self.held.iter().map(|(_, socket)| socket).chain([&self.listener]) {
            socket.attach_filter(&filter).unwrap();
        }
    }

    /// A reset shows that the host can be reached. If no path works, this one is then used until its next probe
    /// fails, so the time to notice its fault starts again.
    fn reset_probe(&mut self) {
        (self.held, self.ticks, self.is_struck) = (None, 0, true);
    }

    fn run(&mut self) {
        while let Ok((socket, _)) = self.listener.accept() {
            socket.set_nonblocking(true).unwrap();
            socket.set_linger(Some(Duration::ZERO)).unwrap();
            self.held = Some((None, socket));
        }
        let Some((probe, socket)) = &mut self.held else { return };
        if self.condition != Condition::Stopped {
            let answered = probe.take().or_else(|| HeldProbe::answer(socket.try_clone().unwrap()));
            *probe = answered.filter(HeldProbe::read_heartbeats);
            if probe.is_none() {
                self.held = None;
                return;
            }
        }
        // Linux's timers do not follow the fuzzer's clock, so no acknowledgement may be delayed. It sends one at
        // once only if the socket is empty.
        while let Ok(1..) = socket.read(&mut [0; 4096]) {}
        let _ = socket.set_tcp_quickack(true);
    }
}

/// A socket that dials the peer. A local pair stands for its connection, which has the path beside it.
struct User {
    key: usize,
    lane: usize,
    connection: Option<([Socket; 2], Option<usize>)>,
}

/// Returns true if the connection has been shut down for reading.
fn is_ended([ours, _]: &[Socket; 2]) -> bool {
    matches!((&*ours).read(&mut [0]), Ok(0))
}

struct Model {
    paths: PeerPaths,
    routes: Vec<Route>,
    ends: Vec<FarEnd>,
    users: Vec<User>,
    handle: Handle,
    subscription: Subscription,
    now: Instant,
}

impl Model {
    /// The first `sharing` of the `count` paths share the traffic, and the others stand by.
    fn new(count: usize, sharing: usize) -> Self {
        static POLLER: LazyLock<Arc<Poller>> = LazyLock::new(|| Arc::new(Poller::new().unwrap()));
        let route = |index: usize| Route {
            interface: "lo".to_owned(),
            source: [127, 0, 1, 1 + index as u8].into(),
            destination: [127, 0, 2, 1 + index as u8].into(),
            shares: index < sharing,
        };
        let routes: Vec<_> = (0..count).map(route).collect();
        let interface = |(position, route): (usize, &Route)| PathInterface {
            name: route.interface.clone(),
            subnet: route.destination.into(),
            position,
            partners: Vec::new(),
        };
        let theirs: Vec<_> = routes.iter().enumerate().map(interface).collect();
        let first = routes[0].destination;
        let (addresses, listeners) = listen_on_paths(&theirs, first).unwrap();
        let handle = Handle::new(SocketAddr::new(first, addresses.port())).unwrap();
        let end = |(listener, route): (Socket, &Route)| FarEnd {
            address: route.destination,
            listener,
            held: None,
            condition: Condition::Sound,
            ticks: 0,
            is_struck: false,
        };
        let now = Instant::now();
        let mut model = Self {
            paths: PeerPaths::new(routes.clone(), now),
            ends: listeners.into_iter().zip(&routes).map(end).collect(),
            routes,
            users: Vec::new(),
            handle: handle.with_paths(addresses),
            subscription: Subscription::new(&POLLER, 0, Interest::Changes),
            now,
        };
        model.add_user(0);
        model
    }

    fn add_user(&mut self, lane: usize) {
        let key = self.paths.add_user(self.handle, lane, Arc::default());
        self.users.push(User { key, lane, connection: None });
    }

    fn hang_up(&mut self, user: usize) {
        let User { key, connection, .. } = &mut self.users[user];
        let was_moved = self.paths.detach(*key);
        assert_eq!(was_moved, connection.take().is_some_and(|(pair, _)| is_ended(&pair)));
    }

    /// Gives a user a new connection. With `is_late`, the paths can change between its choice and its dialling.
    fn dial(&mut self, user: usize, is_late: bool) {
        self.hang_up(user);
        let key = self.users[user].key;
        let (path, route) = self.paths.path_of(key);
        assert!(route.is_none_or(|route| Some(&route) == path.map(|path| &self.routes[path])));
        if is_late {
            self.run(true);
        }
        let pair: [_; 2] =
            Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap().into();
        // SAFETY: `hang_up` detaches the user before it closes the socket, and `paths` is dropped first.
        unsafe { self.paths.attach(key, pair[0].as_raw_fd(), path, self.now) };
        assert!(is_late || !is_ended(&pair), "a connection is moved off the path it was given");
        self.users[user].connection = Some((pair, path));
    }

    fn run(&mut self, is_tick: bool) {
        let unplugged = self.ends.iter().zip(&self.routes);
        let unplugged = unplugged.filter(|(end, _)| end.condition == Condition::Unplugged);
        let without_carrier = unplugged.map(|(_, route)| route.source).collect();
        let host = Host { without_carrier, ..Host::default() };
        self.now += TICK * u32::from(is_tick);
        self.paths.probe(is_tick, &host, &self.subscription, self.now);
        for end in &mut self.ends {
            end.ticks += u32::from(is_tick);
            end.run();
        }
        self.check();
    }

    fn check(&self) {
        let shown = self.paths.status();
        let connections = self.users.iter().filter_map(|user| user.connection.as_ref());
        let open: Vec<_> = connections.filter(|(pair, _)| !is_ended(pair)).map(|it| it.1).collect();
        for (index, (path, end)) in shown.iter().zip(&self.ends).enumerate() {
            let count = open.iter().filter(|&&it| it == Some(index)).count();
            assert_eq!(path.connections, count as u64);
            let is_faulty = !matches!(end.condition, Condition::Sound | Condition::Stopped);
            assert!(!(path.up && is_faulty && end.ticks >= TICKS_TO_NOTICE), "{path:?} is trusted");
            let is_blamed = path.state == "down" || path.state == "left out";
            assert!(end.is_struck || !is_blamed, "{path:?} has had no fault");
            assert!(path.up || path.state != "active", "{path:?}");
        }
        let is_active = |path: usize| shown[path].state == "active";
        if (0..shown.len()).any(is_active) {
            assert!(open.iter().all(|path| path.is_some_and(is_active)), "{open:?} on {shown:?}");
        } else {
            assert!(shown[0].state == "untested" || shown.iter().all(|path| !path.up), "{shown:?}");
        }
    }

    /// Sends any bytes on a path's probe, in place of the peer.
    fn lie(&mut self, path: usize, bytes: &[u8]) {
        let Some((_, socket)) = &self.ends[path].held else { return };
        let _ = socket.send_with_flags(bytes, libc::MSG_NOSIGNAL);
        self.ends.iter_mut().for_each(|end| end.is_struck = true);
    }

    /// Has the peer report over path `over` that `lost` has no carrier.
    fn report_loss(&mut self, over: usize, lost: usize) {
        self.ends[lost].is_struck = true;
        let address = self.ends[lost].address;
        self.ends[over]
            .held
            .take_if(|(probe, _)| probe.as_ref().is_some_and(|it| !it.report_loss(address)));
    }

    /// Once all faults have ended, the lanes must take the sharing paths in turn.
    fn expect_return(&mut self, sharing: usize) {
        for end in &mut self.ends {
            end.enter(Condition::Sound);
            end.reset_probe();
        }
        let has_returned = (0..TICKS_TO_RETURN).any(|_| {
            self.run(true);
            self.paths.status()[..sharing].iter().all(|path| path.state == "active")
        });
        assert!(has_returned, "{:?}", self.paths.status());
        for User { key, lane, .. } in &self.users {
            assert_eq!(self.paths.path_of(*key).0, Some(lane % sharing));
        }
    }
}

pub(crate) fn connections_follow_the_paths(mut input: Input) {
    const CONDITIONS: [Condition; 5] = {
        use Condition::*;
        [Sound, Stopped, Silent, BlackHole, Unplugged]
    };
    let count = 2 + input.below(2);
    let sharing = 1 + input.below(count);
    let (mut model, mut input) = (Model::new(count, sharing), Input(input.take(120)));
    while !input.is_empty() {
        let (action, choice) = (input.below(12), input.below(256));
        let (path, user, rest) = (choice % count, choice % model.users.len(), choice / count);
        match action {
            0 => model.run(false),
            1..4 => (0..=choice % 8).for_each(|_| model.run(true)),
            4 | 5 => model.ends[path].enter(CONDITIONS[rest % CONDITIONS.len()]),
            6 => model.dial(user, choice >= 128),
            7 => model.add_user(choice % 6),
            8 if model.users.len() > 1 => {
                model.hang_up(user);
                assert!(!model.paths.remove_user(model.users.swap_remove(user).key));
            }
            9 => model.lie(path, input.take(rest % 40)),
            10 => model.report_loss(path, rest % count),
            _ => model.ends[path].reset_probe(),
        }
        model.check();
    }
    model.expect_return(sharing);
}
