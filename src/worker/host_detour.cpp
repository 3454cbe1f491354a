#include "worker/host_detour.h"

namespace lockstep::worker {

HostDetour::HostDetour(const ModelShare& share, const CompileOptions& options, Platform& platform,
                       comm::Coordinator& tp)
    : platform_(platform),
      tp_(tp),
      vocab_size_(share.vocab_size()),
      raw_(platform, MemoryTag::kScratch, sizeof(float) * kRows * vocab_size_),
      processed_(platform, MemoryTag::kScratch, sizeof(float) * kRows * vocab_size_),
      reader_(platform, kRows, share.vocab_size()) {
  for (Region* region : {&raw_, &processed_}) region->grow_to(sizeof(float) * kRows * vocab_size_);
  logits_ = platform.compile(
      share.record_head(Role::kTarget, kRows,
                        [&](Recorder& r, Value logits) { r.store_rows(logits, raw_.start()); }),
      options);

  Recorder alone(Dtype::kF32, kRows, 0, 1);
  const Value raw = alone.gather_rows(raw_.start(), vocab_size_);
  const Value processed = alone.gather_rows(processed_.start(), vocab_size_);
  alone.sample({raw, processed}, reader_.destination());
  sampling_ = platform.compile(std::move(alone).finish(), options);
}

Samples HostDetour::run(const sched::StepPlan& plan, const ProcessLogits& process) {
  Samples all;
  const std::span<const SampleRow> rows = plan.hosted_samples;
  for (size_t first = 0; first < rows.size(); first += kRows) {
    std::vector<float> logits =
        gather_logits(rows.subspan(first, std::min<size_t>(kRows, rows.size() - first)));
    if (tp_.rank_in_group() == 0) all.append(sample(plan, first, std::move(logits), process));
  }
  return all;
}

std::vector<float> HostDetour::gather_logits(std::span<const SampleRow> rows) {
  logits_->launch({.samples = rows});
  const Range own = even_share(std::ssize(rows), tp_.size(), tp_.rank_in_group());
  std::string bytes(own.size() * vocab_size_ * sizeof(float), '\0');
  platform_.download(std::as_writable_bytes(std::span(bytes)), raw_.start());

  std::vector<float> logits(rows.size() * vocab_size_);
  char* end = reinterpret_cast<char*>(logits.data());
  for (const std::string& part : tp_.host_group().gather_bytes(bytes))
    end += part.copy(end, part.size());
  return logits;
}

Samples HostDetour::sample(const sched::StepPlan& plan, size_t first, std::vector<float> logits,
                           const ProcessLogits& process) {
  platform_.upload(raw_.start(), std::as_bytes(std::span(logits)));
  const int64_t count = std::ssize(logits) / vocab_size_;
  std::vector<SampleRow> rows(&plan.hosted_samples[first], &plan.hosted_samples[first] + count);
  for (int32_t i = 0; i < count; ++i) {
    const auto adjustments =
        std::span(plan.adjustments).subspan(rows[i].first_adjustment, rows[i].adjustments);
    for (const LogitAdjustment& adjustment : adjustments)
      adjustment.apply(&logits[i * vocab_size_]);
    rows[i].adjustments = 0;
    rows[i].source_row = i;
  }
  process(first, TensorView::contiguous(logits.data(), Dtype::kF32, {count, vocab_size_}));
  platform_.upload(processed_.start(), std::as_bytes(std::span(logits)));
  return reader_.run(*sampling_, {.samples = rows, .listed_tokens = plan.listed_tokens}, rows);
}

}  // namespace lockstep::worker
