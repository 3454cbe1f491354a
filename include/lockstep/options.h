#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

enum class LogprobsMode : uint8_t {
  kRaw,          ///< Of the model's logits.
  kTemperature,  ///< After temperature, and after a logits processor if there is one.
  kProcessed,    ///< Of the distribution that was drawn from.
};

/// Which requests take their default sampling settings from the model's generation_config.json.
enum class GenerationConfig : uint8_t {
  kAuto,     ///< Chats.
  kModel,    ///< All.
  kNeutral,  ///< None.
};

enum class LoadFormat : uint8_t {
  kAuto,
  kDummy,  ///< Random weights, the same on every layout. Needs only config.json.
};

enum class Quantization : uint8_t { kNone, kInt8, kFp8, kMxfp4 };

enum class KvCacheDtype : uint8_t {
  kAuto,  ///< The engine's dtype.
  kFp8,
};

enum class SpeculativeMethod : uint8_t {
  kAuto,  ///< Drafts come from samples of the same prompt, and only in steps where they pay.
  kNone,
  kMtp,    ///< Drafts come from the model's multi-token-prediction layer.
  kNgram,  ///< Drafts are what followed the last few tokens earlier in the sequence.
};

/// Who starts the ranks other than the caller's own.
enum class ExecutorBackend : uint8_t {
  kMp,   ///< The caller's process, on its host.
  kRay,  ///< A Ray cluster, of which the caller's host is a node.
};

/// Joins processes that each construct an Engine with the same options. There are two layouts:
///
/// - data_parallel_size processes. Each leads one replica, with its own requests. Replicas of a
///   dense model also have their own weights and sleep; those that share experts all make the same
///   calls that update, digest, sleep, wake or shut down.
/// - One replica, with a process for each of its ranks. Only the first takes requests, and all
///   make the same calls that update, digest, sleep or wake.
struct Rendezvous {
  std::string host = "127.0.0.1";  ///< Of a store. The first process serves it unless one is there.
  int port = 0;
  int process = 0;
  int processes = 1;
  std::string prefix;  ///< Keeps apart the jobs that use one store.
  std::string secret;  ///< As in comm::WorldOptions.
};

/// docs/reference/options.md describes each member, and lists those that can change an output.
/// A new member needs a row in src/fields/engine_options.h, which makes it a flag and a Python
/// keyword too.
struct EngineOptions {
  std::string model = "HuggingFaceTB/SmolLM2-135M-Instruct";  ///< A folder or a hub name.
  std::string revision = "main";  ///< Of a hub name: a branch, a tag or a commit.
  std::string download_dir;       ///< In place of the hub's standard cache.
  std::string hf_overrides;       ///< A JSON object, whose members replace those of config.json.
  /// A folder or a hub name, for the tokenizer and the chat template. By default the model.
  std::string tokenizer;
  std::string tokenizer_revision;
  bool skip_tokenizer_init = false;  ///< Take and give token ids only.
  std::string dtype = "auto";        ///< "bfloat16" (which is "auto") or "float32".
  Quantization quantization = Quantization::kNone;
  KvCacheDtype kv_cache_dtype = KvCacheDtype::kAuto;
  LoadFormat load_format = LoadFormat::kAuto;
  std::optional<int64_t> seed;  ///< By default random, and logged.
  /// Engines with one seed and different streams give their unseeded requests different seeds. By
  /// default it is the replica that this process leads.
  std::optional<int64_t> seed_stream;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  std::optional<int> max_logprobs;  ///< The most best tokens that a request may ask for, or -1.
  GenerationConfig generation_config = GenerationConfig::kAuto;  ///< See default_params().
  /// Samples also end at the tokenizer's eos_token, and an adapter's requests follow the tokenizer
  /// that was saved beside it. `--resume` turns it off for a job that was begun without.
  bool follow_saved_tokenizers = true;

  int tensor_parallel_size = 1;
  int data_parallel_size = 1;
  int pipeline_parallel_size = 1;       ///< Stages of a replica, each with some of the layers.
  int expert_tensor_parallel_size = 1;  ///< Ranks that share each expert.
  bool move_samples = true;             ///< From a busy replica to an idle one.
  std::optional<int> threads;  ///< Per rank. By default the allowed CPUs, shared among ranks.

  std::optional<int> max_model_len;  ///< By default the model's own limit.
  int max_num_seqs = 256;            ///< Samples that run at once in a replica.
  /// Tokens in one step; longer prompts go in chunks. By default what suits the platform.
  std::optional<int> max_num_batched_tokens;
  std::optional<int64_t> kv_cache_tokens;  ///< Per replica. By default what memory allows.
  /// The share of the available memory that the engine may take, KV cache included.
  std::optional<double> gpu_memory_utilization;
  bool enable_prefix_caching = true;
  bool enforce_eager = false;

  bool enable_eplb = false;  ///< Move experts between ranks to even out their load.
  int num_redundant_experts = 0;
  std::optional<int> eplb_interval;  ///< Steps between rebalancings; by default 1,000.
  bool enable_return_routed_experts = false;
  SpeculativeMethod speculative_method = SpeculativeMethod::kAuto;
  std::optional<int> num_speculative_tokens;  ///< Each method has its own default.

  /// Adapters to load at the start: for each name, a PEFT folder or a hub name.
  std::map<std::string, std::string> lora_modules;

  /// A Jinja file, or the template's text. By default the model's own.
  std::string chat_template;
  /// What a template's strftime_now() prints, as "2026-01-31" or "2026-01-31T09:30:00". By default
  /// the first rank's local time at the start.
  std::string chat_template_time;
  /// How a chat's output is taken apart: a parser's name, "none", or "auto" for the template's.
  std::string tool_call_parser = "auto";
  std::string reasoning_parser = "auto";
  bool enable_auto_tool_choice = true;  ///< If not, ToolChoice::kAuto means kNone.
  /// Folders that images may come from, besides the working directory.
  std::vector<std::string> allowed_local_media_path;
  /// The only hosts that images may come from, or "*". By default all that have public addresses.
  std::vector<std::string> allowed_media_domains;

  std::string trace;  ///< A file that gets the timeline of every rank's ops at shutdown.
  std::string platform = "cpu";
  /// The device of this process's rank; its workers take the next ones. By default each rank takes
  /// its place among those of its host that see the same devices.
  std::optional<int> first_device;
  std::string backend = "auto";
  ExecutorBackend distributed_executor_backend = ExecutorBackend::kMp;
  /// The Python package's way to its own connection with Ray. Without it, the engine starts the
  /// interpreter that LOCKSTEP_PYTHON names.
  std::optional<int> ray_socket;
  bool external_launcher = false;  ///< Take rank and world from torchrun, mpirun or srun.
  std::optional<Rendezvous> rendezvous;
  double timeout = 300;  ///< Seconds that a collective waits for a living peer.

  /// Whether every step has drafts, whatever they cost.
  bool always_speculates() const {
    return speculative_method == SpeculativeMethod::kMtp ||
           speculative_method == SpeculativeMethod::kNgram;
  }

  /// The number of ranks in one replica, and in all.
  int replica_size() const { return pipeline_parallel_size * tensor_parallel_size; }
  int world_size() const { return data_parallel_size * replica_size(); }
};

}  // namespace lockstep
