//! What an application asks for.

use genever_transport::{Error, Result};
use serde::{Deserialize, Serialize};

use crate::Algorithm;

/// The collectives, with NCCL's meanings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Collective {
    /// Every rank gets the reduction of all inputs.
    AllReduce,
    /// Every rank gets all inputs, in the order of the ranks.
    AllGather,
    /// Rank `r` gets part `r` of the reduction.
    ReduceScatter,
    /// Rank `r` gets part `r` of every input.
    AllToAll,
    /// Every rank gets the root's input.
    Broadcast,
}

impl Collective {
    /// Every collective.
    pub const ALL: [Self; 5] =
        [Self::AllReduce, Self::AllGather, Self::ReduceScatter, Self::AllToAll, Self::Broadcast];

    /// Their names, in that order.
    pub const NAMES: [&str; 5] =
        ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast"];

    /// How many times a call's count the input and the output hold.
    pub fn multiples(self, ranks: usize) -> (usize, usize) {
        match self {
            Self::AllReduce | Self::Broadcast => (1, 1),
            Self::AllGather => (1, ranks),
            Self::ReduceScatter => (ranks, 1),
            Self::AllToAll => (ranks, ranks),
        }
    }

    /// The greater of the two [`multiples`](Self::multiples).
    pub fn parts(self, ranks: usize) -> usize {
        let (inputs, outputs) = self.multiples(ranks);
        inputs.max(outputs)
    }

    /// Whether it does arithmetic.
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::ReduceScatter)
    }

    /// Its name in messages and options.
    pub fn name(self) -> &'static str {
        Self::NAMES[self as usize]
    }
}

impl std::fmt::Display for Collective {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Element types, numbered as `ncclDataType_t`. The 16-bit floats are accumulated in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "they are Rust's types")]
pub enum Datatype {
    I8,
    U8,
    I32,
    U32,
    I64,
    U64,
    F16,
    F32,
    F64,
    BF16,
}

impl Datatype {
    /// Every type, by its number.
    pub const ALL: [Self; 10] = {
        use Datatype::*;
        [I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16]
    };

    /// The size of an element.
    pub fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::U8 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::I32 | Self::U32 | Self::F32 => 4,
            Self::I64 | Self::U64 | Self::F64 => 8,
        }
    }

    /// How many times wider than an element its accumulator is.
    pub(crate) fn widening(self) -> usize {
        if matches!(self, Self::F16 | Self::BF16) { 2 } else { 1 }
    }
}

/// Reductions, numbered as `ncclRedOp_t`. Integers wrap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// The sum.
    Sum,
    /// The product.
    Product,
    /// The largest value that is not NaN.
    Max,
    /// The smallest value that is not NaN.
    Min,
    /// The sum, divided by the number of ranks. Integers round toward zero.
    Average,
}

impl Operation {
    /// Every operation, by its number.
    pub const ALL: [Self; 5] = [Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average];
}

/// One collective call. All ranks must pass the same, but for the addresses.
///
/// It works in place as in NCCL: the shorter buffer is then this rank's part of the longer one.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// What to do.
    pub collective: Collective,
    /// Where the input starts. A broadcast reads only the root's.
    pub input: u64,
    /// Where the output starts.
    pub output: u64,
    /// Elements, in the shorter buffer; for an all-to-all, for each rank.
    pub count: usize,
    /// Their type.
    pub datatype: Datatype,
    /// The reduction, if the collective has one.
    pub operation: Operation,
    /// Who sends a broadcast.
    pub root: usize,
    /// Overrides the choice of algorithm.
    pub algorithm: Option<Algorithm>,
}

impl Call {
    /// A call that sums, broadcasts from rank 0, and leaves the algorithm open.
    pub fn new(
        collective: Collective,
        input: u64,
        output: u64,
        count: usize,
        datatype: Datatype,
    ) -> Self {
        let operation = Operation::Sum;
        Self { collective, input, output, count, datatype, operation, root: 0, algorithm: None }
    }

    /// The size of `count` elements.
    pub fn bytes(&self) -> usize {
        self.count.saturating_mul(self.datatype.bytes())
    }

    /// The length of the longer buffer, which is what nccl-tests call the size.
    pub fn size(&self, ranks: usize) -> u64 {
        self.bytes().saturating_mul(self.collective.parts(ranks)) as u64
    }

    /// Checks what is the same on all ranks, and this rank's pointers.
    pub fn check(&self, rank: usize, ranks: usize) -> Result<()> {
        /// A bound on a call's size, which is more than any address space holds.
        const MAX_BYTES: usize = 1 << 57;
        let Self { collective, count, root, .. } = *self;
        let reads = collective != Collective::Broadcast || rank == root;
        let fault = if root >= ranks {
            format!("root {root} is not one of {ranks} ranks")
        } else if self.bytes().saturating_mul(ranks) > MAX_BYTES {
            format!("{count} elements cannot lie in memory")
        } else if count > 0 && (self.output == 0 || reads && self.input == 0) {
            "a buffer is a null pointer".to_owned()
        } else if let Some(algorithm) = self.algorithm.filter(|it| !it.serves(collective)) {
            format!("it has no {algorithm} algorithm")
        } else {
            return Ok(());
        };
        Err(Error::Usage(format!("{collective}: {fault}")))
    }
}
