#include "fields/vllm_options.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::fields {
namespace {

constexpr std::string_view kAny;
constexpr std::string_view kOnOrOff = "[true, false]";
constexpr std::string_view kOff = "[false]";
constexpr std::string_view kNone = "[]";
constexpr std::string_view kEmpty = "[{}]";

constexpr VllmOption kVllmOptions[] = {
    // Permissions and features that the engine never needs to be told of.
    {"trust_remote_code", kOnOrOff},
    {"enable_sleep_mode", kOnOrOff},
    {"enable_lora", kOnOrOff},
    {"return_sampling_mask", kOnOrOff},
    {"weight_transfer_config", kAny},  // A trainer names its backend when it joins.
    {"scheduling_policy", R"(["fcfs", "priority"])", "use fcfs or priority"},

    // Memory that vLLM sets aside. Here it comes with each adapter or image, and a sample that is
    // preempted is computed again.
    {"max_loras", kAny},
    {"max_lora_rank", kAny},
    {"limit_mm_per_prompt", kAny},
    {"mm_processor_cache_gb", kAny},
    {"swap_space", kAny},
    {"enable_extensible_kv_cache", kOnOrOff},

    // Ways to compute the same bits, and to log.
    {"async_scheduling", kOnOrOff},
    {"block_size", kAny},
    {"disable_cascade_attn", kOnOrOff},
    {"disable_custom_all_reduce", kOnOrOff},
    {"enable_chunked_prefill", kOnOrOff},
    {"enable_expert_parallel", kOnOrOff},
    {"fully_sharded_loras", kOnOrOff},
    {"max_seq_len_to_capture", kAny},
    {"disable_log_stats", kOnOrOff},
    {"disable_log_requests", kOnOrOff},
    {"enable_log_requests", kOff, "Lockstep never logs a request's text, so leave it out"},
    {"use_tqdm_on_load", kOnOrOff},

    // Other values of these would change what is computed, or where.
    {"model_impl", R"(["auto", "vllm"])", "Lockstep runs only its own models, so use auto"},
    {"runner", R"(["auto", "generate"])", "Lockstep only generates and scores tokens"},
    {"task", R"(["auto", "generate"])", "Lockstep only generates and scores tokens"},
    {"tokenizer_mode", R"(["auto", "hf"])", "Lockstep reads tokenizer.json, so use auto"},

    {"lora_dtype", R"(["auto"])", "adapters have the engine's dtype, so use auto"},
    {"cpu_offload_gb", "[0, 0.0]", "to fit a larger model, use tensor_parallel_size or int8"},
    {"kv_cache_memory_bytes", kNone, "use kv_cache_tokens or gpu_memory_utilization"},
    {"num_gpu_blocks_override", kNone, "use kv_cache_tokens"},
    {"hf_token", kNone, "set the variable HF_TOKEN"},
    {"rope_scaling", kEmpty, "put it in hf_overrides"},
    {"rope_theta", kNone, "put it in hf_overrides"},
    {"override_generation_config", kEmpty, "give those settings with each request"},
    {"mm_processor_kwargs", kEmpty, "edit the model's preprocessor_config.json"},
    {"worker_extension_cls", R"([""])", "send weights with update_weights"},

    // Python honours these two before it looks here.
    {"compilation_config", kEmpty, "use enforce_eager"},
    {"max_cpu_loras", kAny},
};

}  // namespace

bool VllmOption::is_switch() const { return harmless == kOnOrOff || harmless == kOff; }

void VllmOption::check(const Json& value) const {
  if (harmless.empty()) return;
  if (std::ranges::count(Json::parse(harmless).as_array(), value) > 0) return;
  // A value that can never be right is not shown, since it may be a secret.
  const std::string given = harmless == kNone ? "" : "=" + value.excerpt();
  fail<InvalidArgument>("{}{} is not supported; {}", name, given,
                        advice.empty() ? "it is either on or off" : advice);
}

std::span<const VllmOption> vllm_options() { return kVllmOptions; }

const std::map<std::string, std::map<std::string, std::string>>& vllm_sections() {
  static const std::map<std::string, std::map<std::string, std::string>> kSections{
      {"speculative_config",
       {{"method", "speculative_method"}, {"num_speculative_tokens", "num_speculative_tokens"}}},
      {"eplb_config",
       {{"num_redundant_experts", "num_redundant_experts"}, {"step_interval", "eplb_interval"}}},
      {"additional_config", {{"expert_tensor_parallel_size", "expert_tensor_parallel_size"}}},
  };
  return kSections;
}

}  // namespace lockstep::fields
