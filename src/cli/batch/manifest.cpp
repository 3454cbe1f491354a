#include "cli/batch/manifest.h"

#include <fcntl.h>

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/hash.h"
#include "base/os/fd.h"
#include "base/os/io.h"
#include "fields/engine_options.h"
#include "fields/json_value.h"
#include "fields/request_fields.h"
#include "protocol/requests/chat_fields.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

constexpr int kFormatVersion = 1;
constexpr const char* kModelFiles = "model_files";
constexpr const char* kAdapters = "adapters";
constexpr const char* kTokenizerEos = "tokenizer_eos_id";
constexpr const char* kGenerationPrompt = "add_generation_prompt";
constexpr const char* kChatTemplateTime = "chat_template_time";

// Two values of one of these options may mean the same, and one value two things, as a folder's
// name does. So describe_engine() records what the engine has made of them.
constexpr std::string_view kRecordedByEffect[] = {
    "model",         "revision",          "dtype",         "lora_modules",    "seed",
    "max_model_len", "kv_cache_tokens",   "chat_template", kChatTemplateTime, "hf_overrides",
    "tokenizer",     "tokenizer_revision"};

Json describe_settings(const RowDefaults& defaults, const EngineOptions& options) {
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
  fields::for_each_row(fields::kEngineOptions, options, [&](const auto& row, const auto& value) {
    if (!row.changes_outputs || row.flag_of == fields::FlagOf::kNoCommand) return;
    if (std::ranges::count(kRecordedByEffect, row.name) > 0) return;
    const Json given = fields::json_value(value);
    manifest.set(row.name, given == Json(Json::Array()) ? Json() : given);
  });
  return manifest;
}

// A job that is older than a setting ran as that setting's default does, with these exceptions.
Json recorded_value(const Json& manifest, std::string_view key) {
  if (const Json* value = manifest.find(key)) return *value;
  return describe_settings({}, {.generation_config = GenerationConfig::kNeutral,
                                .tool_call_parser = "none",
                                .reasoning_parser = "none"})[key];
}

bool parses_replies(const Json& recorded) { return recorded.find("tool_call_parser") != nullptr; }

// The settings that such a prompt gets from the model, or null for none.
Json describe_model_sampling(const RowDefaults& defaults, bool is_chat) try {
  const Json flags = to_json(defaults.params);
  Json::Object settings = to_json(defaults.params_for(is_chat)).as_object();
  std::erase_if(settings, [&](const auto& field) { return field.second == flags[field.first]; });
  return settings.empty() ? Json() : Json(std::move(settings));
} catch (const InvalidArgument&) {
  return nullptr;  // Each such row gets this error.
}

// Null for the model's own, which counts among its files.
Json hash_chat_template(const Engine& engine, const EngineOptions& options) {
  if (options.chat_template.empty()) return nullptr;
  return fmt::format("{:016x}", hash_bytes(engine.tokenizer_info().chat_template).low);
}

// Without the spaces of its text, and null for none.
Json describe_overrides(const EngineOptions& options) {
  const Json overrides = options.hf_overrides.empty() ? Json() : Json::parse(options.hf_overrides);
  return overrides == Json(Json::Object()) ? Json() : overrides;
}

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

Json hash_files(const std::set<std::string>& names,
                const std::function<fs::path(const std::string&)>& path_of) {
  Json::Object hashes;
  for (const std::string& name : names) {
    if (Json hash = hash_file(path_of(name)); !hash.is_null()) {
      hashes.emplace_back(name, std::move(hash));
    }
  }
  return hashes;
}

// Contents, not the name: a trainer saves each checkpoint over the last, and folders get moved.
Json hash_model(const Engine& engine) {
  const std::vector<std::string> names = engine.model_files();
  return hash_files({names.begin(), names.end()},
                    std::bind_front(&Engine::path_of_model_file, &engine));
}

Json hash_adapters(const Engine& engine) {
  Json::Object hashes;
  for (const AdapterInfo& adapter : engine.adapters()) {
    const auto path_of = [&](const std::string& name) { return fs::path(adapter.folder) / name; };
    hashes.emplace_back(adapter.name, hash_files(adapter.files, path_of));
  }
  return hashes;
}

std::string describe_change(const std::string& key, const Json& before, const Json& now) {
  if (key == "input") return "the input has other rows";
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

// The key of a config that version 0.1.0 read otherwise than transformers does, if it has one.
std::optional<std::string> misread_rope_key(const Json& config) {
  constexpr const char* kOriginal = "original_max_position_embeddings";
  if (config["text_config"].is_object()) return misread_rope_key(config["text_config"]);
  const Json& older = config["rope_scaling"];
  if (older == Json(Json::Object()) && config["rope_parameters"].is_object()) return "rope_scaling";
  const Json& rope = older.is_null() ? config["rope_parameters"] : older;
  const bool is_scaled = rope.is_object() && rope.find("factor") != nullptr;
  if (is_scaled && !config[kOriginal].is_null() && config[kOriginal] != rope[kOriginal])
    return kOriginal;
  return std::nullopt;
}

}  // namespace

