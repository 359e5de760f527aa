#include "command.h"

extern "C" {
#include "fields.h"
}

namespace connectx {
namespace {

const field& field_of(const std::string& structure, const char* name) {
  static std::mutex lock;
  static auto& known = *new std::map<std::string, field>;
  std::lock_guard guard(lock);
  const auto [entry, is_new] = known.try_emplace(*name ? structure + "." + name : structure);
  if (is_new && !find_field(entry->first.c_str(), &entry->second)) {
    fprintf(stderr, "virtual ConnectX: mlx5_ifc.h has no %s\n", entry->first.c_str());
    abort();
  }
  return entry->second;
}

bool bit_at(const uint8_t* bytes, unsigned bit) { return bytes[bit / 8] & 0x80 >> bit % 8; }

void put_bit(uint8_t* bytes, unsigned bit, bool value) {
  bytes[bit / 8] = (bytes[bit / 8] & ~(0x80 >> bit % 8)) | value << (7 - bit % 8);
}

// Describes the named fields, and clears them.
void take_fields(const std::string& structure, const std::string& prefix, uint8_t* bytes, unsigned start,
                 std::string& out) {
  for (const field* member = all_fields; member->structure; member++) {
    if (!*member->name || structure != member->structure) continue;
    const unsigned first = start + member->offset;
    if (member->type) {
      take_fields(member->type, prefix + member->name + ".", bytes, first, out);
      continue;
    }
    std::string digits;
    for (unsigned left = member->bits, digit = 0; left--;) {
      const unsigned bit = first + member->bits - 1 - left;
      digit = digit << 1 | bit_at(bytes, bit);
      put_bit(bytes, bit, false);
      if (left % 4 == 0 && (digit || !digits.empty())) digits += "0123456789abcdef"[std::exchange(digit, 0)];
    }
    if (!digits.empty() && prefix + member->name != "opcode") out += " " + prefix + member->name + "=0x" + digits;
  }
}

}  // namespace

uint64_t Fields::operator[](const char* name) const {
  const field& found = field_of(structure_, name);
  uint64_t value = 0;
  for (unsigned i = 0; i < found.bits; i++) value = value << 1 | bit_at(bytes_, found.offset + i);
  return value;
}

void Fields::set(const char* name, uint64_t value) const {
  const field& found = field_of(structure_, name);
  for (unsigned i = found.bits; i--; value >>= 1) put_bit(bytes_, found.offset + i, value & 1);
}

Fields Fields::inner(const char* name) const { return {field_of(structure_, name).type, bytes(name)}; }
uint8_t* Fields::bytes(const char* name) const { return bytes_ + field_of(structure_, name).offset / 8; }
size_t Fields::size() const { return field_of(structure_, "").bits / 8; }

std::string Fields::describe(size_t length) const {
  std::vector<uint8_t> rest(bytes_, bytes_ + length);
  rest.resize(std::max(length, size()));
  std::string out;
  take_fields(structure_, "", rest.data(), 0, out);
  for (unsigned bit = 0; bit < 8 * length; bit++)
    if (bit_at(rest.data(), bit)) out += text(" unnamed_bit_%#x=0x1", bit);
  return out.erase(0, 1);
}

extern "C" bool virtual_connectx_field(const char* name, unsigned* offset, unsigned* bits) {
  field found;
  return find_field(name, &found) && (*offset = found.offset, *bits = found.bits, true);
}

}  // namespace connectx
