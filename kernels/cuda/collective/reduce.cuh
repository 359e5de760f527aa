// Reducing a phase's terms, always in their order, so that results never depend on timing.
#pragma once

#include "collective/round.cuh"
#include "collective/vector.cuh"

namespace genever {
namespace collective {

// One operand of a reduction, with its address resolved.
struct Term {
  const u8* start;
  bool partial;
};

// The first terms are looked up once, in shared memory. A longer list looks the rest up as it goes.
constexpr u32 kListedTerms = 64;

// The fast path for the commonest case in training: sums of floats in aligned memory, with the loads of two
// terms in flight. `count` is from 2 to kListedTerms, and all terms and the result are as wide as elements. If
// `ranks` is not 0, the sum is divided by it.
template <typename Format>
__device__ __noinline__ void sum(const Term* terms, u32 count, const Targets& targets, u32 bytes, u32 ranks) {
  constexpr u32 kDepth = 16 / Vector<Format>::kCount;
#pragma unroll 1
  for (u32 at = threadIdx.x * sizeof(Segment); at < bytes; at += Rows<kDepth>::kBytes) {
    Rows<kDepth> rows, next;
    rows.load(terms[0].start, at, bytes);
    next.load(terms[1].start, at, bytes);
    Vector<Format> sums[kDepth];
#pragma unroll
    for (u32 i = 0; i < kDepth; i++) sums[i] = Vector<Format>::widened(rows.segments[i]);
#pragma unroll 1
    for (u32 index = 1; index < count; index++) {
      rows = next;
      if (index + 1 < count) next.load(terms[index + 1].start, at, bytes);
#pragma unroll
      for (u32 i = 0; i < kDepth; i++) sums[i].combine(Vector<Format>::widened(rows.segments[i]), kSum);
    }
#pragma unroll
    for (u32 i = 0; i < kDepth; i++) {
      if (ranks) sums[i].average_floats(ranks);
      rows.segments[i] = sums[i].narrowed();
    }
    targets.for_each([&](u8* to) { rows.store(to, at, bytes); });
  }
}

// One thread's 16 bytes of elements of a term, as they lie in memory: twice that if the term is partial.
template <typename Format>
struct Loaded {
  Segment segments[2];
  bool partial;

  __device__ Loaded(const Term& term, u32 at) : partial(term.partial) {
    const Segment* start = reinterpret_cast<const Segment*>(term.start + (partial ? 2 * at : at));
    segments[0] = load_fresh(start);
    segments[1] = partial ? load_fresh(start + 1) : Segment{};
  }

  __device__ Vector<Format> widened() const {
    Vector<Format> vector;
    memcpy(vector.values, segments, sizeof(vector.values));
    return partial ? vector : Vector<Format>::widened(segments[0]);
  }
};

// As `sum`, for 16-bit floats where some terms or the result are partial, and so twice as wide.
template <typename Format>
__device__ __noinline__ void sum_partials(const Term* terms, u32 count, const Targets& targets, u32 bytes, u32 ranks,
                                          bool partial) {
#pragma unroll 1
  for (u32 at = threadIdx.x * sizeof(Segment); at < bytes; at += kRow) {
    Loaded<Format> term(terms[0], at), next(terms[1], at);
    Vector<Format> total = term.widened();
#pragma unroll 1
    for (u32 index = 1; index < count; index++) {
      term = next;
      if (index + 1 < count) next = Loaded<Format>(terms[index + 1], at);
      total.combine(term.widened(), kSum);
    }
    if (ranks) total.average_floats(ranks);
    targets.for_each([&](u8* to) { total.write(to, at, bytes, partial); });
  }
}

struct Reduction {
  const Round& round;
  const Step* steps;
  const Term* listed;
  u32 count;
  const Targets& targets;

