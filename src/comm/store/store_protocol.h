#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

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

  // Lockstep's own, for a client that has been told to prove itself.
  kChallenge = 0xF0,  ///< -> blob
  kProve,             ///< blob -> u8 kAdmitted or kRefused
};

/// A client checks for this key first. It is present if the store wants a proof of the job's secret
/// before all else. torch's store, which would hang up at a verb of ours, finds it absent.
inline constexpr std::string_view kGateKey = "lockstep-gate";

/// What the client signs.
inline std::string statement(const std::string& challenge) { return "store " + challenge; }

inline constexpr uint32_t kMagic = 0x3C85F7CE;
inline constexpr uint8_t kPresent = 0;
inline constexpr uint8_t kAbsent = 1;
inline constexpr uint8_t kCancelled = 1;
inline constexpr uint8_t kAdmitted = 0;
inline constexpr uint8_t kRefused = 1;
inline constexpr size_t kMaxBlobBytes = size_t{8} << 20;

}  // namespace lockstep::comm::store_protocol
