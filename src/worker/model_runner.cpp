#include "worker/model_runner.h"

#include <algorithm>

namespace lockstep::worker {
namespace {

// Lists the rows that samples read, and points the samples into that list.
std::vector<int32_t> select_output_rows(sched::StepPlan& plan) {
  std::vector<int32_t> rows;
  for (std::vector<SampleRow>* samples : {&plan.samples, &plan.hosted_samples}) {
    for (SampleRow& sample : *samples) {
      // Those that share a row follow one another, in one of the two lists.
      if (rows.empty() || rows.back() != sample.source_row) rows.push_back(sample.source_row);
      sample.source_row = static_cast<int32_t>(rows.size()) - 1;
    }
  }
  return rows;
}

}  // namespace

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, RankGroups& groups,
                         const image::Processor* images)
    : ModelRunner(spec, options, plan, platform, groups, images,
                  ModelShare(spec, options, groups.tp().rank(), platform)) {}

ModelRunner::ModelRunner(const models::ModelSpec& spec, const EngineOptions& options,
                         const EnginePlan& plan, Platform& platform, RankGroups& groups,
                         const image::Processor* images, const ModelShare& sizes)
    : platform_(platform),
      groups_(groups),
      images_(images),
      compile_options_(groups.compile_options()),
      kv_block_bytes_(sizes.kv_block_bytes()),
      weights_(platform, MemoryTag::kWeights, sizes.weights().bytes()),
      kv_cache_(platform, MemoryTag::kKvCache,
                plan.kv_cache_tokens / kBlockTokens * kv_block_bytes_),
      hidden_(platform, MemoryTag::kScratch, sizes.hidden_bytes()),
      tiles_(platform, MemoryTag::kScratch, sizes.tile_slots_bytes()),
      placements_(platform, MemoryTag::kScratch, sizes.slot_count() * sizeof(int32_t)),
      loads_(platform, MemoryTag::kScratch, sizes.slot_count() * sizeof(int64_t)),
      reader_(platform, kHeadRows, spec.vocab_size),
      share_(spec, options, groups.tp().rank(), platform,
             {.layers = {weights_.start(), kv_cache_.start(), kv_block_bytes_, placements_.start(),
                         loads_.start(), tiles_.start()},
              .hidden = hidden_.start()}),
      balancer_(share_, options, platform, groups, placements_, loads_) {
  compile_options_.eager = options.enforce_eager;
  compile_options_.on_op = [this](const OpRecord& record) { profile_.add(record); };
  wake();
}

void ModelRunner::sleep() {
  drop_programs();
  balancer_.sleep();
  kv_cache_.decommit();
  hidden_.decommit();
  tiles_.decommit();
  reader_.decommit();
  platform_.synchronize();
  groups_.suspend();
}

void ModelRunner::wake() {
  groups_.resume();
  hidden_.grow_to(share_.hidden_bytes());
  balancer_.wake();
  compile();
}

void ModelRunner::recompile() {
  if (programs_.empty()) return;
  drop_programs();
  compile();
}

void ModelRunner::drop_programs() {
  programs_.clear();
  detour_.reset();
  encoder_.reset();
}

void ModelRunner::compile() {
  for (const Role role : share_.roles()) {
    programs_[role] = {
        platform_.compile(share_.record_body(role), compile_options_),
        platform_.compile(share_.record_head(role, reader_.destination()), compile_options_)};
  }
}

Samples ModelRunner::run(sched::StepPlan plan, const ProcessLogits& process) {
  const Programs& programs = programs_.at(plan.is_draft ? Role::kDrafter : Role::kTarget);
  profile_.set_in_prefill(plan.is_mostly_prefill);
  prepare_cache(plan);
  encode_tiles(plan);
  std::vector<int32_t> output_rows;
  if (share_.hidden_rows() == models::Rows::kOutput) output_rows = select_output_rows(plan);
  programs.body->launch({.tokens = plan.tokens,
                         .chunks = plan.chunks,
                         .block_table = plan.block_table,
                         .source_rows = plan.source_rows,
                         .output_rows = output_rows});
  Samples all = sample(*programs.head, plan);
  if (!plan.hosted_samples.empty()) {
    if (!detour_) detour_.emplace(share_, compile_options_, platform_, groups_.tp());
    all.append(detour_->run(plan, process));
  }
  platform_.synchronize();
  groups_.check_device_calls();
  if (!plan.is_draft) balancer_.after_step();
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

void ModelRunner::encode_tiles(const sched::StepPlan& plan) {
  for (const sched::TileInput& tile : plan.tiles) {
    if (!encoder_) encoder_.emplace(share_, compile_options_, platform_, images_->normalization());
    tiles_.grow_to((tile.slot + 1) * share_.tile_bytes());
    encoder_->encode(tile, tiles_.start() + tile.slot * share_.tile_bytes());
  }
}

Samples ModelRunner::sample(Executable& head, const sched::StepPlan& plan) {
  comm::Coordinator& tp = groups_.tp();
  Samples all;
  for (std::span<const SampleRow> rest = plan.samples; !rest.empty();) {
    const auto rows = rest.first(std::min<size_t>(kHeadRows, rest.size()));
    rest = rest.subspan(rows.size());
    const Batch batch{
        .samples = rows, .adjustments = plan.adjustments, .listed_tokens = plan.listed_tokens};
    const Range own = even_share(batch.rows(), tp.size(), tp.rank_in_group());
    const Samples samples = reader_.run(head, batch, rows.subspan(own.begin, own.size()));
    for (const std::string& bytes : tp.host_group().gather_bytes(wire::encode(samples))) {
      all.append(wire::decode<Samples>(bytes));
    }
  }
  return all;
}

}  // namespace lockstep::worker
