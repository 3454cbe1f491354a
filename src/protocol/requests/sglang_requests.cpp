#include "protocol/requests/sglang_requests.h"

#include <algorithm>
#include <deque>

#include "protocol/requests/fields.h"

namespace lockstep::protocol {
namespace {

constexpr int kDefaultMaxNewTokens = 128;
// SGLang's router adds all of these to each request.
constexpr std::string_view kNeutral = R"({
  "return_text_in_logprobs": [false], "return_hidden_states": [false],
  "log_metrics": [true], "no_logs": [false], "background": [false], "return_bytes": [false],
  "return_entropy": [false]})";
constexpr std::string_view kNeutralInSampling =
    R"({"spaces_between_special_tokens": [true, false]})";

constexpr std::string_view kTopPTokens = "return_top_p_token_ids";

// SGLang's name, and ours.
constexpr std::pair<std::string_view, std::string_view> kSglangNames[] = {
    {"max_new_tokens", "max_tokens"},
    {"min_new_tokens", "min_tokens"},
    {"no_stop_trim", "include_stop_str_in_output"}};

std::vector<TokenId> read_token_list(const Json& given) {
  return given.is_null() ? std::vector<TokenId>() : parse_token_ids(given);
}

SamplingParams read_sampling_params(const Json& given, const Catalog& catalog) {
  Fields fields(given);
  SamplingParams params =
      catalog.default_params(/*is_chat=*/false, {.max_tokens = kDefaultMaxNewTokens});
  fields.sampling(params);
  for (const auto& names : kSglangNames) {
    const Json& value = fields.take_either(names.first, names.second);
    under_key(names.first, [&] { set_sampling_field(params, names.second, value); });
  }
  fields.take_either("sampling_seed", "seed");
  if (const Json& seed = fields.take("sampling_seed"); !seed.is_null())  // Here -1 is a seed too.
    params.seed = under_key("sampling_seed", [&] { return seed.as_int(); });
  params.prompt_logprobs_start = fields.integer("prompt_logprobs_start").value_or(0);
  params.logprob_token_ids = under_key(
      "logprob_token_ids", [&] { return read_token_list(fields.take("logprob_token_ids")); });
  if (params.ignore_eos) params.stop_token_ids.clear();  // For SGLang, they are all EOS.
  fields.skip({"custom_params"});
  fields.allow_neutral(Json::parse(kNeutralInSampling));
  fields.refuse_others();
  return params;
}

bool is_nested(const Json& value) {
  const auto is_list_or_null = [](const Json& item) { return item.is_array() || item.is_null(); };
  return value.is_array() && std::ranges::any_of(value.as_array(), is_list_or_null);
}

/// A field that has one value for all prompts, or a list with one for each.
template <typename T>
class Column {
 public:
  template <typename Read>
  Column(std::string_view key, const Json& given, bool is_per_prompt, size_t prompts,
         const Read& read) {
    under_key(key, [&] {
      if (!is_per_prompt) return values_.push_back(read(given));
      if (given.as_array().size() != prompts)
        fail<InvalidArgument>("there are {} items for {} prompts", given.as_array().size(),
                              prompts);
      for (const Json& item : given.as_array()) values_.push_back(read(item));
    });
  }

  const T& operator[](size_t prompt) const { return values_[values_.size() == 1 ? 0 : prompt]; }

 private:
  std::deque<T> values_;  // A vector has no references to its bools.
};

std::vector<const Json*> list_images(const Json& given) {
  if (given.is_null()) return {};
  if (!given.is_array()) return {&given};
  std::vector<const Json*> images;
  for (const Json& image : given.as_array()) images.push_back(&image);
  return images;
}

// By an adapter's name, or by the path that it was loaded from. Nothing is opened.
void choose_adapter(const std::string& lora_path, const Catalog& catalog, Request& request) {
  request.lora = lora_path;
  if (lora_path.empty() || std::ranges::count(catalog.adapters, lora_path, &AdapterInfo::name) > 0)
    return;
  const auto found = std::ranges::find(catalog.adapters, lora_path, &AdapterInfo::source);
  if (found == catalog.adapters.end()) return;
  request.lora = found->name;
  request.lora_source = lora_path;
}

std::string text_or_empty(const Json& value) { return value.is_null() ? "" : value.as_string(); }

