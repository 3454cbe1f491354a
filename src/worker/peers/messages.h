#pragma once

#include <variant>
#include <vector>

#include "base/wire.h"
#include "fields/counters.h"
#include "image/prompt.h"
#include "lockstep/info.h"
#include "lockstep/request.h"
#include "sched/moving.h"
#include "sched/step_plan.h"
#include "sched/token_filter.h"
#include "text/reply/reply_rules.h"
#include "weights/load/ledger.h"
#include "worker/peers/control.h"

/// What the driver, the replicas' leaders and their other ranks tell each other.
namespace lockstep::worker {

/// A request that has been checked and tokenized, and has its seed.
struct Submit {
  RequestId id = 0;
  std::vector<TokenId> prompt;
  SamplingParams params;
  bool stream = false;
  std::string lora;
  std::vector<image::PlacedImage> images;
  std::string cache_salt;
  std::string lora_source;
  int64_t priority = 0;
  std::optional<text::ReplyRules> reply;
  /// These two cannot leave the process.
  std::shared_ptr<const LogitsProcessor> processor;
  std::shared_ptr<void> processor_argument;
  /// Of the constraints in `params`. A leader in another process compiles them again.
  std::shared_ptr<const sched::TokenFilter> filter;
};

struct Abort {
  RequestId id = 0;
  std::string error;  ///< If there is one, the request fails with it.
};

/// The error of a request that was kept while its adapter was removed.
inline std::string describe_removed_adapter(const std::string& name) {
  return "the adapter \"" + name + "\" was removed";
}

/// Other replicas are idle. The leader's next report has the samples that are worth moving to one.
struct AskForSamples {
  sched::StepCosts costs;
  int idle_replicas = 1;
};

struct MovedSample {
  int index = 0;
  std::vector<TokenId> tokens;  ///< Its output so far, all of which has been reported.
  int64_t weight_version = 0;   ///< These two are of the last token.
  int64_t adapter_version = 0;
};

/// Some samples of a request, on their way from one leader through the driver to another.
struct Handover {
  Submit request;  ///< The driver gives it a new id.
  std::vector<MovedSample> samples;
  std::optional<std::string> abort_error;  ///< Of an Abort that came too late for the first leader.
};

/// Only wakes the leader.
struct Nudge {};

/// To a replica's leader. The end of the commands aborts all requests and ends the replica.
using Command = std::variant<Submit, Abort, Control, Nudge, AskForSamples, Handover>;

/// Asks for the results of the oldest step in flight, on a platform that runs ahead.
struct Collect {};

/// The masks that the last StepPlan awaits. A Collect may come between the two.
struct Masks {
  std::vector<MaskWord> words;
};

/// From a leader to the first rank of each later stage, and from those to their stages' others.
using Order = std::variant<sched::StepPlan, Collect, Control, Masks>;

/// From a replica's leader.
struct Report {
  int replica = 0;
  std::vector<RequestOutput> outputs;
  EngineStats stats;          ///< Of this replica.
  int64_t ended_samples = 0;  ///< Since the start; tells the driver how much room there is.
  /// The answer to AskForSamples. `outputs` has all that these samples have made here.
  std::optional<std::vector<Handover>> handovers;
};

/// The results of a step's samples, and their rooms for log-probabilities one after another.
struct Samples {
  std::vector<SampleResult> results;
  std::vector<TokenLogprob> logprobs;
  RoutedExperts routes;  ///< Of all the step's rows, and only on a stage's first rank.

  void append(const Samples& more) {
    results.insert(results.end(), more.results.begin(), more.results.end());
    logprobs.insert(logprobs.end(), more.logprobs.begin(), more.logprobs.end());
  }
};

struct ExpertLoad {
  int16_t layer = 0;
  int16_t expert = 0;
  int64_t load = 0;
};

/// What a later stage has made of a step.
struct StageResult {
  Samples samples;  ///< Of all but the last stage, only the routes.
  /// Its load_per_expert is empty. A step of few tokens changes few of those, and the link is slow.
  ExpertStats experts;
  std::vector<ExpertLoad> changed_loads;
};

/// Some rows of a step's processor_samples, from `first` on. The leader answers with the values.
struct LogitsToProcess {
  uint64_t first = 0;
  int64_t rows = 0;
  std::vector<float> values;
};

/// From the first rank of a later stage to the leader.
using StageMessage = std::variant<StageResult, LogitsToProcess>;

// The logits processor and the filter stay in their process.
void wire_fields(auto& a, Submit& m) {
  a(m.id, m.prompt, m.params, m.stream, m.lora, m.images, m.cache_salt, m.lora_source, m.priority);
  a(m.reply);
}

}  // namespace lockstep::worker

namespace lockstep {

void wire_fields(auto& a, Shape& m) {
  std::vector<int64_t> dims(m.begin(), m.end());
  a(dims);
  if constexpr (std::is_same_v<decltype(a), wire::Reader&>) m = Shape(dims);
}

// Only the times of the driver's own rank are reported, and those never travel.
void wire_fields(auto& a, EngineStats& m) {
  fields::for_each_row(fields::kCounters, m, [&](const auto& /*row*/, auto& count) { a(count); });
  a(m.experts);
}

}  // namespace lockstep
