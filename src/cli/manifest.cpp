#include "cli/manifest.h"

#include <fcntl.h>

#include <set>

#include "base/error.h"
#include "base/fd.h"
#include "base/hash.h"
#include "base/io.h"
#include "base/request_fields.h"
#include "cli/model_sampling.h"
#include "cli/option_names.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
constexpr const char* kModelFiles = "model_files";
constexpr const char* kAdapters = "adapters";
constexpr const char* kGenerationPrompt = "add_generation_prompt";

// Null for a file that the model does not have.
Json hash_file(const fs::path& path) {
  const Fd file(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file && errno == ENOENT) return nullptr;
  if (!file) fail_errno<ModelError>("cannot open {}", path.string());
  std::string piece(256 << 10, '\0');  // The size is part of the format: hashes chain by piece.
  Hash128 hash;
  int64_t offset = 0;
  while (const size_t count =
             read_at(file.get(), offset, std::as_writable_bytes(std::span(piece)), path)) {
    hash = hash_bytes({piece.data(), count}, hash);
    offset += static_cast<int64_t>(count);
  }
  return fmt::format("{:016x}{:016x}", hash.high, hash.low);
}

std::set<std::string> weight_files(const fs::path& folder) {
  if (fs::exists(folder / "model.safetensors")) return {"model.safetensors"};
  std::set<std::string> shards;
  const Json index = read_model_json(folder / "model.safetensors.index.json").value();
  for (const auto& [tensor, shard] : index.at("weight_map").as_object()) {
    shards.insert(shard.as_string());
  }
  return shards;
}

Json hash_files(const fs::path& folder, const std::set<std::string>& names) {
  Json::Object hashes;
  for (const std::string& name : names) {
    if (Json hash = hash_file(folder / name); !hash.is_null()) {
      hashes.emplace_back(name, std::move(hash));
    }
  }
  return hashes;
}

// Contents, not the name: a trainer saves each checkpoint over the last, and folders get moved.
Json hash_model(const fs::path& folder, LoadFormat load_format) {
  std::set<std::string> names = {"config.json",
                                 "generation_config.json",
                                 "tokenizer.json",
                                 "tokenizer_config.json",
                                 "chat_template.jinja",
                                 "chat_template.json",
                                 "preprocessor_config.json",
                                 "processor_config.json",
                                 "special_tokens_map.json"};
  if (load_format != LoadFormat::kDummy) names.merge(weight_files(folder));
  return hash_files(folder, names);
}

Json hash_adapters(const Engine& engine) {
  Json::Object hashes;
  for (const AdapterInfo& adapter : engine.adapters()) {
    hashes.emplace_back(adapter.name, hash_files(adapter.folder, {"adapter_config.json",
                                                                  "adapter_model.safetensors"}));
  }
  return hashes;
}

std::string describe_change(const std::string& key, const Json& before, const Json& now) {
  if (key == "input") return "the input has other rows";
  if (key == "tokenizer_eos_id" && before.is_null())
    return "the tokenizer's eos_token ends samples now, and did not in the rows that are done";
  if ((key != kModelFiles && key != kAdapters) || !before.is_object()) {
    return fmt::format("{} was {} and is now {}", key, before.excerpt(), now.excerpt());
  }
  const bool of_model = key == kModelFiles;
  for (const auto& [name, hash] : now.as_object()) {
    if (before[name] == hash) continue;
    return fmt::format("the {} {} is {}", of_model ? "model's" : "adapter", name,
                       before[name].is_null() ? "new" : "another");
  }
  return of_model ? "the model has lost a file" : "an adapter is missing";
}

}  // namespace

Json describe_job(const Input& input, const RowDefaults& defaults, const EngineOptions& options) {
  Json manifest = Json::Object{{"format_version", kFormatVersion}};
  const Json sampling = to_json(defaults.params);
  for (const auto& [name, value] : sampling.as_object()) {
    if (name != "seed") manifest.set(name, value);
  }
  manifest.set("chat", defaults.chat);
  manifest.set("lora", defaults.lora);
  manifest.set("images", defaults.images);
  // Each of these is null by default, as it is in a manifest that is older than its flag.
  manifest.set("prompt_key", defaults.prompt_key.empty() ? Json() : Json(defaults.prompt_key));
  manifest.set("keep_prompt", defaults.keep_prompt ? Json(true) : Json());
  manifest.set(kGenerationPrompt, defaults.add_generation_prompt ? Json() : Json(false));
  manifest.set("quantization", name_of(options.quantization, kQuantizations));
  manifest.set("load_format", name_of(options.load_format, kLoadFormats));
  manifest.set("logprobs_mode", name_of(options.logprobs_mode, kLogprobsModes));
  manifest.set("generation_config", name_of(options.generation_config, kGenerationConfigs));
  manifest.set("platform", options.platform);
  if (options.seed) manifest.set("seed", *options.seed);
  if (const auto& summary = input.summary()) {
    manifest.set("input", fmt::format("{} rows, {:016x}", summary->rows, summary->digest));
  }
  return manifest;
}

void describe_engine(const Engine& engine, const EngineOptions& options,
                     const RowDefaults& defaults, Json& manifest) {
  const EnginePlan& plan = engine.plan();
  manifest.set("seed", engine.seed());
  manifest.set("platform", plan.platform);
  manifest.set("dtype", plan.dtype);
  manifest.set("kernel_set", plan.kernel_set);
  manifest.set("max_model_len", plan.max_model_len);
  // A cache below max_model_len decides which rows are refused. A larger one's size may follow the
  // free memory, so it would never be found again.
  const bool refuses_rows = plan.kv_cache_tokens < plan.max_model_len;
  manifest.set("kv_cache_tokens", refuses_rows ? Json(plan.kv_cache_tokens) : Json());
  manifest.set("model_sampling", describe_model_sampling(defaults, /*is_chat=*/false));
  manifest.set("model_chat_sampling", describe_model_sampling(defaults, /*is_chat=*/true));
  manifest.set("tokenizer_eos_id", plan.tokenizer_eos_id ? Json(*plan.tokenizer_eos_id) : Json());
  manifest.set(kModelFiles, hash_model(plan.model_path, options.load_format));
  manifest.set(kAdapters, hash_adapters(engine));
}

bool rows_set_generation_prompt(const Json& recorded) {
  return recorded.find(kGenerationPrompt) != nullptr;
}

std::vector<fs::path> hashed_files(const Engine& engine, const Json& manifest) {
  std::vector<fs::path> paths;
  const auto add = [&](const fs::path& folder, const Json& hashes) {
    for (const auto& [name, hash] : hashes.as_object()) paths.push_back(folder / name);
  };
  add(engine.plan().model_path, manifest[kModelFiles]);
  for (const AdapterInfo& adapter : engine.adapters()) {
    add(adapter.folder, manifest[kAdapters][adapter.name]);
  }
  return paths;
}

void check_same_job(const Json& recorded, const Json& current, const std::string& output_name) {
  std::string changes;
  for (const auto& [key, now] : current.as_object()) {
    const Json before =
        key == "generation_config"
            ? Json(name_of(recorded_generation_config(recorded), kGenerationConfigs))
            : recorded[key];
    // A pipe has no hash of the whole. The rows that were done are checked one by one instead.
    if (before == now || (key == "input" && before.is_null())) continue;
    changes += (changes.empty() ? "" : "; ") + describe_change(key, before, now);
    if (key == "format_version") break;
  }
  if (!changes.empty()) {
    fail<InvalidArgument>("cannot resume {}: {}. Undo that, or start again with --overwrite",
                          output_name, changes);
  }
}

}  // namespace lockstep::cli
