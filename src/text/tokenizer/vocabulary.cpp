#include "text/tokenizer/vocabulary.h"

#include <bit>
#include <functional>

#include "base/error.h"

namespace lockstep::text {

TokenId token_id_of(const Json& value) {
  // Tables are indexed by id, so a wild one must not size them.
  constexpr int64_t kLimit = 1 << 24;
  const int64_t id = value.as_int();
  if (id < 0 || id >= kLimit)
    fail<InvalidArgument>("the token id {} is not in [0, {})", id, kLimit);
  return static_cast<TokenId>(id);
}

Vocabulary::Vocabulary(const Json& tokens) : size_(tokens.as_object().size()) {
  slots_.assign(std::bit_ceil(2 * size_ + 1), kEmptySlot);
  extents_.reserve(size_);
  for (const auto& [token, value] : tokens.as_object()) {
    const TokenId id = token_id_of(value);
    if (spelling(id)) fail<InvalidArgument>("two tokens have the id {}", id);
    if (characters_.size() + token.size() >= kAbsent) {
      fail<InvalidArgument>("the vocabulary is larger than 4 GB");
    }
    if (id >= std::ssize(extents_)) extents_.resize(id + 1);
    extents_[id] = {static_cast<uint32_t>(characters_.size()), static_cast<uint32_t>(token.size())};
    characters_ += token;
    slots_[slot_of(token)] = id;
  }
  characters_.shrink_to_fit();
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
  const TokenId id = slots_[slot_of(token)];
  return id == kEmptySlot ? std::nullopt : std::optional(id);
}

std::optional<std::string_view> Vocabulary::spelling(TokenId id) const {
  if (id < 0 || id >= std::ssize(extents_) || extents_[id].offset == kAbsent) return std::nullopt;
  return std::string_view(characters_).substr(extents_[id].offset, extents_[id].size);
}

size_t Vocabulary::slot_of(std::string_view token) const {
  const size_t mask = slots_.size() - 1;
  size_t slot = std::hash<std::string_view>()(token) & mask;
  while (slots_[slot] != kEmptySlot && spelling(slots_[slot]) != token) slot = (slot + 1) & mask;
  return slot;
}

}  // namespace lockstep::text
