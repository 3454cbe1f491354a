#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "lockstep/error.h"
#include "lockstep/plugin/coding.h"
#include "lockstep/tensor.h"

namespace lockstep {

/// A platform's handle for some of its memory. Only the platform knows the address.
enum class Buffer : uint64_t {};

struct Location {
  Buffer buffer{};
  size_t offset = 0;

  Location operator+(size_t bytes) const { return {buffer, offset + bytes}; }
};

/// A rank's share of a parameter, in a layout that its platform chooses. It is a vector or a matrix
/// [outputs, inputs], and its values are rounded to `dtype`. An int8 matrix has a scale for each
/// output, and is written and read in whole rows of floating values.
struct Weight {
  Location location;
  Dtype dtype = Dtype::kF32;
  Shape shape;
  /// Only the matrices of products may be coded. `dtype` is then what they are decoded to.
  Coding coding = Coding::kNone;
  int lead_rows = 0;  ///< Those of its first block that come before the share.
};

/// What one layer keeps of a token.
struct KvShape {
  Dtype dtype = Dtype::kF32;
  int heads = 0;
  int head_dim = 0;
  /// If not 0, no values are stored: they are the first `latent_dim` elements of the keys.
  int latent_dim = 0;
  /// Each element is kept as its nearest E4m3, without a scale, and read as that value in `dtype`.
  bool is_fp8 = false;
};

/// One layer's keys and values. Block b starts at `location + b * block_stride`, is
/// Platform::kv_block_bytes() long, and is laid out as the platform likes.
struct KvCache : KvShape {
  Location location;
  size_t block_stride = 0;
  /// If not 0, a query sees only this many keys, of which its own is the last. Such a cache has
  /// blocks of its own, which Chunk::window_table_offset leads to.
  int window = 0;
};

/// What one op remembers of each sequence. Slot s starts at `location + s * slot_stride`, holds the
/// op's state_floats() float32, and is laid out as the platform likes. The op updates the slot
/// Chunk::state in place, and a chunk at position 0 starts from zeros whatever its slot holds.
///
/// It takes a chunk's rows one by one, so their bits cannot depend on where chunks end.
struct RecurrentState {
  Location location;
  size_t slot_stride = 0;
};

/// A matrix that one op computes and later ones read: an index into Program::values.
enum class Value : int32_t {};

struct ValueType {
  Dtype dtype = Dtype::kF32;
  int64_t width = 0;  ///< May be 0, on a rank whose share is empty.
  /// Has a row for each of Batch::output_rows, and not for each token or sample.
  bool output_rows = false;
  /// The rows are divided evenly among the ranks, and this value has only this rank's. If some are
  /// left over, the first ranks have one more each.
  bool own_rows = false;

  ValueType with_dtype(Dtype other) const { return {other, width, output_rows, own_rows}; }
  ValueType with_width(int64_t other) const { return {dtype, other, output_rows, own_rows}; }
  ValueType with_output_rows() const { return {dtype, width, true, own_rows}; }
  ValueType with_own_rows(bool other) const { return {dtype, width, output_rows, other}; }
};

/// What an op knows when it works out the type of its output.
struct OpInputs {
  std::vector<ValueType> types;
  Dtype compute = Dtype::kF32;
  int rank = 0;
  int group_size = 1;

  const ValueType& operator[](size_t index) const { return types.at(index); }
  /// The first input's rows and width, in the compute dtype.
  ValueType as_compute() const { return types.at(0).with_dtype(compute); }
  /// The first input's rows, as that many float32.
  ValueType as_floats(int64_t width) const {
    return types.at(0).with_dtype(Dtype::kF32).with_width(width);
  }
  /// The first input of every rank, side by side.
  ValueType joined(const std::vector<int64_t>& widths) const {
    expect(std::ssize(widths) == group_size && widths[rank] == types.at(0).width,
           "a collective knows every rank's width");
    return types.at(0).with_width(std::reduce(widths.begin(), widths.end()));
  }

  static void expect(bool holds, const char* what) {
    if (!holds) throw Error(std::string("internal error: expected that ") + what);
  }
};

/// The ops. The comment on each reads "(inputs) -> output". A value is float32 unless it is marked
/// "compute", which means that it has the engine's dtype. An "operand" is what a matrix multiplies:
/// a compute value, or the Quantize of one if the matrix is int8. All other arithmetic is float32.
///
/// To add an op, give it a kName and an output() that returns its output's type, and list it in
/// Operation.
namespace op {

/// () -> the table's row for each token, or -0.0 if another rank has that token.
struct Embed {
  Weight table;
  int64_t first_token = 0;
  std::optional<Location> slots;  ///< TokenSlot entries, if a batch may have token_in_slot().

