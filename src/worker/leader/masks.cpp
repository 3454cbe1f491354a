#include "worker/leader/masks.h"

#include <algorithm>

namespace lockstep::worker {
namespace {

// A mask takes tens of microseconds, and so does starting a thread.
constexpr size_t kLeastMasksPerThread = 16;
constexpr size_t kMostMaskThreads = 8;

}  // namespace

// A step that defers its masks has no drafts, so no two masks are of one sequence.
std::vector<MaskWord> write_deferred_masks(const sched::ScheduledStep& step) {
  std::vector<MaskWord> masks(step.plan.mask_words);
  std::vector<std::pair<const sched::Sequence*, std::span<MaskWord>>> work;
  const auto list = [&](std::span<const SampleRow> rows, std::span<sched::Sequence* const> owners) {
    for (size_t i = 0; i < rows.size(); ++i) {
      const auto mask = std::span(masks).subspan(rows[i].first_mask_word, rows[i].mask_words);
      if (!mask.empty()) work.emplace_back(owners[i], mask);
    }
  };
  list(step.plan.samples, step.owners);
  list(step.plan.processor_samples, step.processor_owners);

  const size_t threads =
      std::clamp<size_t>(work.size() / kLeastMasksPerThread, 1, kMostMaskThreads);
  const auto write_share = [&](size_t first) {
    for (size_t i = first; i < work.size(); i += threads)
      work[i].first->sampling.write_mask(work[i].second);
  };
  std::vector<std::future<void>> helpers;
  for (size_t first = 1; first < threads; ++first)
    helpers.push_back(std::async(std::launch::async, write_share, first));
  write_share(0);
  for (std::future<void>& helper : helpers) helper.get();
  return masks;
}

void BackgroundCompiler::start(RequestId id, SamplingParams params, std::function<void()> wake) {
  auto compile = [this, id, wanted = std::move(params), done = std::move(wake)] {
    try {
      results_.push({id, compiler_.compile(wanted)});
    } catch (const std::exception& error) {
      results_.push({id, nullptr, error.what()});
    }
    done();
  };
  running_.emplace(id, std::async(std::launch::async, std::move(compile)));
}

std::optional<BackgroundCompiler::Result> BackgroundCompiler::take() {
  std::optional<Result> result = results_.try_pop();
  if (result) running_.erase(result->id);
  return result;
}

}  // namespace lockstep::worker
