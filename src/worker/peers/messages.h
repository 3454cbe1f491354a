#pragma once

#include <variant>
#include <vector>

#include "base/wire.h"
#include "image/prompt.h"
#include "lockstep/info.h"
#include "lockstep/request.h"
#include "sched/step_plan.h"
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
  /// These two cannot leave the process.
  std::shared_ptr<const LogitsProcessor> processor;
  std::shared_ptr<void> processor_argument;
};

struct Abort {
  RequestId id = 0;
  std::string error;  ///< If there is one, the request fails with it.
};

/// Only wakes the leader.
struct Nudge {};

/// To a replica's leader. The end of the commands aborts all requests and ends the replica.
using Command = std::variant<Submit, Abort, Control, Nudge>;

/// Asks for the results of the oldest step in flight, on a platform that runs ahead.
struct Collect {};

/// From a leader to the other ranks of its replica.
using Order = std::variant<sched::StepPlan, Collect, Control>;

/// From a replica's leader.
struct Report {
  int replica = 0;
  std::vector<RequestOutput> outputs;
  EngineStats stats;          ///< Of this replica.
  int64_t ended_samples = 0;  ///< Since the start; tells the driver how much room there is.
};

/// The results of a step's samples, and their rooms for log-probabilities one after another.
struct Samples {
  std::vector<SampleResult> results;
  std::vector<TokenLogprob> logprobs;

  void append(const Samples& more) {
    results.insert(results.end(), more.results.begin(), more.results.end());
    logprobs.insert(logprobs.end(), more.logprobs.begin(), more.logprobs.end());
  }
};

/// The statistics that each replica counts for itself.
inline constexpr int64_t EngineStats::* kCounters[] = {
    &EngineStats::steps,           &EngineStats::prompt_tokens,    &EngineStats::generated_tokens,
    &EngineStats::computed_tokens, &EngineStats::cached_tokens,    &EngineStats::prefill_chunks,
    &EngineStats::preemptions,     &EngineStats::kv_tokens_in_use, &EngineStats::peak_kv_tokens,
    &EngineStats::accepted_drafts, &EngineStats::rejected_drafts,  &EngineStats::encoded_tiles,
    &EngineStats::running_samples};

void wire_fields(auto& a, Submit& m) {
  a(m.id, m.prompt, m.params, m.stream, m.lora, m.images, m.cache_salt, m.lora_source);
}
void wire_fields(auto& a, Abort& m) { a(m.id, m.error); }
void wire_fields(auto& /*a*/, Collect& /*m*/) {}
void wire_fields(auto& a, Control& m) {
  a(m.kind, m.level, m.tags.weights, m.tags.kv_cache, m.folder, m.adapter, m.source, m.config_json,
    m.file_hashes);
}
void wire_fields(auto& a, Report& m) { a(m.replica, m.outputs, m.stats, m.ended_samples); }
void wire_fields(auto& a, Samples& m) { a(m.results, m.logprobs); }

}  // namespace lockstep::worker

namespace lockstep::sched {

void wire_fields(auto& a, BlockCopy& m) { a(m.destination, m.source); }
void wire_fields(auto& a, ImageTileInput& m) { a(m.slot, m.adapter, m.pixels); }

void wire_fields(auto& a, StepPlan& m) {
  a(m.is_draft, m.is_mostly_prefill, m.block_extent, m.copies, m.tiles, m.tokens, m.chunks,
    m.block_table, m.source_rows, m.samples, m.hosted_samples, m.adjustments, m.listed_tokens);
}

}  // namespace lockstep::sched

namespace lockstep::image {

void wire_fields(auto& a, PlacedImage& m) {
  a(m.source, m.hash.low, m.hash.high, m.tile_positions);
}

}  // namespace lockstep::image

namespace lockstep::weights {

void wire_fields(auto& a, TensorPart& m) { a(m.name, m.shape, m.box); }
void wire_fields(auto& a, Offer& m) { a(m.part, m.dtype, m.holder, m.is_on_device); }
void wire_fields(auto& a, Copy& m) { a(m.need, m.offer, m.box); }

}  // namespace lockstep::weights

