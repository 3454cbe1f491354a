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

constexpr std::string_view kMistralTypes[] = {"mistral", "mistral3", "ministral", "ministral3",
                                              "mixtral"};

constexpr std::string_view kTekkenWords =
    R"([^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+)"
    R"(|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*)"
    R"(|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";

// Some of Mistral's files were published with Llama 3's pattern in place of their own.
Json with_tekken_words(Json pre_tokenizer) {
  const bool is_tekken = pre_tokenizer.is_object() && type_of(pre_tokenizer) == "Sequence" &&
                         !pre_tokenizer.at("pretokenizers").as_array().empty();
  if (!is_tekken) return pre_tokenizer;
  Json::Array steps = pre_tokenizer["pretokenizers"].as_array();
  steps[0] = Json::Object{{"type", "Split"},
                          {"pattern", Json::Object{{"Regex", kTekkenWords}}},
                          {"behavior", "Isolated"},
                          {"invert", false}};
  pre_tokenizer.set("pretokenizers", std::move(steps));
  return pre_tokenizer;
}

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

// transformers reads `legacy` and `add_prefix_space` only in these classes, and it disregards the
// class of Mistral's and Phi's files.
Json TokenizerConfig::stages(const Json& file, std::string_view model_type) const {
  const bool is_mistral = std::ranges::count(kMistralTypes, model_type) > 0;
  const bool heeds_class = !is_mistral && model_type != "phi3";
  if (heeds_class && has_class("LlamaTokenizer") && flag_of(file.at("model"), "byte_fallback")) {
    return sentencepiece_stages();
  }
  if (has_class("GPT2Tokenizer") || has_class("Qwen2Tokenizer") || has_class("Qwen3_5Tokenizer")) {
    check_prefix_space(file["pre_tokenizer"]);
  }
  const bool mends = is_mistral && flag_of(settings_, "fix_mistral_regex");
  return Json::Object{
      {"normalizer", file["normalizer"]},
      {"pre_tokenizer", mends ? with_tekken_words(file["pre_tokenizer"]) : file["pre_tokenizer"]},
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

std::string model_type_in(const std::filesystem::path& folder) {
  const Json type = read_model_object(folder / "config.json")["model_type"];
  return type.is_string() ? type.as_string() : "";
}

std::string advice_on_converting(const std::filesystem::path& folder) try {
  const Json name = TokenizerConfig::load(folder)["tokenizer_class"];
  if (name.is_null()) return "";
  // Kimi's class comes with the model, and cannot save itself in this form.
  return fmt::format(
      ". To make one in a copy of the model's folder, run this there in Python: "
      "from transformers import AutoTokenizer; {}",
      name != "TikTokenTokenizer"
          ? "AutoTokenizer.from_pretrained('.').save_pretrained('.')"
          : "from transformers.convert_slow_tokenizer import TikTokenConverter; "
            "t = AutoTokenizer.from_pretrained('.', trust_remote_code=True); "
            "TikTokenConverter(t.vocab_file, t.pat_str, extra_special_tokens=t.special_tokens)"
            ".converted().save('tokenizer.json')");
} catch (const ModelError&) {
  return "";  // Token ids need none of these files.
}

}  // namespace lockstep::text
