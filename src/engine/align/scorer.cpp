#include "engine/align/scorer.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "lockstep/plugin/recorder.h"
#include "sched/sampling_state.h"

namespace lockstep::engine {
namespace {

// The sampler truncates only what it draws from. So it draws a token, which is dropped, and lists
// the one that we ask about.
SampleRow row_for(const ModelOps::Distribution& given) {
  const SamplingParams params{.temperature = given.temperature,
                              .top_p = given.top_p,
                              .top_k = given.top_k,
                              .min_p = given.min_p};
  params.validate();
  SampleRow row = sched::distribution_of(params);
  const bool truncates = row.top_k > 0 || row.top_p < 1 || row.min_p > 0;
  row.wants_logprobs = true;
  row.logprobs_mode = truncates ? LogprobsMode::kProcessed : LogprobsMode::kTemperature;
  row.listed_tokens = 1;
  return row;
}

}  // namespace

Scorer::Scorer(Platform& platform, int64_t vocabulary)
    : platform_(platform),
      vocabulary_(vocabulary),
      max_rows_(platform.traits().head_rows),
      logits_(platform, MemoryTag::kScratch, max_rows_ * vocabulary * sizeof(float)),
      results_(platform, MemoryTag::kScratch, max_rows_ * sizeof(SampleResult)),
      logprobs_(platform, MemoryTag::kScratch, max_rows_ * sizeof(TokenLogprob)) {
  for (Region* region : {&logits_, &results_, &logprobs_}) region->grow_to_capacity();
  Recorder r(Dtype::kF32, max_rows_, 0, 1);
  const Value logits = r.record(op::GatherRows{logits_.start(), vocabulary});
  r.record(op::Sample{results_.start(), logprobs_.start()}, {logits});
  executable_ = platform.compile(std::move(r).finish(), {.eager = true});
}

std::vector<float> Scorer::score(const TensorView& logits, std::span<const TokenId> tokens,
                                 const ModelOps::Distribution& distribution) {
  const int64_t rows = std::ssize(tokens);
  if (logits.shape != Shape{rows, vocabulary_} || logits.dtype != Dtype::kF32 ||
      !logits.is_contiguous()) {
    fail<InvalidArgument>("the logits must be contiguous float32 [{}, {}]", rows, vocabulary_);
  }
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocabulary_)
      fail<InvalidArgument>("the token {} is outside the vocabulary of {}", token, vocabulary_);
  }
  const SampleRow row = row_for(distribution);
  std::vector<float> logprobs;
  for (int64_t first = 0; first < rows; first += max_rows_) {
    const int64_t count = std::min<int64_t>(max_rows_, rows - first);
    score_rows(logits.narrow(0, first, count), tokens.subspan(first, count), row, logprobs);
  }
  return logprobs;
}

void Scorer::score_rows(const TensorView& logits, std::span<const TokenId> tokens, SampleRow row,
                        std::vector<float>& logprobs) {
  std::vector<SampleRow> rows;
  for (int32_t i = 0; i < std::ssize(tokens); ++i) {
    row.source_row = row.first_listed_token = i;
    rows.push_back(row);
  }
  platform_.copy_in(logits_.start(), logits);
  executable_->launch({.samples = rows, .listed_tokens = tokens});
  std::vector<SampleResult> results(rows.size());
  std::vector<TokenLogprob> listed(rows.size());
  platform_.download(std::as_writable_bytes(std::span(results)), results_.start());
  platform_.download(std::as_writable_bytes(std::span(listed)), logprobs_.start());
  // A diverged model gives NaN, as it would in torch.
  for (size_t i = 0; i < rows.size(); ++i)
    logprobs.push_back(results[i].token == kNoToken ? NAN : listed[i].logprob);
}

}  // namespace lockstep::engine
