#pragma once

#include <map>
#include <vector>

#include "lockstep/plugin/program.h"

namespace lockstep {

/// Builds a Program op by op, and works out each value's type. See program.h for what the ops do.
/// In a group of one, collectives record nothing and return their input.
class Recorder {
 public:
  Recorder(Dtype compute_dtype, int max_rows, int rank, int group_size);

  Value embed(const op::Embed& embed);
  Value add(Value a, Value b);
  Value scale(Value x, float factor);
  Value concat(Value a, Value b);
  Value cast(Value x);
  Value rms_norm(Value x, const op::RmsNorm& norm);
  Value rms_norm_in_float32(Value x, const op::RmsNorm& norm);
  Value layer_norm(Value x, const op::LayerNorm& norm);
  Value layer_norm_in_float32(Value x, const op::LayerNorm& norm);
  /// This and experts() quantise their input if the matrices need it.
  Value linear(Value x, const op::Linear& linear);
  Value gelu(Value x);
  Value gated_silu(Value gate, Value up);
  Value rotary_angles(const op::RotaryAngles& angles);
  Value rotary_kv_write(Value q, Value k, Value v, Value angles, const op::RotaryKvWrite& write);
  Value paged_attention(Value q, const op::PagedAttention& attention);
  Value full_attention(Value q, Value k, Value v, const op::FullAttention& attention);
  Value latent_attention(Value q, Value kv, Value angles, const op::LatentAttention& attention);
  Value route(Value logits, const op::Route& route);
  Value experts(Value x, Value routes, const op::Experts& experts, Dtype matrices);
  Value select_rows(Value x);
  void store_rows(Value x, Location destination);
  Value gather_rows(Location source, int64_t width);
  Value replace_rows(Value x, Location source);
  void sample(std::vector<Value> logits, const op::Sample& sample);
  /// The same for a Sample with slots, which has an output.
  Value sample_tokens(std::vector<Value> logits, const op::Sample& sample);
  void keep_tokens(Value tokens, Location slots);

  Value all_reduce(Value x);
  Value all_gather(Value x, const std::vector<int64_t>& widths);
  Value all_to_all(Value x, const std::vector<int64_t>& widths);
  Value join_rows(Value x);

  Program finish() && { return std::move(program_); }

 private:
  Value record(Operation operation, std::vector<Value> inputs, ValueType type);
  Value operand(Value x, Dtype matrices);
  ValueType float_type(Value rows_like, int64_t width) const;
  ValueType compute_type(Value like) const;
  ValueType joined_type(Value x, const std::vector<int64_t>& widths) const;

  Dtype compute_dtype_;
  Program program_;
  std::map<Value, Value> quantized_;
};

}  // namespace lockstep
