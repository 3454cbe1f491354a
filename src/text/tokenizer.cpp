#include "text/tokenizer.h"

#include <malloc.h>

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "text/added_tokens.h"
#include "text/bpe.h"
#include "text/decoder.h"
#include "text/detokenizer.h"
#include "text/normalizer.h"
#include "text/post_processor.h"
#include "text/pre_tokenizer.h"
#include "text/utf8.h"

namespace lockstep::text {
namespace {

/// Those of tokenizer.json, then by id those of tokenizer_config.json, which may list more.
Json::Array added_token_entries(const Json& file, const std::optional<Json>& config) {
  Json::Array entries;
  if (!file["added_tokens"].is_null()) entries = file["added_tokens"].as_array();
  if (!config || !config->is_object() || !(*config)["added_tokens_decoder"].is_object()) {
    return entries;
  }
  Json::Object by_id = config->at("added_tokens_decoder").as_object();
  std::ranges::sort(by_id, {}, [](const auto& entry) {
    return std::pair(entry.first.size(), std::string_view(entry.first));
  });
  for (auto& [id, entry] : by_id) entries.push_back(std::move(entry));
  return entries;
}

}  // namespace

struct Tokenizer::Pipeline {
  Pipeline(const Json& file, const std::optional<Json>& config)
      : model(file.at("model")),
        normalizer(file["normalizer"]),
        added_tokens(added_token_entries(file, config), model.vocabulary(), normalizer),
        pre_tokenizer(file["pre_tokenizer"]),
        post_processor(file["post_processor"]),
        decoder(file["decoder"]) {}

  void encode(std::string_view text, std::vector<TokenId>& ids) const {
    Bpe::Scratch scratch;
    const TokenMatcher::TokenSink on_token = [&](TokenId id) { ids.push_back(id); };
    const PreTokenizer::Sink on_normalized_text =
        pre_tokenizer.into([&](Piece word) { model.encode(word.text, scratch, ids); });
    const PreTokenizer::Sink on_raw_text = [&](Piece raw) {
      added_tokens.in_normalized_text().split({normalizer.apply(raw.text), raw.starts_input},
                                              on_normalized_text, on_token);
    };
    added_tokens.in_raw_text().split({text, true}, on_raw_text, on_token);
  }

  Bpe model;
  Normalizer normalizer;
  AddedTokens added_tokens;
  PreTokenizer pre_tokenizer;
  PostProcessor post_processor;
  Decoder decoder;
};

std::shared_ptr<const Tokenizer> Tokenizer::load(const std::filesystem::path& folder) {
  const std::filesystem::path path = folder / "tokenizer.json";
  std::optional<Json> file = read_model_json(path);
  if (!file) return nullptr;
  std::unique_ptr<const Pipeline> pipeline;
  try {
    pipeline = std::make_unique<Pipeline>(*file, read_model_json(folder / "tokenizer_config.json"));
  } catch (const InvalidArgument& error) {
    fail<ModelError>("{}: {}", path.string(), error.what());
  }
  file.reset();
#ifdef __GLIBC__
  // The parsed file was several times the size of the tables, and glibc would keep its pages.
  ::malloc_trim(0);
#endif
  return std::shared_ptr<const Tokenizer>(new Tokenizer(std::move(pipeline)));
}

Tokenizer::Tokenizer(std::unique_ptr<const Pipeline> pipeline) : pipeline_(std::move(pipeline)) {}

Tokenizer::~Tokenizer() = default;

std::vector<TokenId> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  utf8::require_valid(text, "the text");
  const PostProcessor& special = pipeline_->post_processor;
  std::vector<TokenId> ids;
  if (add_special_tokens) ids = special.before;
  pipeline_->encode(text, ids);
  if (add_special_tokens) ids.insert(ids.end(), special.after.begin(), special.after.end());
  return ids;
}

std::string Tokenizer::decode(std::span<const TokenId> ids, bool skip_special_tokens) const {
  Detokenizer detokenizer(*this, skip_special_tokens);
  for (const TokenId id : ids) detokenizer.push(id);
  detokenizer.finish();
  return std::string(detokenizer.text());
}

std::optional<std::string_view> Tokenizer::spelling(TokenId id, bool skip_special_tokens) const {
  const AddedToken* added = pipeline_->added_tokens.find(id);
  if (added == nullptr) return pipeline_->model.vocabulary().spelling(id);
  if (added->special && skip_special_tokens) return std::nullopt;
  return added->content;
}

std::string Tokenizer::bytes_of(TokenId id) const {
  const std::optional<std::string_view> token = spelling(id, /*skip_special_tokens=*/false);
  return token ? decoder().decode(*token, /*is_first=*/false).bytes : "";
}

const Decoder& Tokenizer::decoder() const { return pipeline_->decoder; }

}  // namespace lockstep::text