namespace lockstep {

void wire_fields(auto& a, Shape& m) {
  std::vector<int64_t> dims(m.begin(), m.end());
  a(dims);
  if constexpr (std::is_same_v<decltype(a), wire::Reader&>) m = Shape(dims);
}

void wire_fields(auto& a, EncodedImage& m) { a(m.bytes); }
void wire_fields(auto& a, RgbImage& m) { a(m.width, m.height, m.pixels); }
void wire_fields(auto& a, ImageReference& m) { a(m.text); }
void wire_fields(auto& a, Box& m) { a(m.offset, m.extent); }
void wire_fields(auto& a, Rendezvous& m) {
  a(m.host, m.port, m.process, m.processes, m.prefix, m.secret);
}
void wire_fields(auto& a, Chunk& m) {
  a(m.first_row, m.rows, m.position, m.table_offset, m.adapter);
}
void wire_fields(auto& a, LogitAdjustment& m) { a(m.token, m.bias, m.repetition, m.penalty); }
void wire_fields(auto& a, SampleResult& m) { a(m.token, m.logprob, m.rank, m.top_logprobs); }
void wire_fields(auto& a, TokenLogprob& m) { a(m.token, m.logprob); }
void wire_fields(auto& a, PositionLogprobs& m) { a(m.logprob, m.rank, m.top, m.listed); }

void wire_fields(auto& a, SampleRow& m) {
  a(m.source_row, m.scored, m.temperature, m.min_p, m.top_p, m.top_k, m.uniform, m.first_adjustment,
    m.adjustments, m.wants_logprobs, m.logprobs_mode, m.top_logprobs, m.first_listed_token,
    m.listed_tokens, m.adapter, m.slot, m.follows_slot, m.history, m.seed);
}

void wire_fields(auto& a, SamplingParams& m) {
  a(m.n, m.temperature, m.top_p, m.top_k, m.min_p, m.seed, m.max_tokens, m.min_tokens, m.stop,
    m.stop_token_ids, m.ignore_eos, m.include_stop_str_in_output, m.skip_special_tokens,
    m.repetition_penalty, m.presence_penalty, m.frequency_penalty, m.logit_bias, m.logprobs,
    m.prompt_logprobs, m.prompt_logprobs_start, m.logprob_token_ids, m.logprobs_mode);
}

void wire_fields(auto& a, CompletionOutput& m) {
  a(m.index, m.text, m.token_ids, m.logprobs, m.finish_reason, m.stop_reason, m.seed,
    m.weight_version, m.token_weight_versions, m.adapter_version, m.token_adapter_versions);
}

void wire_fields(auto& a, RequestOutput& m) {
  a(m.id, m.status, m.error, m.prompt_token_ids, m.prompt_logprobs, m.num_cached_tokens, m.outputs);
}

void wire_fields(auto& a, ExpertStats& m) {
  a(m.rebalances, m.moved_experts, m.load_per_rank, m.load_per_expert);
}

// Only the times of the driver's own rank are reported, and those never travel.
void wire_fields(auto& a, EngineStats& m) {
  for (const auto counter : worker::kCounters) a(m.*counter);
  a(m.experts);
}

// Only the process that has the Engine reads revision, generation_config, lora_modules and the
// options for chats and images.
void wire_fields(auto& a, EngineOptions& m) {
  a(m.model, m.dtype, m.quantization, m.load_format, m.seed, m.logprobs_mode,
    m.tensor_parallel_size, m.data_parallel_size, m.expert_tensor_parallel_size, m.threads,
    m.max_model_len, m.max_num_seqs, m.max_num_batched_tokens, m.kv_cache_tokens,
    m.gpu_memory_utilization, m.enable_prefix_caching, m.enforce_eager, m.enable_eplb,
    m.num_redundant_experts, m.eplb_interval, m.speculative_method, m.num_speculative_tokens,
    m.trace, m.platform, m.first_device, m.backend, m.external_launcher, m.rendezvous, m.timeout,
    m.follow_saved_tokenizers);
}

}  // namespace lockstep
