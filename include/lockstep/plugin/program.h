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
/// [outputs, inputs], and its values are rounded to `dtype`. An int8 matrix has a scale for each
/// output, and is written and read in whole rows of floating values.
struct Weight {
  Location location;
  Dtype dtype = Dtype::kF32;
  Shape shape;
};

/// What one layer keeps of a token.
struct KvShape {
  Dtype dtype = Dtype::kF32;
  int heads = 0;
  int head_dim = 0;
  /// If not 0, no values are stored: they are the first `latent_dim` elements of the keys.
  int latent_dim = 0;
};

/// One layer's keys and values. Block b starts at `location + b * block_stride`, is
/// Platform::kv_block_bytes() long, and is laid out as the platform likes.
struct KvCache : KvShape {
  Location location;
  size_t block_stride = 0;
};

/// A matrix that one op computes and later ones read: an index into Program::values.
enum class Value : int32_t {};

struct ValueType {
  Dtype dtype = Dtype::kF32;
  int64_t width = 0;  ///< May be 0, on a rank whose share is empty.
  /// Has a row for each of Batch::output_rows, and not for each token or sample.
  bool output_rows = false;
  /// Has only this rank's share of its rows, of which the first (rows mod size) ranks have one
  /// more.
  bool own_rows = false;
};

/// The ops, each with its inputs. Values are float32, except that those marked "compute" have the
/// engine's dtype. An "operand" is a compute value, or its Quantize if the matrices are int8. All
/// other arithmetic is float32.
namespace op {

/// () -> the table's row for each token, or -0.0 if another rank has that token.
struct Embed {
  Weight table;
  int64_t first_token = 0;
  std::optional<Location> slots;  ///< TokenSlot entries, if a batch may have token_in_slot().
};

/// (a, b) -> a + b
struct Add {};

/// (x) -> x * factor
struct Scale {
  float factor = 1;
};

/// (compute a, compute b) -> compute: the two side by side.
struct Concat {};

/// (x) -> compute: x, rounded.
struct Cast {};

/// (compute x) -> x as int8, with scales that depend on its own row alone.
struct Quantize {};

/// (x) -> compute or float32: x / sqrt(mean(x^2) + epsilon) * scale
struct RmsNorm {
  Weight scale;
  float epsilon = 0;
};

/// (x) -> compute or float32: (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias
struct LayerNorm {
  Weight scale;
  Weight bias;
  float epsilon = 0;
};

/// (operand x) -> x matrix^T + bias
///
/// With adapters it takes (operand x, compute x). To each row that runs with one of them it then
/// adds scale * compute(x a^T) b^T, and it leaves the other rows' bits alone.
struct Linear {
  /// Its matrices have the compute dtype.
  struct Adapter {
    int32_t id = 0;  ///< As in Chunk::adapter and SampleRow::adapter.
    Weight a;        ///< [rank, inputs]
    Weight b;        ///< [outputs, rank]
    float scale = 1;
  };

  Weight matrix;
  std::optional<Weight> bias;
  std::vector<Adapter> adapters;
};

/// (x) -> compute: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
struct Gelu {};

/// (gate, up) -> compute: silu(gate) * up
struct GatedSilu {};

/// () -> the cosines, then the sines, of float32(position * frequency), times `scale`
struct RotaryAngles {
  std::vector<float> frequencies;
  float scale = 1;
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

/// (q, k, v) -> compute: every row attends to all rows of the batch, after the three are rounded to
/// the compute dtype. It has no cache, and as many key heads as query heads.
struct FullAttention {
  int head_dim = 0;
  float scale = 1;
};

/// (q, kv, angles) -> compute: causal attention in DeepSeek's absorbed form, a value for each head.
///
/// A row of kv is a latent, which is normalised, and a key, which is rotated; the cache gets both.
/// Each head of q has a plain part, which `to_latent` takes to the latent's space, and a rotated
/// one.
struct LatentAttention {
  struct Head {
    Weight to_latent;    ///< [latent, plain part]
    Weight from_latent;  ///< [value, latent]
  };

  KvCache cache;
  RmsNorm latent_norm;
  std::vector<Head> heads;
  bool rotates_neighbours = true;  ///< Or else element i turns with element i + half.
  float scale = 1;
};

/// (logits) -> the `top_k` chosen experts' numbers, best first, and then their weights. Ties go to
/// the lower number.
struct Route {
  enum class Score : uint8_t { kSoftmax, kSigmoid };

  Score score = Score::kSoftmax;
  int top_k = 1;
  std::optional<Weight> bias;  ///< Added to the scores for choosing, but not for weighing.
  /// Experts form equal groups, and only the best `kept_groups` count. A group is as good as the
  /// sum of its `group_top` best scores.
  int groups = 1;
  int kept_groups = 1;
  int group_top = 1;
  bool normalises = false;  ///< Makes the weights add up to 1, before they are scaled.
  float scale = 1;
};

/// (operand x, routes) -> own rows: the sum, in routing order, of weight * down(silu(gate(x)) *
/// up(x)). Every rank of the expert group launches it, with or without rows.
///
/// That group is cut into runs of ranks, one for each of the `slot_counts`. The members of a run
/// hold parts of the same slots, cut by output rows.
struct Experts {
  struct Slot {
    Weight gate;
    Weight up;
    Weight down;
  };

  int experts = 0;
  std::vector<Slot> slots;            ///< This rank's.
  std::vector<int64_t> slot_counts;   ///< Of each run.
  std::vector<int64_t> inner_widths;  ///< Of gate and up, for each member of a run.
  std::vector<int64_t> outer_widths;  ///< Of down, likewise.
  int rank = 0;                       ///< In the expert group.
  Location placement;  ///< An int32 for each slot of the group: its expert. Each expert has a slot.
  Location load;       ///< An int64 for each slot of the group, which grows by its rows.
};

/// (x) -> the rows that Batch::output_rows names.
struct SelectRows {};

/// (x) -> nothing. Keeps the rows, densely, for another program.
struct StoreRows {
  Location destination;
};

/// () -> the stored row that each sample names, or that Batch::source_rows names for each token.
struct GatherRows {
  Location source;
};

/// (x) -> x, but the stored row for each token for which Batch::source_rows names one. That list is
/// empty, or has kNoRow for the other tokens.
struct ReplaceRows {
  Location source;
};

/// (logits) or (logits, logits after a host's processor) -> nothing. Writes a SampleResult per row.
/// Each row also has logprobs_room() TokenLogprob: its listed tokens, then its best.
///
/// With `slots` a row is drawn at SampleRow::place(), and the op has an output: each row's token,
/// as one float32.
struct Sample {
  Location results;
  Location logprobs;
  std::optional<Location> slots;
};

/// (every sample's token) -> nothing. Does SampleRow::keep() for each.
struct KeepTokens {
  Location slots;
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

/// (own rows x) -> every rank's rows.
struct JoinRows {};

}  // namespace op

using Operation =
    std::variant<op::Embed, op::Add, op::Scale, op::Concat, op::Cast, op::Quantize, op::RmsNorm,
                 op::LayerNorm, op::Linear, op::Gelu, op::GatedSilu, op::RotaryAngles,
                 op::RotaryKvWrite, op::PagedAttention, op::FullAttention, op::LatentAttention,
                 op::Route, op::Experts, op::SelectRows, op::StoreRows, op::GatherRows,
                 op::ReplaceRows, op::Sample, op::KeepTokens, op::AllReduce, op::AllGather,
                 op::AllToAll, op::JoinRows>;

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
