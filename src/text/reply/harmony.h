#pragma once

#include <optional>
#include <string_view>

#include "text/tokenizer/tokenizer.h"

/// gpt-oss's format. A turn is a run of messages, and a header says what each is:
///   <|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>
/// The prompt holds the first header up to "assistant".
namespace lockstep::text::harmony {

inline constexpr std::string_view kStart = "<|start|>";
inline constexpr std::string_view kChannel = "<|channel|>";
inline constexpr std::string_view kConstrain = "<|constrain|>";
inline constexpr std::string_view kMessage = "<|message|>";
inline constexpr std::string_view kEnd = "<|end|>";
inline constexpr std::string_view kReturn = "<|return|>";
inline constexpr std::string_view kCall = "<|call|>";
inline constexpr std::string_view kMarkers[] = {kStart, kChannel, kConstrain, kMessage,
                                                kEnd,   kReturn,  kCall};
inline constexpr std::string_view kRecipient = "to=";

struct Header {
  bool is_analysis = false;
  std::string_view recipient;    ///< Such as "functions.f". Empty if the message is for the user.
  bool has_other_words = false;  ///< Than the role, a channel, a format and their beginnings.
};

/// The recipient may stand before the channel or after it.
Header read_header(std::string_view text);

/// It ends a turn, though the first copies of gpt-oss don't list it among their EOS tokens.
std::optional<TokenId> call_token(const Tokenizer& tokenizer);

}  // namespace lockstep::text::harmony
