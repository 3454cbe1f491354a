#pragma once

#include <algorithm>
#include <string_view>

#include "fields/request_fields.h"
#include "fields/structured_outputs.h"
#include "protocol/requests/chat_fields.h"

/// The keys of a row that mean something to a job. All others are the user's data.
namespace lockstep::protocol {

inline constexpr std::string_view kPromptKeys[] = {"prompt", "prompt_token_ids", "messages"};
inline constexpr std::string_view kGenerationPromptKey = "add_generation_prompt";

inline bool is_prompt_key(std::string_view key) { return std::ranges::count(kPromptKeys, key) > 0; }

inline bool is_turn_key(std::string_view key) { return std::ranges::count(kTurnKeys, key) > 0; }

/// Whether a row's request reads this key, which the prompt's keys are among.
inline bool is_request_key(std::string_view key) {
  constexpr std::string_view kOthers[] = {"tools", "chat_template_kwargs", kGenerationPromptKey,
                                          "images", "lora"};
  SamplingParams unused;
  return is_prompt_key(key) || is_turn_key(key) || std::ranges::count(kOthers, key) > 0 ||
         set_sampling_field(unused, key, nullptr);
}

}  // namespace lockstep::protocol
