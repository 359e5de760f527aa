//! Reducing on the CPU, with the operations of `kernels/cuda/collective/reduce.cuh`.

use half::{bf16, f16};

use crate::{Datatype, Operation};

/// An operand or the target of a reduction.
#[derive(Clone, Copy)]
pub struct Operand {
    pub address: u64,
    /// Whether it holds accumulators rather than elements.
    pub partial: bool,
}

trait Element: Copy {
    type Wide: Accumulator;
    fn widen(self) -> Self::Wide;
    fn narrow(wide: Self::Wide) -> Self;
}

trait Accumulator: Copy + Default {
    fn combine(self, other: Self, operation: Operation) -> Self;
    fn divide(self, ranks: usize) -> Self;
}

impl<T: Accumulator> Element for T {
    type Wide = Self;

    fn widen(self) -> Self {
        self
    }

    fn narrow(wide: Self) -> Self {
        wide
    }
}

macro_rules! accumulators {
    ($add:path, $multiply:path, $quotient:ty: $($number:ty),*) => {$(
        impl Accumulator for $number {
            fn combine(self, other: Self, operation: Operation) -> Self {
                match operation {
                    Operation::Sum | Operation::Average => $add(self, other),
                    Operation::Product => $multiply(self, other),
                    Operation::Max => self.max(other),
                    Operation::Min => self.min(other),
                }
            }

            fn divide(self, ranks: usize) -> Self {
                (self as $quotient / ranks as $quotient) as Self
            }
        }
    )*};
}

accumulators!(Self::wrapping_add, Self::wrapping_mul, i64: i8, i32, i64);
accumulators!(Self::wrapping_add, Self::wrapping_mul, u64: u8, u32, u64);
accumulators!(std::ops::Add::add, std::ops::Mul::mul, Self: f32, f64);

macro_rules! short_floats {
    ($($float:ty),*) => {$(
        impl Element for $float {
            type Wide = f32;

            fn widen(self) -> f32 {
                self.to_f32()
            }

            fn narrow(wide: f32) -> Self {
                Self::from_f32(wide)
            }
        }
    )*};
}

short_floats!(f16, bf16);

/// One reduction of `count` elements.
pub struct Reducer {
    pub datatype: Datatype,
    pub operation: Operation,
    pub ranks: usize,
    pub count: usize,
}

impl Reducer {
    /// # Safety
    /// Every operand must be valid for `count` of its values, at any alignment, and no other thread may
    /// write to them. The target may be one of the terms.
    pub unsafe fn run(&self, terms: impl Iterator<Item = Operand> + Clone, to: Operand) {
        let run = match self.datatype {
            Datatype::I8 => Self::run_as::<i8, _>,
            Datatype::U8 => Self::run_as::<u8, _>,
            Datatype::I32 => Self::run_as::<i32, _>,
            Datatype::U32 => Self::run_as::<u32, _>,
            Datatype::I64 => Self::run_as::<i64, _>,
            Datatype::U64 => Self::run_as::<u64, _>,
            Datatype::F16 => Self::run_as::<f16, _>,
            Datatype::F32 => Self::run_as::<f32, _>,
            Datatype::F64 => Self::run_as::<f64, _>,
            Datatype::BF16 => Self::run_as::<bf16, _>,
        };
        // SAFETY: passed on to the caller.
        unsafe { run(self, terms, to) }
    }

    unsafe fn run_as<T: Element, I: Iterator<Item = Operand> + Clone>(
        &self,
        terms: I,
        to: Operand,
    ) {
        /// Elements that are accumulated at once, on the stack.
        const BATCH: usize = 1024;
        let mut batch = [T::Wide::default(); BATCH];
        for first in (0..self.count).step_by(BATCH) {
            let results = &mut batch[..BATCH.min(self.count - first)];
            for (number, term) in terms.clone().enumerate() {
                for (index, result) in (first..).zip(results.iter_mut()) {
                    // SAFETY: the index is below the count, for which the caller vouches.
                    let value = unsafe {
                        match term.partial {
                            true => term.at::<T::Wide>(index).read_unaligned(),
                            false => term.at::<T>(index).read_unaligned().widen(),
                        }
                    };
                    *result =
                        if number == 0 { value } else { result.combine(value, self.operation) };
                }
            }
            if self.operation == Operation::Average && !to.partial {
                results.iter_mut().for_each(|result| *result = result.divide(self.ranks));
            }
            for (index, &result) in (first..).zip(results.iter()) {
                // SAFETY: as above.
                unsafe {
                    match to.partial {
                        true => to.at::<T::Wide>(index).write_unaligned(result),
                        false => to.at::<T>(index).write_unaligned(T::narrow(result)),
                    }
                }
            }
        }
    }
}

impl Operand {
    fn at<T>(self, index: usize) -> *mut T {
        (self.address as *mut T).wrapping_add(index)
    }
}
