// Firmware commands: their fields by name, and the commands that this NIC knows.
#pragma once

#include "objects.h"

namespace connectx {

// A structure of mlx5_ifc.h in somebody's memory.
class Fields {
 public:
  Fields(std::string structure, const void* bytes)
      : structure_(std::move(structure)), bytes_(static_cast<uint8_t*>(const_cast<void*>(bytes))) {}

  uint64_t operator[](const char* name) const;
  void set(const char* name, uint64_t value) const;
  Fields inner(const char* name) const;
  uint8_t* bytes(const char* name = "") const;
  size_t size() const;
  // Every field that is not 0, as name=value, and every set bit of the first `length` bytes that has no name.
  std::string describe(size_t length) const;

 private:
  std::string structure_;
  uint8_t* bytes_;
};

inline void set_all(const Fields& fields, std::initializer_list<std::pair<const char*, uint64_t>> values) {
  for (const auto& [name, value] : values) fields.set(name, value);
}

struct Request {
  Context* context;
  DevxObject* object;  // the one that it is about, or that it has made
  Fields in, out;
};

// Fails a command as firmware does. The syndrome is the line of the check.
#define FIRMWARE(condition, status, ...)                                        \
  if (!(condition)) throw connectx::Refusal {                                   \
      EREMOTEIO, connectx::text(__VA_ARGS__), CMD_STAT_##status##_ERR, __LINE__ \
    }

// firmware_queries.cc
void query_capabilities(Request& request);
void query_roce_address(Request& request);
void query_lag(Request& request);
void allocate_counters(Request& request);

// firmware_queues.cc
void create_cq(Request& request);
void query_cq(Request& request);
void create_qp(Request& request);
void change_qp(Request& request);
void query_qp(Request& request);

}  // namespace connectx
