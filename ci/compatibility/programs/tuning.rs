//! `tuning write` prints a tuning file, and `tuning read FILE` checks that none of it is lost.

use genever_collectives::tuning::{Entry, Placement, Route, Sample, Table};
use genever_collectives::{Call, Collective, Datatype};

/// The samples' sizes, and whether Genever is the faster at each.
const SIZES: [(usize, bool); 3] = [(1 << 10, true), (1 << 15, false), (1 << 20, true)];

/// Every collective of the first release on two kinds of job, which differ in every field.
fn entries() -> Vec<Entry> {
    use Collective::{AllGather, AllReduce, AllToAll, Broadcast, ReduceScatter};
    let jobs = [
        (
            Placement { ranks: 2, hosts: 1, gpus: 1, gpu: "Model A".into(), mps: true },
            Route { link: "local".into(), mapped: true, lanes: 32, scratch_bytes: 1 << 27 },
        ),
        (
            Placement { ranks: 16, hosts: 2, gpus: 8, gpu: "Model B".into(), mps: false },
            Route { link: "local+tcp".into(), mapped: false, lanes: 4, scratch_bytes: 1 << 22 },
        ),
    ];
    let mut entries = Vec::new();
    for (placement, route) in jobs {
        for collective in [AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast] {
            let genever_us = 10.25 + entries.len() as f64;
            let sample = |(bytes, is_faster)| {
                let nccl_us = genever_us * if is_faster { 2.0 } else { 0.5 };
                Sample { bytes, genever_us, nccl_us }
            };
            let samples = SIZES.map(sample).to_vec();
            entries.push(Entry {
                collective,
                placement: placement.clone(),
                route: route.clone(),
                samples,
            });
        }
    }
    entries
}

fn table() -> Table {
    let mut table = Table::default();
    for entry in entries() {
        table.insert(entry);
    }
    table
}

fn read(file: &str) {
    let read = Table::load(file.as_ref()).unwrap_or_else(|error| panic!("{error}"));
    assert_eq!(read, table(), "the table differs from what was written");
    for Entry { collective, placement, route, .. } in entries() {
        let gains = read.gains(&placement, &route).expect("the table has this kind of job");
        for (bytes, is_faster) in SIZES {
            let count = bytes / size_of::<f32>() / collective.parts(placement.ranks);
            let call = Call::new(collective, 0, 0, count, Datatype::F32);
            assert_eq!(gains.covers(&call), is_faster, "{collective} of {bytes} bytes");
        }
    }
    println!("{} entries are read whole", entries().len());
}

fn main() {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [verb] if verb == "write" => print!("{}", table().to_json()),
        [verb, file] if verb == "read" => read(file),
        _ => panic!("usage: tuning write | tuning read FILE"),
    }
}
