#pragma once

#include "cpu/layout/panel.h"
#include "lockstep/plugin/batch.h"
#include "lockstep/plugin/program.h"

namespace lockstep::cpu {

static_assert(kBlockTokens == kPanelWidth);

/// One head's part of a KV block, as panels for the matrix kernels. First come the keys, whose
/// outputs are the block's tokens; then the values, whose outputs are 32 elements of the head each.
/// A latent cache has only the keys, and its value panels are made from them when needed.
///
/// In FP8 the panels are lines of codes, as in coded_panel.h, without scales.
struct KvLayout {
  explicit constexpr KvLayout(const KvShape& shape)
      : dtype(shape.dtype),
        is_latent(shape.latent_dim > 0),
        is_fp8(shape.is_fp8),
        key_dim(shape.head_dim),
        value_dim(is_latent ? shape.latent_dim : shape.head_dim),
        key_lines(panel_lines(dtype, key_dim)),
        value_lines(panel_lines(dtype, kBlockTokens)),
        key_bytes(round_up(key_lines * line_bytes(), kLineBytes)),
        value_panel_bytes(value_lines * line_bytes()),
        value_panels(panel_count(value_dim)) {}

  /// What the cache holds for each line that a tile multiplies.
  constexpr int64_t line_bytes() const { return is_fp8 ? kLineBytes / 2 : kLineBytes; }
  constexpr size_t value_offset() const { return is_latent ? 0 : key_bytes; }
  constexpr size_t head_bytes() const {
    return key_bytes + (is_latent ? 0 : value_panels * value_panel_bytes);
  }

  /// Call it before a block's first token is written. Attention gives the unwritten slots the
  /// weight 0, and 0 times a stale NaN is NaN.
  void clear_values(std::byte* head) const;
  /// Prefetches what writing the keys and values of some slots will touch.
  void claim_slots(const std::byte* head, size_t slot, int count) const;
  /// These take a row in the cache's dtype.
  void write_key(std::byte* head, size_t slot, const std::byte* key) const;
  void write_value(std::byte* head, size_t slot, const std::byte* value) const;

  /// Makes a latent cache's value panel in `room`, from the lines of the keys that hold it.
  const std::byte* transpose_keys(const std::byte* lines, size_t count, std::byte* room) const;

  Dtype dtype;
  bool is_latent;
  bool is_fp8;
  int64_t key_dim;
  int64_t value_dim;
  int64_t key_lines;
  int64_t value_lines;
  size_t key_bytes;
  size_t value_panel_bytes;
  size_t value_panels;
};

}  // namespace lockstep::cpu
