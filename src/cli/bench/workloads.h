#pragma once

#include <cstdint>

/// The work that `bench engine` times.
namespace lockstep::cli {

enum class Measure : uint8_t {
  kPromptTokens,  ///< Per second of the whole job.
  kNewTokens,     ///< Likewise.
  kDecoding,      ///< New tokens per second, while all streams decode.
};

/// Where a workload runs unless the command names some.
enum class DefaultOn : uint8_t { kCpu, kGpu, kBoth };

struct Workload {
  const char* name;
  int prompts;
  int prompt_tokens;
  int samples;
  int new_tokens;
  Measure measure;
  DefaultOn default_on = DefaultOn::kBoth;
};

// A stream's first token comes from its prefill, so 128 decode steps make 129.
inline constexpr Workload kWorkloads[] = {
    {"prefill", 1, 512, 1, 1, Measure::kPromptTokens, DefaultOn::kCpu},
    {"prefill8192", 1, 8192, 1, 1, Measure::kPromptTokens, DefaultOn::kGpu},
    {"decode1", 1, 128, 1, 129, Measure::kDecoding},
    {"decode8", 8, 128, 1, 129, Measure::kDecoding, DefaultOn::kCpu},
    {"decode64", 64, 128, 1, 129, Measure::kDecoding},
    {"decode256", 256, 128, 1, 129, Measure::kDecoding, DefaultOn::kGpu},
    {"rollout", 64, 128, 1, 128, Measure::kNewTokens},
    {"group", 8, 512, 8, 128, Measure::kNewTokens},
};

}  // namespace lockstep::cli
