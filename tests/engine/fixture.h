#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <algorithm>
#include <numeric>

#include "lockstep/engine.h"
#include "support/plugin_folder.h"
#include "support/temp_dir.h"

namespace lockstep {

inline constexpr int kEndless = 1 << 15;

inline constexpr std::string_view kConfig = R"({
  "model_type": "qwen3", "vocab_size": 101, "hidden_size": 70, "intermediate_size": 99,
  "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10,
  "max_position_embeddings": 100000, "eos_token_id": 2})";

inline Request request_of(int length, int max_tokens, int n = 1) {
  std::vector<TokenId> prompt(length);
  std::iota(prompt.begin(), prompt.end(), 0);
  return {prompt,
          {.n = n, .seed = length, .max_tokens = max_tokens, .ignore_eos = true, .logprobs = 2}};
}

inline Request endless_stream() {
  Request request = request_of(5, kEndless);
  request.stream = true;
  return request;
}

/// The request that goes on from where endless_stream() had got to.
inline Request resumed_stream(std::span<const TokenId> output, int max_tokens) {
  Request request = request_of(5, max_tokens);
  std::ranges::copy(output, std::back_inserter(std::get<std::vector<TokenId>>(request.prompt)));
  return request;
}

inline std::vector<Request> mixed_requests() {
  std::vector<Request> requests;
  for (const int length : {1, 31, 32, 33, 70, 100}) requests.push_back(request_of(length, 40, 3));
  requests.back().params.prompt_logprobs = 1;
  return requests;
}

inline void expect_same(const RequestOutput& a, const RequestOutput& b) {
  EXPECT_EQ(a.status, RequestStatus::kFinished) << a.error;
  EXPECT_EQ(a.prompt_token_ids, b.prompt_token_ids);
  EXPECT_TRUE(a.prompt_logprobs == b.prompt_logprobs);
  EXPECT_TRUE(a.outputs == b.outputs);
}

inline std::vector<pid_t> child_processes() {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    siginfo_t ignored{};
    if (pid > 0 && ::waitid(P_PID, pid, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0)
      children.push_back(pid);
  }
  return children;
}

/// A tiny model with dummy weights. The parameter is the platform.
class EngineTest : public testing::TestWithParam<std::string> {
 protected:
  EngineTest() {
    ::setenv("LOCKSTEP_PLUGIN_PATH", plugin_folder("platforms").c_str(), 1);
    model_.write("config.json", kConfig);
  }

  ~EngineTest() override { EXPECT_TRUE(child_processes().empty()); }

  EngineOptions options(int tp = 1, int dp = 1) const {
    return {.model = model_.path(),
            .load_format = LoadFormat::kDummy,
            .tensor_parallel_size = tp,
            .data_parallel_size = dp,
            .platform = GetParam()};
  }

  /// Makes one engine of each two of a trainer's ranks.
  EngineOptions in_pairs(int store_port, int rank) const {
    EngineOptions joined = options(2);
    joined.rendezvous = {.port = store_port,
                         .process = rank % 2,
                         .processes = 2,
                         .prefix = std::to_string(rank / 2)};
    return joined;
  }

  std::vector<RequestOutput> reference() const {
    EngineOptions plain = options();
    plain.platform = "cpu";
    return Engine(plain).generate(mixed_requests());
  }

 private:
  TempDir model_;
};

}  // namespace lockstep
