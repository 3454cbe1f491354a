#include "lockstep/model_ops.h"

#include <mutex>

#include "base/error.h"
#include "base/os/float_mode.h"
#include "engine/align/op_runner.h"
#include "engine/align/requantizer.h"
#include "engine/align/scorer.h"
#include "engine/setup/platforms.h"

namespace lockstep {
namespace {

std::unique_ptr<Platform> exact_platform(const ModelOps::Options& options) {
  std::unique_ptr<Platform> platform = engine::make_platform(
      {.name = options.platform, .threads = options.threads, .device = options.device});
  if (!platform->traits().keeps_same_bits)
    fail<InvalidArgument>("the platform {} does not keep the same bits", options.platform);
  platform->use_kernel_set(platform->kernel_sets().back());
  return platform;
}

}  // namespace

class ModelOps::Impl {
 public:
  explicit Impl(const Options& options)
      : platform(exact_platform(options)),
        kernel_set(platform->kernel_sets().back()),
        model(options, *platform),
        runner(*platform, model) {}

  std::mutex mutex;  // torch runs a GPU's backward pass on a thread of its own.
  std::unique_ptr<Platform> platform;
  std::string kernel_set;
  engine::RecordedModel model;
  engine::OpRunner runner;
  std::optional<engine::Requantizer> requantizer;
  std::optional<engine::Scorer> scorer;
};

ModelOps::ModelOps(const Options& options) {
  const DefaultFloatMode float_mode;
  impl_ = std::make_unique<Impl>(options);
}

ModelOps::~ModelOps() = default;

const std::vector<ModelOps::Op>& ModelOps::ops() const { return impl_->model.ops(); }

const std::string& ModelOps::kernel_set() const { return impl_->kernel_set; }

void ModelOps::run(size_t op, const Call& call, const TensorView& output) {
  const std::scoped_lock lock(impl_->mutex);
  const DefaultFloatMode float_mode;
  impl_->runner.run(op, call, output);
}

void ModelOps::quantize(const std::string& parameter, const TensorView& values,
                        const TensorView& output) {
  const std::scoped_lock lock(impl_->mutex);
  const DefaultFloatMode float_mode;
  if (!impl_->requantizer) impl_->requantizer.emplace(*impl_->platform, impl_->model);
  impl_->requantizer->run(parameter, values, output);
}

std::vector<float> ModelOps::score(const TensorView& logits, std::span<const TokenId> tokens,
                                   const Distribution& distribution) {
  const std::scoped_lock lock(impl_->mutex);
  const DefaultFloatMode float_mode;
  if (!impl_->scorer) impl_->scorer.emplace(*impl_->platform, ops().back().width);
  return impl_->scorer->score(logits, tokens, distribution);
}

}  // namespace lockstep
