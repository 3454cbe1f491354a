#pragma once

#include "fields/table.h"
#include "lockstep/info.h"

namespace lockstep::fields {

struct Counter {
  std::string_view help;    ///< One sentence, for /metrics and docs/reference/options.md.
  std::string_view metric;  ///< Its name in /metrics, if any. One that only grows ends in _total.
  bool is_in_stats = true;  ///< Whether `--stats` and LLM.stats() have it.
};

template <typename Member>
constexpr Row<Counter, Member> counter(std::string_view name, Member member, Counter facts) {
  return {facts, name, member};
}

/// A row makes a leader send its counter, and the engine add it up over the replicas and report it.
inline constexpr std::tuple kCounters{
    counter("steps", &EngineStats::steps,
            {.help = "The replicas have run this many steps.", .metric = "steps_total"}),
    counter("prompt_tokens", &EngineStats::prompt_tokens,
            {.help = "The prompts had this many tokens, counted once whatever their n.",
             .metric = "prompt_tokens_total"}),
    counter("generated_tokens", &EngineStats::generated_tokens,
            {.help = "This many tokens were sampled.", .metric = "generation_tokens_total"}),
    counter("computed_tokens", &EngineStats::computed_tokens,
            {.help = "This many tokens went through the model."}),
    counter("cached_tokens", &EngineStats::cached_tokens,
            {.help = "This many prompt tokens were found in the prefix cache.",
             .metric = "prefix_cache_hit_tokens_total"}),
    counter("encoded_tiles", &EngineStats::encoded_tiles,
            {.help = "This many tiles of images went through the vision encoder."}),
    counter("prefill_chunks", &EngineStats::prefill_chunks,
            {.help = "A step's token limit has cut a prompt short this many times."}),
    counter(
        "preemptions", &EngineStats::preemptions,
        {.help = "A sample had to give up its KV this many times.", .metric = "preemptions_total"}),
    counter("moved_samples", &EngineStats::moved_samples,
            {.help = "A sample has moved to another replica this many times.",
             .metric = "moved_samples_total"}),
    counter("kv_tokens_in_use", &EngineStats::kv_tokens_in_use,
            {.help = "Unfinished requests hold the KV of this many tokens.",
             .metric = "kv_cache_tokens_in_use"}),
    counter("peak_kv_tokens", &EngineStats::peak_kv_tokens,
            {.help = "This is the sum of the most KV tokens that each replica has had in use."}),
    counter("window_tokens_in_use", &EngineStats::window_tokens_in_use,
            {.help = "In the layers that have a sliding window, they hold the KV of this many."}),
    counter("peak_window_tokens", &EngineStats::peak_window_tokens,
            {.help = "This is the sum of the most of those that each replica has had in use."}),
    counter("peak_recurrent_states", &EngineStats::peak_recurrent_states,
            {.help = "This is the same for the states of recurrent layers."}),
    counter("accepted_drafts", &EngineStats::accepted_drafts,
            {.help = "This many drafted tokens were right.", .metric = "accepted_drafts_total"}),
    counter("rejected_drafts", &EngineStats::rejected_drafts,
            {.help = "This many drafted tokens were wrong.", .metric = "rejected_drafts_total"}),
    counter("running_samples", &EngineStats::running_samples,
            {.help = "This many samples are being computed.",
             .metric = "num_requests_running",
             .is_in_stats = false}),
    counter("waiting_samples", &EngineStats::waiting_samples,
            {.help = "This many samples wait in the engine's queue.",
             .metric = "num_requests_waiting",
             .is_in_stats = false}),
    counter("collective_seconds", &EngineStats::collective_seconds,
            {.help = "The first rank has spent this many seconds in collectives.",
             .metric = "collective_seconds_total",
             .is_in_stats = false}),
    counter("scheduling_seconds", &EngineStats::scheduling_seconds,
            {.help = "The leaders have spent this many seconds on all that lies between steps.",
             .metric = "scheduling_seconds_total"}),
    // These are no sums. Dispatcher::stats() fills them in.
    unwalked(&EngineStats::requests_per_replica),
    unwalked(&EngineStats::experts),
    unwalked(&EngineStats::op_times),
};

}  // namespace lockstep::fields
