#include "engine/setup/tokenizer_difference.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "base/json/json.h"

namespace lockstep::engine {
namespace {

// It has no runs of spaces and no special tokens, around which a tokenizer that transformers has
// rebuilt from its class may differ from the published file.
constexpr const char* kSample =
    "It's 12,345.67 km (or SO) to Z\u00fcrich's caf\u00e9; \u4f60\u597d!\nf(x)=x_1+\U0001F600";

std::string quoted_token(std::optional<std::string_view> spelling) {
  return spelling ? Json(*spelling).excerpt() : "absent";
}

// Each word of the vocabulary alone, and joined to the last, which brings the merges' order to
// bear.
std::vector<std::string> probes_of(const text::Tokenizer& tokenizer, int vocab_size) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  std::vector<std::string> probes{kSample};
  std::string last;
  for (TokenId id = 0; id < vocab_size; ++id) {
    std::string word = tokenizer.bytes_of(id);
    if (word.starts_with(' ')) word.erase(0, 1);
    if (word.empty() || !std::ranges::all_of(word, is_letter)) continue;
    probes.push_back(fmt::format("{}{} {}", last, word, word));
    last = std::move(word);
  }
  return probes;
}

}  // namespace

std::optional<std::string> find_difference(const text::Tokenizer& served,
                                           const text::Tokenizer& other, int vocab_size,
                                           std::string_view other_pad_token) {
  for (TokenId id = 0; id < vocab_size; ++id) {
    const auto ours = served.spelling(id, /*skip_special_tokens=*/false);
    const auto theirs = other.spelling(id, /*skip_special_tokens=*/false);
    // Trainers add a pad token in a spare row, and no prompt holds it.
    if (ours == theirs || (!ours && theirs == other_pad_token)) continue;
    return fmt::format("its token {} is {}, not {}", id, quoted_token(theirs), quoted_token(ours));
  }
  for (const std::string& probe : probes_of(served, vocab_size)) {
    const Json ours = served.encode(probe, /*add_special_tokens=*/true);
    const Json theirs = other.encode(probe, /*add_special_tokens=*/true);
    if (ours == theirs) continue;
    return fmt::format("it encodes {} as {}, not {}", Json(probe).excerpt(), theirs.excerpt(),
                       ours.excerpt());
  }
  return std::nullopt;
}

}  // namespace lockstep::engine
