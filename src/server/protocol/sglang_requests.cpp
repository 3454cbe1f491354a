#include "server/protocol/sglang_requests.h"

#include <algorithm>
#include <deque>

#include "server/protocol/fields.h"
#include "server/protocol/messages.h"

namespace lockstep::server {
namespace {

constexpr int kDefaultMaxNewTokens = 128;
constexpr std::string_view kNeutral = R"({
  "return_text_in_logprobs": [false], "return_hidden_states": [false],
  "return_routed_experts": [false], "log_metrics": [true], "priority": [0]})";
constexpr std::string_view kNeutralInSampling =
    R"({"spaces_between_special_tokens": [true, false], "custom_params": [{}]})";

std::string_view sglang_name(std::string_view name) {
  if (name == "max_tokens") return "max_new_tokens";
  if (name == "min_tokens") return "min_new_tokens";
  if (name == "seed") return "sampling_seed";
  return name == "include_stop_str_in_output" ? "no_stop_trim" : name;
}

SamplingParams read_sampling_params(const Json& given) {
  Fields fields(given);
  SamplingParams params{.max_tokens = kDefaultMaxNewTokens};
  for_each_sampling_field(params, [&](std::string_view name, auto& /*member*/, const char*) {
    if (name.ends_with("logprobs")) return;  // return_logprob asks for these.
    const Json& value = fields.take_either(sglang_name(name), name);
    under_key(sglang_name(name), [&] { set_sampling_field(params, name, value); });
  });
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

std::vector<Image> read_images(const Json& given) {
  if (given.is_null()) return {};
  if (!given.is_array()) return {inline_image(given)};
  std::vector<Image> images;
  std::ranges::transform(given.as_array(), std::back_inserter(images), inline_image);
  return images;
}

// An adapter's name, or the path that it was loaded from. Nothing is opened.
std::string adapter_name(const Json& lora_path, const Catalog& catalog) {
  if (lora_path.is_null() || lora_path == Json("")) return "";
  for (const auto label : {&AdapterInfo::name, &AdapterInfo::source}) {
    const auto found = std::ranges::find(catalog.adapters, lora_path.as_string(), label);
    if (found != catalog.adapters.end()) return found->name;
  }
  fail<InvalidArgument>("no adapter {} is loaded", lora_path.excerpt());
}

/// Reads each field once, however many prompts share it.
class Columns {
 public:
  Columns(Fields& fields, const Prompts& prompts, const Catalog& catalog)
      : fields_(fields),
        count_(prompts.items.size()),
        params(plain<SamplingParams>("sampling_params", read_sampling_params)),
        logprobs(
            plain<bool>("return_logprob",
                        [](const Json& value) { return !value.is_null() && value.as_bool(); })),
        start(integers("logprob_start_len", -1)),
        top(integers("top_logprobs_num", 0)),
        listed(token_lists("token_ids_logprob")),
        images(image_lists("image_data", prompts.is_batch)),
        lora(plain<std::string>("lora_path",
                                [&](const Json& value) { return adapter_name(value, catalog); })),
        id(plain<std::string>(
            "rid", [](const Json& value) { return value.is_null() ? "" : value.as_string(); })) {}

 private:
  template <typename T, typename Read>
  Column<T> plain(std::string_view key, const Read& read) {
    const Json& given = fields_.take(key);
    return {key, given, given.is_array(), count_, read};
  }

  Column<int> integers(std::string_view key, int fallback) {
    return plain<int>(
        key, [=](const Json& value) { return value.is_null() ? fallback : to_int(value); });
  }

  Column<std::vector<TokenId>> token_lists(std::string_view key) {
    const Json& given = fields_.take(key);
    const auto read = [](const Json& value) {
      return value.is_null() ? std::vector<TokenId>() : parse_token_ids(value);
    };
    return {key, given, is_nested(given), count_, read};
  }

  // A single prompt takes a whole list. In a batch, a list has an image or a list for each.
  Column<std::vector<Image>> image_lists(std::string_view key, bool is_batch) {
    const Json& given = fields_.take(key);
    const bool has_items = given.is_array() && !given.as_array().empty();
    return {key, given, (is_batch && has_items) || is_nested(given), count_, read_images};
  }

  Fields& fields_;
  size_t count_;

 public:
  const Column<SamplingParams> params;
  const Column<bool> logprobs;
  const Column<int> start;
  const Column<int> top;
  const Column<std::vector<TokenId>> listed;
  const Column<std::vector<Image>> images;
  const Column<std::string> lora;
  const Column<std::string> id;
};

void ask_for_logprobs(const Columns& columns, size_t i, const Catalog& catalog, Request& request) {
  // Only the engine knows how long a prompt is with its images, and it checks the start too.
  const int64_t length = request.images.empty()
                             ? std::ssize(std::get<std::vector<TokenId>>(request.prompt))
                             : catalog.max_model_len;
  const int start = columns.start[i];
  if (start < -1 || start >= length) {
    fail<InvalidArgument>("logprob_start_len is {}, in a prompt of at most {} tokens", start,
                          length);
  }
  SamplingParams& params = request.params;
  params.logprobs = columns.top[i];
  params.logprob_token_ids = columns.listed[i];
  params.logprobs_mode = catalog.sglang_logprobs_mode;
  const bool is_last = request.images.empty() && start == length - 1;
  if (start < 0 || is_last) return;
  params.prompt_logprobs = params.logprobs;
  params.prompt_logprobs_start = start;
}

void add_item(const Json& prompt, const Columns& columns, const Catalog& catalog,
              SglangRequest& parsed) {
  const size_t i = parsed.items.size();
  Request request{.prompt = tokens_of(prompt, catalog, /*add_special_tokens=*/true),
                  .params = columns.params[i],
                  .lora = columns.lora[i],
                  .images = columns.images[i]};
  const SglangItem item{.id = columns.id[i].empty() ? random_id() : columns.id[i],
                        .n = request.params.n,
                        .logprobs = columns.logprobs[i],
                        .top_logprobs = columns.top[i] != 0,
                        .listed_logprobs = !columns.listed[i].empty(),
                        .logprob_start = columns.start[i]};
  if (item.logprobs) ask_for_logprobs(columns, i, catalog, request);
  parsed.job.add({item.id, std::move(request)}, catalog);
  parsed.items.push_back(item);
}

void check_logprobs_are_asked_for(const std::vector<SglangItem>& items) {
  if (std::ranges::any_of(items, &SglangItem::logprobs)) return;
  if (std::ranges::any_of(items, &SglangItem::top_logprobs))
    fail<InvalidArgument>("top_logprobs_num needs return_logprob");
  if (std::ranges::any_of(items, &SglangItem::listed_logprobs))
    fail<InvalidArgument>("token_ids_logprob needs return_logprob");
}

}  // namespace

SglangRequest parse_generate(const Json& body, const Catalog& catalog) {
  Fields fields(body);
  if (!fields.take("custom_logit_processor").is_null()) {
    fail<InvalidArgument>("custom_logit_processor is not supported: no request may run code");
  }
  const Json& text = fields.take("text");
  const Json& ids = fields.take("input_ids");
  if (text.is_null() == ids.is_null()) fail<InvalidArgument>("give either text or input_ids");
  const char* key = text.is_null() ? "input_ids" : "text";
  const Prompts prompts = under_key(key, [&] { return Prompts(body[key]); });
  const Columns columns(fields, prompts, catalog);
  SglangRequest parsed{.is_batch = prompts.is_batch};
  parsed.job.stream = fields.flag("stream");
  fields.allow_neutral(Json::parse(kNeutral));
  fields.refuse_others();

  for (const Json* prompt : prompts.items) {
    if (prompt->is_string() == text.is_null())
      fail<InvalidArgument>("{} cannot hold {}", key, prompt->excerpt());
    add_item(*prompt, columns, catalog, parsed);
  }
  check_logprobs_are_asked_for(parsed.items);
  return parsed;
}

}  // namespace lockstep::server
