#pragma once

#include "layers/dense.h"

/// The layers of a vision transformer, whose rows are the patches of one image tile.
namespace lockstep::layers {

class LayerNorm {
 public:
  LayerNorm(Context& context, const std::string& name, int64_t width, float epsilon);

  Value record(Recorder& r, Value x) const { return r.record(op_, {x}); }
  Value record_in_float32(Recorder& r, Value x) const {
    return r.record(op::LayerNorm{op_.scale, op_.bias, op_.epsilon, /*keeps_float32=*/true}, {x});
  }

 private:
  op::LayerNorm op_;
};

/// A convolution whose stride is its size, which makes it a matrix on the pixels of each patch, and
/// a learned vector for each patch's place. Batch::tokens has those places.
class PatchEmbedding {
 public:
  struct Config {
    int64_t hidden = 0;
    int64_t channels = 0;
    int64_t patch_size = 0;
    int64_t patches = 0;
  };

  PatchEmbedding(Context& context, const std::string& name, const Config& config);

  /// A row of `pixels` is [channel][y][x].
  Value record(Recorder& r, Value pixels) const;

 private:
  Split outputs_;
  op::Linear projection_;
  op::Embed places_;
};

/// Every row attends to every row. It is cut by head.
class FullAttention {
 public:
  FullAttention(Context& context, const std::string& name, int64_t hidden, int heads);

  Value record(Recorder& r, Value x) const;

 private:
  op::FullAttention op_;
  Split outputs_;
  Linear query_;
  Linear key_;
  Linear value_;
  Linear output_;
};

/// fc2(gelu(fc1(x)))
class GeluMlp {
 public:
  GeluMlp(Context& context, const std::string& name, int64_t hidden, int64_t width);

  Value record(Recorder& r, Value x) const;

 private:
  Linear up_;
  Linear down_;
};

}  // namespace lockstep::layers
