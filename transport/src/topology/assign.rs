//! Giving each rank of a host a port.
//!
//! Every process works out the ports of all the host's GPUs, and takes its own GPU's. The ranks of a host
//! therefore spread evenly, whichever groups they are in.

use super::host::Host;
use super::pci::PciDevice;
use super::seat::Seat;

/// Indices of the host's ports.
#[derive(Clone, Copy, Debug)]
pub(super) struct Assignment {
    /// The usable port that the rank takes.
    pub port: usize,
    /// The port that it would take if all were usable and at full speed.
    pub planned: usize,
}

impl Host {
    pub fn assign(&self, seat: &Seat) -> Assignment {
        let local_rank = seat.local_rank.unwrap_or(0);
        // Where no port is on PCI, no GPU is nearer than another, and only the local rank tells apart
        // ranks that share a GPU.
        let goes_by_gpu = seat.local_rank.is_none()
            || self.compute.iter().any(|&port| self.ports[port].place.is_some());
        if let Some(position) = self.position_of_gpu(seat).filter(|_| goes_by_gpu) {
            let gpus: Vec<_> = self.gpus.iter().map(Some).collect();
            return self.assign_round(&gpus, local_rank / gpus.len())[position];
        }
        let position = match &seat.gpu {
            Some(gpu) => (local_rank - local_rank % gpu.count).saturating_add(gpu.index),
            None => local_rank,
        };
        let ports = self.compute.len();
        self.assign_round(&vec![None; ports], position / ports)[position % ports]
    }

    /// Returns the index of the seat's GPU among the host's, if sysfs shows it.
    pub fn position_of_gpu(&self, seat: &Seat) -> Option<usize> {
        let address = &seat.gpu.as_ref()?.pci_address;
        self.gpus.iter().position(|gpu| gpu.address == *address)
    }

    /// Assigns ports to one rank on each of `gpus`, after `round` earlier ranks on each. `None` stands for
    /// a rank to which all ports are equally near.
    ///
    /// The plan ignores the ports' state, so a port that fails moves only its own ranks.
    pub fn assign_round(&self, gpus: &[Option<&PciDevice>], round: usize) -> Vec<Assignment> {
        let nearest: Vec<_> = gpus.iter().map(|&gpu| self.nearest(gpu, &self.compute)).collect();
        let best: Vec<_> = gpus.iter().map(|&gpu| self.best_working(gpu)).collect();
        let mut planned_load = vec![0; self.ports.len()];
        let mut load = planned_load.clone();
        let mut assignments = Vec::new();
        for _ in 0..=round % self.compute.len() {
            let plan = self.spread(&nearest, &mut planned_load);
            let keep_or_replace = |(planned, best): (&usize, &Vec<usize>)| {
                if best.contains(planned) { vec![*planned] } else { best.clone() }
            };
            let options: Vec<_> = plan.iter().zip(&best).map(keep_or_replace).collect();
            let ports = self.spread(&options, &mut load).into_iter().zip(plan);
            assignments = ports.map(|(port, planned)| Assignment { port, planned }).collect();
        }
        assignments
    }

    /// Returns the fastest of the usable compute ports that are nearest to `gpu`. A port below half of the
    /// top speed is passed over, since half of another port is more.
    fn best_working(&self, gpu: Option<&PciDevice>) -> Vec<usize> {
        let speed = |port: usize| self.ports[port].speed_mbps;
        let top = self.usable_compute_ports().map(speed).max().unwrap_or(0);
        let working: Vec<_> =
            self.usable_compute_ports().filter(|&port| speed(port) >= top / 2).collect();
        let mut best = self.nearest(gpu, &working);
        let fastest = best.iter().map(|&port| speed(port)).max();
        best.retain(|&port| Some(speed(port)) == fastest);
        best
    }

    /// Gives each rank the one of its `options` that has the fewest ranks so far, and among those the one
    /// whose card has. Ranks with fewer options choose first. `load` counts the ranks of each port.
    fn spread(&self, options: &[Vec<usize>], load: &mut [usize]) -> Vec<usize> {
        let mut order: Vec<_> = (0..options.len()).collect();
        order.sort_by_key(|&rank| options[rank].len());
        let mut chosen = vec![0; options.len()];
        for rank in order {
            let card_load = |port: usize| -> usize {
                let card = self.ports[port].card();
                let ports = self.ports.iter().zip(&*load);
                ports.filter(|(other, _)| other.card() == card).map(|(_, load)| load).sum()
            };
            let least = options[rank].iter().min_by_key(|&&port| (load[port], card_load(port)));
            chosen[rank] = *least.expect("a host has a usable compute port");
            load[chosen[rank]] += 1;
        }
        chosen
    }
}
