#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <type_traits>

/// Each target defines it. libFuzzer or replay.cpp calls it.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace lockstep::fuzz {

inline std::string_view as_text(const uint8_t* data, size_t size) {
  return {reinterpret_cast<const char*>(data), size};
}

/// Aborts, since the code under test could catch an exception.
inline void require(bool holds, const char* property) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", property);
  std::abort();
}

/// The input, cut at lines of four dashes. Sections that it lacks are empty.
template <size_t Count>
std::array<std::string_view, Count> sections(std::string_view input) {
  constexpr std::string_view kRule = "\n----\n";
  std::array<std::string_view, Count> parts;
  for (size_t i = 0; i + 1 < Count; ++i) {
    parts[i] = input.substr(0, input.find(kRule));
    input.remove_prefix(std::min(input.size(), parts[i].size() + kRule.size()));
  }
  parts.back() = input;
  return parts;
}

/// The result, or nothing if `parse` throws `Refusal`. Any other exception is a finding.
template <typename Refusal, typename Parse>
std::optional<std::invoke_result_t<Parse>> unless_refused(const Parse& parse) {
  try {
    return parse();
  } catch (const Refusal& refusal) {
    const std::string_view cause = refusal.what();
    require(!cause.starts_with("internal error"), "bad input breaks no invariant");
    return std::nullopt;
  }
}

}  // namespace lockstep::fuzz
