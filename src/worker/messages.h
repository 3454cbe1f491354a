#pragma once

#include <variant>
#include <vector>

#include "base/wire.h"
#include "lockstep/info.h"
#include "lockstep/request.h"
#include "sched/step_plan.h"

/// What the driver, the replicas' leaders and their other ranks tell each other.
namespace lockstep::worker {

/// A request that has been checked and tokenized, and has its seed.
struct Submit {
  RequestId id = 0;
  std::vector<TokenId> prompt;
  SamplingParams params;
  bool stream = false;
};

struct Abort {
  RequestId id = 0;
};

/// To a replica's leader. The end of the commands aborts all requests and ends the replica.
using Command = std::variant<Submit, Abort>;

/// From a replica's leader.
struct Report {
  int replica = 0;
  std::vector<RequestOutput> outputs;
  EngineStats stats;          ///< Of this replica.
  int64_t ended_samples = 0;  ///< Since the start; tells the driver how much room there is.
};

/// The results of a step's samples, and their best tokens one after another.
struct Samples {
  std::vector<SampleResult> results;
  std::vector<TokenLogprob> top_logprobs;
};

/// The statistics that each replica counts for itself.
inline constexpr int64_t EngineStats::* kCounters[] = {
    &EngineStats::steps,           &EngineStats::prompt_tokens,    &EngineStats::generated_tokens,
    &EngineStats::computed_tokens, &EngineStats::cached_tokens,    &EngineStats::prefill_chunks,
    &EngineStats::preemptions,     &EngineStats::kv_tokens_in_use, &EngineStats::peak_kv_tokens};

void wire_fields(auto& a, Submit& m) { a(m.id, m.prompt, m.params, m.stream); }
void wire_fields(auto& a, Abort& m) { a(m.id); }
void wire_fields(auto& a, Report& m) { a(m.replica, m.outputs, m.stats, m.ended_samples); }
void wire_fields(auto& a, Samples& m) { a(m.results, m.top_logprobs); }

}  // namespace lockstep::worker

namespace lockstep::sched {

void wire_fields(auto& a, BlockCopy& m) { a(m.destination, m.source); }

void wire_fields(auto& a, StepPlan& m) {
  a(m.block_extent, m.copies, m.tokens, m.chunks, m.block_table, m.samples, m.adjustments);
}

}  // namespace lockstep::sched

namespace lockstep {

void wire_fields(auto& a, Chunk& m) { a(m.first_row, m.rows, m.position, m.table_offset); }
void wire_fields(auto& a, LogitAdjustment& m) { a(m.token, m.bias, m.repetition, m.penalty); }
void wire_fields(auto& a, SampleResult& m) { a(m.token, m.logprob, m.rank, m.top_logprobs); }
void wire_fields(auto& a, TokenLogprob& m) { a(m.token, m.logprob); }
void wire_fields(auto& a, PositionLogprobs& m) { a(m.logprob, m.rank, m.top); }

void wire_fields(auto& a, SampleRow& m) {
  a(m.source_row, m.scored, m.temperature, m.min_p, m.top_p, m.top_k, m.uniform, m.first_adjustment,
    m.adjustments, m.wants_logprobs, m.logprobs_mode, m.top_logprobs);
}

void wire_fields(auto& a, SamplingParams& m) {
  a(m.n, m.temperature, m.top_p, m.top_k, m.min_p, m.seed, m.max_tokens, m.min_tokens, m.stop,
    m.stop_token_ids, m.ignore_eos, m.include_stop_str_in_output, m.skip_special_tokens,
    m.repetition_penalty, m.presence_penalty, m.frequency_penalty, m.logit_bias, m.logprobs,
    m.prompt_logprobs);
}

void wire_fields(auto& a, CompletionOutput& m) {
  a(m.index, m.text, m.token_ids, m.logprobs, m.finish_reason, m.stop_reason, m.seed);
}

void wire_fields(auto& a, RequestOutput& m) {
  a(m.id, m.status, m.error, m.prompt_token_ids, m.prompt_logprobs, m.num_cached_tokens, m.outputs);
}

void wire_fields(auto& a, EngineStats& m) {
  for (const auto counter : worker::kCounters) a(m.*counter);
}

void wire_fields(auto& a, EngineOptions& m) {
  a(m.model, m.dtype, m.load_format, m.seed, m.logprobs_mode, m.tensor_parallel_size,
    m.data_parallel_size, m.threads, m.max_model_len, m.max_num_seqs, m.max_num_batched_tokens,
    m.kv_cache_tokens, m.enable_prefix_caching, m.enforce_eager, m.platform, m.backend,
    m.external_launcher, m.timeout);
}

}  // namespace lockstep
