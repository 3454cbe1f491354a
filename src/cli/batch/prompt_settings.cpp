#include "cli/batch/prompt_settings.h"

#include <fmt/format.h>

#include <filesystem>

#include "base/hash.h"

namespace lockstep::cli {
namespace {

namespace fs = std::filesystem;

Json unless_empty(const std::vector<std::string>& list) {
  return list.empty() ? Json() : Json(list);
}

void allow_all_images(EngineOptions& options) {
  options.allowed_local_media_path.emplace_back("/");
  if (options.allowed_media_domains.empty()) options.allowed_media_domains = {"*"};
}

void allow_images_beside(const std::string& input, EngineOptions& options) {
  std::error_code ignored;
  if (input == "-" || !fs::is_regular_file(input, ignored)) return;
  const fs::path folder = fs::canonical(input, ignored).parent_path();
  if (folder.has_relative_path()) options.allowed_local_media_path.push_back(folder);
}

}  // namespace

void describe_prompt_flags(const EngineOptions& options, Json& manifest) {
  manifest.set("allowed_local_media_path", unless_empty(options.allowed_local_media_path));
  manifest.set("allowed_media_domains", unless_empty(options.allowed_media_domains));
}

void describe_chat_template(const Engine& engine, const EngineOptions& options, Json& manifest) {
  Json own;  // The model's template counts among its files.
  if (!options.chat_template.empty()) {
    own = fmt::format("{:016x}", hash_bytes(engine.tokenizer_info().chat_template).low);
  }
  manifest.set("chat_template", own);
  manifest.set(kChatTemplateTime, engine.plan().chat_template_time);
}

void complete_prompt_settings(const GenerateOptions& job, const Json* resumed,
                              EngineOptions& options) {
  if (job.input) {
    allow_images_beside(*job.input, options);
  } else {
    allow_all_images(options);  // Each was named with --image, by the user.
  }
  if (resumed == nullptr) return;
  if (const Json& time = (*resumed)[kChatTemplateTime]; time.is_null()) {
    allow_all_images(options);  // The job is older than these options, and keeps what it had.
  } else if (options.chat_template_time.empty()) {
    options.chat_template_time = time.as_string();
  }
}

}  // namespace lockstep::cli
