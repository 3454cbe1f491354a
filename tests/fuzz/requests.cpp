// The input has three sections: a request's body, its target, and its headers as NAME:VALUE lines.

#include "fuzz/target.h"
#include "lockstep/error.h"
#include "protocol/requests/openai_requests.h"
#include "protocol/requests/responses_requests.h"
#include "protocol/requests/sglang_requests.h"
#include "protocol/requests/token_requests.h"
#include "server/http/access.h"
#include "server/http/target.h"

namespace lockstep::fuzz {
namespace {

using protocol::Catalog;
using protocol::Job;
using protocol::Limits;

Catalog make_catalog() {
  const auto byte_by_byte = [](std::string_view text, bool /*add_special_tokens*/,
                               bool /*will_be_truncated*/) {
    return std::vector<TokenId>(text.begin(), text.end());
  };
  return {.model_name = "base",
          .adapters = {{.name = "sql", .source = "/sql"}},
          .max_model_len = 4096,
          .kv_cache_tokens = 4096,
          .tokenize = byte_by_byte};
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
    require(request.inline_images_only, "images are inline");
  }
  require(samples == job.samples() && samples <= Limits().max_queued_requests, "samples add up");
}

void check_body(std::string_view target, std::string_view text) {
  static const Catalog kCatalog = make_catalog();
  const auto body = unless_refused<Error>([&] { return server::parse_arguments(target, text); });
  if (!body) return;
  const auto check = [&](const auto& parse) {
    const auto parsed = unless_refused<Error>([&] { return parse(*body, kCatalog); });
    if (parsed) check_job(parsed->job);
  };
  check(protocol::parse_completion);
  check(protocol::parse_chat_completion);
  check(protocol::parse_response_request);
  check(protocol::parse_generate);
  check(protocol::parse_token_request);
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
    const auto check = [&] {
      return check_access(head, "127.0.0.1", server::Access::kControl, rules), true;
    };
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
