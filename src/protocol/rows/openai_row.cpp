#include "protocol/rows/openai_row.h"

#include <algorithm>

#include "fields/request_fields.h"
#include "protocol/requests/openai_requests.h"

namespace lockstep::protocol {
namespace {

constexpr std::string_view kChatUrl = "/v1/chat/completions";
constexpr std::string_view kCompletionUrl = "/v1/completions";

bool is_chat_row(const Json& row) {
  const Json& url = row["url"];
  if (!row["method"].is_null() && row["method"] != "POST") {
    fail<InvalidArgument>("method: expected \"POST\", not {}", row["method"].excerpt());
  }
  if (url.is_null()) return !row["body"]["messages"].is_null();
  if (url == kChatUrl || url == kCompletionUrl) return url == kChatUrl;
  fail<InvalidArgument>("url: expected {} or {}, not {}", kChatUrl, kCompletionUrl, url.excerpt());
}

// A body names a hosted model, which stands for the job's own. Only an adapter's name counts.
bool names_adapter(const Json& model, const Catalog& catalog) {
  return std::ranges::any_of(catalog.adapters,
                             [&](const AdapterInfo& adapter) { return model == adapter.name; });
}

}  // namespace

bool is_openai_key(std::string_view key) {
  return key == "custom_id" || key == "method" || key == "url" || key == "body";
}

Request read_openai_row(const Json& row, const RowDefaults& defaults, Catalog catalog) {
  const bool is_chat = is_chat_row(row);
  const auto parse = is_chat ? parse_chat_completion : parse_completion;
  catalog.limits.max_logprobs = -1;  // That limit guards a server against strangers.
  catalog.default_params = [&](bool /*is_chat*/, const SamplingParams& /*of_server*/) {
    return defaults.params_for(is_chat);
  };
  Json body = row["body"];
  if (!names_adapter(body["model"], catalog)) body.set("model", defaults.lora);
  if (is_chat && body["add_generation_prompt"].is_null() && !defaults.add_generation_prompt) {
    body.set("add_generation_prompt", false);
  }
  Request request = under_key("body", [&] {
    OpenAiRequest parsed = parse(body, catalog);
    if (parsed.job.queries().size() != 1) {
      fail<InvalidArgument>("a row has one prompt, not {}", parsed.job.queries().size());
    }
    if (parsed.style.echo) fail<InvalidArgument>("echo is not supported; pass --keep-prompt");
    return std::move(parsed.job.queries().front().request);
  });
  if (body["logprobs"].is_null()) request.params.logprobs = defaults.params.logprobs;
  request.inline_images_only = false;  // The job's flags say what a row may name.
  return request;
}

}  // namespace lockstep::protocol