/// Reads each field once, however many prompts share it.
class Columns {
 public:
  Columns(Fields& fields, const Prompts& prompts, const Catalog& catalog)
      : fields_(fields),
        count_(prompts.items.size()),
        params(plain<SamplingParams>(
            "sampling_params",
            [&](const Json& value) { return read_sampling_params(value, catalog); })),
        custom_params(plain<const Json*>(
            "sampling_params",
            [](const Json& value) { return value.is_null() ? &value : &value["custom_params"]; })),
        processor(
            plain<const Json*>("custom_logit_processor", [](const Json& value) { return &value; })),
        logprobs(flags("return_logprob")),
        routed_experts(flags("return_routed_experts")),
        sampling_mask(flags("return_sampling_mask")),
        start(integers("logprob_start_len", -1)),
        top(integers("top_logprobs_num", 0)),
        priority(integers("priority", 0)),
        listed(token_lists("token_ids_logprob")),
        images(image_lists("image_data", prompts.is_batch)),
        lora(plain<std::string>("lora_path", text_or_empty)),
        id(plain<std::string>("rid", text_or_empty)) {}

 private:
  template <typename T, typename Read>
  Column<T> plain(std::string_view key, const Read& read) {
    const Json& given = fields_.take(key);
    return {key, given, given.is_array(), count_, read};
  }

  Column<bool> flags(std::string_view key) {
    return plain<bool>(key, [](const Json& value) { return !value.is_null() && to_flag(value); });
  }

  Column<int> integers(std::string_view key, int fallback) {
    return plain<int>(
        key, [=](const Json& value) { return value.is_null() ? fallback : to_int(value); });
  }

  Column<std::vector<TokenId>> token_lists(std::string_view key) {
    const Json& given = fields_.take(key);
    return {key, given, is_nested(given), count_, read_token_list};
  }

  // A single prompt takes a whole list. In a batch, a list has an image or a list for each.
  Column<std::vector<const Json*>> image_lists(std::string_view key, bool is_batch) {
    const Json& given = fields_.take(key);
    const bool has_items = given.is_array() && !given.as_array().empty();
    return {key, given, (is_batch && has_items) || is_nested(given), count_, list_images};
  }

  Fields& fields_;
  size_t count_;

 public:
  const Column<SamplingParams> params;
  const Column<const Json*> custom_params;
  const Column<const Json*> processor;
  const Column<bool> logprobs;
  const Column<bool> routed_experts;
  const Column<bool> sampling_mask;
  const Column<int> start;
  const Column<int> top;
  const Column<int> priority;
  const Column<std::vector<TokenId>> listed;
  const Column<std::vector<const Json*>> images;
  const Column<std::string> lora;
  const Column<std::string> id;
};

void check_logprobs_are_asked_for(const Columns& columns, size_t prompts) {
  const char* needless = nullptr;
  for (size_t i = 0; i < prompts; ++i) {
    if (columns.logprobs[i]) return;
    if (!columns.listed[i].empty()) needless = "token_ids_logprob";
    if (columns.top[i] != 0) needless = "top_logprobs_num";
  }
  if (needless != nullptr) fail<InvalidArgument>("{} needs return_logprob", needless);
}

// Where SGLang's arguments say nothing, those in sampling_params stand.
void ask_for_logprobs(const Columns& columns, size_t i, const Catalog& catalog, Request& request) {
  // Only the engine knows how long a prompt is with its images, and it checks the start too.
  const bool has_images = !columns.images[i].empty();
  const int64_t length = has_images ? catalog.max_model_len
                                    : std::ssize(std::get<std::vector<TokenId>>(request.prompt));
  const int start = columns.start[i];
  if (start < -1 || start >= length) {
    fail<InvalidArgument>("logprob_start_len is {}, in a prompt of at most {} tokens", start,
                          length);
  }
  SamplingParams& params = request.params;
  if (columns.top[i] != 0 || !params.logprobs) params.logprobs = columns.top[i];
  if (!columns.listed[i].empty()) params.logprob_token_ids = columns.listed[i];
  if (start < 0) return;
  const bool is_last = !has_images && start == length - 1;
  params.prompt_logprobs = is_last ? std::nullopt : params.logprobs;
  params.prompt_logprobs_start = start;
}

SglangItem describe_replies(const std::string& id, const SamplingParams& params) {
  return {
      .id = id.empty() ? random_id() : id,
      .n = params.n,
      .input_logprobs = params.logprobs || params.prompt_logprobs,
      .output_logprobs = params.logprobs.has_value(),
      .top_logprobs = params.logprobs.value_or(0) != 0 || params.prompt_logprobs.value_or(0) != 0,
      .listed_logprobs = !params.logprob_token_ids.empty(),
      .routed_experts = params.return_routed_experts,
      .logprob_start = params.prompt_logprobs ? params.prompt_logprobs_start : -1};
}

bool asks_for_top_p_tokens(const Json& custom_params) {
  if (!custom_params.is_object() || custom_params[kTopPTokens].is_null()) return false;
  return under_key(kTopPTokens, [&] { return to_flag(custom_params[kTopPTokens]); });
}

