#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "lockstep/engine.h"

namespace lockstep::protocol {

/// What a row gets unless it says otherwise.
struct RowDefaults {
  /// For a chat or another prompt. Throws InvalidArgument.
  SamplingParams params_for(bool is_chat) const {
    return with_model_params ? with_model_params(is_chat) : params;
  }

  SamplingParams params{.max_tokens = 256};
  std::set<std::string> given_params;  ///< Those that flags have set.
  /// Adds the model's own settings to `params`, once there is a model.
  std::function<SamplingParams(bool is_chat)> with_model_params;
  bool chat = false;  ///< A text prompt is a user's message.
  std::string lora;
  std::vector<std::string> images;  ///< For the prompts of the command line.
  std::string prompt_key;           ///< If there is one, all other keys are data.
  bool keep_prompt = false;
  bool add_generation_prompt = true;
  bool rows_set_generation_prompt = true;  ///< Not in a job that was begun while that key was data.
  /// The other settings that were data in the same way.
  std::set<std::string, std::less<>> data_keys;
};

/// Adds the model's settings, under those of the flags that were given. Throws
/// InvalidArgument at once if those cannot be followed for the job's text prompts.
RowDefaults with_model_sampling(RowDefaults defaults, const Engine& engine);

}  // namespace lockstep::protocol
