#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/export.h"

namespace lockstep {

/// The key-value store in which ranks find each other. Any thread may call it. Every method throws
/// CommError if the store is lost or doesn't answer within the timeout.
class LOCKSTEP_API Store {
 public:
  virtual ~Store() = default;

  /// Values are at most 8 MiB.
  virtual void set(std::string_view key, std::string_view value) = 0;
  virtual void append(std::string_view key, std::string_view value) = 0;
  /// Waits until the key exists.
  virtual std::string get(std::string_view key) = 0;
  /// Adds to a counter that starts at 0 and is stored as decimal text. Returns the sum.
  virtual int64_t add(std::string_view key, int64_t amount) = 0;
  /// Stores `desired` if the value is `expected`; an empty `expected` also matches a missing key.
  /// Returns the value afterwards, or `expected` if there is none.
  virtual std::string compare_set(std::string_view key, std::string_view expected,
                                  std::string_view desired) = 0;
  virtual bool contains(std::string_view key) = 0;
  /// Returns whether the key existed.
  virtual bool remove(std::string_view key) = 0;
};

}  // namespace lockstep