  static constexpr std::string_view kName = "Embed";
  ValueType output(const OpInputs& /*in*/) const { return {.width = table.shape[1]}; }
};

/// (a, b) -> a + b
struct Add {
  static constexpr std::string_view kName = "Add";
  ValueType output(const OpInputs& in) const {
    OpInputs::expect(in[0].width == in[1].width, "terms have one width");
    return in[0];
  }
};

/// (x) -> x * factor
struct Scale {
  float factor = 1;

  static constexpr std::string_view kName = "Scale";
  ValueType output(const OpInputs& in) const { return in[0]; }
};

/// (x) -> cap * tanh(x / cap)
struct SoftCap {
  float cap = 1;

  static constexpr std::string_view kName = "SoftCap";
  ValueType output(const OpInputs& in) const { return in[0]; }
};

/// (x) -> of each run of `period` columns, the `count` that start at `first`.
struct Columns {
  int64_t first = 0;
  int64_t count = 0;
  int64_t period = 1;

  static constexpr std::string_view kName = "Columns";
  ValueType output(const OpInputs& in) const { return in.as_floats(in[0].width / period * count); }
};

/// (compute a, compute b) -> compute: the two side by side.
struct Concat {
  static constexpr std::string_view kName = "Concat";
  ValueType output(const OpInputs& in) const { return in[0].with_width(in[0].width + in[1].width); }
};

/// (x) -> compute: x, rounded.
struct Cast {
  static constexpr std::string_view kName = "Cast";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (compute x) -> x as int8, with scales that depend on its own row alone.
struct Quantize {
  static constexpr std::string_view kName = "Quantize";
  ValueType output(const OpInputs& in) const { return in[0].with_dtype(Dtype::kI8); }
};

/// (x) -> compute or float32: x / sqrt(mean(x^2) + epsilon) * (scale + offset)
struct RmsNorm {
  Weight scale;
  float epsilon = 0;
  bool keeps_float32 = false;
  float offset = 0;

  static constexpr std::string_view kName = "RmsNorm";
  ValueType output(const OpInputs& in) const { return keeps_float32 ? in[0] : in.as_compute(); }
};

/// (x) -> compute or float32: (x - mean(x)) / sqrt(variance(x) + epsilon) * scale + bias
struct LayerNorm {
  Weight scale;
  Weight bias;
  float epsilon = 0;
  bool keeps_float32 = false;

  static constexpr std::string_view kName = "LayerNorm";
  ValueType output(const OpInputs& in) const { return keeps_float32 ? in[0] : in.as_compute(); }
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

  static constexpr std::string_view kName = "Linear";
  ValueType output(const OpInputs& in) const {
    OpInputs::expect(in[0].dtype == matrix.dtype && in[0].width == matrix.shape[1],
                     "a matrix fits its input");
    return in.as_floats(matrix.shape[0]);
  }
};

/// (x) -> compute: x / 2 * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3)))
struct Gelu {
  static constexpr std::string_view kName = "Gelu";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (gate, up) -> compute: silu(gate) * up
struct GatedSilu {
  static constexpr std::string_view kName = "GatedSilu";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (gate, up) -> compute: Gelu's function of gate, times up.
struct GatedGelu {
  static constexpr std::string_view kName = "GatedGelu";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (gate, x or compute x) -> sigmoid(gate) * x, in the dtype of x. The gate is as wide as x, or has
/// one column for all of the row.
struct SigmoidGate {
  static constexpr std::string_view kName = "SigmoidGate";
  ValueType output(const OpInputs& in) const { return in[1]; }
};

/// (gate, x) -> compute: silu(gate) * the norm of each head of x. A head is as wide as the scale.
struct GatedHeadNorm {
  RmsNorm norm;

  static constexpr std::string_view kName = "GatedHeadNorm";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// () -> the cosines, then the sines, of float32(position * frequency), times `scale`
struct RotaryAngles {
  std::vector<float> frequencies;
  float scale = 1;

  static constexpr std::string_view kName = "RotaryAngles";
  ValueType output(const OpInputs& /*in*/) const { return {.width = 2 * std::ssize(frequencies)}; }
};

/// (q, k, v, angles) -> compute: the rotated q. Writes the rotated k, and v, to the cache. With n
/// frequencies, element i < n of a head turns with element i + n, after the head's norm if there is
/// one. The elements from 2n on stay as they are, and so do all if no angles are given.
struct RotaryKvWrite {
  KvCache cache;
  std::optional<RmsNorm> query_norm;
  std::optional<RmsNorm> key_norm;

