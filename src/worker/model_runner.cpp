#include "worker/model_runner.h"

namespace lockstep::worker {

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, comm::Coordinator& tp)
    : ModelRunner(spec, options, plan, platform, tp,
                  ModelShare(spec, options, tp.rank_in_group(), platform)) {}

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, comm::Coordinator& tp,
                         const ModelShare& sizes)
    : platform_(platform),
      tp_(tp),
      compile_options_{.eager = options.enforce_eager, .group = &tp.device_group().backend()},
      kv_block_bytes_(sizes.kv_block_bytes()),
      weights_(platform, MemoryTag::kWeights, sizes.weights().bytes()),
      kv_cache_(platform, MemoryTag::kKvCache,
                plan.kv_cache_tokens / kBlockTokens * kv_block_bytes_),
      hidden_(platform, MemoryTag::kScratch, sizes.hidden_bytes()),
      reader_(platform, kHeadRows, spec.vocab_size),
      share_(spec, options, tp.rank_in_group(), platform,
             {.layers = {weights_.start(), kv_cache_.start(), kv_block_bytes_},
              .hidden = hidden_.start()}) {
  wake();
}

void ModelRunner::sleep() {
  body_.reset();
  head_.reset();
  detour_.reset();
  kv_cache_.decommit();
  hidden_.decommit();
  reader_.decommit();
  platform_.synchronize();
  tp_.suspend();
}

void ModelRunner::wake() {
  tp_.resume();
  hidden_.grow_to(share_.hidden_bytes());
  body_ = platform_.compile(share_.record_body(), compile_options_);
  head_ = platform_.compile(share_.record_head(reader_.destination()), compile_options_);
}

Samples ModelRunner::run(const sched::StepPlan& plan, const ProcessLogits& process) {
  prepare_cache(plan);
  body_->launch({.tokens = plan.tokens, .chunks = plan.chunks, .block_table = plan.block_table});
  Samples all;
  const std::span<const SampleRow> rows = plan.samples;
  for (size_t first = 0; first < rows.size(); first += kHeadRows) {
    sample(plan, rows.subspan(first, std::min<size_t>(kHeadRows, rows.size() - first)), all);
  }
  if (!plan.hosted_samples.empty()) {
    if (!detour_) detour_.emplace(share_, compile_options_, platform_, tp_);
    all.append(detour_->run(plan, process));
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

void ModelRunner::sample(const sched::StepPlan& plan, std::span<const SampleRow> rows,
                         Samples& all) {
  const Batch batch{
      .samples = rows, .adjustments = plan.adjustments, .listed_tokens = plan.listed_tokens};
  const Range own = even_share(batch.rows(), tp_.size(), tp_.rank_in_group());
  const Samples samples = reader_.run(*head_, batch, rows.subspan(own.begin, own.size()));
  for (const std::string& bytes : tp_.host_group().gather_bytes(wire::encode(samples))) {
    all.append(wire::decode<Samples>(bytes));
  }
}

}  // namespace lockstep::worker
