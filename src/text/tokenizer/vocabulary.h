#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json/json.h"
#include "lockstep/request.h"

namespace lockstep::text {

/// Tokens by id and ids by token, in three flat arrays: a map of strings would be five times the
/// size.
class Vocabulary {
 public:
  /// An object of tokens and their ids.
  explicit Vocabulary(const Json& tokens);

  std::optional<TokenId> find(std::string_view token) const;
  std::optional<std::string_view> spelling(TokenId id) const;
  /// The number of tokens. Ids may have gaps.
  size_t size() const { return size_; }

 private:
  static constexpr uint32_t kAbsent = UINT32_MAX;
  static constexpr TokenId kEmptySlot = -1;

  struct Extent {
    uint32_t offset = kAbsent;
    uint32_t size = 0;
  };

  /// The slot that holds `token`, or the empty one where it belongs.
  size_t slot_of(std::string_view token) const;

  std::string characters_;
  std::vector<Extent> extents_;  // By id.
  std::vector<TokenId> slots_;   // A hash table with linear probing.
  size_t size_ = 0;
};

/// Throws InvalidArgument unless the value can be a token's id.
TokenId token_id_of(const Json& value);

}  // namespace lockstep::text
