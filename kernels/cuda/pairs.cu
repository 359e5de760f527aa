// Sends and receives between pairs of ranks.
//
// Each pair has several lanes in each direction, and a message's pieces take them in turn. A lane is a ring of
// slots at the receiver: the sender signals each piece, and the receiver signals each slot that it has emptied.
// A block never waits for one lane while another of its lanes could go on, so the transfers of a launch make
// progress in any order, however few blocks it has.
#include "collective/move.cuh"
#include "collective/pair_job.cuh"

namespace genever {
namespace collective {

// How far one lane has got with its list of transfers.
struct Cursor {
  // Null once the lane has finished.
  const Transfer* transfer;
  // Where its next piece starts in that transfer.
  u64 at;
  // The pieces that have ever passed through the lane.
  u64 count;
  u32 lane;
};

// One end of a lane. Both directions of it share one range of the area: two counters, and then the slots.
class LaneEnd {
 public:
  __device__ LaneEnd(const PairJob& job, const Cursor& cursor)
      : job_(job), cursor_(cursor), transfer_(*cursor.transfer), theirs_(job.stored.mapped[transfer_.peer]) {}

  __device__ u64* count_word() const { return job_.counts + 2 * (transfer_.link * job_.lanes + cursor_.lane) + transfer_.direction; }

  __device__ bool is_ready() const {
    if (transfer_.direction == kCopy) return true;
    const u64 signals = load_acquire(reinterpret_cast<const u64*>(own(transfer_.direction == kSend ? kEmptied : kFilled)));
    return cursor_.count < signals + (transfer_.direction == kSend ? depth() : 0);
  }

  __device__ u32 length() const { return transfer_.bytes - cursor_.at < job_.slot_bytes ? transfer_.bytes - cursor_.at : job_.slot_bytes; }
  __device__ const u8* source() const { return transfer_.direction == kReceive ? own(inbox()) : transfer_.buffer + cursor_.at; }

  __device__ u8* target() const {
    if (transfer_.direction == kSend) return theirs_ ? theirs_ + their_offset(inbox()) : own(outbox());
    return (transfer_.direction == kCopy ? transfer_.target : transfer_.buffer) + cursor_.at;
  }

  // Tells the peer that the piece has been copied. One thread calls this.
  __device__ bool signal() const {
    if (transfer_.direction == kCopy) return true;
    const bool sends = transfer_.direction == kSend;
    const u64 counter = their_offset(sends ? kFilled : kEmptied);
    if (theirs_) {
      fence_system();  // Pairs with the acquire in `is_ready`.
      store_relaxed(reinterpret_cast<u64*>(theirs_ + counter), cursor_.count + 1);
      return true;
    }
    // A lane keeps to one context, whichever block serves it, so that its signals keep their order.
    const Place to{area().window, their_offset(inbox())}, from{area().window, area().offset + offset(transfer_.link, outbox())};
    return Channel(job_.device, cursor_.lane).put_signal(Thread{}, transfer_.peer, to, from, sends ? length() : 0, Place{area().window, counter});
  }

 private:
  // The counters' offsets. The peer signals both.
  static constexpr u32 kFilled = 0, kEmptied = sizeof(u64);

  // Toward a peer that is not mapped, half of the slots stage what is sent.
  __device__ u32 depth() const { return theirs_ ? kPairSlots : kPairSlots / 2; }
  __device__ u32 inbox() const { return kPairCounterBytes + cursor_.count % depth() * job_.slot_bytes; }
  __device__ u32 outbox() const { return inbox() + depth() * job_.slot_bytes; }

  __device__ const Region& area() const { return theirs_ ? job_.stored : job_.posted; }
  __device__ u64 offset(u32 link, u32 within) const {
    return u64(link * job_.lanes + cursor_.lane) * (kPairCounterBytes + kPairSlots * job_.slot_bytes) + within;
  }
  __device__ u8* own(u32 within) const { return area().base + offset(transfer_.link, within); }
  __device__ u64 their_offset(u32 within) const { return area().offset + offset(transfer_.their_link, within); }

  const PairJob& job_;
  const Cursor& cursor_;
  const Transfer& transfer_;
  u8* const theirs_;
};

struct PairLaunch {
  PairJob job;
  Transfer inline_transfers[kInlineTransfers];

  __device__ const Transfer* transfers() const { return job.overflow ? job.overflow : inline_transfers; }

  // Moves the cursor on to the next transfer that has a piece for its lane, unless the current one has.
  __device__ void settle(Cursor& cursor) const {
    while (cursor.transfer && cursor.at >= cursor.transfer->bytes) {
      cursor.transfer = cursor.transfer->next ? transfers() + cursor.transfer->next : nullptr;
      cursor.at = u64(cursor.lane) * job.slot_bytes;
    }
  }

  // Waits for one of `count` lanes that can go on, from the one after `chosen`. Sets `chosen` to it, or to `count`
  // if all have finished. One thread calls this.
  __device__ bool choose(const Cursor* cursors, u32 count, u32& chosen) const {
    u32 peer = 0;
    const auto has_chosen = [&] {
      bool is_done = true;
      for (u32 tried = 0; tried < count; tried++) {
        chosen = chosen + 1 < count ? chosen + 1 : 0;
        if (!cursors[chosen].transfer) continue;
        if (LaneEnd(job, cursors[chosen]).is_ready()) return true;
        is_done = false;
        peer = cursors[chosen].transfer->peer;
      }
      if (is_done) chosen = count;
      return is_done;
    };
    return detail::until(job.device, has_chosen, detail::kSignalTimedOut, peer);
  }

  // The blocks take the lanes of all lists in turn.
  __device__ void run() const {
    __shared__ Cursor cursors[kLanesOfABlock];
    __shared__ Targets targets;
    __shared__ u32 chosen;
    const u32 total = job.lists * job.used_lanes, count = (total - blockIdx.x + gridDim.x - 1) / gridDim.x;
    if (threadIdx.x < count) {
      const u32 number = threadIdx.x * gridDim.x + blockIdx.x, lane = number % job.used_lanes;
      Cursor& cursor = cursors[threadIdx.x] = {transfers() + number / job.used_lanes, u64(lane) * job.slot_bytes, 0, lane};
      if (cursor.transfer->direction != kCopy) cursor.count = *LaneEnd(job, cursor).count_word();
      settle(cursor);
    }
    if (threadIdx.x == 0) chosen = count;
    __syncthreads();
    for (bool ok = true; Block{}.all(threadIdx.x != 0 || (ok && choose(cursors, count, chosen) && chosen < count));) {
      Cursor& cursor = cursors[chosen];
      const LaneEnd end(job, cursor);
      copy(targets, 1, end.target(), end.source(), end.length());
      if (threadIdx.x != 0) continue;
      ok = end.signal();
      if (cursor.transfer->direction != kCopy) *end.count_word() = ++cursor.count;
      cursor.at += u64(job.lanes) * job.slot_bytes;
      settle(cursor);
    }
  }
};

}  // namespace collective
}  // namespace genever

using namespace genever::collective;

extern "C" __global__ void __launch_bounds__(kThreads, 2) genever_pairs(const __grid_constant__ PairLaunch launch) { launch.run(); }