  static constexpr std::string_view kName = "RotaryKvWrite";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (compute q) -> compute: causal attention over the cache. Query head h reads the cache's head
/// (first_head + h) / group_size.
struct PagedAttention {
  KvCache cache;
  int first_head = 0;
  int group_size = 1;
  float scale = 1;
  float soft_cap = 0;  ///< If not 0, the scaled scores go through a SoftCap.
  /// For each query head one more score, which joins the softmax as it is and has no value.
  std::optional<Weight> sinks;

  static constexpr std::string_view kName = "PagedAttention";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
};

/// (q, k, v) -> compute: every row attends to all rows of the batch, after the three are rounded to
/// the compute dtype. It has no cache, and as many key heads as query heads.
struct FullAttention {
  int head_dim = 0;
  float scale = 1;

  static constexpr std::string_view kName = "FullAttention";
  ValueType output(const OpInputs& in) const { return in.as_compute(); }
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

  static constexpr std::string_view kName = "LatentAttention";
  ValueType output(const OpInputs& in) const {
    ValueType type{.dtype = in.compute};
    for (const Head& head : heads) type.width += head.from_latent.shape[0];
    return type;
  }
};

/// (x...) -> silu of each column's convolution with its own past, with the inputs side by side.
/// Each input has a kernel [its width, taps], whose last tap is for the row itself.
struct CausalConvolution {
  std::vector<Weight> kernels;
  RecurrentState state;

  int64_t taps() const { return kernels.front().shape[1]; }
  int64_t width() const {
    int64_t columns = 0;
    for (const Weight& kernel : kernels) columns += kernel.shape[0];
    return columns;
  }
  int64_t state_floats() const { return (taps() - 1) * width(); }

  static constexpr std::string_view kName = "CausalConvolution";
  ValueType output(const OpInputs& in) const { return in.as_floats(width()); }
};

/// (qkv, b, a) -> an output for each value head, by the gated delta rule. A row of qkv has all the
/// queries, then the keys, then the values; b and a have a column for each value head. Each query
/// and key head serves `group_size` consecutive value heads.
///
/// A value head keeps a matrix S [key_dim, value_dim]. With q and k divided by sqrt(|x|^2 +
/// kEpsilon), and with the delta_gates() of scalar_math.h, a row does this:
///
///     S = decay * S;  S = S + k (beta * (v - k^T S))^T;  output = q^T S / sqrt(key_dim)
struct DeltaRule {
  static constexpr float kEpsilon = 1e-6F;
  static constexpr int kColumns = 32;  ///< S has room for a multiple of this many.

  int key_heads = 0;
  int group_size = 1;
  int key_dim = 0;
  int value_dim = 0;
  Weight log_rate;  ///< These two have an element for each value head.
  Weight step_bias;
  RecurrentState state;

  int64_t value_heads() const { return int64_t{key_heads} * group_size; }
  int64_t head_floats() const {
    return int64_t{key_dim} * ((value_dim + kColumns - 1) / kColumns * kColumns);
  }
  int64_t state_floats() const { return value_heads() * head_floats(); }

  static constexpr std::string_view kName = "DeltaRule";
  ValueType output(const OpInputs& in) const { return in.as_floats(value_heads() * value_dim); }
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

  static constexpr std::string_view kName = "Route";
  ValueType output(const OpInputs& in) const { return in.as_floats(int64_t{2} * top_k); }
};

/// (operand x, routes) -> own rows: the sum, in routing order, of weight * down(silu(gate(x)) *
/// up(x)). Every rank of the expert group launches it, with or without rows.
///
/// A slot holds one expert's weights, and a busy expert may have several. The expert group is cut
/// into runs of consecutive ranks, one for each of the `slot_counts`. The members of a run hold the
/// same slots, each with some of the output rows of their matrices.
struct Experts {
  struct Slot {
    Weight gate;
    Weight up;
    Weight down;
    /// Either all slots have all three, or none has any.
    std::optional<Weight> gate_bias;
    std::optional<Weight> up_bias;
    std::optional<Weight> down_bias;
  };

  /// In place of silu(gate) * up: g * sigmoid(alpha * g) * (u + 1), where g is at most `limit`, and
  /// u within `limit` of 0.
  struct Clamp {
    float alpha = 1;
    float limit = 0;
  };

  int experts = 0;
  std::vector<Slot> slots;            ///< The slots that this rank holds.
  std::vector<int64_t> slot_counts;   ///< How many slots each run holds.
  std::vector<int64_t> inner_widths;  ///< Each run member's rows of gate and up.
  std::vector<int64_t> outer_widths;  ///< Each run member's rows of down.
  int rank = 0;                       ///< In the expert group.
  Location placement;  ///< An int32 for each slot of the group: its expert. Each expert has a slot.
  Location load;       ///< An int64 for each slot of the group, which grows by its rows.
  std::optional<Clamp> clamp;

