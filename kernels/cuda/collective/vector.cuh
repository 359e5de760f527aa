// Arithmetic on 16 bytes of elements, in each of NCCL's types.
#pragma once

#include "collective/move.cuh"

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

struct BFloat16 : Plain<float> {
  using Stored = u16;
  __device__ static u16 narrow(float value) { return to_bf16(value); }

  __device__ static float widen(u16 bits) {
    const u32 wide = u32(bits) << 16;
    float value;
    memcpy(&value, &wide, sizeof(value));
    return value;
  }
};

// The maximum if `most`, and otherwise the minimum. As in NCCL, a NaN is ignored if the other is a number.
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
    *this = widened(load(start + at, bytes - at));
  }

  __device__ static Vector widened(Segment segment) {
    Stored stored[kCount];
    memcpy(stored, &segment, sizeof(stored));
    Vector vector;
#pragma unroll
    for (u32 i = 0; i < kCount; i++) vector.values[i] = Format::widen(stored[i]);
    return vector;
  }

  __device__ Segment narrowed() const {
    Stored stored[kCount];
#pragma unroll
    for (u32 i = 0; i < kCount; i++) stored[i] = Format::narrow(values[i]);
    Segment segment;
    memcpy(&segment, stored, sizeof(stored));
    return segment;
  }

  __device__ void write(u8* start, u32 at, u32 bytes, bool partial) const {
    Segment segments[kWidening];
    if (kWidening > 1 && partial) {
      memcpy(segments, values, sizeof(values));
#pragma unroll
      for (u32 i = 0; i < kWidening; i++) reinterpret_cast<Segment*>(start + at * kWidening)[i] = segments[i];
      return;
    }
    store(start + at, bytes - at, narrowed());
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

  // The reciprocal of a power of two is exact, so multiplying by it rounds as dividing does.
  __device__ void average_floats(u32 ranks) {
    if (ranks & (ranks - 1)) return average(ranks);
#pragma unroll
    for (u32 i = 0; i < kCount; i++) values[i] *= 1.0f / ranks;
  }

  __device__ void average(u32 ranks) {
#pragma unroll
    for (u32 i = 0; i < kCount; i++) values[i] = divide(Value(values[i]), ranks);
  }
};

}  // namespace collective
}  // namespace genever
