#pragma once

#include <cstdint>
#include <vector>

#include "base/json/json.h"

/// The work that `bench engine` times. The benchmarks give their peers what --list prints.
namespace lockstep::cli {

enum class Measure : uint8_t {
  kPromptTokens,  ///< Per second of the whole job.
  kNewTokens,     ///< Likewise.
  kDecoding,      ///< New tokens per second, while all streams decode.
};

/// Where a workload runs unless the command names some.
enum class DefaultOn : uint8_t { kCpu, kGpu, kBoth, kNeither };

struct Workload {
  const char* name;
  int prompts;
  int prompt_tokens;  ///< That each turn adds.
  int samples;
  int new_tokens;  ///< Of the longest sample, in each turn.
  Measure measure;
  DefaultOn default_on = DefaultOn::kBoth;
  int median_tokens = 0;  ///< If set, the samples' lengths are log-normal.
  int system_tokens = 0;  ///< That all prompts begin with.
  int turns = 1;          ///< Several are only for one sample of each prompt.
  /// All runs have the same prompts, which are put in the prefix cache before the first.
  bool is_primed = false;

  int streams() const { return prompts * samples; }
  /// The tokens of the longest stream, at its end.
  int longest() const { return system_tokens + turns * (prompt_tokens + new_tokens); }
  /// The new tokens of each stream in a turn, prompt by prompt.
  std::vector<int> lengths() const;
  /// What the rate counts.
  int64_t counted_tokens() const;
  /// As many streams and turns, with that share of each length.
  Workload scaled(double share) const;
  Json to_json() const;
};

// A stream's first token comes from its prefill, so 128 decode steps make 129.
inline constexpr Workload kWorkloads[] = {
    {"prefill", 1, 512, 1, 1, Measure::kPromptTokens, DefaultOn::kCpu},
    {"prefill8192", 1, 8192, 1, 1, Measure::kPromptTokens, DefaultOn::kGpu},
    {"decode1", 1, 128, 1, 129, Measure::kDecoding},
    {"decode8", 8, 128, 1, 129, Measure::kDecoding, DefaultOn::kCpu},
    {"decode64", 64, 128, 1, 129, Measure::kDecoding},
    {"decode256", 256, 128, 1, 129, Measure::kDecoding, DefaultOn::kGpu},
    {.name = "decode4096",
     .prompts = 8,
     .prompt_tokens = 4096,
     .samples = 1,
     .new_tokens = 129,
     .measure = Measure::kDecoding,
     .default_on = DefaultOn::kNeither,
     .is_primed = true},
    {"rollout", 64, 128, 1, 128, Measure::kNewTokens},
    {"group", 8, 512, 8, 128, Measure::kNewTokens},
    {.name = "reasoning",
     .prompts = 8,
     .prompt_tokens = 256,
     .samples = 8,
     .new_tokens = 4096,
     .measure = Measure::kNewTokens,
     .default_on = DefaultOn::kNeither,
     .median_tokens = 512},
    {.name = "agent",
     .prompts = 32,
     .prompt_tokens = 128,
     .samples = 1,
     .new_tokens = 64,
     .measure = Measure::kNewTokens,
     .default_on = DefaultOn::kNeither,
     .system_tokens = 1024,
     .turns = 6},
    {"long", 1, 8192, 1, 128, Measure::kPromptTokens, DefaultOn::kNeither},
};

}  // namespace lockstep::cli
