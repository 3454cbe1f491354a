#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::text {

enum class CallFormat : uint8_t {
  kQwenXml,
  kHermes,
  kDeepSeekV3,
  kDeepSeekV31,
  kMistralArgs,
  kMistralList,
  kGranite,
  kLlama,
};

enum class ReasoningFormat : uint8_t { kThinkTags, kMistral };

/// Where in the assistant's turn the prompt ends.
enum class ReplyStart : uint8_t {
  kMayReason,
  kReasoningOpened,
  kInReasoning,  ///< The prompt holds some of it already.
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
};

}  // namespace lockstep::text
