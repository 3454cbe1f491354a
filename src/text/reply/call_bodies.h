#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "base/json/json.h"
#include "lockstep/request.h"
#include "text/reply/reply_rules.h"

/// Readers of what stands between one call's markers.
namespace lockstep::text {

inline constexpr std::string_view kDeepSeekSeparator = "<｜tool▁sep｜>";
inline constexpr std::string_view kMistralArguments = "[ARGS]";
inline constexpr std::string_view kMistralCallId = "[CALL_ID]";
inline constexpr std::string_view kXmlFunctionOpener = "<function=";
inline constexpr std::string_view kXmlFunctionCloser = "</function>";
inline constexpr std::string_view kXmlParameterOpener = "<parameter=";
inline constexpr std::string_view kXmlParameterCloser = "</parameter>";

using ToolSignatures = std::span<const ToolSignature>;

/// Returns the call without an id, or nothing if the body is malformed or says more than a call
/// can.
using ReadBody = std::optional<ToolCall> (*)(std::string_view body, ToolSignatures tools);

/// {"name": "f", "arguments": {...}}, or with "parameters".
std::optional<ToolCall> read_json_body(std::string_view body, ToolSignatures tools);
/// function<sep>f ```json {...} ```, or since V3.1 f<sep>{...}.
std::optional<ToolCall> read_deepseek_body(std::string_view body, ToolSignatures tools);
/// f[ARGS]{...}
std::optional<ToolCall> read_mistral_body(std::string_view body, ToolSignatures tools);
/// <function=f><parameter=x>1</parameter></function>, in which only the schema tells 1 from "1". It
/// also takes a JSON object in place of the parameters.
std::optional<ToolCall> read_xml_body(std::string_view body, ToolSignatures tools);

/// The types that a schema allows, or none if it does not say.
std::vector<std::string> types_of(const Json& schema);
ToolSignature signature_of(const Json& function);

}  // namespace lockstep::text
