//! Trees of hosts.

/// How many hosts one host sends a short broadcast to.
const SHALLOW_FAN_OUT: usize = 16;

/// A host's neighbours in a tree.
pub struct Family {
    pub parent: Option<usize>,
    pub children: Vec<usize>,
}

/// A binary heap's leaves are its later half. So a heap and its mirror image share no inner node, and with pieces
/// taking them in turn, every host sends and receives as much as in a ring.
#[derive(Clone, Copy)]
pub enum Tree {
    /// A binary heap of all hosts.
    Binary { is_mirrored: bool },
    /// The host `top` has one child, which is the root of a binary heap of the others. So `top` sends or receives
    /// each piece only once.
    Below { top: usize, is_mirrored: bool },
    /// A wide heap whose root is `top`.
    Shallow { top: usize },
}

impl Tree {
    pub fn family(self, host: usize, hosts: usize) -> Family {
        // Mirroring twice changes nothing, so this maps hosts to places, and places to hosts.
        let mirror =
            |it: usize, count: usize, is_mirrored| if is_mirrored { count - 1 - it } else { it };
        match self {
            Self::Binary { is_mirrored } => {
                let swap = |it| mirror(it, hosts, is_mirrored);
                in_heap(swap(host), hosts, 2, swap)
            }
            Self::Below { top, is_mirrored } => {
                let swap = |it| mirror(it, hosts - 1, is_mirrored);
                let host_in = |place| (top + 1 + swap(place)) % hosts;
                let Some(other) = ((host + hosts - top) % hosts).checked_sub(1) else {
                    return Family {
                        parent: None,
                        children: Vec::from_iter((hosts > 1).then(|| host_in(0))),
                    };
                };
                let family = in_heap(swap(other), hosts - 1, 2, host_in);
                Family { parent: family.parent.or(Some(top)), ..family }
            }
            Self::Shallow { top } => {
                in_heap((host + hosts - top) % hosts, hosts, SHALLOW_FAN_OUT, |place| {
                    (place + top) % hosts
                })
            }
        }
    }
}

/// The family of `place` in a heap of `count` places. `host` names the host in a place.
fn in_heap(place: usize, count: usize, fan_out: usize, host: impl Fn(usize) -> usize) -> Family {
    let children = place * fan_out + 1..count.min((place + 1) * fan_out + 1);
    let parent = place.checked_sub(1).map(|place| host(place / fan_out));
    Family { parent, children: children.map(&host).collect() }
}
