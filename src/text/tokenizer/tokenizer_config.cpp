#include "text/tokenizer/tokenizer_config.h"

#include <algorithm>

#include "text/tokenizer/component.h"

namespace lockstep::text {
namespace {

// In the order in which transformers numbers those that are new.
constexpr std::string_view kStandardNames[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                               "pad_token", "cls_token", "mask_token"};

constexpr std::string_view kSentencePieceDecoders = R"([
  {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
  {"type": "ByteFallback"}, {"type": "Fuse"},
  {"type": "Strip", "content": " ", "start": 1, "stop": 0}])";

/// A special token is a string, or an object with a "content" and flags.
const Json& content_of(const Json& token) { return token.is_object() ? token["content"] : token; }

Json as_special_entry(const Json& token) {
  Json entry = token.is_object() ? token : Json(Json::Object{{"content", token}});
  entry.set("special", true);
  return entry;
}

Json::Object sorted_by_id(Json::Object tokens) {
  std::ranges::sort(tokens, {}, [](const auto& entry) {
    return std::pair(entry.first.size(), std::string_view(entry.first));
  });
  return tokens;
}

/// Where both files list a token, it keeps its place and takes the flags of the config.
void merge_entries(Json::Object by_id, Json::Array& entries) {
  std::map<std::string, size_t> places;
  for (size_t i = 0; i < entries.size(); ++i)
    places.emplace(entries[i].at("content").as_string(), i);
  for (auto& [id, entry] : sorted_by_id(std::move(by_id))) {
    const auto place = places.find(entry.at("content").as_string());
    (place != places.end() ? entries[place->second] : entries.emplace_back()) = std::move(entry);
  }
}

}  // namespace

Json read_model_object(const std::filesystem::path& path) {
  Json file = read_model_json(path).value_or(Json::Object{});
  if (!file.is_object()) fail<ModelError>("{} holds no JSON object", path.string());
  return file;
}

TokenizerConfig TokenizerConfig::load(const std::filesystem::path& folder) {
  Json settings = read_model_object(folder / "tokenizer_config.json");
  // transformers reads the map only beside a config of the older kind.
  if (settings.find("added_tokens_decoder") == nullptr) {
    const Json map = read_model_object(folder / "special_tokens_map.json");
    for (const auto& [name, token] : map.as_object()) {
      if (!token.is_null()) settings.set(name, token);
    }
  }
  return TokenizerConfig(std::move(settings));
}

Json::Object TokenizerConfig::named_tokens() const {
  Json::Object tokens;
  for (const auto& [name, token] : settings_.as_object()) {
    if (name.ends_with("_token")) tokens.emplace_back(name, token);
  }
  if (const Json& more = settings_["extra_special_tokens"]; more.is_object()) {
    tokens.insert(tokens.end(), more.as_object().begin(), more.as_object().end());
  }
  std::erase_if(tokens, [](const auto& token) { return !content_of(token.second).is_string(); });
  std::ranges::stable_sort(
      tokens, {}, [](const auto& token) { return std::ranges::find(kStandardNames, token.first); });
  return tokens;
}

std::map<std::string, std::string> TokenizerConfig::special_tokens() const {
  std::map<std::string, std::string> texts;
  for (const auto& [name, token] : named_tokens()) texts[name] = content_of(token).as_string();
  return texts;
}

Json::Array TokenizerConfig::added_tokens(const Json& file) const {
  if (flag_of(settings_, "split_special_tokens")) {
    fail<InvalidArgument>(
        "split_special_tokens in tokenizer_config.json is not supported, since it would cut the "
        "special tokens of chats into plain text; set it to false");
  }
  Json::Array entries;
  if (!file["added_tokens"].is_null()) entries = file["added_tokens"].as_array();
  if (const Json& by_id = settings_["added_tokens_decoder"]; by_id.is_object()) {
    merge_entries(by_id.as_object(), entries);
  }
  for (const auto& [name, token] : named_tokens()) entries.push_back(as_special_entry(token));
  for (const char* list : {"extra_special_tokens", "additional_special_tokens"}) {
    if (!settings_[list].is_array() || settings_[list].as_array().empty()) continue;
    std::ranges::transform(settings_[list].as_array(), std::back_inserter(entries),
                           as_special_entry);
    break;  // The second is the first's older name.
  }
  return entries;
}

bool TokenizerConfig::has_class(std::string_view name) const {
  const Json& declared = settings_["tokenizer_class"];
  return declared == name || declared == fmt::format("{}Fast", name);
}

// transformers reads `legacy` and `add_prefix_space` only in these classes.
Json TokenizerConfig::stages(const Json& file) const {
  if (has_class("LlamaTokenizer") && flag_of(file.at("model"), "byte_fallback")) {
    return sentencepiece_stages();
  }
  if (has_class("GPT2Tokenizer") || has_class("Qwen2Tokenizer")) {
    check_prefix_space(file["pre_tokenizer"]);
  }
  return Json::Object{{"normalizer", file["normalizer"]},
                      {"pre_tokenizer", file["pre_tokenizer"]},
                      {"decoder", file["decoder"]}};
}

Json TokenizerConfig::sentencepiece_stages() const {
  Json::Array decoders = Json::parse(kSentencePieceDecoders).as_array();
  const char* scheme = flag_of(settings_, "legacy") ? "always" : "first";
  if (!flag_of(settings_, "add_prefix_space", true)) {
    scheme = "never";
    decoders.pop_back();
  }
  const Json metaspace = Json::Object{
      {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", false}};
  return Json::Object{{"normalizer", nullptr},
                      {"pre_tokenizer", metaspace},
                      {"decoder", Json::Object{{"type", "Sequence"}, {"decoders", decoders}}}};
}

void TokenizerConfig::check_prefix_space(const Json& pre_tokenizer) const {
  const bool adds_space =
      std::ranges::any_of(steps_of(pre_tokenizer, "pretokenizers"), [](auto* step) {
        return type_of(*step) == "ByteLevel" && flag_of(*step, "add_prefix_space", true);
      });
  if (flag_of(settings_, "add_prefix_space", adds_space) == adds_space) return;
  fail<InvalidArgument>(
      "add_prefix_space is {} here, but {} in tokenizer_config.json; make the two agree",
      adds_space, !adds_space);
}

}  // namespace lockstep::text
