#include "engine/requests/prefix_index.h"

#include <utility>

#include "lockstep/plugin/batch.h"

namespace lockstep::engine {
namespace {

uint64_t hash_block(uint64_t previous, std::span<const TokenId> tokens) {
  return hash_bytes({reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()}, {previous})
      .low;
}

}  // namespace

PrefixIndex::Path::Path(const worker::Submit& request) {
  uint64_t hash = hash_bytes(request.lora, hash_bytes(request.cache_salt)).low;
  std::span<const TokenId> rest = request.prompt;
  auto image = request.images.begin();
  for (int end = kBlockTokens; rest.size() >= kBlockTokens; end += kBlockTokens) {
    for (; image != request.images.end() && image->tile_positions.front() < end; ++image)
      hash = hash_combine(hash, image->hash.low);
    blocks.push_back(hash = hash_block(hash, rest.first(kBlockTokens)));
    rest = rest.subspan(kBlockTokens);
  }
  for (; image != request.images.end(); ++image) hash = hash_combine(hash, image->hash.low);
  tip = {hash, {rest.begin(), rest.end()}};
}

const PrefixIndex::Block* PrefixIndex::find(uint64_t hash) const {
  for (const auto* generation : {&recent_, &older_}) {
    if (const auto found = generation->find(hash); found != generation->end())
      return &found->second;
  }
  return nullptr;
}

PrefixIndex::Block* PrefixIndex::find(uint64_t hash) {
  return const_cast<Block*>(std::as_const(*this).find(hash));
}

PrefixIndex::Match PrefixIndex::match(const Path& path) const {
  Match longest;
  for (const uint64_t hash : path.blocks) {
    const Block* block = find(hash);
    if (block == nullptr) break;
    longest = {longest.blocks + 1, block->last_user, block->forks};
  }
  return longest;
}

void PrefixIndex::add(const Path& path, RequestId user) {
  uint64_t parent = 0;
  for (const uint64_t hash : path.blocks) touch(hash, std::exchange(parent, hash), user);
}

void PrefixIndex::extend(Tip& tip, std::span<const TokenId> tokens, RequestId user) {
  for (const TokenId token : tokens) {
    // Only now, since the KV of a sample's last token is never computed.
    if (tip.rest.size() == kBlockTokens) {
      const uint64_t hash = hash_block(tip.last_block, tip.rest);
      touch(hash, std::exchange(tip.last_block, hash), user);
      tip.rest.clear();
    }
    tip.rest.push_back(token);
  }
}

void PrefixIndex::touch(uint64_t hash, uint64_t parent, RequestId user) {
  const Block* known = find(hash);
  const int forks = known != nullptr ? known->forks : 0;
  if (Block* before = known == nullptr ? find(parent) : nullptr) ++before->forks;
  if (recent_.size() >= capacity_) older_ = std::exchange(recent_, {});
  recent_[hash] = {user, forks};
}

}  // namespace lockstep::engine
