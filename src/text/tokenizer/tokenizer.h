#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/request.h"

namespace lockstep::text {

class Decoder;

/// A BPE tokenizer from tokenizer.json, with the ids and text of Hugging Face's `tokenizers`.
/// Any thread may use it.
class Tokenizer {
 public:
  /// Null if the folder has no tokenizer.json. Throws ModelError, which names a component that is
  /// damaged or unsupported. As in transformers, the type of the model that it is for decides
  /// whether the tokenizer's class counts.
  static std::shared_ptr<const Tokenizer> load(const std::filesystem::path& folder,
                                               std::string_view model_type = {});

  ~Tokenizer();

  /// Throws InvalidArgument unless `text` is UTF-8.
  std::vector<TokenId> encode(std::string_view text, bool add_special_tokens) const;
  /// The same, but it adds no BOS to a text that begins with one, as a rendered chat does. Nothing
  /// if there are more than `limit` tokens, which it knows long before it has made them all.
  std::optional<std::vector<TokenId>> encode_prompt(std::string_view text, bool add_special_tokens,
                                                    int64_t limit) const;
  /// Always valid UTF-8. An id that the tokenizer lacks decodes to nothing.
  std::string decode(std::span<const TokenId> ids, bool skip_special_tokens) const;

  /// The token as the vocabulary spells it, such as "Ġthe". Nothing if it is unknown or skipped.
  std::optional<std::string_view> spelling(TokenId id, bool skip_special_tokens) const;
  /// What it adds in the middle of a text, which need not be UTF-8.
  std::string bytes_of(TokenId id) const;
  const Decoder& decoder() const;
  /// See TokenizerInfo.
  std::string stages_json() const;

 private:
  struct Pipeline;

  explicit Tokenizer(std::unique_ptr<const Pipeline> pipeline);

  std::unique_ptr<const Pipeline> pipeline_;
};

}  // namespace lockstep::text
