//! What each collective should give, in `i128` and `f64`, with no schedule and no code of the crate.

use genever_collectives::{Collective, Datatype, Operation};
use half::{bf16, f16};

use super::Case;

#[derive(Clone, Copy)]
pub enum Number {
    Integer(i128),
    Float(f64),
}

/// The value that `datatype` keeps of an integer.
fn wrap(datatype: Datatype, value: i128) -> i128 {
    let unused = 128 - 8 * datatype.bytes();
    match datatype {
        Datatype::I8 | Datatype::I32 | Datatype::I64 => value << unused >> unused,
        _ => ((value as u128) << unused >> unused) as i128,
    }
}

/// Every rank's input. Integers take any value. Floats are odd eighths below 1.5 in magnitude, so that
/// seven can be summed or multiplied in `f32` without rounding.
pub fn inputs(case: &Case, ranks: usize, seed: u64) -> Vec<Vec<Number>> {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut number = || match case.datatype {
        Datatype::F16 | Datatype::BF16 | Datatype::F32 | Datatype::F64 => {
            Number::Float(f64::from(random.i8(-5..5) * 2 + 1) / 8.0)
        }
        integer => Number::Integer(wrap(integer, random.i128(..))),
    };
    let scatters = matches!(case.collective, Collective::ReduceScatter | Collective::AllToAll);
    let count = case.count * if scatters { ranks } else { 1 };
    (0..ranks).map(|_| (0..count).map(|_| number()).collect()).collect()
}

pub fn output(case: &Case, inputs: &[Vec<Number>], rank: usize) -> Vec<Number> {
    let own = rank * case.count..(rank + 1) * case.count;
    let reduced = |index: usize| reduce(case, inputs.iter().map(|input| input[index]).collect());
    match case.collective {
        Collective::AllReduce => (0..case.count).map(reduced).collect(),
        Collective::ReduceScatter => own.map(reduced).collect(),
        Collective::AllGather => inputs.concat(),
        Collective::AllToAll => {
            inputs.iter().flat_map(|input| &input[own.clone()]).copied().collect()
        }
        Collective::Broadcast => inputs[case.root].clone(),
    }
}

fn reduce(case: &Case, terms: Vec<Number>) -> Number {
    use Number::{Float, Integer};
    use Operation::{Average, Max, Min, Product, Sum};
    let combine = |a, b| match (a, b, case.operation) {
        (Integer(a), Integer(b), Sum | Average) => Integer(wrap(case.datatype, a + b)),
        (Integer(a), Integer(b), Product) => Integer(wrap(case.datatype, a.wrapping_mul(b))),
        (Integer(a), Integer(b), Max) => Integer(a.max(b)),
        (Integer(a), Integer(b), Min) => Integer(a.min(b)),
        (Float(a), Float(b), Sum | Average) => Float(a + b),
        (Float(a), Float(b), Product) => Float(a * b),
        (Float(a), Float(b), Max) => Float(a.max(b)),
        (Float(a), Float(b), Min) => Float(a.min(b)),
        _ => unreachable!("all terms have one type"),
    };
    let divisor = if case.operation == Average { terms.len() } else { 1 };
    match terms.into_iter().reduce(combine).unwrap() {
        Integer(result) => Integer(result / divisor as i128),
        Float(result) => Float(result / divisor as f64),
    }
}

pub fn encode(datatype: Datatype, numbers: &[Number]) -> Vec<u8> {
    let bits = |&number| match (number, datatype) {
        (Number::Integer(value), _) => value as u64,
        (Number::Float(value), Datatype::F16) => f16::from_f64(value).to_bits().into(),
        (Number::Float(value), Datatype::BF16) => bf16::from_f64(value).to_bits().into(),
        (Number::Float(value), Datatype::F32) => (value as f32).to_bits().into(),
        (Number::Float(value), _) => value.to_bits(),
    };
    numbers
        .iter()
        .map(bits)
        .flat_map(|bits| bits.to_le_bytes().into_iter().take(datatype.bytes()))
        .collect()
}
