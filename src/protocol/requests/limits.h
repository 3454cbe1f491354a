#pragma once

#include <cstdint>

namespace lockstep::protocol {

/// What clients may ask of the server. docs/reference/server.md lists them.
struct Limits {
  static constexpr int kHeadBytes = 16 << 10;
  static constexpr int kPrompts = 4096;
  static constexpr int kSamplesPerPrompt = 1024;
  static constexpr int kLogprobsPerReply = 1 << 23;

  int64_t client_memory_bytes = 1 << 30;  ///< For all clients together.
  int64_t max_body_bytes = 32 << 20;
  int max_logprobs = 20;            ///< -1 allows all.
  int max_queued_requests = 16384;  ///< Each sample counts as one, until its reply is made.
};

}  // namespace lockstep::protocol
