#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/options.h"
#include "lockstep/request.h"
#include "lockstep/tensor.h"

namespace lockstep {

/// A model's forward pass as the engine records it, which a trainer runs one op at a time on its
/// own tensors. Each result has the bits that it has in an engine with the same dtype and kernel
/// set. This is what Python's lockstep.align is made of. Any thread may call it.
class LOCKSTEP_API ModelOps {
 public:
  struct Options {
    std::string folder;  ///< Only its config.json is read.
    /// The trainer's parameters and buffers, under any names that an update may use.
    std::map<std::string, Shape> parameters;
    std::string dtype = "auto";
    std::string platform = "cpu";
    int device = 0;
    int threads = 1;
    /// The engine's. It matters only to a model with LongRoPE, whose angles it chooses.
    std::optional<int> max_model_len;
    Quantization quantization = Quantization::kNone;    ///< The engine's, which is not int8.
    KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;  ///< The engine's.
  };

  /// Its output is a matrix with a row for each token.
  struct Op {
    /// As in plugin/program.h, but "Attention" stands for a RotaryKvWrite and its PagedAttention.
    std::string name;
    std::vector<size_t> inputs;  ///< The earlier ops whose outputs it reads.
    std::vector<std::string> parameters;
    std::map<std::string, double> settings;
    Dtype dtype = Dtype::kF32;
    int64_t width = 0;
    bool is_in_head = false;  ///< It is on the way from the last hidden state to the logits.
    /// A Linear has `width` rows of its parameters from here, and takes those of an adapter's B.
    int64_t first_row = 0;
    /// Indices into `parameters`. A call must give these as quantize() leaves them.
    std::vector<size_t> quantized;
  };

  struct Adapter {
    TensorView a;
    TensorView b;
    float scale = 1;
  };

  struct Call {
    std::vector<TensorView> inputs;  ///< Contiguous, and of the dtypes that their ops give.
    std::vector<TensorView> parameters;
    std::vector<int32_t> lengths;    ///< Of the whole sequences whose tokens are the rows.
    std::optional<Adapter> adapter;  ///< For a Linear.
  };

  /// As in SamplingParams.
  struct Distribution {
    double temperature = 1;
    int top_k = 0;
    double top_p = 1;
    double min_p = 0;
  };

  /// Throws ModelError for a model that the engine does not run, and InvalidArgument for one with a
  /// vision encoder, a missing parameter, or a platform that does not keep the same bits.
  explicit ModelOps(const Options& options);
  ~ModelOps();

  const std::vector<Op>& ops() const;
  const std::string& kernel_set() const;

  /// Runs any op but Embed, which has no arithmetic. The output is complete when this returns.
  void run(size_t op, const Call& call, const TensorView& output);
  /// Fills `output`, which has the parameter's shape, with what an engine holds after an update
  /// with those values. It must be float32, or have the engine's dtype.
  void quantize(const std::string& parameter, const TensorView& values, const TensorView& output);
  /// The log-probability that the sampler reports for each row's token. The logits are contiguous
  /// float32.
  std::vector<float> score(const TensorView& logits, std::span<const TokenId> tokens,
                           const Distribution& distribution);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace lockstep
