#include "worker/step/logits_processing.h"

namespace lockstep::worker {
namespace {

constexpr int kProcessorRows = 16;

size_t logits_bytes(const ModelShare& share) {
  return sizeof(float) * kProcessorRows * share.vocab_size();
}

SampleReader::Layout results_layout(const ModelShare& share, const Platform& platform) {
  return {platform.traits(), kProcessorRows, share.vocab_size()};
}

Program record_logits(const ModelShare& share, Location raw) {
  return share.record_head(Role::kTarget, kProcessorRows, [&](Recorder& r, Value logits) {
    r.record(op::StoreRows{raw}, {logits});
  });
}

Program record_sampling(int64_t vocab_size, Location raw, Location processed,
                        const op::Sample& destination) {
  Recorder alone(Dtype::kF32, kProcessorRows, 0, 1);
  alone.record(destination, {alone.record(op::GatherRows{raw, vocab_size}),
                             alone.record(op::GatherRows{processed, vocab_size})});
  return std::move(alone).finish();
}

}  // namespace

LogitsProcessing::LogitsProcessing(const ModelShare& share, const CompileOptions& options,
                                   Platform& platform, RankGroups& groups)
    : platform_(platform),
      groups_(groups),
      vocab_size_(share.vocab_size()),
      raw_(platform, MemoryTag::kScratch, logits_bytes(share)),
      processed_(platform, MemoryTag::kScratch, logits_bytes(share)),
      reader_(platform, results_layout(share, platform)),
      logits_(platform, record_logits(share, raw_.start()), options),
      sampling_(
          platform,
          record_sampling(vocab_size_, raw_.start(), processed_.start(), reader_.destination()),
          options) {
  wake();
}

size_t LogitsProcessing::bytes(const ModelShare& share, const Platform& platform, bool eager) {
  return 2 * logits_bytes(share) + results_layout(share, platform).bytes() +
         platform.scratch_bytes(record_logits(share, {}), eager) +
         platform.scratch_bytes(record_sampling(share.vocab_size(), {}, {}, {}), eager);
}

void LogitsProcessing::sleep() {
  logits_.sleep();
  sampling_.sleep();
  for (Region* region : {&raw_, &processed_, &reader_.memory()}) region->decommit();
}

void LogitsProcessing::wake() {
  raw_.grow_to_capacity();
  processed_.grow_to_capacity();
  if (platform_.traits().commits_at_start) reader_.memory().grow_to_capacity();
  logits_.wake();
  sampling_.wake();
}

Samples LogitsProcessing::run(const sched::StepPlan& plan, const ProcessLogits& process) {
  Samples all;
  for (size_t first = 0; first < plan.processor_samples.size();) {
    const auto rows = reader_.next_launch(std::span(plan.processor_samples).subspan(first));
    std::vector<float> logits = gather_logits(rows);
    if (groups_.tp().rank_in_group() == 0)
      all.append(sample(plan, first, std::move(logits), process));
    first += rows.size();
  }
  return all;
}

std::vector<float> LogitsProcessing::gather_logits(std::span<const SampleRow> rows) {
  comm::Coordinator& tp = groups_.tp();
  logits_.launch({.samples = rows});
  groups_.check_queued(tp);
  const Range own = even_share(std::ssize(rows), tp.size(), tp.rank_in_group());
  std::string bytes(own.size() * vocab_size_ * sizeof(float), '\0');
  platform_.download(std::as_writable_bytes(std::span(bytes)), raw_.start());

  std::vector<float> logits(rows.size() * vocab_size_);
  char* end = reinterpret_cast<char*>(logits.data());
  for (const std::string& part : tp.host_group().gather_bytes(bytes))
    end += part.copy(end, part.size());
  return logits;
}

Samples LogitsProcessing::sample(const sched::StepPlan& plan, size_t first,
                                 std::vector<float> logits, const ProcessLogits& process) {
  platform_.upload(raw_.start(), std::as_bytes(std::span(logits)));
  const int64_t count = std::ssize(logits) / vocab_size_;
  std::vector<SampleRow> rows(&plan.processor_samples[first],
                              &plan.processor_samples[first] + count);
  for (int32_t i = 0; i < count; ++i) {
    const auto adjustments =
        std::span(plan.adjustments).subspan(rows[i].first_adjustment, rows[i].adjustments);
    for (const LogitAdjustment& adjustment : adjustments)
      adjustment.apply(&logits[i * vocab_size_]);
    // The row keeps its mask, so that no processor can lift it.
    for (TokenId token = 0; rows[i].mask_words > 0 && token < vocab_size_; ++token) {
      if (!is_allowed(&plan.masks[rows[i].first_mask_word], token))
        logits[i * vocab_size_ + token] = -INFINITY;
    }
    rows[i].adjustments = 0;
    rows[i].source_row = i;
  }
  process(first, TensorView::contiguous(logits.data(), Dtype::kF32, {count, vocab_size_}));
  platform_.upload(processed_.start(), std::as_bytes(std::span(logits)));
  // As in SGLang, this mode scores what the processor has left, and not the model's own logits.
  for (int32_t i = 0; i < count; ++i) {
    if (rows[i].logprobs_mode != LogprobsMode::kTemperature) continue;
    const auto row = std::as_bytes(std::span(logits).subspan(i * vocab_size_, vocab_size_));
    platform_.upload(raw_.start() + i * row.size(), row);
  }
  const Batch batch{.samples = rows, .listed_tokens = plan.listed_tokens, .masks = plan.masks};
  return reader_.wait(reader_.launch(sampling_, batch, rows));
}

}  // namespace lockstep::worker
