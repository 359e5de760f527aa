// Memory regions: registering them, and checking each access against keys, bounds and rights.
#include <unistd.h>

#include "objects.h"

namespace connectx {
namespace {

constexpr unsigned kRemoteChanges = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;

ibv_mr* register_memory(const char* function, ibv_pd* domain, const Memory& memory, uint64_t position, uint64_t iova,
                        unsigned access) {
  const std::string details =
      text("length=%zu access=%#x zero_based=%d on_gpu=%d", memory.length, access, iova == 0, memory.on_gpu);
  return make({function, details}, [&]() -> ibv_mr* {
    Pd* pd = live<Pd>(domain);
    if (memory.error) throw Refusal{memory.error};
    REQUIRE(position % getpagesize() == iova % getpagesize(), EINVAL,
            "the iova %#lx and the memory start at different places in a page", iova);
    REQUIRE(!(access & kRemoteChanges) || access & IBV_ACCESS_LOCAL_WRITE, EINVAL,
            "remote write or atomic access needs local write access");
    REQUIRE(!(access & ~(kRemoteChanges | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_OPTIONAL_RANGE)),
            EINVAL, "the access flags %#x are not modelled", access);
    Mr* mr = new Mr(pd->owner);
    mr->context = pd->context, mr->pd = mr->use(pd), mr->addr = reinterpret_cast<void*>(position),
    mr->length = memory.length;
    mr->lkey = mr->rkey = mr->number << 8 | 0xa5;
    mr->memory = memory, mr->iova = iova, mr->access = access;
    return mr;
  });
}

}  // namespace

std::string reach(const Qp& qp, uint32_t key, uint64_t address, uint64_t length, unsigned access, const Mr** found) {
  const Mr* mr = *found = find<Mr>(key >> 8);
  if (!mr || mr->lkey != key) return text("no region has the key %#x", key);
  if (mr->pd != qp.pd) return text("the key %#x is of another protection domain", key);
  if (access & ~mr->access) return text("the region with key %#x lacks the access right %#x", key, access);
  if (address < mr->iova || !mr->memory.holds(address - mr->iova, length))
    return text("%lu bytes at %#lx are outside the region of %zu bytes at %#lx", length, address, mr->length, mr->iova);
  return "";
}

std::string check_spans(const Qp& qp, const Work& work, unsigned access) {
  const Mr* mr;
  for (const ibv_sge& span : work.spans)
    if (auto wrong = reach(qp, span.lkey, span.addr, span.length, access, &mr); !wrong.empty()) return wrong;
  return "";
}

std::string copy_spans(const Qp& qp, const Work& work, uint64_t offset, char* bytes, size_t size, bool to_spans) {
  for (const ibv_sge& span : work.spans) {
    const uint64_t skipped = std::min<uint64_t>(offset, span.length),
                   part = std::min<uint64_t>(size, span.length - skipped);
    offset -= skipped;
    if (part == 0) continue;
    const Mr* mr;
    if (auto wrong = reach(qp, span.lkey, span.addr, span.length, to_spans ? IBV_ACCESS_LOCAL_WRITE : 0, &mr);
        !wrong.empty())
      return wrong;
    const uint64_t at = span.addr - mr->iova + skipped;
    to_spans ? mr->memory.write(at, bytes, part) : mr->memory.read(at, bytes, part);
    bytes += part, size -= part;
  }
  return "";
}

extern "C" {

ibv_pd* ibv_alloc_pd(ibv_context* context) {
  return make({__func__}, [&]() -> ibv_pd* { return new Pd(context_of(context)); });
}

int ibv_dealloc_pd(ibv_pd* pd) {
  return call({__func__}, [&] { destroy(live<Pd>(pd)); });
}

ibv_mr* ibv_reg_mr(ibv_pd* pd, void* address, size_t length, int access) {
  return register_memory(__func__, pd, Memory::at(address, length), uintptr_t(address), uintptr_t(address), access);
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* address, size_t length, uint64_t iova, unsigned access) {
  return register_memory(__func__, pd, Memory::at(address, length), uintptr_t(address), iova, access);
}

ibv_mr* ibv_reg_dmabuf_mr(ibv_pd* pd, uint64_t offset, size_t length, uint64_t iova, int descriptor, int access) {
  return register_memory(__func__, pd, Memory::of_dma_buf(descriptor, offset, length, iova), offset, iova, access);
}

int ibv_dereg_mr(ibv_mr* mr) {
  return call({__func__}, [&] { destroy(live<Mr>(mr)); });
}

}  // extern "C"
}  // namespace connectx
