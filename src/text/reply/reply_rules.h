#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::text {

enum class CallFormat : uint8_t {
  kHarmony,
  kQwenXml,
  kGlm45,
  kGlm47,
  kHermes,
  kKimi,
  kOlmo,
  kPhi,
  kDeepSeekV3,
  kDeepSeekV31,
  kMistralArgs,
  kMistralList,
  kGranite,
  kLlama,
};

enum class ReasoningFormat : uint8_t {
  kHarmony,
  kGlm,
  kGraniteTags,
  kGraniteWords,
  kThinkTags,
  kMistral,
};

/// Where in the assistant's turn the prompt ends, from the earliest place to the latest.
enum class ReplyStart : uint8_t {
  kMayReason,
  kReasoningOpened,
  kInReasoning,      ///< The prompt holds some of it already.
  kReasoningClosed,  ///< By the prompt's very last bytes.
  kInContent,
};

/// What a parser needs to know of a tool.
struct ToolSignature {
  std::string name;
  /// The JSON types that each parameter may have, as far as its schema says.
  std::map<std::string, std::vector<std::string>> parameter_types;
};

/// How the output of one request is taken apart. It travels to the replica with the request.
struct ReplyRules {
  std::optional<ReasoningFormat> reasoning;
  ReplyStart start = ReplyStart::kInContent;
  std::optional<CallFormat> calls;
  std::vector<ToolSignature> tools;
  bool single_call = false;

  /// gpt-oss's format, in which the reasoning, the content and a call are each a message.
  bool is_harmony() const { return reasoning == ReasoningFormat::kHarmony; }
};

}  // namespace lockstep::text
