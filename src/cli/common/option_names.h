#pragma once

#include <string_view>
#include <utility>

#include "cli/batch/input.h"
#include "lockstep/options.h"

/// How flags and side files spell the values of enumerations.
namespace lockstep::cli {

template <typename Enum>
using Named = std::pair<std::string_view, Enum>;

inline constexpr Named<LoadFormat> kLoadFormats[] = {{"auto", LoadFormat::kAuto},
                                                     {"dummy", LoadFormat::kDummy}};

inline constexpr Named<Quantization> kQuantizations[] = {{"none", Quantization::kNone},
                                                         {"int8", Quantization::kInt8}};

inline constexpr Named<SpeculativeMethod> kSpeculativeMethods[] = {
    {"none", SpeculativeMethod::kNone},
    {"mtp", SpeculativeMethod::kMtp},
    {"ngram", SpeculativeMethod::kNgram}};

inline constexpr Named<LogprobsMode> kLogprobsModes[] = {
    {"raw_logprobs", LogprobsMode::kRaw},
    {"temperature_logprobs", LogprobsMode::kTemperature},
    {"processed_logprobs", LogprobsMode::kProcessed}};

inline constexpr Named<GenerationConfig> kGenerationConfigs[] = {
    {"auto", GenerationConfig::kAuto},
    {"model", GenerationConfig::kModel},
    {"neutral", GenerationConfig::kNeutral},
    {"vllm", GenerationConfig::kNeutral}};

inline constexpr Named<InputFormat> kInputFormats[] = {
    {"auto", InputFormat::kAuto}, {"jsonl", InputFormat::kJsonl},
    {"json", InputFormat::kJson}, {"csv", InputFormat::kCsv},
    {"tsv", InputFormat::kTsv},   {"unquoted-tsv", InputFormat::kUnquotedTsv},
    {"text", InputFormat::kText}};

template <typename Enum, size_t kCount>
std::string_view name_of(Enum value, const Named<Enum> (&names)[kCount]) {
  for (const auto& [name, named] : names) {
    if (named == value) return name;
  }
  return "unknown";
}

}  // namespace lockstep::cli
