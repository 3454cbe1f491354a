#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "lockstep/engine.h"

/// Estimates of the bytes that a request takes, for the budget. Those of outputs are linear, so the
/// pieces of a stream add up to the whole.
namespace lockstep::server::footprint {

/// What the engine sets aside for its samples, whatever they turn out to be.
int64_t to_run(const Request& request, int max_model_len);
/// What Engine::submit() takes until it returns. This reads the headers of the images.
int64_t to_submit(const Request& request, const Engine& engine);
/// At worst, which is a text of one word.
int64_t to_tokenize(std::string_view text);
/// What the engine keeps of a sample until all of its request have ended.
int64_t in_engine(const CompletionOutput& sample, int64_t prompt_tokens);

/// An output that waits to be printed. Each sample takes kSample besides.
inline constexpr int64_t kSample = 512;
int64_t of(const CompletionOutput& sample);
int64_t of_prompt(const RequestOutput& output);

/// As a tree of JSON and as text, in the wordiest of the formats.
int64_t to_print(std::span<const TokenId> tokens);
int64_t to_print(const CompletionOutput& sample);
int64_t to_print_prompt(const RequestOutput& output);
inline constexpr int64_t kToPrintEnvelope = 4 << 10;

}  // namespace lockstep::server::footprint
