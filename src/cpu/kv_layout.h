#pragma once

#include "cpu/panel.h"
#include "lockstep/plugin/batch.h"

namespace lockstep::cpu {

static_assert(kBlockTokens == kPanelWidth);

/// One head's part of a KV block, as panels for the matrix kernels. First come the keys, whose
/// outputs are the block's tokens; then the values, whose outputs are 32 elements of the head each.
struct KvLayout {
  constexpr KvLayout(Dtype dtype, int head_dim)
      : key_bytes(panel_bytes(dtype, head_dim)),
        value_panel_bytes(panel_bytes(dtype, kBlockTokens)),
        value_panels(panel_count(head_dim)) {}

  constexpr size_t value_bytes() const { return value_panels * value_panel_bytes; }
  constexpr size_t head_bytes() const { return key_bytes + value_bytes(); }

  size_t key_bytes;
  size_t value_panel_bytes;
  size_t value_panels;
};

}  // namespace lockstep::cpu
