// Enhanced connection establishment: the ends of a connection must settle on the same options.
#include "objects.h"

namespace connectx {
namespace {

constexpr uint32_t kEceVersion = 1u << 28, kMellanox = 0x15b3;

}  // namespace

uint32_t offered_ece() { return settings().ece ? kEceVersion | settings().ece : 0; }

uint32_t take_ece(uint32_t wanted) {
  const uint32_t taken = wanted & offered_ece();
  if (taken & ~kEceVersion) count(kEceQueuePairs);
  return taken;
}

extern "C" {

int ibv_query_ece(ibv_qp* handle, ibv_ece* out) {
  if (!settings().ece) return errno = EOPNOTSUPP;
  return call({__func__}, [&] {
    const Qp* qp = live<Qp>(handle);
    *out = {kMellanox, qp->state < IBV_QPS_RTR ? offered_ece() : qp->path.ece, 0};
  });
}

int ibv_set_ece(ibv_qp* handle, ibv_ece* wanted) {
  if (!settings().ece) return errno = EOPNOTSUPP;
  return call({__func__, text("options=%#x", wanted->options)}, [&] {
    Qp* qp = live<Qp>(handle);
    REQUIRE(wanted->vendor_id == kMellanox && !wanted->comp_mask, EINVAL, "the options are not a ConnectX's");
    REQUIRE(qp->state < IBV_QPS_RTR, EINVAL, "the queue pair is already connected");
    qp->wanted_ece = wanted->options;
  });
}

}  // extern "C"
}  // namespace connectx
