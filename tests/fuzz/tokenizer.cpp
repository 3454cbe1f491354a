// The input has three sections: tokenizer.json, a text, and perhaps tokenizer_config.json.

#include "text/tokenizer/tokenizer.h"

#include <numeric>

#include "base/json/json.h"
#include "fuzz/target.h"
#include "support/temp_dir.h"
#include "text/tokenizer/byte_level.h"
#include "text/tokenizer/detokenizer.h"
#include "text/unicode/utf8.h"

namespace lockstep::fuzz {
namespace {

using text::Tokenizer;
using Ids = std::vector<TokenId>;

std::shared_ptr<const Tokenizer> load_tokenizer(std::string_view file, std::string_view config) {
  static const TempDir folder;
  for (const auto& old : std::filesystem::directory_iterator(folder.path())) remove(old.path());
  folder.write("tokenizer.json", file);
  if (!config.empty()) folder.write("tokenizer_config.json", config);
  return Tokenizer::load(folder.path());
}

/// In the manner of GPT-2: with a token for every byte, it loses nothing.
std::shared_ptr<const Tokenizer> lossless_tokenizer() {
  Json::Object vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.emplace_back(text::byte_level::spell(std::string(1, static_cast<char>(byte))), byte);
  }
  for (const char* token : {"ab", "aa", "Ġab"}) vocabulary.emplace_back(token, vocabulary.size());
  Json file = Json::parse(R"({"added_tokens": [{"content": "<s>", "special": true}],
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    "decoder": {"type": "ByteLevel"}})");
  file.set("model", Json::Object{{"vocab", std::move(vocabulary)},
                                 {"merges", Json::Array{"a b", "a a", "Ġ ab"}}});
  return load_tokenizer(file.dump(), "");
}

void check_round_trip(std::string_view prompt) {
  static const std::shared_ptr<const Tokenizer> tokenizer = lossless_tokenizer();
  const auto ids =
      unless_refused<InvalidArgument>([&] { return tokenizer->encode(prompt, false); });
  require(ids.has_value() == text::utf8::is_valid(prompt), "just broken UTF-8 is refused");
  require(!ids || tokenizer->decode(*ids, false) == prompt, "a text survives its encoding");
}

/// It must not throw: by now a request is running, and its tokens are the model's choice.
void check_decoding(const Tokenizer& tokenizer, const Ids& ids, bool skip_special_tokens) {
  text::Detokenizer stream(tokenizer, skip_special_tokens);
  std::string sent;
  for (const TokenId id : ids) {
    stream.push(id);
    require(stream.settled() >= sent.size(), "settled text stays settled");
    sent += stream.text().substr(sent.size(), stream.settled() - sent.size());
  }
  stream.finish();
  require(stream.text().starts_with(sent), "settled text never changes");
  require(text::utf8::is_valid(sent) && text::utf8::is_valid(stream.text()), "output is UTF-8");
}

void check_encoding(const Tokenizer& tokenizer, std::string_view prompt) {
  const auto ids = unless_refused<InvalidArgument>([&] { return tokenizer.encode(prompt, false); });
  if (!ids) return;
  for (const TokenId id : *ids) require(tokenizer.spelling(id, false).has_value(), "ids are known");
  const Ids wrapped = tokenizer.encode(prompt, true);
  require(ids->empty() || !std::ranges::search(wrapped, *ids).empty(),
          "special tokens only surround the text");
  check_decoding(tokenizer, wrapped, false);
}

void check_tokenizer(std::string_view input) {
  const auto [file, prompt, config] = sections<3>(input);
  const auto tokenizer = unless_refused<ModelError>([&] { return load_tokenizer(file, config); });
  if (!tokenizer) return;
  check_round_trip(prompt);
  check_encoding(**tokenizer, prompt);

  // A model may emit any ids, in any order.
  Ids ids(32);
  std::iota(ids.begin(), ids.end(), -1);
  for (const uint8_t byte : prompt) ids.push_back(byte % 32);
  check_decoding(**tokenizer, ids, true);
}

}  // namespace
}  // namespace lockstep::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::fuzz::check_tokenizer(lockstep::fuzz::as_text(data, size));
  return 0;
}
