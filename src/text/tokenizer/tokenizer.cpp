#include "text/tokenizer/tokenizer.h"

#include <malloc.h>

#include <algorithm>
#include <limits>

#include "base/error.h"
#include "base/json/json.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/decoder.h"
#include "text/tokenizer/detokenizer.h"
#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/post_processor.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/tokenizer/tokenizer_config.h"
#include "text/unicode/utf8.h"

namespace lockstep::text {
namespace {

/// Leaves the nest of sinks.
struct TooManyTokens {};

}  // namespace

struct Tokenizer::Pipeline {
  Pipeline(const Json& file, const TokenizerConfig& config, std::string_view model_type)
      : stages(config.stages(file, model_type)),
        model(file.at("model")),
        normalizer(stages["normalizer"]),
        added_tokens(config.added_tokens(file), model.vocabulary(), normalizer),
        pre_tokenizer(stages["pre_tokenizer"]),
        post_processor(file["post_processor"]),
        decoder(stages["decoder"]) {}

  /// Throws TooManyTokens soon after there must be more than `limit`.
  std::vector<TokenId> encode(std::string_view text, int64_t limit) const {
    utf8::require_valid(text, "the text");
    std::vector<TokenId> ids;
    Bpe::Scratch scratch;
    const TokenMatcher::TokenSink on_token = [&](TokenId id) {
      if (std::ssize(ids) >= limit) throw TooManyTokens();
      ids.push_back(id);
    };
    const PreTokenizer::Sink on_normalized_text = pre_tokenizer.into([&](Piece word) {
      if (model.needs_more_tokens(word.text, limit - std::ssize(ids))) throw TooManyTokens();
      model.encode(word.text, scratch, ids);
    });
    const PreTokenizer::Sink on_raw_text = [&](Piece raw) {
      added_tokens.in_normalized_text().split({normalizer.apply(raw.text), raw.starts_input},
                                              on_normalized_text, on_token);
    };
    added_tokens.in_raw_text().split({text, true}, on_raw_text, on_token);
    return ids;
  }

  Json stages;
  Bpe model;
  Normalizer normalizer;
  AddedTokens added_tokens;
  PreTokenizer pre_tokenizer;
  PostProcessor post_processor;
  Decoder decoder;
};

std::shared_ptr<const Tokenizer> Tokenizer::load(const std::filesystem::path& folder,
                                                 std::string_view model_type) {
  const std::filesystem::path path = folder / "tokenizer.json";
  std::optional<Json> file = read_model_json(path);
  if (!file) return nullptr;
  std::unique_ptr<const Pipeline> pipeline;
  try {
    pipeline = std::make_unique<Pipeline>(*file, TokenizerConfig::load(folder), model_type);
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
  std::vector<TokenId> ids = pipeline_->encode(text, std::numeric_limits<int64_t>::max());
  if (add_special_tokens) pipeline_->post_processor.wrap(ids);
  return ids;
}

std::optional<std::vector<TokenId>> Tokenizer::encode_prompt(std::string_view text,
                                                             bool add_special_tokens,
                                                             int64_t limit) const try {
  std::vector<TokenId> ids = pipeline_->encode(text, limit);
  if (add_special_tokens) pipeline_->post_processor.wrap_once(ids);
  if (std::ssize(ids) > limit) return std::nullopt;
  return ids;
} catch (const TooManyTokens&) {
  return std::nullopt;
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

std::string Tokenizer::stages_json() const { return pipeline_->stages.dump(); }

}  // namespace lockstep::text
