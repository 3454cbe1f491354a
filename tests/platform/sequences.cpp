#include "platform/sequences.h"

#include <set>

#include "base/range.h"

namespace lockstep::conformance {

KvCache Sequences::add_cache(const KvShape& shape, int window) {
  const size_t bytes = rig_.platform().kv_block_bytes(shape);
  window_ = std::max(window_, window);
  return caches_.emplace_back(
      KvCache{shape, rig_.poisoned(3 * bytes * kBlocks) + bytes, 3 * bytes, window});
}

RecurrentState Sequences::add_state(int64_t floats) {
  const size_t bytes = round_up(floats * int64_t{sizeof(float)}, 256);
  const RecurrentState state{rig_.poisoned(2 * bytes * kSlots) + bytes, 2 * bytes};
  return states_.emplace_back(state, bytes).first;
}

int Sequences::first_live_block(const Sequence& sequence) const {
  return first_key(sequence.length, window_) / kBlockTokens;
}

void Sequences::poison_dead_blocks() {
  std::set<int32_t> dead;
  for (const auto& [number, s] : sequences_) dead.insert(s.blocks.begin(), s.blocks.end());
  for (const auto& [number, s] : sequences_) {
    for (const int32_t block : std::span(s.blocks).subspan(first_live_block(s))) dead.erase(block);
  }
  for (const KvCache& cache : caches_) {
    if (cache.window == 0) continue;
    const std::vector nan(rig_.platform().kv_block_bytes(cache), std::byte{0xFF});
    for (const int32_t block : dead)
      rig_.platform().upload(cache.location + block_in(window_, block) * cache.block_stride, nan);
  }
}

void Sequences::step(const Step& work) {
  poison_dead_blocks();
  std::vector<TokenId> tokens;
  std::vector<Chunk> chunks;
  std::vector<int32_t> table;
  for (const auto& [number, rows] : work) {
    Sequence& sequence = sequences_[number];
    const int first_live = first_live_block(sequence);
    Chunk& chunk = chunks.emplace_back(Chunk{.first_row = static_cast<int32_t>(tokens.size()),
                                             .rows = rows,
                                             .position = sequence.length,
                                             .table_offset = static_cast<int32_t>(table.size()),
                                             .state = slot_of(number)});
    for (int i = 0; i < rows; ++i) tokens.push_back((sequence.length++ * 7 + number) % kMaxRows);
    while (std::ssize(sequence.blocks) < ceil_div(sequence.length, kBlockTokens))
      sequence.blocks.push_back(new_block());
    table.insert(table.end(), sequence.blocks.begin(), sequence.blocks.end());
    chunk.window_table_offset = static_cast<int32_t>(table.size());
    for (int i = 0; window_ > 0 && i < std::ssize(sequence.blocks); ++i)
      table.push_back(block_in(window_, sequence.blocks[std::max(i, first_live)]));
  }
  rig_.launch({.tokens = tokens, .chunks = chunks, .block_table = table});
}

void Sequences::fork(int parent, int child) {
  const auto copy = [&](Location start, size_t stride, int to, int from, size_t bytes) {
    rig_.platform().copy(start + to * stride, start + from * stride, bytes);
  };
  int32_t& last = (sequences_[child] = sequences_[parent]).blocks.back();
  const int32_t source = std::exchange(last, new_block());
  for (const KvCache& cache : caches_) {
    copy(cache.location, cache.block_stride, block_in(cache.window, last),
         block_in(cache.window, source), rig_.platform().kv_block_bytes(cache));
  }
  for (const auto& [state, bytes] : states_)
    copy(state.location, state.slot_stride, slot_of(child), slot_of(parent), bytes);
}

void expect_same_last_row(Dtype compute, const std::function<void(Rig&, Sequences&)>& record,
                          int64_t width, const std::vector<std::vector<Sequences::Step>>& jobs) {
  std::vector<float> first;
  for (const std::vector<Sequences::Step>& steps : jobs) {
    Rig rig(make_tested_platform(), {}, compute);
    Sequences sequences(rig);
    record(rig, sequences);
    for (const Sequences::Step& step : steps) sequences.step(step);
    const auto& [values, tolerance] = rig.results().back();
    const std::vector<float> row(values.end() - width, values.end());
    if (first.empty()) first = row;
    const double limit = rig.platform().traits().keeps_same_bits ? 0 : tolerance;
    for (int64_t i = 0; i < width; ++i)
      ASSERT_NEAR(row[i], first[i], limit) << "in job " << &steps - jobs.data();
  }
}

}  // namespace lockstep::conformance
