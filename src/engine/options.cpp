#include "engine/options.h"

#include <algorithm>

#include "base/error.h"
#include "worker/model_share.h"

namespace lockstep::engine {
namespace {

// Far beyond any real job, yet low enough that a slip of the finger cannot exhaust the host.
constexpr int64_t kMaxRanks = 1024;
constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxBatch = 1 << 20;
constexpr int64_t kMaxTokens = int64_t{1} << 35;
constexpr double kMaxTimeout = 1e8;

void require_count(std::string_view name, std::optional<int64_t> value, int64_t limit) {
  if (!value || (*value >= 1 && *value <= limit)) return;
  fail<InvalidArgument>("{} is {}; it must be from 1 to {}", name, *value, limit);
}

void validate(const EngineOptions& options) {
  require_count("tensor_parallel_size", options.tensor_parallel_size, kMaxRanks);
  require_count("data_parallel_size", options.data_parallel_size,
                kMaxRanks / options.tensor_parallel_size);
  require_count("threads", options.threads, kMaxThreads);
  require_count("max_model_len", options.max_model_len, kMaxTokens);
  require_count("max_num_seqs", options.max_num_seqs, kMaxBatch);
  require_count("max_num_batched_tokens", options.max_num_batched_tokens, kMaxBatch);
  require_count("kv_cache_tokens", options.kv_cache_tokens, kMaxTokens);
  if (!(options.timeout > 0 && options.timeout <= kMaxTimeout)) {
    fail<InvalidArgument>("timeout is {}; it must be above 0 and at most {} seconds",
                          options.timeout, kMaxTimeout);
  }
  worker::compute_dtype(options);
}

}  // namespace

EngineOptions resolve_options(EngineOptions options, weights::ModelFiles most) {
  using weights::ModelFiles;
  validate(options);
  const bool is_dummy = options.load_format == LoadFormat::kDummy;
  const ModelFiles files =
      std::min(most, is_dummy ? ModelFiles::kConfigAndTokenizer : ModelFiles::kAll);
  options.model = std::filesystem::absolute(weights::resolve_model(options.model, files));
  return options;
}

}  // namespace lockstep::engine
