// Reducing a phase's terms, always in their order, so that results never depend on timing.
#pragma once

#include "collective/move.cuh"
#include "collective/round.cuh"

namespace genever {
namespace collective {

// How elements are stored, accumulated and compared. Integers wrap, so they are accumulated unsigned.
template <typename Bits, typename Number = Bits>
struct Plain {
  using Stored = Bits;
  using Wide = Bits;
  using Value = Number;
  __device__ static Wide widen(Stored value) { return value; }
  __device__ static Stored narrow(Wide value) { return value; }
};

struct Half : Plain<float> {
  using Stored = u16;
  __device__ static float widen(u16 bits) { return from_f16(bits); }
  __device__ static u16 narrow(float value) { return to_f16(value); }
};

struct Brain : Plain<float> {
  using Stored = u16;
  __device__ static u16 narrow(float value) { return to_bf16(value); }

  __device__ static float widen(u16 bits) {
    const u32 wide = u32(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof(value));
    return value;
  }
};

// As in NCCL, a NaN loses against a number.
template <typename T>
__device__ inline T extreme(T a, T b, bool most) {
  return (b > a) == most ? b : a;
}
__device__ inline float extreme(float a, float b, bool most) { return most ? fmaxf(a, b) : fminf(a, b); }
__device__ inline double extreme(double a, double b, bool most) { return most ? fmax(a, b) : fmin(a, b); }

// Not inlined: a division is long, and every element of a vector would repeat it.
template <typename T>
__device__ __noinline__ T divide(T sum, u32 ranks) {
  return sum / decltype(+sum)(ranks);
}

// The elements of 16 stored bytes, as they are accumulated.
template <typename Format>
struct Vector {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  using Value = typename Format::Value;
  static constexpr u32 kCount = sizeof(Segment) / sizeof(Stored), kWidening = sizeof(Wide) / sizeof(Stored);

  Wide values[kCount];

  // A partial result keeps the accumulator's width, and lies in a slot, which is aligned and padded.
  __device__ void read(const u8* start, u32 at, u32 bytes, bool partial) {
    Segment segments[kWidening];
    if (kWidening > 1 && partial) {
#pragma unroll
      for (u32 i = 0; i < kWidening; i++) segments[i] = load_fresh(reinterpret_cast<const Segment*>(start + at * kWidening) + i);
      memcpy(values, segments, sizeof(values));
      return;
    }
    Stored stored[kCount];
    segments[0] = load(start + at, bytes - at);
    memcpy(stored, segments, sizeof(stored));
#pragma unroll
    for (u32 i = 0; i < kCount; i++) values[i] = Format::widen(stored[i]);
  }

  __device__ void write(u8* start, u32 at, u32 bytes, bool partial) const {
    Segment segments[kWidening];
    if (kWidening > 1 && partial) {
      memcpy(segments, values, sizeof(values));
#pragma unroll
      for (u32 i = 0; i < kWidening; i++) reinterpret_cast<Segment*>(start + at * kWidening)[i] = segments[i];
      return;
    }
    Stored stored[kCount];
#pragma unroll
    for (u32 i = 0; i < kCount; i++) stored[i] = Format::narrow(values[i]);
    memcpy(segments, stored, sizeof(stored));
    store(start + at, bytes - at, segments[0]);
  }

  __device__ void combine(const Vector& term, Operation operation) {
    if (operation == kSum || operation == kAverage) {
#pragma unroll
      for (u32 i = 0; i < kCount; i++) values[i] += term.values[i];
    } else if (operation == kProduct) {
#pragma unroll
      for (u32 i = 0; i < kCount; i++) values[i] *= term.values[i];
    } else {
#pragma unroll
      for (u32 i = 0; i < kCount; i++) values[i] = extreme(Value(values[i]), Value(term.values[i]), operation == kMax);
    }
  }

  __device__ void average(u32 ranks) {
#pragma unroll
    for (u32 i = 0; i < kCount; i++) values[i] = divide(Value(values[i]), ranks);
  }
};

// A term as the reduction's inner loop wants it.
struct Term {
  const u8* start;
  bool partial;
};

// The first terms are looked up once, in shared memory. A longer list looks the rest up as it goes.
constexpr u32 kListedTerms = 64;

struct Reduction {
  const Round& round;
  const Step* steps;
  const Term* listed;
  u32 count;

  __device__ Term look_up(u32 index) const { return {round.address(steps[index].from), steps[index].from.area() == kPartial}; }

  template <typename Format>
  __device__ void run(u8* to, u32 bytes, bool partial) const {
    const Operation operation = round.job.operation;
#pragma unroll 1
    for (u32 at = threadIdx.x * sizeof(Segment); at < bytes; at += kThreads * sizeof(Segment)) {
      Vector<Format> result, next;
      result.read(listed[0].start, at, bytes, listed[0].partial);
#pragma unroll 1
      for (u32 index = 1; index < count; index++) {
        const Term term = index < kListedTerms ? listed[index] : look_up(index);
        next.read(term.start, at, bytes, term.partial);
        result.combine(next, operation);
      }
      if (operation == kAverage && !partial) result.average(round.job.device.ranks);
      result.write(to, at, bytes, partial);
    }
  }
};

// The whole block sees the result when this returns.
__device__ inline void reduce(const Round& round, const Step* terms, u32 count) {
  __shared__ Term listed[kListedTerms];
  const Reduction reduction{round, terms, listed, count};
  if (threadIdx.x < count && threadIdx.x < kListedTerms) listed[threadIdx.x] = reduction.look_up(threadIdx.x);
  u8* to = round.address(terms->to);
  const u32 bytes = round.length(terms->part);
  const bool partial = terms->to.area() == kPartial;
  __syncthreads();
  switch (round.job.datatype) {
    case kI8: reduction.run<Plain<u8, signed char>>(to, bytes, partial); break;
    case kU8: reduction.run<Plain<u8>>(to, bytes, partial); break;
    case kI32: reduction.run<Plain<u32, int>>(to, bytes, partial); break;
    case kU32: reduction.run<Plain<u32>>(to, bytes, partial); break;
    case kI64: reduction.run<Plain<u64, long long>>(to, bytes, partial); break;
    case kU64: reduction.run<Plain<u64>>(to, bytes, partial); break;
    case kF16: reduction.run<Half>(to, bytes, partial); break;
    case kF32: reduction.run<Plain<float>>(to, bytes, partial); break;
    case kF64: reduction.run<Plain<double>>(to, bytes, partial); break;
    case kBF16: reduction.run<Brain>(to, bytes, partial); break;
  }
  __syncthreads();
}

}  // namespace collective
}  // namespace genever
