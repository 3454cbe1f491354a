#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "lockstep/options.h"
#include "lockstep/request.h"

/// How flags, Python and files spell the values of enumerations.
namespace lockstep {

template <typename Enum>
using Named = std::pair<std::string_view, Enum>;

/// Of two names for one value, the first is the one that is printed.
template <typename Enum>
inline constexpr auto kNames = nullptr;

template <>
inline constexpr auto kNames<LoadFormat> = std::to_array<Named<LoadFormat>>({
    {"auto", LoadFormat::kAuto},
    {"dummy", LoadFormat::kDummy},
    {"safetensors", LoadFormat::kAuto},
});

template <>
inline constexpr auto kNames<Quantization> = std::to_array<Named<Quantization>>({
    {"none", Quantization::kNone},
    {"int8", Quantization::kInt8},
    {"fp8", Quantization::kFp8},
    {"mxfp4", Quantization::kMxfp4},
});

template <>
inline constexpr auto kNames<KvCacheDtype> = std::to_array<Named<KvCacheDtype>>({
    {"auto", KvCacheDtype::kAuto},
    {"fp8", KvCacheDtype::kFp8},
    {"fp8_e4m3", KvCacheDtype::kFp8},
});

template <>
inline constexpr auto kNames<SpeculativeMethod> = std::to_array<Named<SpeculativeMethod>>({
    {"auto", SpeculativeMethod::kAuto},
    {"none", SpeculativeMethod::kNone},
    {"mtp", SpeculativeMethod::kMtp},
    {"ngram", SpeculativeMethod::kNgram},
});

template <>
inline constexpr auto kNames<LogprobsMode> = std::to_array<Named<LogprobsMode>>({
    {"raw_logprobs", LogprobsMode::kRaw},
    {"temperature_logprobs", LogprobsMode::kTemperature},
    {"processed_logprobs", LogprobsMode::kProcessed},
});

template <>
inline constexpr auto kNames<GenerationConfig> = std::to_array<Named<GenerationConfig>>({
    {"auto", GenerationConfig::kAuto},
    {"model", GenerationConfig::kModel},
    {"neutral", GenerationConfig::kNeutral},
    {"vllm", GenerationConfig::kNeutral},
});

template <>
inline constexpr auto kNames<ExecutorBackend> = std::to_array<Named<ExecutorBackend>>({
    {"mp", ExecutorBackend::kMp},
    {"uni", ExecutorBackend::kMp},
    {"ray", ExecutorBackend::kRay},
});

template <>
inline constexpr auto kNames<FinishReason> = std::to_array<Named<FinishReason>>({
    {"unfinished", FinishReason::kUnfinished},
    {"stop", FinishReason::kStop},
    {"length", FinishReason::kLength},
    {"abort", FinishReason::kAbort},
    {"tool_calls", FinishReason::kToolCalls},
});

template <typename Enum>
std::string_view name_of(Enum value) {
  for (const auto& [name, named] : kNames<Enum>) {
    if (named == value) return name;
  }
  return "unknown";
}

template <typename Enum>
std::optional<Enum> find_named(std::string_view wanted) {
  for (const auto& [name, named] : kNames<Enum>) {
    if (name == wanted) return named;
  }
  return std::nullopt;
}

template <typename Enum>
std::string join_names(std::string_view separator) {
  std::string all;
  for (const auto& [name, named] : kNames<Enum>)
    all.append(all.empty() ? "" : separator).append(name);
  return all;
}

/// Throws InvalidArgument, naming `what` and the choices.
template <typename Enum>
Enum parse_named(std::string_view what, std::string_view text) {
  if (const std::optional<Enum> named = find_named<Enum>(text)) return *named;
  fail<InvalidArgument>("{} is '{}'; it must be one of {}", what, text, join_names<Enum>(", "));
}

}  // namespace lockstep