  // A fetched term is read from the peer's memory if that is mapped, and otherwise from the slot that the get
  // filled.
  __device__ Term look_up(u32 index) const {
    const Step& step = steps[index];
    if (step.via.area() == kNothing) return {round.address(step.from), step.from.area() == kPartial};
    return {round.is_mapped(step.peer) ? round.mapped(step.from, step.peer) : round.address(step.via), false};
  }

  // Reduces the bytes from `first` on.
  template <typename Format>
  __device__ void run(u32 first, u32 bytes, bool partial) const {
    const Operation operation = round.job.operation;
#pragma unroll 1
    for (u32 at = first + threadIdx.x * sizeof(Segment); at < bytes; at += kRow) {
      Vector<Format> result, next;
      result.read(listed[0].start, at, bytes, listed[0].partial);
#pragma unroll 1
      for (u32 index = 1; index < count; index++) {
        const Term term = index < kListedTerms ? listed[index] : look_up(index);
        next.read(term.start, at, bytes, term.partial);
        result.combine(next, operation);
      }
      if (operation == kAverage && !partial) result.average(round.job.device.ranks);
      targets.for_each([&](u8* to) { result.write(to, at, bytes, partial); });
    }
  }

  // Reduces all bytes. The first `plain` of them take a fast path. `has_partials` says if any term is partial.
  template <typename Format>
  __device__ void run_floats(u32 plain, u32 bytes, bool partial, bool has_partials) const {
    const u32 ranks = round.job.operation == kAverage && !partial ? round.job.device.ranks : 0;
    if (Vector<Format>::kWidening > 1 && (partial || has_partials)) {
      if (plain) sum_partials<Format>(listed, count, targets, plain, ranks, partial);
    } else if (plain) {
      sum<Format>(listed, count, targets, plain, ranks);
    }
    run<Format>(plain, bytes, partial);
  }
};

// Reduces `count` terms and stores the result to `target_count` targets, of which each of the first threads
// passes one. The whole block calls this, and sees the result when it returns.
__device__ inline void reduce(const Round& round, const Step* terms, u32 count, Targets& targets, u32 target_count,
                              u8* my_target) {
  __shared__ Term listed[kListedTerms];
  const Reduction reduction{round, terms, listed, count, targets};
  const Operation operation = round.job.operation;
  const bool partial = terms->to.area() == kPartial;
  bool special = targets.set(target_count, my_target) || count < 2 || count > kListedTerms ||
                 (operation != kSum && operation != kAverage);
  bool is_partial_term = false;
  if (threadIdx.x < count && threadIdx.x < kListedTerms) {
    const Term term = listed[threadIdx.x] = reduction.look_up(threadIdx.x);
    special |= !is_aligned<Segment>(term.start);
    is_partial_term = term.partial;
  }
  const u32 bytes = round.length(terms->part);
  const u32 plain = __syncthreads_or(special) ? 0 : bytes / sizeof(Segment) * sizeof(Segment);
  const bool has_partials = round.job.widening > 1 && __syncthreads_or(is_partial_term);
  switch (round.job.datatype) {
    case kI8: reduction.run<Plain<u8, signed char>>(0, bytes, partial); break;
    case kU8: reduction.run<Plain<u8>>(0, bytes, partial); break;
    case kI32: reduction.run<Plain<u32, int>>(0, bytes, partial); break;
    case kU32: reduction.run<Plain<u32>>(0, bytes, partial); break;
    case kI64: reduction.run<Plain<u64, long long>>(0, bytes, partial); break;
    case kU64: reduction.run<Plain<u64>>(0, bytes, partial); break;
    case kF16: reduction.run_floats<Half>(plain, bytes, partial, has_partials); break;
    case kF32: reduction.run_floats<Plain<float>>(plain, bytes, partial, has_partials); break;
    case kF64: reduction.run<Plain<double>>(0, bytes, partial); break;
    case kBF16: reduction.run_floats<BFloat16>(plain, bytes, partial, has_partials); break;
  }
  __syncthreads();
}

}  // namespace collective
}  // namespace genever
