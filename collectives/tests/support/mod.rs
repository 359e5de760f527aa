//! Threads as ranks, and running one case on them.

mod processor;
mod reference;

use std::sync::Mutex;

use genever_collectives::{
    Algorithm, Call, Collective, Communicator, Datatype, Operation, Request,
};
use genever_kernels::Stream;
use genever_transport::{Buffer, Group, Listener, Settings, devices};
use processor::Processor;
use zerocopy::IntoBytes;

const BUFFER_BYTES: usize = 2 << 20;
/// Bytes around an output that must stay as they are.
const GUARD: usize = 64;
const FILLER: u8 = 0xa5;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub collective: Collective,
    pub algorithm: Option<Algorithm>,
    pub datatype: Datatype,
    pub operation: Operation,
    pub count: usize,
    pub root: usize,
    /// How far the buffers lie from an aligned address, in bytes.
    pub shift: usize,
    pub in_place: bool,
}

impl Case {
    pub fn new(collective: Collective, algorithm: Option<Algorithm>) -> Self {
        let (datatype, operation) = (Datatype::F32, Operation::Sum);
        Self {
            collective,
            algorithm,
            datatype,
            operation,
            count: 10,
            root: 0,
            shift: 0,
            in_place: false,
        }
    }
}

pub struct Rank {
    pub index: usize,
    pub communicator: Communicator,
    /// Successive calls alternate between these streams.
    streams: Vec<Stream>,
    pub buffers: [Buffer; 2],
    calls: usize,
}

/// Runs `work` on every rank, and returns what each returned.
pub fn job<T: Send>(
    ranks: usize,
    settings: &Settings,
    work: impl Fn(&mut Rank) -> T + Sync,
) -> Vec<T> {
    run_ranks(&vec![settings.clone(); ranks], work)
}

/// As [`job`], with a rank for each letter of `hosts`, which is its host id.
pub fn job_on_hosts<T: Send>(
    hosts: &str,
    settings: &Settings,
    work: impl Fn(&mut Rank) -> T + Sync,
) -> Vec<T> {
    run_ranks(&Vec::from_iter(hosts.chars().map(|host| settings.clone().with_host_id(host))), work)
}

fn run_ranks<T: Send>(settings: &[Settings], work: impl Fn(&mut Rank) -> T + Sync) -> Vec<T> {
    // Ranks spin, and on a GPU one job's set-up would wait for the kernels of another.
    static ONE_JOB: Mutex<()> = Mutex::new(());
    let _turn = ONE_JOB.lock();
    let on_loopback =
        |rank: usize| Settings { interfaces: Some("=lo".to_owned()), ..settings[rank].clone() };
    let device = &devices(&on_loopback(0)).unwrap()[0];
    let listeners: Vec<_> = settings.iter().map(|_| Listener::new(device).unwrap()).collect();
    let handles: Vec<_> = listeners.iter().map(Listener::handle).collect();
    let rank = |index, listener| {
        let (space, settings) = (Processor::chosen().space(index), &on_loopback(index));
        let group = Group::connect(listener, &handles, index, &space, settings, &|| false).unwrap();
        let streams = space
            .context()
            .iter()
            .flat_map(|it| [it; 2])
            .map(|it| Stream::new(it).unwrap())
            .collect();
        let buffers = [(); 2].map(|()| space.allocate(BUFFER_BYTES).unwrap());
        let communicator = Communicator::new(&group, settings.timeout).unwrap();
        let mut rank = Rank { index, communicator, streams, buffers, calls: 0 };
        let result = work(&mut rank);
        group.all_gather("ending the test", ()).unwrap();
        result
    };
    std::thread::scope(|scope| {
        let spawn = |(index, listener)| scope.spawn(move || rank(index, listener));
        let threads: Vec<_> = listeners.into_iter().enumerate().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

impl Rank {
    pub fn register(&mut self) {
        for buffer in &self.buffers {
            // SAFETY: the buffers are dropped after the communicator.
            unsafe { self.communicator.register(buffer.address(), BUFFER_BYTES as u64) }.unwrap();
        }
    }

    /// Runs `requests` as one group, and waits for them.
    pub fn run_group(&mut self, requests: &[Request]) {
        let stream = self.streams.first().map(Stream::raw).unwrap_or_default();
        // SAFETY: the tests' requests lie within the buffers, which nothing else uses.
        unsafe { self.communicator.enqueue_group(requests, &[stream]) }.unwrap();
        self.communicator.wait().unwrap();
    }

    /// Returns the first `count` elements of the second buffer.
    pub fn words(&self, count: usize) -> Vec<u32> {
        let mut words = vec![0; count];
        self.buffers[1].read(0, words.as_mut_bytes()).unwrap();
        words
    }

    /// Runs a case on `input`, checks that nothing but the output has changed, and returns that.
    pub fn run(&mut self, case: Case, input: &[u8]) -> Vec<u8> {
        let Case { collective, algorithm, datatype, operation, count, root, shift, in_place } =
            case;
        let (inputs, outputs) = collective.multiples(self.communicator.group().ranks());
        let (bytes, longest) = (count * datatype.bytes(), inputs.max(outputs));
        let own = |multiple| if in_place && multiple < longest { self.index * bytes } else { 0 };
        let (from, to) = (GUARD + shift + own(inputs), GUARD + shift + own(outputs));
        let mut images = [(); 2].map(|()| vec![FILLER; 2 * GUARD + shift + longest * bytes]);
        images[0][from..][..input.len()].copy_from_slice(input);
        self.buffers
            .iter()
            .zip(&images)
            .for_each(|(buffer, image)| buffer.write(0, image).unwrap());

        let target = usize::from(!in_place);
        let input = self.buffers[0].address() + from as u64;
        let output = self.buffers[target].address() + to as u64;
        let call = Call { collective, input, output, count, datatype, operation, root, algorithm };
        self.calls += 1;
        let stream = self.streams.get(self.calls % 2).map(Stream::raw).unwrap_or_default();
        let launches = Processor::chosen().launches();
        // SAFETY: the images have shown that the call fits the buffers, which nothing else uses.
        unsafe { self.communicator.enqueue(&call, stream) }.unwrap();
        self.communicator.wait().unwrap();
        if launches.is_some() && count > 0 {
            assert!(Processor::chosen().launches() > launches, "{case:?} launched no kernel");
        }

        let mut after = images.clone();
        self.buffers
            .iter()
            .zip(&mut after)
            .for_each(|(buffer, image)| buffer.read(0, image).unwrap());
        let result = after[target][to..][..outputs * bytes].to_vec();
        images[target][to..][..result.len()].copy_from_slice(&result);
        assert!(after == images, "rank {}: {case:?} wrote outside its output", self.index);
        result
    }

    /// Runs a case on inputs of its own, and compares the output with the reference's.
    pub fn verify(&mut self, case: Case) {
        let inputs = reference::inputs(&case, self.communicator.group().ranks(), self.calls as u64);
        let got = self.run(case, &reference::encode(case.datatype, &inputs[self.index]));
        let expected =
            reference::encode(case.datatype, &reference::output(&case, &inputs, self.index));
        let wrong = got.iter().zip(&expected).position(|(got, expected)| got != expected);
        assert_eq!(got.len(), expected.len());
        assert_eq!(wrong, None, "rank {}: the first wrong byte of {case:?}", self.index);
    }
}
