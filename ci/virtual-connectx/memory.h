// Registered memory, on the host or on a GPU, as the NIC reaches it.
#pragma once

#include <cstdint>
#include <memory>

namespace connectx {

class Copier;

struct Memory {
  char* start = nullptr;
  size_t length = 0;
  int error = 0;  // why it cannot be registered
  bool on_gpu = false;
  Copier* copier = nullptr;       // null if the CPU reaches it
  std::shared_ptr<void> mapping;  // of a dma-buf

  // These two may call CUDA, which may wait for a kernel that waits for the NIC: hold no lock.
  static Memory at(void* address, size_t length);
  static Memory of_dma_buf(int descriptor, uint64_t offset, size_t length, uint64_t iova);

  bool holds(uint64_t offset, uint64_t size) const { return offset <= length && size <= length - offset; }

  // Each access is complete when it returns. Call them under the lock.
  void read(uint64_t offset, void* to, size_t size) const;
  void write(uint64_t offset, const void* from, size_t size) const;
};

}  // namespace connectx
