#pragma once

#include "layers/context.h"

/// Every matrix is cut by output rows and the results are gathered, so no sum crosses a rank.
/// Unless it says otherwise, a layer takes and returns whole rows.
namespace lockstep::layers {

class RmsNorm {
 public:
  /// As in op::RmsNorm.
  struct Config {
    float epsilon = 0;
    float offset = 0;
  };

  RmsNorm(Context& context, const std::string& name, int64_t width, const Config& config);

  Value record(Recorder& r, Value x) const { return r.record(op_, {x}); }
  Value record_in_float32(Recorder& r, Value x) const {
    return r.record(op::RmsNorm{op_.scale, op_.epsilon, /*keeps_float32=*/true, op_.offset}, {x});
  }
  const op::RmsNorm& op() const { return op_; }

 private:
  op::RmsNorm op_;
};

class Linear {
 public:
  /// Where a layer's outputs lie in a module that stacks those of several layers.
  struct Stacked {
    int64_t first = 0;
    int64_t total = 0;
  };

  Linear(Context& context, const std::string& name, int64_t inputs, Split outputs, bool has_bias,
         std::optional<Stacked> stacked = std::nullopt);

  Value record(Recorder& r, Value x) const { return gather(r, record_share(r, x)); }
  /// Only this rank's columns.
  Value record_share(Recorder& r, Value x) const;
  /// Joins something that is cut as this layer's outputs are.
  Value gather(Recorder& r, Value share) const {
    return r.record(op::AllGather{outputs_.widths}, {share});
  }

 private:
  Split outputs_;
  op::Linear op_;
  const LoraSite::Part* lora_ = nullptr;
};

/// down(activation(gate(x)) * up(x))
class GatedMlp {
 public:
  struct Config {
    int64_t hidden = 0;
    int64_t width = 0;
    bool has_bias = false;
    bool is_gelu = false;  ///< Or else SiLU.
    std::string name = "mlp";
    std::string gate_up_name;  ///< If set, one module stacks the two.
    std::string down_name = "down_proj";
  };

  GatedMlp(Context& context, const std::string& parent, const Config& config);

  Value record(Recorder& r, Value x) const;

 private:
  Linear gate_;
  Linear up_;
  Linear down_;
  bool is_gelu_;
};

/// The embedding and the output head, both cut by token. The first stage has the one and the last
/// stage the other, so a pipeline holds a tied matrix twice.
class Vocabulary {
 public:
  struct Config {
    std::string embedding_name;  ///< These are names of modules, without ".weight".
    std::string head_name;
    int64_t size = 0;
    int64_t hidden = 0;
    bool tied = false;
  };

  Vocabulary(Context& context, const Config& config);

  Value record_embedding(Recorder& r) const;
  /// The whole vocabulary for this rank's share of the rows, so that ranks share the sampling.
  Value record_logits(Recorder& r, Value x) const;

 private:
  Split tokens_;
  Weight embedding_;
  Weight head_;
  std::optional<Location> token_slots_;
  const LoraSite::Part* lora_ = nullptr;
};

}  // namespace lockstep::layers
