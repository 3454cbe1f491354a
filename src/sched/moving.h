#pragma once

#include <span>
#include <vector>

#include "lockstep/request.h"

/// Which samples a busy replica should give to an idle one. Times come from a roofline and not from
/// a clock, and their unit is one reading of the weights, which is the least that a step takes.
namespace lockstep::sched {

struct StepCosts {
  double free_rows = 1;  ///< A step of this many rows takes no longer than a step of one.
  double kv_token = 0;   ///< The time to read one token's KV.
  int heads_per_kv = 1;  ///< The queries of a row that use each key.
};

/// An unfinished sample.
struct Progress {
  RequestId request = 0;
  int index = 0;
  int prompt = 0;  ///< These four count tokens.
  int generated = 0;
  int remaining = 0;  ///< See expect_remaining().
  int most_remaining = 0;
  int tiles = 0;  ///< Of the prompt's images.
  bool may_move = false;
};

/// A guess, unless the sample cannot stop early. It is in proportion to the output so far, and so
/// is the time that a wrong guess can waste.
int expect_remaining(const SamplingParams& params, int generated, int token_limit);

struct MoveRules {
  StepCosts costs;
  int max_sequences = 0;
  bool shares_prompts = true;  ///< Whether the samples of a request can share their next prefill.
  int idle_replicas = 1;       ///< The samples that stay may go to the others of them afterwards.
};

/// The samples for one idle replica. There are none unless the last of all would end clearly
/// sooner.
std::vector<Progress> choose_moves(std::span<const Progress> samples, const MoveRules& rules);

}  // namespace lockstep::sched
