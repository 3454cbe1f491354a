#pragma once

#include <memory>
#include <span>
#include <string>

#include "lockstep/plugin/batch.h"

namespace lockstep::sched {

inline void allow_token(std::span<MaskWord> mask, TokenId token) {
  mask[token / kMaskWordBits] |= MaskWord{1} << token % kMaskWordBits;
}

inline void ban_token(std::span<MaskWord> mask, TokenId token) {
  mask[token / kMaskWordBits] &= ~(MaskWord{1} << token % kMaskWordBits);
}

/// Which tokens one sample may draw next, as a function of its output alone.
class TokenFilter {
 public:
  virtual ~TokenFilter() = default;

  /// Any number of threads may clone one filter at once.
  virtual std::unique_ptr<TokenFilter> clone() const = 0;
  /// After a token that it would not allow, such as a wrong draft, it may allow nothing.
  virtual void append(TokenId token) = 0;
  /// Returns whether the output is a whole text of its grammar. No bit past the vocabulary is set.
  virtual bool write_mask(std::span<MaskWord> mask) = 0;
  /// Why its grammar has failed, if it has.
  virtual std::string error() const = 0;
};

/// A filter, or none, that is copied with its owner.
class OwnedFilter {
 public:
  OwnedFilter() = default;
  explicit OwnedFilter(const TokenFilter* original)
      : filter_(original != nullptr ? original->clone() : nullptr) {}
  OwnedFilter(const OwnedFilter& other) : OwnedFilter(other.filter_.get()) {}
  OwnedFilter(OwnedFilter&&) = default;
  OwnedFilter& operator=(OwnedFilter other) {
    filter_.swap(other.filter_);
    return *this;
  }

  explicit operator bool() const { return filter_ != nullptr; }
  TokenFilter* operator->() const { return filter_.get(); }

 private:
  std::unique_ptr<TokenFilter> filter_;
};

}  // namespace lockstep::sched
