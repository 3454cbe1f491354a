#include "worker/step/model_runner.h"

#include <algorithm>
#include <numeric>

#include "base/error.h"

namespace lockstep::worker {
namespace {

// Lists the rows that samples read, and points the samples into that list.
std::vector<int32_t> select_output_rows(sched::StepPlan& plan) {
  std::vector<int32_t> rows;
  for (std::vector<SampleRow>* samples : {&plan.samples, &plan.processor_samples}) {
    for (SampleRow& sample : *samples) {
      // Those that share a row follow one another, in one of the two lists.
      if (rows.empty() || rows.back() != sample.source_row) rows.push_back(sample.source_row);
      sample.source_row = static_cast<int32_t>(rows.size()) - 1;
    }
  }
  return rows;
}

// A platform may notice that a peer is gone before the watcher does, and not know which.
template <typename Work>
auto naming_failures(RankGroups& groups, const Work& work) {
  try {
    return work();
  } catch (const CommError&) {
    groups.throw_if_failed();
    throw;
  }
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
      traits_(platform.traits()),
      groups_(groups),
      images_(images),
      compile_options_(groups.compile_options()),

      weights_(platform, MemoryTag::kWeights, sizes.weights().bytes()),
      caches_(platform, plan, sizes.block_bytes()),
      hidden_(platform, MemoryTag::kScratch, sizes.hidden_bytes()),
      tiles_(platform, MemoryTag::kScratch, sizes.tile_slots_bytes()),
      placements_(platform, MemoryTag::kScratch, sizes.slot_count() * sizeof(int32_t)),
      loads_(platform, MemoryTag::kScratch, sizes.slot_count() * sizeof(int64_t)),
      token_slots_(platform, MemoryTag::kScratch, sizes.token_slots_bytes()),
      reader_(platform, {traits_, sizes.head_rows(), spec.vocab_size}),
      share_(spec, options, groups.tp().rank(), platform,
             ModelShare::Memory{.layers = {weights_.start(), caches_.starts(), sizes.block_bytes(),
                                           placements_.start(), loads_.start(), tiles_.start(),
                                           token_slots_.start(), hidden_.start()},
                                .hidden = hidden_.start()}),
      balancer_(share_, options, platform, groups, placements_, loads_) {
  check_invariant(share_.weights().bytes() == sizes.weights().bytes(), "empty parts take no room");
  if (options.pipeline_parallel_size > 1)
    link_.emplace(platform, groups.pp().device_group(), share_.max_tokens(),
                  share_.handover_width());
  compile_options_.eager = options.enforce_eager;
  compile_options_.on_op = [this](const OpRecord& record) { profile_.add(record); };
  wake();
}

void ModelRunner::sleep() {
  for (auto& [role, programs] : programs_) {
    programs.body.sleep();
    if (programs.head) programs.head->sleep();
  }
  if (processing_) processing_->sleep();
  if (encoder_) encoder_->sleep();
  balancer_.sleep();
  caches_.decommit();
  for (Region* region : {&hidden_, &tiles_, &token_slots_, &reader_.memory()}) region->decommit();
  platform_.synchronize();
  if (link_) link_->sleep();
  groups_.suspend();
  is_awake_ = false;
}

void ModelRunner::wake() {
  groups_.resume();
  if (link_) link_->wake();
  hidden_.grow_to_capacity();
  token_slots_.grow_to_capacity();
  balancer_.wake();
  wake_programs();
  // The cache comes last, since compiling may borrow memory for a moment.
  if (traits_.commits_at_start) {
    if (share_.is_last_stage()) reader_.memory().grow_to_capacity();
    tiles_.grow_to_capacity();
    caches_.grow_to_capacity();
  }
  is_awake_ = true;
}

void ModelRunner::recompile() {
  programs_.clear();
  processing_.reset();
  encoder_.reset();
  if (is_awake_) wake_programs();
}

void ModelRunner::wake_programs() {
  for (const Role role : share_.roles()) {
    if (!programs_.contains(role))
      programs_.emplace(role, Programs{{platform_, share_.record_body(role), compile_options_}});
    auto& [body, head] = programs_.at(role);
    if (!head && share_.is_last_stage())
      head.emplace(platform_, share_.record_head(role, reader_.destination()), compile_options_);
    body.wake();
    if (head) head->wake();
  }
  if (processing_) processing_->wake();
  if (encoder_) encoder_->wake();
  if (!traits_.commits_at_start) return;
  if (share_.is_last_stage()) logits_processing();
  if (images_ != nullptr && share_.takes_images()) encoder();
}

LogitsProcessing& ModelRunner::logits_processing() {
  if (processing_) return *processing_;
  return processing_.emplace(share_, compile_options_, platform_, groups_);
}

ImageEncoder& ModelRunner::encoder() {
  if (encoder_) return *encoder_;
  return encoder_.emplace(share_, compile_options_, platform_, images_->normalization());
}

// The ranks check that they have made the same collective calls here, before any wait for the step.
// They cannot do that in collect(), since each replica collects its steps when it likes.
ModelRunner::Ticket ModelRunner::submit(sched::StepPlan plan, const ProcessLogits& process,
                                        const AwaitMasks& await_masks) {
  return naming_failures(groups_, [&] {
    Ticket ticket = launch(plan, await_masks);
    if (traits_.runs_ahead) {
      mark_end(ticket);
      groups_.check_step();
    }
    if (!plan.processor_samples.empty() && share_.is_last_stage())
      ticket.processed = logits_processing().run(plan, process);
    if (!traits_.runs_ahead) {
      platform_.synchronize();
      groups_.check_step();
    }
    if (!plan.is_draft) balancer_.after_step();
    return ticket;
  });
}

ModelRunner::Ticket ModelRunner::launch(sched::StepPlan& plan, const AwaitMasks& await_masks) {
  Programs& programs = programs_.at(plan.is_draft ? Role::kDrafter : Role::kTarget);
  profile_.set_in_prefill(plan.is_mostly_prefill);
  caches_.prepare(plan);
  take_inputs(plan);
  std::vector<int32_t> output_rows;
  if (share_.hidden_rows() == models::Rows::kOutput) output_rows = select_output_rows(plan);
  programs.body.launch({.tokens = plan.tokens,
                        .chunks = plan.chunks,
                        .block_table = plan.block_table,
                        .source_rows = plan.source_rows,
                        .output_rows = output_rows,
                        .most_rows = groups_.most_rows(std::ssize(plan.tokens))});
  Ticket ticket{.is_mostly_prefill = plan.is_mostly_prefill};
  if (traits_.runs_ahead && groups_.tp().rank_in_group() == 0)
    ticket.loads = balancer_.start_reading_loads();
  if (!plan.is_draft && groups_.tp().rank_in_group() == 0)
    ticket.routes = share_.routes().start_reading(platform_, std::ssize(plan.tokens));
  if (!programs.head) {
    link_->send(hidden_.start(), std::ssize(plan.tokens));
    return ticket;
  }
  if (plan.awaits_masks()) {
    plan.masks = await_masks();
    profile_.set_in_prefill(plan.is_mostly_prefill);
  }
  ticket.launches = launch_head(*programs.head, plan);
  return ticket;
}

void ModelRunner::take_inputs(sched::StepPlan& plan) {
  if (share_.is_first_stage()) return encode_tiles(plan);
  plan.source_rows.resize(plan.tokens.size());
  std::iota(plan.source_rows.begin(), plan.source_rows.end(), 0);
  link_->receive(hidden_.start(), std::ssize(plan.tokens));
}

// Every rank waits for every step, or a long prompt would let its queue grow without bound.
void ModelRunner::mark_end(Ticket& ticket) {
  if (!ticket.launches.empty() && ticket.launches.back().download) return;
  ticket.end = platform_.start_download(hidden_.start(), sizeof(float));
}

Samples ModelRunner::collect(Ticket ticket) {
  profile_.set_in_prefill(ticket.is_mostly_prefill);
  std::vector<Samples> own;
  Samples all;
  naming_failures(groups_, [&] {
    for (const SampleReader::Pending& pending : ticket.launches)
      own.push_back(reader_.wait(pending));
    if (ticket.end) ticket.end->wait();
    if (ticket.loads) balancer_.count_loads(ticket.loads->wait());
    all.routes = share_.routes().wait(ticket.routes);
  });
  for (const Samples& samples : own) {
    for (const std::string& bytes : groups_.tp().host_group().gather_bytes(wire::encode(samples)))
      all.append(wire::decode<Samples>(bytes));
  }
  all.append(ticket.processed);
  return all;
}

void ModelRunner::encode_tiles(const sched::StepPlan& plan) {
  for (const sched::ImageTileInput& tile : plan.tiles) {
    tiles_.grow_to((tile.slot + 1) * share_.tile_bytes());
    encoder().encode(tile, tiles_.start() + tile.slot * share_.tile_bytes());
  }
}

std::vector<SampleReader::Pending> ModelRunner::launch_head(CompiledProgram& head,
                                                            const sched::StepPlan& plan) {
  const comm::Coordinator& tp = groups_.tp();
  std::vector<SampleReader::Pending> launches;
  for (std::span<const SampleRow> rest = plan.samples; !rest.empty();) {
    const auto rows = reader_.next_launch(rest);
    rest = rest.subspan(rows.size());
    const Batch batch{.samples = rows,
                      .adjustments = plan.adjustments,
                      .listed_tokens = plan.listed_tokens,
                      .masks = plan.masks};
    const Range own = even_share(batch.rows(), tp.size(), tp.rank_in_group());
    launches.push_back(reader_.launch(head, batch, rows.subspan(own.begin, own.size())));
  }
  return launches;
}

}  // namespace lockstep::worker