  static constexpr std::string_view kName = "Experts";
  ValueType output(const OpInputs& in) const {
    return in.as_floats(in[0].width).with_own_rows(in.group_size > 1);
  }
};

/// (x) -> the rows that Batch::output_rows names.
struct SelectRows {
  static constexpr std::string_view kName = "SelectRows";
  ValueType output(const OpInputs& in) const { return in[0].with_output_rows(); }
};

/// (x or compute x) -> nothing. Keeps the rows, densely and in their own dtype, for another
/// program.
struct StoreRows {
  Location destination;

  static constexpr std::string_view kName = "StoreRows";
  std::optional<ValueType> output(const OpInputs& /*in*/) const { return std::nullopt; }
};

/// () -> the stored row that each sample names, or that Batch::source_rows names for each token.
struct GatherRows {
  Location source;
  int64_t width = 0;
  Dtype dtype = Dtype::kF32;  ///< Or the compute dtype.

  static constexpr std::string_view kName = "GatherRows";
  ValueType output(const OpInputs& /*in*/) const { return {dtype, width}; }
};

/// (x) -> x, but the stored row for each token for which Batch::source_rows names one. That list is
/// empty, or has kNoRow for the other tokens.
struct ReplaceRows {
  Location source;

  static constexpr std::string_view kName = "ReplaceRows";
  ValueType output(const OpInputs& in) const { return in[0]; }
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

  static constexpr std::string_view kName = "Sample";
  std::optional<ValueType> output(const OpInputs& in) const {
    return slots ? std::optional(in.as_floats(1)) : std::nullopt;
  }
};

/// (every sample's token) -> nothing. Does SampleRow::keep() for each.
struct KeepTokens {
  Location slots;

  static constexpr std::string_view kName = "KeepTokens";
  std::optional<ValueType> output(const OpInputs& in) const {
    OpInputs::expect(!in[0].own_rows, "every rank keeps every token");
    return std::nullopt;
  }
};

/// (x) -> the sum over the ranks. Recorded only where all terms but one are -0.0, so it is exact.
struct AllReduce {
  static constexpr std::string_view kName = "AllReduce";
  ValueType output(const OpInputs& in) const { return in[0]; }
};

/// (x) -> every rank's x, side by side.
struct AllGather {
  std::vector<int64_t> widths;

  static constexpr std::string_view kName = "AllGather";
  ValueType output(const OpInputs& in) const { return in.joined(widths); }
};

/// (x) -> this rank's own rows of every rank's x, side by side.
struct AllToAll {
  std::vector<int64_t> widths;

  static constexpr std::string_view kName = "AllToAll";
  ValueType output(const OpInputs& in) const { return in.joined(widths).with_own_rows(true); }
};

/// (own rows x) -> every rank's rows.
struct JoinRows {
  static constexpr std::string_view kName = "JoinRows";
  ValueType output(const OpInputs& in) const { return in[0].with_own_rows(false); }
};

}  // namespace op

using Operation =
    std::variant<op::Embed, op::Add, op::Scale, op::Concat, op::Cast, op::Quantize, op::RmsNorm,
                 op::LayerNorm, op::Linear, op::Gelu, op::GatedSilu, op::RotaryAngles,
                 op::RotaryKvWrite, op::PagedAttention, op::FullAttention, op::LatentAttention,
                 op::Route, op::Experts, op::SelectRows, op::StoreRows, op::GatherRows,
                 op::ReplaceRows, op::Sample, op::KeepTokens, op::AllReduce, op::AllGather,
                 op::AllToAll, op::JoinRows, op::SoftCap, op::Columns, op::GatedGelu,
                 op::SigmoidGate, op::GatedHeadNorm, op::CausalConvolution, op::DeltaRule>;

struct Op {
  Operation operation;
  std::vector<Value> inputs;
  std::optional<Value> output;

  template <typename... Kinds>
  bool is() const {
    return (std::holds_alternative<Kinds>(operation) || ...);
  }

  /// Whether it only moves values between the ranks of the program's group.
  bool is_collective() const {
    return is<op::AllReduce, op::AllGather, op::AllToAll, op::JoinRows>();
  }
};

/// What a platform calls when it compiles an op that it has no kernel for. So a new op needs no
/// change to a platform whose models don't use it.
template <typename Kind>
[[noreturn]] void refuse_op(std::string_view platform, const Kind& /*op*/) {
  throw InvalidArgument("the platform " + std::string(platform) + " has no op " +
                        std::string(Kind::kName) + ", which this model needs");
}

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
