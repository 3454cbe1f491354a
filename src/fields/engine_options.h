#pragma once

#include "fields/setting.h"
#include "lockstep/options.h"

namespace lockstep::fields {

// Far beyond any real job, yet low enough that a slip of the finger cannot exhaust the host.
inline constexpr int kMaxRanks = 1024;
inline constexpr int kMaxBatch = 1 << 20;
inline constexpr int64_t kMaxTokens = int64_t{1} << 35;

/// A row makes its option a flag and a Python keyword, checks its range, compares it between ranks
/// and puts it on docs/reference/options.md. Rules that join two options are in
/// engine/setup/options.cpp.
inline constexpr std::tuple kEngineOptions{
    // The model. Ranks compare the contents of its files, since their paths may differ.
    setting("model", &EngineOptions::model,
            {.help = "Load the model from this folder or hub name.",
             .alias = "m",
             .placeholder = "NAME",
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("revision", &EngineOptions::revision,
            {.help = "Use this branch, tag or commit of a hub name.",
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("dtype", &EngineOptions::dtype,
            {.help = "Compute in this type; auto is bfloat16.",
             .placeholder = "auto|bfloat16|float32",
             .changes_outputs = true}),
    setting("quantization", &EngineOptions::quantization,
            {.help = "Quantise the matrices while loading and updating.", .changes_outputs = true}),
    setting("load_format", &EngineOptions::load_format,
            {.help = "With dummy, make up random weights.",
             .details = "They are the same on every layout, and need only `config.json`.",
             .changes_outputs = true}),
    setting("lora_modules", &EngineOptions::lora_modules,
            {.help = "Load these adapters from PEFT folders or hub names.",
             .ranks_must_agree = false,
             .changes_outputs = true}),
    unwalked(&EngineOptions::follow_saved_tokenizers),  // Only `--resume` sets it.

    // Sampling.
    setting("seed", &EngineOptions::seed,
            {.help = "Derive the seeds of requests that have none from this one.",
             .details = "A row of a batch file derives its seed from this one and its index. The "
                        "engine logs a seed that it has drawn.",
             .if_unset = "random",
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("seed_stream", &EngineOptions::seed_stream,
            {.help = "Set this engine apart from others that have the same seed.",
             .details = "Engines with different streams derive different seeds for their requests.",
             .if_unset = "the replica that this process leads",
             .flag_of = FlagOf::kNoCommand,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("logprobs_mode", &EngineOptions::logprobs_mode,
            {.help = "Report the log-probabilities of this distribution.",
             .details = "`raw_logprobs` are those of the model's logits, `temperature_logprobs` "
                        "those after the temperature, and `processed_logprobs` those of the "
                        "distribution that the token was drawn from.",
             .changes_outputs = true}),
    setting(
        "generation_config", &EngineOptions::generation_config,
        {.help = "Choose which requests use the model's own sampling settings.",
         .details = "The settings are in `generation_config.json`. With `auto` chats take their "
                    "defaults from there, with `model` all requests do, and with `neutral` or "
                    "`vllm` none do.",
         .ranks_must_agree = false,
         .changes_outputs = true}),

    // The layout.
    setting("tensor_parallel_size", &EngineOptions::tensor_parallel_size,
            {.help = "Split each copy of the model among this many ranks.",
             .alias = "tp",
             .range = {.min = 1, .max = kMaxRanks}}),
    setting("data_parallel_size", &EngineOptions::data_parallel_size,
            {.help = "Run this many replicas of the model.",
             .details = "The limit also holds for the ranks of all replicas together.",
             .alias = "dp",
             .range = {.min = 1, .max = kMaxRanks}}),
    setting("expert_tensor_parallel_size", &EngineOptions::expert_tensor_parallel_size,
            {.help = "Split each expert among this many ranks.", .alias = "etp"}),
    setting("threads", &EngineOptions::threads,
            {.help = "Give each rank this many threads.",
             .details = "The CPUs that count are those that affinity and cgroup allow.",
             .if_unset = "the CPUs, shared among the host's ranks",
             .range = {.min = 1, .max = 1024},
             .ranks_must_agree = false}),

    // Batches and memory.
    setting("max_model_len", &EngineOptions::max_model_len,
            {.help = "Limit a prompt and its output together to this many tokens.",
             .if_unset = "the model's limit",
             .range = {.min = 1, .max = kMaxTokens},
             .changes_outputs = true}),
    setting("max_num_seqs", &EngineOptions::max_num_seqs,
            {.help = "Run at most this many samples at once in a replica.",
             .range = {.min = 1, .max = kMaxBatch}}),
    setting("max_num_batched_tokens", &EngineOptions::max_num_batched_tokens,
            {.help = "Compute at most this many tokens in one step.",
             .details = "Longer prompts go in chunks. Each platform has its own default.",
             .if_unset = "512 on a CPU",
             .range = {.min = 1, .max = kMaxBatch}}),
    setting("kv_cache_tokens", &EngineOptions::kv_cache_tokens,
            {.help = "Give each replica's KV cache room for this many tokens.",
             .details = "The CPU commits pages as they are used, by default up to half of the free "
                        "memory. `cuda` commits all at the start. A cache below `max_model_len` "
                        "changes outputs, since it decides which requests are refused.",
             .if_unset = "what memory allows",
             .range = {.min = 1, .max = kMaxTokens},
             .changes_outputs = true}),
    setting("gpu_memory_utilization", &EngineOptions::gpu_memory_utilization,
            {.help = "Let a rank take this share of its available memory.",
             .details = "The share covers weights, scratch memory and the KV cache. The cache gets "
                        "what the others leave, or `kv_cache_tokens` if that is less. There is no "
                        "default share on the CPU, or when `kv_cache_tokens` is given.",
             .if_unset = "0.9 on cuda",
             .range = {.above = 0, .max = 1}}),
    setting("enable_prefix_caching", &EngineOptions::enable_prefix_caching,
            {.help = "Reuse the KV of prefixes that prompts share.", .ranks_must_agree = false}),
    setting("enforce_eager", &EngineOptions::enforce_eager,
            {.help = "Launch op by op, not as a graph.", .ranks_must_agree = false}),

    // Experts and speculation.
    setting("enable_eplb", &EngineOptions::enable_eplb,
            {.help = "Move experts between ranks to even out their load."}),
    setting("num_redundant_experts", &EngineOptions::num_redundant_experts,
            {.help = "Keep this many spare slots for copies of busy experts.",
             .details = "It needs `enable_eplb`.",
             .range = {.min = 0, .max = 4096}}),
    setting("eplb_interval", &EngineOptions::eplb_interval,
            {.help = "Rebalance the experts after this many steps.",
             .details = "It needs `enable_eplb`.",
             .if_unset = "1000",
             .range = {.min = 1}}),
    setting("enable_return_routed_experts", &EngineOptions::enable_return_routed_experts,
            {.help = "Keep the experts that each token chose, for requests that ask for them."}),
    setting("speculative_method", &EngineOptions::speculative_method,
            {.help = "Draft tokens in this way, and verify them.",
             .details = "`mtp` uses the model's multi-token-prediction layer. `ngram` proposes "
                        "what followed the last few tokens earlier in the sequence."}),
    setting("num_speculative_tokens", &EngineOptions::num_speculative_tokens,
            {.help = "Draft this many tokens in each step.",
             .details = "It needs `speculative_method`.",
             .if_unset = "1 for mtp, 3 for ngram",
             .range = {.min = 1, .max = 64}}),

    // Devices and processes.
    setting("platform", &EngineOptions::platform,
            {.help = "Compute on cpu, cuda, auto or a plugin's platform.",
             .details = "`cuda` is for NVIDIA GPUs. `auto` takes a GPU if one can run the job, and "
                        "otherwise the CPU.",
             .placeholder = "NAME",
             .changes_outputs = true}),
    setting("first_device", &EngineOptions::first_device,
            {.help = "Use this device; the process's workers take the next ones.",
             .if_unset = "the rank's place on its host",
             .ranks_must_agree = false}),
    setting("backend", &EngineOptions::backend,
            {.help = "Carry the collectives over auto, shm, gloo or a plugin's backend.",
             .placeholder = "NAME"}),
    setting("distributed_executor_backend", &EngineOptions::distributed_executor_backend,
            {.help = "Start the ranks on this host, or across a Ray cluster.",
             .details = "`mp` and `uni` both mean this host.",
             .ranks_must_agree = false}),
    unwalked(&EngineOptions::ray_socket),  // The binding sets it.
    setting("external_launcher", &EngineOptions::external_launcher,
            {.help = "Take the rank and the world from torchrun, mpirun or srun.",
             .details = "Only rank 0 reads and writes a job's files.",
             .ranks_must_agree = false}),
    unwalked(&EngineOptions::rendezvous),  // The binding has a class for it.
    setting("timeout", &EngineOptions::timeout,
            {.help = "Wait this many seconds in a collective for a living peer.",
             .range = {.above = 0, .max = 1e8},
             .ranks_must_agree = false}),
    setting(
        "trace", &EngineOptions::trace,
        {.help = "Write a timeline of each rank's ops to this file, for Perfetto.",
         .details = "The engine writes each rank's first million ops at shutdown, and replaces "
                    "no file but an earlier trace. With one `LLM` for each replica, `t.json` "
                    "becomes `t.dp0.json` and so on. The ranks need agree only on whether there "
                    "is a trace.",
         .placeholder = "FILE"}),

    // Chats and images, which only a process that takes requests reads.
    setting("chat_template", &EngineOptions::chat_template,
            {.help = "Render chats with this Jinja template.",
             .details = "The value is a file, or the template's text.",
             .if_unset = "the model's",
             .placeholder = "FILE",
             .flag_of = FlagOf::kGenerateAndServe,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("chat_template_time", &EngineOptions::chat_template_time,
            {.help = "Let a template print this date and time.",
             .details = "The ranks that are given one must be given the same.",
             .if_unset = "those of the start",
             .placeholder = "YYYY-MM-DD[Thh:mm:ss]",
             .flag_of = FlagOf::kGenerateAndServe,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("tool_call_parser", &EngineOptions::tool_call_parser,
            {.help = "Find a chat's tool calls with this parser, or with none.",
             .details = "`auto` goes by the chat template. [Agents](agents.md) lists the parsers.",
             .placeholder = "NAME",
             .flag_of = FlagOf::kGenerateAndServe,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("reasoning_parser", &EngineOptions::reasoning_parser,
            {.help = "Set a chat's reasoning apart with this parser, or with none.",
             .details = "`auto` goes by the chat template.",
             .placeholder = "NAME",
             .flag_of = FlagOf::kGenerateAndServe,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("enable_auto_tool_choice", &EngineOptions::enable_auto_tool_choice,
            {.help = "Look for tool calls even if a chat does not require one.",
             .flag_of = FlagOf::kGenerateAndServe,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("allowed_local_media_path", &EngineOptions::allowed_local_media_path,
            {.help = "Allow images from this folder too; may be repeated.",
             .details = "The working directory and the folder of a job's input file are allowed "
                        "already, unless they are `/`.",
             .placeholder = "FOLDER",
             .flag_of = FlagOf::kGenerate,
             .ranks_must_agree = false,
             .changes_outputs = true}),
    setting("allowed_media_domains", &EngineOptions::allowed_media_domains,
            {.help = "Allow images only from these hosts, or with * from any.",
             .if_unset = "all with public addresses",
             .placeholder = "HOST,...|*",
             .flag_of = FlagOf::kGenerate,
             .splits_at_commas = true,
             .ranks_must_agree = false,
             .changes_outputs = true}),
};

}  // namespace lockstep::fields
