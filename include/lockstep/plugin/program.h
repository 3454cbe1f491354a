#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <variant>
#include <vector>

#include "lockstep/tensor.h"

namespace lockstep {

/// A platform's handle for some of its memory. Only the platform knows the address.
enum class Buffer : uint64_t {};

struct Location {
  Buffer buffer{};
  size_t offset = 0;

  Location operator+(size_t bytes) const { return {buffer, offset + bytes}; }
};

/// A rank's share of a parameter, packed as its platform likes. It is a vector or a matrix
/// [outputs, inputs], and its values are rounded to `dtype`.
struct Weight {
  Location location;
  Dtype dtype = Dtype::kF32;
  Shape shape;
};

/// One layer's keys and values. Block b starts at `location + b * block_stride`, is
/// Platform::kv_block_bytes() long, and is laid out as the platform likes.
struct KvCache {
  Location location;
  size_t block_stride = 0;
  Dtype dtype = Dtype::kF32;
  int heads = 0;
  int head_dim = 0;
};

/// A matrix that one op computes and later ones read: an index into Program::values.
enum class Value : int32_t {};

struct ValueType {
  Dtype dtype = Dtype::kF32;
  int64_t width = 0;  ///< May be 0, on a rank whose share is empty.
  /// Has only this rank's share of the batch's rows, of which the first (rows mod size) ranks have
  /// one more.
  bool own_rows = false;
};

/// The ops, each with its inputs. Values are float32, except that those marked "compute" have the
/// dtype of the matrices. All arithmetic is float32.
namespace op {

/// () -> the table's row for each token, or -0.0 if another rank has that token.
struct Embed {
  Weight table;
  int64_t first_token = 0;
};

/// (a, b) -> a + b
struct Add {};

/// (x) -> compute: x / sqrt(mean(x^2) + epsilon) * scale
struct RmsNorm {
  Weight scale;
  float epsilon = 0;
};

/// (compute x) -> x matrix^T + bias
struct Linear {
  Weight matrix;
  std::optional<Weight> bias;
};

/// (gate, up) -> compute: silu(gate) * up
struct GatedSilu {};

/// () -> the cosines, then the sines, of float32(position * frequency)
struct RotaryAngles {
  std::vector<float> frequencies;
};

/// (q, k, v, angles) -> compute: the rotated q. Writes the rotated k, and v, to the cache. Element
/// i of a head turns with element i + head_dim / 2, after the head's norm if there is one.
struct RotaryKvWrite {
  KvCache cache;
  std::optional<RmsNorm> query_norm;
  std::optional<RmsNorm> key_norm;
};

/// (compute q) -> compute: causal attention over the cache. Query head h reads the cache's head
/// (first_head + h) / group_size.
struct PagedAttention {
  KvCache cache;
  int first_head = 0;
  int group_size = 1;
  float scale = 1;
};

/// (x) -> nothing. Keeps the rows, densely, for another program.
struct StoreRows {
  Location destination;
};

/// () -> the stored row that each sample names.
struct GatherRows {
  Location source;
};

/// (logits) or (logits, logits after a host's processor) -> nothing. Writes a SampleResult per row.
/// Each row also has logprobs_room() TokenLogprob: its listed tokens, then its best.
struct Sample {
  Location results;
  Location logprobs;
};

/// (x) -> the sum over the ranks. Recorded only where all terms but one are -0.0, so it is exact.
struct AllReduce {};

/// (x) -> every rank's x, side by side.
struct AllGather {
  std::vector<int64_t> widths;
};

/// (x) -> this rank's own rows of every rank's x, side by side.
struct AllToAll {
  std::vector<int64_t> widths;
};

}  // namespace op

using Operation =
    std::variant<op::Embed, op::Add, op::RmsNorm, op::Linear, op::GatedSilu, op::RotaryAngles,
                 op::RotaryKvWrite, op::PagedAttention, op::StoreRows, op::GatherRows, op::Sample,
                 op::AllReduce, op::AllGather, op::AllToAll>;

struct Op {
  Operation operation;
  std::vector<Value> inputs;
  std::optional<Value> output;
};

/// One rank's part of a computation, as a list of coarse ops.
struct Program {
  std::vector<Op> ops;
  std::vector<ValueType> values;
  int max_rows = 0;
  int rank = 0;  ///< In the group that the collectives run on.
  int group_size = 1;

  const ValueType& type(Value value) const { return values[static_cast<size_t>(value)]; }
};

}  // namespace lockstep
