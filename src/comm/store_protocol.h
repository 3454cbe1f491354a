#pragma once

#include <cstddef>
#include <cstdint>

/// The protocol of torch's TCPStore. A request is an opcode and its arguments, in the encoding of
/// base/wire.h: integers are little-endian, and a blob or list is a u64 length and its items.
namespace lockstep::comm::store_protocol {

enum class Verb : uint8_t {
  kValidate,    ///< u32 kMagic. Must come first.
  kSet,         ///< key, value
  kCompareSet,  ///< key, expected, desired -> blob
  kGet,         ///< key -> blob. Doesn't wait.
  kAdd,         ///< key, i64 -> i64
  kCheck,       ///< keys -> u8 kPresent or kAbsent
  kWait,        ///< keys -> u8 kPresent, once all exist
  kCount,       ///< -> i64
  kDelete,      ///< key -> i64
  kAppend,      ///< key, value
  kMultiGet,    ///< keys -> a blob for each
  kMultiSet,    ///< u64 n, n times a key and a value
  kCancelWait,  ///< -> u8 kCancelled, perhaps after the wait's own answer
  kPing,        ///< u32 -> the same
};

inline constexpr uint32_t kMagic = 0x3C85F7CE;
inline constexpr uint8_t kPresent = 0;
inline constexpr uint8_t kAbsent = 1;
inline constexpr uint8_t kCancelled = 1;
inline constexpr size_t kMaxBlobBytes = size_t{8} << 20;

}  // namespace lockstep::comm::store_protocol
