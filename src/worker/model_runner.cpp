#include "worker/model_runner.h"

#include "weights/loader.h"

namespace lockstep::worker {
namespace {

template <typename T>
void append(std::vector<T>& to, std::span<const T> items) {
  to.insert(to.end(), items.begin(), items.end());
}

}  // namespace

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, comm::Coordinator& tp)
    : ModelRunner(spec, options, plan, platform, tp,
                  ModelShare(spec, options, tp.rank_in_group(), platform)) {}

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, comm::Coordinator& tp,
                         const ModelShare& sizes)
    : platform_(platform),
      tp_(tp),
      kv_block_bytes_(sizes.kv_block_bytes()),
      weights_(platform, MemoryTag::kWeights, sizes.weights().bytes()),
      kv_cache_(platform, MemoryTag::kKvCache,
                plan.kv_cache_tokens / kBlockTokens * kv_block_bytes_),
      hidden_(platform, MemoryTag::kScratch, sizes.hidden_bytes()),
      results_(platform, MemoryTag::kScratch, sizeof(SampleResult) * kHeadRows),
      top_logprobs_(platform, MemoryTag::kScratch,
                    sizeof(TokenLogprob) * kHeadRows * spec.vocab_size),
      share_(spec, options, tp.rank_in_group(), platform,
             {.layers = {weights_.start(), kv_cache_.start(), kv_block_bytes_},
              .hidden = hidden_.start(),
              .results = results_.start(),
              .top_logprobs = top_logprobs_.start()}) {
  weights_.grow_to(share_.weights().bytes());
  hidden_.grow_to(share_.hidden_bytes());
  results_.grow_to(sizeof(SampleResult) * kHeadRows);
  const CompileOptions compile{.eager = options.enforce_eager,
                               .group = &tp.device_group().backend()};
  body_ = platform.compile(share_.body(), compile);
  head_ = platform.compile(share_.head(), compile);
}

void ModelRunner::load_weights(const EngineOptions& options, const std::function<void()>& poll) {
  const auto source = options.load_format == LoadFormat::kDummy
                          ? weights::make_dummy_source(share_.weights())
                          : weights::open_checkpoint(options.model, share_.weights());
  weights::load_weights(share_.weights(), *source, platform_, poll);
  platform_.synchronize();
}

Samples ModelRunner::run(const sched::StepPlan& plan) {
  prepare_cache(plan);
  body_->launch({.tokens = plan.tokens, .chunks = plan.chunks, .block_table = plan.block_table});
  Samples all;
  for (std::span<const SampleRow> rest = plan.samples; !rest.empty();) {
    const auto rows = rest.first(std::min<size_t>(rest.size(), kHeadRows));
    gather(sample_own_rows({.samples = rows, .adjustments = plan.adjustments}), all);
    rest = rest.subspan(rows.size());
  }
  platform_.synchronize();
  if (tp_.size() > 1) tp_.check_device_calls();
  return all;
}

void ModelRunner::prepare_cache(const sched::StepPlan& plan) {
  if (kv_block_bytes_ == 0) return;
  kv_cache_.grow_to(plan.block_extent * kv_block_bytes_);
  for (const auto [destination, source] : plan.copies) {
    platform_.copy(kv_cache_.start() + destination * kv_block_bytes_,
                   kv_cache_.start() + source * kv_block_bytes_, kv_block_bytes_);
  }
}

Samples ModelRunner::sample_own_rows(const Batch& batch) {
  const Range own = even_share(batch.rows(), tp_.size(), tp_.rank_in_group());
  const auto rows = batch.samples.subspan(own.begin, own.size());
  size_t room = 0;
  for (const SampleRow& row : rows) room += row.top_logprobs;
  top_logprobs_.grow_to(room * sizeof(TokenLogprob));
  head_->launch(batch);

  Samples samples{.results = std::vector<SampleResult>(rows.size())};
  platform_.download(std::as_writable_bytes(std::span(samples.results)), results_.start());
  std::vector<TokenLogprob> padded(room);
  if (room > 0)
    platform_.download(std::as_writable_bytes(std::span(padded)), top_logprobs_.start());
  std::span<const TokenLogprob> rest = padded;
  for (size_t i = 0; i < rows.size(); ++i) {
    append(samples.top_logprobs, rest.first(samples.results[i].top_logprobs));
    rest = rest.subspan(rows[i].top_logprobs);
  }
  return samples;
}

void ModelRunner::gather(const Samples& own, Samples& all) {
  for (const std::string& bytes : tp_.host_group().gather_bytes(wire::encode(own))) {
    const auto part = wire::decode<Samples>(bytes);
    append<SampleResult>(all.results, part.results);
    append<TokenLogprob>(all.top_logprobs, part.top_logprobs);
  }
}

}  // namespace lockstep::worker
