#pragma once

#include <span>
#include <unordered_map>
#include <vector>

#include "base/hash.h"
#include "worker/peers/messages.h"

namespace lockstep::engine {

/// What the router remembers of the KV blocks that one replica has computed. It may be out of date,
/// which costs time and changes no output.
class PrefixIndex {
 public:
  /// The end of a sequence of tokens.
  struct Tip {
    uint64_t last_block = 0;
    std::vector<TokenId> rest;  ///< Less than a block.
  };

  /// The longest known prefix of a prompt.
  struct Match {
    size_t blocks = 0;
    RequestId last_user = 0;  ///< These two are of its last block.
    int forks = 0;            ///< The different blocks that have followed it.
  };

  /// A prompt's full blocks, each by a hash of all that its KV depends on.
  struct Path {
    Path() = default;
    explicit Path(const worker::Submit& request);

    std::vector<uint64_t> blocks;
    Tip tip;
  };

  /// It keeps at least this many of the latest blocks, and at most twice as many.
  explicit PrefixIndex(size_t capacity) : capacity_(capacity) {}

  Match match(const Path& path) const;
  void add(const Path& path, RequestId user);
  void extend(Tip& tip, std::span<const TokenId> tokens, RequestId user);

 private:
  struct Block {
    RequestId last_user = 0;
    int forks = 0;
  };

  Block* find(uint64_t hash);
  const Block* find(uint64_t hash) const;
  void touch(uint64_t hash, uint64_t parent, RequestId user);

  size_t capacity_;
  std::unordered_map<uint64_t, Block> recent_;
  std::unordered_map<uint64_t, Block> older_;
};

}  // namespace lockstep::engine
