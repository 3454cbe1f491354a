#include "protocol/requests/token_requests.h"

#include "fields/enum_names.h"
#include "protocol/requests/fields.h"

namespace lockstep::protocol {
namespace {

// In vLLM output_kind 0 is cumulative and 2 is final, and a whole reply is both.
constexpr std::string_view kNeutralInTokenParams =
    R"({"output_kind": [2, 0], "detokenize": [true]})";

bool cuts_vocabulary(const SamplingParams& params) {
  return params.top_k > 0 || params.top_p < 1 || params.min_p > 0 ||
         params.structured_outputs.is_set() || !params.bad_words.empty() ||
         !params.allowed_token_ids.empty();
}

// Whoever reads processed log-probabilities of a cut vocabulary needs the mask to compute them too.
SamplingParams read_token_params(const Json& given, const Catalog& catalog) {
  Fields fields(given);
  SamplingParams params = catalog.default_params(/*is_chat=*/false, {});
  fields.sampling(params);
  const std::optional<std::string> name = fields.text("logprobs_mode");
  const LogprobsMode mode =
      name ? parse_named<LogprobsMode>("logprobs_mode", *name) : catalog.logprobs_mode;
  const bool needs_mask =
      params.logprobs && mode == LogprobsMode::kProcessed && cuts_vocabulary(params);
  params.logprobs_mode = mode;
  params.return_sampling_mask = fields.flag("return_sampling_mask", needs_mask);
  fields.allow_neutral(Json::parse(kNeutralInTokenParams));
  fields.refuse_others();
  return params;
}

std::vector<Image> read_data_urls(const Json& given) {
  std::vector<Image> images;
  if (given.is_null()) return images;
  for (const Json& image : given.as_array()) images.emplace_back(ImageReference{image.as_string()});
  return images;
}

}  // namespace

TokenRequest parse_token_request(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  if (!fields.take("features").is_null()) fail<InvalidArgument>("{}", kNoImageFeatures);
  const Json& tokens = fields.require("token_ids");
  Request request;
  request.prompt = under_key("token_ids", [&] { return parse_token_ids(tokens); });
  request.params = under_key("sampling_params", [&] {
    return read_token_params(fields.take("sampling_params"), catalog);
  });
  request.images = under_key("images", [&] { return read_data_urls(fields.take("images")); });
  request.lora = catalog.adapter_of(fields.text("model"));
  request.cache_salt = fields.text("cache_salt").value_or("");
  request.priority = fields.long_integer("priority").value_or(0);

  TokenRequest parsed{.style = {.id = fields.text("request_id").value_or(random_id()),
                                .logprobs = request.params.logprobs.has_value(),
                                .prompt_logprobs = request.params.prompt_logprobs.has_value(),
                                .sampling_mask = request.params.return_sampling_mask}};
  parsed.job.stream = fields.flag("stream");
  fields.refuse_others();
  parsed.job.add({parsed.style.id, std::move(request)}, catalog);
  return parsed;
}

}  // namespace lockstep::protocol
