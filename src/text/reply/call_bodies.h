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
inline constexpr std::string_view kGlmKeyOpener = "<arg_key>";
inline constexpr std::string_view kGlmKeyCloser = "</arg_key>";
inline constexpr std::string_view kGlmValueOpener = "<arg_value>";
inline constexpr std::string_view kGlmValueCloser = "</arg_value>";
inline constexpr std::string_view kKimiArguments = "<|tool_call_argument_begin|>";
/// Kimi and gpt-oss write it before a tool's name.
inline constexpr std::string_view kFunctionsPrefix = "functions.";

using ToolSignatures = std::span<const ToolSignature>;

/// Returns the call, or nothing if the body is malformed or says more than a call can. It has an id
/// only if the model wrote one that it needs to see again.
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
/// f<arg_key>x</arg_key><arg_value>1</arg_value>, by the same rules.
std::optional<ToolCall> read_glm_body(std::string_view body, ToolSignatures tools);
/// functions.f:0<|tool_call_argument_begin|>{...}
std::optional<ToolCall> read_kimi_body(std::string_view body, ToolSignatures tools);
/// f(x=1, y="a") or f(**{...}), with the literals of Python or of JSON.
std::optional<ToolCall> read_python_body(std::string_view body, ToolSignatures tools);
/// A header with to=functions.f, then <|message|>{...}
std::optional<ToolCall> read_harmony_body(std::string_view body, ToolSignatures tools);

/// Kimi's templates show a call's id in place of its name, so the id must hold the name.
std::string kimi_call_id(std::string_view name, size_t index);
bool is_kimi_call_id(std::string_view id, std::string_view name);

/// The types that a schema allows, or none if it does not say.
std::vector<std::string> types_of(const Json& schema);
ToolSignature signature_of(const Json& function);

}  // namespace lockstep::text