// The other keys of custom_params are for a logits processor.
bool needs_processor(const Json& custom_params) {
  if (!custom_params.is_object()) return !custom_params.is_null();
  return std::ranges::any_of(custom_params.as_object(),
                             [](const auto& member) { return member.first != kTopPTokens; });
}

SglangPrompt read_item(const Json& given, const char* key, const Columns& columns, size_t i,
                       const Catalog& catalog) {
  Request request{.params = columns.params[i]};
  choose_adapter(columns.lora[i], catalog, request);
  request.params.logprobs_mode = catalog.sglang_logprobs_mode;
  request.params.return_routed_experts = columns.routed_experts[i];
  const bool top_p_tokens = asks_for_top_p_tokens(*columns.custom_params[i]);
  request.params.return_sampling_mask = columns.sampling_mask[i] || top_p_tokens;
  // slime's trainer renormalises over those tokens, and expects the same of the server.
  if (top_p_tokens && catalog.sglang_logprobs_mode != LogprobsMode::kRaw)
    request.params.logprobs_mode = LogprobsMode::kProcessed;
  request.priority = -int64_t{columns.priority[i]};  // In SGLang the highest goes first.
  std::string refusal;
  try {
    request.prompt = under_key(key, [&] {
      return tokens_of(given, request.params, catalog, /*add_special_tokens=*/true);
    });
  } catch (const InvalidArgument& error) {
    if (!given.is_string()) throw;
    refusal = error.what();
  }
  if (columns.logprobs[i] && refusal.empty()) ask_for_logprobs(columns, i, catalog, request);
  SglangItem item = describe_replies(columns.id[i], request.params);
  item.sampling_mask = columns.sampling_mask[i];
  item.top_p_tokens = top_p_tokens;
  return {std::move(item),      std::move(request),       columns.images[i],
          columns.processor[i], columns.custom_params[i], std::move(refusal)};
}

Image image_of(const Json& given) {
  return ImageReference{(given.is_object() ? given.at("url") : given).as_string()};
}

// A client may run no code, open no file and name only what is loaded.
Query client_query(SglangPrompt prompt, const Catalog& catalog) {
  if (!prompt.refusal.empty()) throw InvalidArgument(prompt.refusal);
  if (!prompt.processor->is_null())
    fail<InvalidArgument>("custom_logit_processor is not supported: no request may run code");
  if (needs_processor(*prompt.custom_params)) {
    fail<InvalidArgument>("custom_params may hold only {}, since no request may run code",
                          kTopPTokens);
  }
  Request& request = prompt.request;
  const bool is_loaded = std::ranges::count(catalog.adapters, request.lora, &AdapterInfo::name) > 0;
  if (!request.lora.empty() && !is_loaded)
    fail<InvalidArgument>("lora_path: no adapter {} is loaded", Json(request.lora).excerpt());
  for (const Json* image : prompt.images)
    request.images.push_back(under_key("image_data", [&] { return image_of(*image); }));
  return {std::move(prompt.item.id), std::move(request)};
}

}  // namespace

bool read_sglang_prompts(Fields& fields, const Catalog& catalog, size_t max_prompts,
                         const std::function<void(SglangPrompt)>& add) {
  const Json& text = fields.take_either("text", "prompt");
  const Json& ids = fields.take("input_ids");
  const char* text_key = fields.mentions("prompt") ? "prompt" : "text";
  if (text.is_null() == ids.is_null())
    fail<InvalidArgument>("give either {} or input_ids", text_key);
  const char* key = text.is_null() ? "input_ids" : text_key;
  const Json& given = text.is_null() ? ids : text;
  Prompts prompts = under_key(key, [&] { return Prompts(given, max_prompts); });
  if (given == Json(Json::Array())) {  // A batch of no prompts, and not a prompt of no tokens.
    prompts.items.clear();
    prompts.is_batch = true;
  }
  const Columns columns(fields, prompts, catalog);
  fields.allow_neutral(Json::parse(kNeutral));
  fields.refuse_others();
  check_logprobs_are_asked_for(columns, prompts.items.size());

  for (size_t i = 0; i < prompts.items.size(); ++i) {
    const Json& prompt = *prompts.items[i];
    if (prompt.is_string() == text.is_null())
      fail<InvalidArgument>("{} cannot hold {}", key, prompt.excerpt());
    add(read_item(prompt, key, columns, i, catalog));
  }
  return prompts.is_batch;
}

SglangRequest parse_generate(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  SglangRequest parsed;
  parsed.job.stream = fields.flag("stream");
  parsed.is_batch =
      read_sglang_prompts(fields, catalog, Limits::kPrompts, [&](SglangPrompt prompt) {
        parsed.items.push_back(prompt.item);
        parsed.job.add(client_query(std::move(prompt), catalog), catalog);
      });
  return parsed;
}

}  // namespace lockstep::protocol
