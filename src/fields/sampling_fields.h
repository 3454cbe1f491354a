#pragma once

#include "fields/setting.h"
#include "lockstep/request.h"

namespace lockstep::fields {

inline constexpr Bounds kLogprobCounts{.min = -1, .wording = "0 or more, or -1 for all"};

/// A row makes its field a flag, a key of batch rows and HTTP bodies and an entry of a job's
/// manifest, and checks its range. Python's SamplingParams needs a field of the same name. Other
/// rules are in SamplingParams::validate().
inline constexpr std::tuple kSamplingFields{
    setting("n", &SamplingParams::n,
            {.help = "Draw this many samples for each prompt.",
             .range = {.min = 1, .max = SamplingParams::kMaxSamples}}),
    setting(
        "temperature", &SamplingParams::temperature,
        {.help = "Divide the logits by this; 0 takes the likeliest token.", .range = {.min = 0}}),
    setting("top_p", &SamplingParams::top_p,
            {.help = "Keep the likeliest tokens that add up to this probability.",
             .range = {.above = 0, .max = 1}}),
    setting("top_k", &SamplingParams::top_k,
            {.help = "Keep this many of the likeliest tokens; 0 or -1 keeps all.",
             .range = {.min = -1, .wording = "positive, or 0 or -1 for off"}}),
    setting("min_p", &SamplingParams::min_p,
            {.help = "Drop tokens below this fraction of the best one's probability.",
             .range = {.min = 0, .max = 1}}),
    // `--seed` is the engine's flag, so that each row gets a seed of its own.
    setting("seed", &SamplingParams::seed,
            {.help = "Draw with this seed; -1 is the same as none.",
             .if_unset = "derived from the engine's",
             .flag_of = FlagOf::kNoCommand}),
    setting("max_tokens", &SamplingParams::max_tokens,
            {.help = "Stop after this many new tokens; 0 only scores the prompt.",
             .details = "In `lockstep generate` the default is 256.",
             .range = {.min = 0}}),
    setting("min_tokens", &SamplingParams::min_tokens,
            {.help = "Never stop before this many new tokens.",
             .details = "It must be from 0 to `max_tokens`."}),
    setting("truncate_prompt_tokens", &SamplingParams::truncate_prompt_tokens,
            {.help = "Keep only this many of the prompt's last tokens.",
             .details = "The value -1 keeps as many as leave room for `max_tokens`, or for one "
                        "token if `max_tokens` is `max_model_len` or more. A prompt with images is "
                        "never cut, and fails instead.",
             .range = {.min = -1, .wording = "positive, or -1"}}),
    setting("stop", &SamplingParams::stop, {.help = "Stop at this text; may be repeated."}),
    setting("stop_token_ids", &SamplingParams::stop_token_ids,
            {.help = "Stop at any of these tokens."}),
    setting("ignore_eos", &SamplingParams::ignore_eos,
            {.help = "Go on after an end-of-sequence token."}),
    setting("include_stop_str_in_output", &SamplingParams::include_stop_str_in_output,
            {.help = "Keep the stop text, or the stop token's text."}),
    setting("skip_special_tokens", &SamplingParams::skip_special_tokens,
            {.help = "Leave special tokens out of the text."}),
    setting("repetition_penalty", &SamplingParams::repetition_penalty,
            {.help = "Penalise the tokens of the prompt and the output by this factor.",
             .range = {.above = 0}}),
    setting("presence_penalty", &SamplingParams::presence_penalty,
            {.help = "Subtract this from the logits of the output's tokens.",
             .range = {.min = -2, .max = 2}}),
    setting("frequency_penalty", &SamplingParams::frequency_penalty,
            {.help = "Subtract this from a token's logit for each time it is in the output.",
             .range = {.min = -2, .max = 2}}),
    setting("logit_bias", &SamplingParams::logit_bias,
            {.help = "Add these numbers to these tokens' logits.",
             .details = "The flag takes `1:-5,2:0.5` or a JSON object."}),
    setting("logprobs", &SamplingParams::logprobs,
            {.help = "Report the log-probability of each new token and of this many best.",
             .range = kLogprobCounts}),
    setting("prompt_logprobs", &SamplingParams::prompt_logprobs,
            {.help = "Report the same for each token of the prompt.", .range = kLogprobCounts}),
    setting("structured_outputs", &SamplingParams::structured_outputs,
            {.help = "Make the text follow a JSON schema, a regex, a choice or a grammar.",
             .details = "See [structured output](structured-output.md), also for its other names.",
             .placeholder = "JSON"}),
    setting("bad_words", &SamplingParams::bad_words,
            {.help = "Never draw the tokens of this word; may be repeated."}),
    setting("allowed_token_ids", &SamplingParams::allowed_token_ids,
            {.help = "Draw only these tokens."}),
    setting("return_drawn_logprobs", &SamplingParams::return_drawn_logprobs,
            {.help = "Also report each new token's log-probability as it was drawn."}),
    // SGLang's requests set these, from keys of their own.
    unwalked(&SamplingParams::prompt_logprobs_start),
    unwalked(&SamplingParams::logprob_token_ids),
    unwalked(&SamplingParams::logprobs_mode),
    unwalked(&SamplingParams::return_routed_experts),
    unwalked(&SamplingParams::return_sampling_mask),
};

}  // namespace lockstep::fields
