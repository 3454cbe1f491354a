#pragma once

#include "base/json/json.h"
#include "fields/table.h"
#include "lockstep/info.h"

/// The plan and the statistics, as the command line and Python report them.
namespace lockstep::fields {

/// The name is all that a report needs. include/lockstep/info.h says what each member means.
struct Reported {};

template <typename Member>
constexpr Row<Reported, Member> reported(std::string_view name, Member member) {
  return {{}, name, member};
}

inline constexpr std::tuple kRankPlan{
    reported("first_layer", &RankPlan::first_layer),
    reported("layers", &RankPlan::layers),
    reported("query_heads", &RankPlan::query_heads),
    reported("kv_heads", &RankPlan::kv_heads),
    reported("weight_bytes", &RankPlan::weight_bytes),
    reported("adapter_bytes", &RankPlan::adapter_bytes),
    reported("expert_bytes", &RankPlan::expert_bytes),
    reported("kv_bytes_per_token", &RankPlan::kv_bytes_per_token),
    reported("window_bytes_per_token", &RankPlan::window_bytes_per_token),
    reported("state_bytes", &RankPlan::state_bytes),
    reported("scratch_bytes", &RankPlan::scratch_bytes),
};

inline constexpr std::tuple kTraffic{
    reported("tensor_bytes", &Traffic::tensor_bytes),
    reported("expert_bytes", &Traffic::expert_bytes),
    reported("pipeline_bytes", &Traffic::pipeline_bytes),
    reported("exchanges", &Traffic::exchanges),
};

inline constexpr std::tuple kEnginePlan{
    reported("model_path", &EnginePlan::model_path),
    reported("tokenizer_path", &EnginePlan::tokenizer_path),
    reported("architecture", &EnginePlan::architecture),
    reported("parameters", &EnginePlan::parameters),
    reported("vocab_size", &EnginePlan::vocab_size),
    reported("takes_images", &EnginePlan::takes_images),
    reported("dtype", &EnginePlan::dtype),
    reported("quantization", &EnginePlan::quantization),
    reported("kv_cache_dtype", &EnginePlan::kv_cache_dtype),
    reported("platform", &EnginePlan::platform),
    reported("kernel_set", &EnginePlan::kernel_set),
    reported("keeps_same_bits", &EnginePlan::keeps_same_bits),
    reported("max_model_len", &EnginePlan::max_model_len),
    reported("kv_cache_tokens", &EnginePlan::kv_cache_tokens),
    reported("sliding_window", &EnginePlan::sliding_window),
    reported("window_cache_tokens", &EnginePlan::window_cache_tokens),
    reported("recurrent_states", &EnginePlan::recurrent_states),
    reported("max_running_samples", &EnginePlan::max_running_samples),
    reported("threads", &EnginePlan::threads),
    reported("available_bytes", &EnginePlan::available_bytes),
    reported("ranks_per_device", &EnginePlan::ranks_per_device),
    reported("chat_template_time", &EnginePlan::chat_template_time),
    unwalked(&EnginePlan::ranks),             // report_of() walks kRankPlan for each.
    unwalked(&EnginePlan::traffic),           // And kTraffic for this.
    unwalked(&EnginePlan::tokenizer_eos_id),  // Only a job's manifest has it.
};

inline constexpr std::tuple kExpertStats{
    reported("rebalances", &ExpertStats::rebalances),
    reported("moved_experts", &ExpertStats::moved_experts),
    reported("expert_load_per_rank", &ExpertStats::load_per_rank),
    reported("expert_load", &ExpertStats::load_per_expert),
};

Json::Object report_of(const EnginePlan& plan);
Json::Object report_of(const EngineStats& stats);

}  // namespace lockstep::fields