Json describe_job(const Input& input, const RowDefaults& defaults, const EngineOptions& options) {
  Json manifest = describe_settings(defaults, options);
  if (options.seed) manifest.set("seed", *options.seed);
  if (const auto& summary = input.summary()) {
    manifest.set("input", fmt::format("{} rows, {:016x}", summary->rows, summary->digest));
  }
  return manifest;
}

void describe_engine(const Engine& engine, const RowDefaults& defaults,
                     const EngineOptions& options, Json& manifest) {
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
  manifest.set(kTokenizerEos, plan.tokenizer_eos_id ? Json(*plan.tokenizer_eos_id) : Json());
  manifest.set(kModelFiles, hash_model(engine));
  manifest.set("hf_overrides", describe_overrides(options));
  manifest.set(kAdapters, hash_adapters(engine));
  manifest.set("chat_template", hash_chat_template(engine, options));
  manifest.set(kChatTemplateTime, plan.chat_template_time);
  engine.check_model_files();  // Or these would be of other files than the engine has read.
}

bool rows_set_generation_prompt(const Json& recorded) {
  return recorded.find(kGenerationPrompt) != nullptr;
}

std::set<std::string, std::less<>> newer_keys(const Json& recorded) {
  std::set<std::string, std::less<>> names;
  const Json sampling = to_json(SamplingParams());
  for (const auto& [name, value] : sampling.as_object()) {
    if (recorded.find(name) == nullptr) names.insert(name);
  }
  if (parses_replies(recorded)) return names;
  for (const std::string_view key : protocol::kTurnKeys) names.emplace(key);
  return names;
}

void keep_unparsed_replies(const Json& recorded, EngineOptions& options) {
  for (std::string* parser : {&options.tool_call_parser, &options.reasoning_parser}) {
    if (*parser == "auto" && !parses_replies(recorded)) *parser = "none";
  }
}

GenerationConfig recorded_generation_config(const Json& recorded) {
  const Json name = recorded_value(recorded, "generation_config");
  const auto known =
      name.is_string() ? find_named<GenerationConfig>(name.as_string()) : std::nullopt;
  return known.value_or(GenerationConfig::kNeutral);  // check_same_job() refuses an unknown one.
}

void keep_recorded_options(const Json& recorded, EngineOptions& options) {
  options.seed = recorded.at("seed").as_int();
  options.follow_saved_tokenizers = recorded.find(kTokenizerEos) != nullptr;  // Not in 0.1.0.
  if (!options.max_model_len)
    options.max_model_len = static_cast<int>(recorded.at("max_model_len").as_int());
  if (const Json& time = recorded[kChatTemplateTime]; time.is_null()) {
    allow_all_images(options);  // The job is older than the options for images too.
  } else if (options.chat_template_time.empty()) {
    options.chat_template_time = time.as_string();
  }
}

Json bring_up_to_date(Json recorded, const Json& current, const Engine& engine,
                      const EngineOptions& options) {
  if (rows_set_generation_prompt(recorded)) return recorded;
  const Json config = read_model_json(fs::path(engine.plan().model_path) / "config.json").value();
  if (const std::optional<std::string> key = misread_rope_key(config)) {
    fail<InvalidArgument>(
        "cannot resume: version 0.1.0 misread {} in this model's config.json, so its "
        "rows are of another model. Start again with --overwrite",
        *key);
  }
  // It read this template from a folder, but never fetched it from the hub.
  constexpr const char* kForTools = "additional_chat_templates/tool_use.jinja";
  const Json& hash = current[kModelFiles][kForTools];
  if (hash.is_null() || !fs::is_directory(options.model)) return recorded;
  Json::Object files = recorded.at(kModelFiles).as_object();
  files.emplace_back(kForTools, hash);
  std::ranges::sort(files, {}, [](const auto& file) { return file.first; });
  recorded.set(kModelFiles, std::move(files));
  return recorded;
}

std::vector<fs::path> hashed_files(const Engine& engine, const Json& manifest) {
  std::vector<fs::path> paths;
  for (const auto& [name, hash] : manifest[kModelFiles].as_object())
    paths.emplace_back(engine.path_of_model_file(name));
  for (const AdapterInfo& adapter : engine.adapters()) {
    for (const auto& [name, hash] : manifest[kAdapters][adapter.name].as_object())
      paths.push_back(fs::path(adapter.folder) / name);
  }
  return paths;
}

void check_same_job(const Json& recorded, const Json& current, const std::string& output_name) {
  std::string changes;
  for (const auto& [key, now] : current.as_object()) {
    const Json before = recorded_value(recorded, key);
    // A pipe has no hash of the whole. The rows that were done are checked one by one instead.
    if (before == now || (key == "input" && before.is_null())) continue;
    if (key == kChatTemplateTime && before.is_null()) continue;  // That job read the clock.
    changes += (changes.empty() ? "" : "; ") + describe_change(key, before, now);
    if (key == "format_version") break;
  }
  if (!changes.empty()) {
    fail<InvalidArgument>("cannot resume {}: {}. Undo that, or start again with --overwrite",
                          output_name, changes);
  }
}

}  // namespace lockstep::cli
