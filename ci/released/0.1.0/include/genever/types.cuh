// Integer names and warp constants for all device code.
#pragma once

namespace genever {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// Sixteen aligned bytes: the widest access, and one segment of a work request.
struct alignas(16) Segment {
  u32 x, y, z, w;
};

constexpr u32 kWarp = 32;
constexpr u32 kAllLanes = 0xffffffff;

}  // namespace genever
