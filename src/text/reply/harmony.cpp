#include "text/reply/harmony.h"

#include <algorithm>

#include "text/reply/text_cuts.h"

namespace lockstep::text::harmony {
namespace {

constexpr std::string_view kUsualWords[] = {"assistant", "analysis", "commentary", "final", "json"};

bool skip_separator(std::string_view& text) {
  return skip_prefix(text, " ") || std::ranges::any_of(kMarkers, [&](std::string_view marker) {
           return skip_prefix(text, marker);
         });
}

}  // namespace

Header read_header(std::string_view text) {
  Header header;
  while (!text.empty()) {
    if (skip_separator(text)) continue;
    std::string_view word = text.substr(0, text.find_first_of(" <", 1));
    text.remove_prefix(word.size());
    header.is_analysis |= word == "analysis";
    header.has_other_words |= std::ranges::none_of(
        kUsualWords, [&](std::string_view usual) { return usual.starts_with(word); });
    if (skip_prefix(word, kRecipient) && word != "assistant") header.recipient = word;
  }
  return header;
}

std::optional<TokenId> call_token(const Tokenizer& tokenizer) {
  const std::vector<TokenId> ids = tokenizer.encode(kCall, /*add_special_tokens=*/false);
  return ids.size() == 1 && tokenizer.bytes_of(ids[0]) == kCall ? std::optional(ids[0])
                                                                : std::nullopt;
}

}  // namespace lockstep::text::harmony
