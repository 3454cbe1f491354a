// The input has three sections: a request's body, its target, and its headers as NAME:VALUE lines.

#include "fuzz/target.h"
#include "lockstep/error.h"
#include "server/protocol/access.h"
#include "server/protocol/openai_requests.h"
#include "server/protocol/sglang_requests.h"
#include "server/protocol/target.h"

namespace lockstep::fuzz {
namespace {

using server::Catalog;
using server::Job;
using server::Limits;

Catalog make_catalog(bool takes_images) {
  const auto byte_by_byte = [](std::string_view text, bool /*add_special_tokens*/) {
    return std::vector<TokenId>(text.begin(), text.end());
  };
  return {.model_name = "base",
          .adapters = {{.name = "sql", .source = "/sql"}},
          .max_model_len = 4096,
          .kv_cache_tokens = 4096,
          .takes_images = takes_images,
          .tokenize = byte_by_byte};
}

// The engine would load what such a part names.
void check_names_no_image(const Chat& chat) {
  const auto messages =
      unless_refused<InvalidArgument>([&] { return Json::parse(chat.messages_json); });
  if (!messages) return;  // A tool call's arguments may nest too deeply, for the engine too.
  for (const Json& message : messages->as_array()) {
    if (message["content"].is_string()) continue;
    for (const Json& part : message["content"].as_array()) {
      const bool is_text = part["type"] == "text" && part["text"].is_string();
      require(part.as_object().size() == (is_text ? 2 : 1), "a part is text or a bare image");
    }
  }
}

void check_job(const Job& job) {
  require(job.queries().size() <= Limits::kPrompts, "prompts are limited");
  int64_t samples = 0;
  for (const auto& [id, request] : job.queries()) {
    samples += request.params.n;
    require(request.params.n > 0 && request.params.n <= Limits::kSamplesPerPrompt, "n is limited");
    for (const auto& top : {request.params.logprobs, request.params.prompt_logprobs}) {
      require(top.value_or(0) >= 0 && top <= Limits().max_logprobs, "top tokens are limited");
    }
    require(request.lora.empty() || request.lora == "sql", "only a loaded adapter is named");
    for (const Image& image : request.images) {
      require(std::get<ImageReference>(image).text.starts_with("data:"), "images are inline");
    }
    if (const auto* chat = std::get_if<Chat>(&request.prompt)) check_names_no_image(*chat);
  }
  require(samples == job.samples() && samples <= Limits().max_queued_requests, "samples add up");
}

void check_body(std::string_view target, std::string_view text) {
  static const Catalog kForText = make_catalog(false);
  static const Catalog kForImages = make_catalog(true);
  const auto body = unless_refused<Error>([&] { return server::parse_arguments(target, text); });
  if (!body) return;
  const auto check = [&](const auto& parse, const Catalog& catalog) {
    const auto parsed = unless_refused<Error>([&] { return parse(*body, catalog); });
    if (parsed) check_job(parsed->job);
  };
  check(server::parse_completion, kForText);
  check(server::parse_chat_completion, kForText);
  check(server::parse_chat_completion, kForImages);
  check(server::parse_generate, kForImages);
}

void check_headers(std::string_view lines) {
  server::RequestHead head;
  while (!lines.empty()) {
    const std::string_view line = lines.substr(0, lines.find('\n'));
    lines.remove_prefix(std::min(lines.size(), line.size() + 1));
    const size_t colon = line.find(':');
    head.headers[std::string(line.substr(0, colon))] = line.substr(colon + 1);
  }
  const auto passes = [&](const server::AccessRules& rules) {
    const auto check = [&] { return check_access(head, server::Access::kControl, rules), true; };
    return unless_refused<Error>(check).has_value();
  };
  require(!passes({"", false}), "control is off unless it is enabled");
  require(!passes({"", true}) || !head.headers.contains("origin"), "no page has control");
  require(!passes({"key", true}) || head.header("authorization").ends_with(" key"),
          "nothing passes without the key");
}

}  // namespace
}  // namespace lockstep::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace lockstep::fuzz;
  const auto [body, target, headers] = sections<3>(as_text(data, size));
  require(target.starts_with(lockstep::server::path_of(target)), "a path starts its target");
  check_body(target, body);
  check_headers(headers);
  return 0;
}
