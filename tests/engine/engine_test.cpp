// The C++ API, on real worker processes, on the CPU platform and on the strict one.

#include "lockstep/engine.h"

#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cfenv>
#include <cmath>
#include <csignal>
#include <future>
#include <numeric>
#include <thread>

#include "support/expect_error.h"
#include "support/temp_dir.h"

namespace lockstep {
namespace {

constexpr int kEndless = 1 << 15;

constexpr std::string_view kConfig = R"({
  "model_type": "qwen3", "vocab_size": 101, "hidden_size": 70, "intermediate_size": 99,
  "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10,
  "max_position_embeddings": 100000, "eos_token_id": 2})";

Request request_of(int length, int max_tokens, int n = 1) {
  std::vector<TokenId> prompt(length);
  std::iota(prompt.begin(), prompt.end(), 0);
  return {prompt,
          {.n = n, .seed = length, .max_tokens = max_tokens, .ignore_eos = true, .logprobs = 2}};
}

Request endless_stream() {
  Request request = request_of(5, kEndless);
  request.stream = true;
  return request;
}

std::vector<Request> mixed_requests() {
  std::vector<Request> requests;
  for (const int length : {1, 31, 32, 33, 70, 100}) requests.push_back(request_of(length, 40, 3));
  requests.back().params.prompt_logprobs = 1;
  return requests;
}

void expect_same(const RequestOutput& a, const RequestOutput& b) {
  EXPECT_EQ(a.status, RequestStatus::kFinished) << a.error;
  EXPECT_EQ(a.prompt_token_ids, b.prompt_token_ids);
  EXPECT_TRUE(a.prompt_logprobs == b.prompt_logprobs);
  EXPECT_TRUE(a.outputs == b.outputs);
}

std::vector<pid_t> child_processes() {
  std::vector<pid_t> children;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const pid_t pid = std::atoi(entry.path().filename().c_str());
    siginfo_t ignored{};
    if (pid > 0 && ::waitid(P_PID, pid, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0)
      children.push_back(pid);
  }
  return children;
}

class EngineTest : public testing::TestWithParam<std::string> {
 protected:
  EngineTest() {
    ::setenv("LOCKSTEP_PLUGIN_PATH", TEST_PLATFORMS, 1);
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

  std::vector<RequestOutput> reference() const {
    EngineOptions plain = options();
    plain.platform = "cpu";
    return Engine(plain).generate(mixed_requests());
  }

 private:
  TempDir model_;
};

INSTANTIATE_TEST_SUITE_P(, EngineTest, testing::Values("cpu", "strict"),
                         [](const auto& name) { return name.param; });

TEST_P(EngineTest, ACrampedParallelEngineGivesThePlainOnesBits) {
  EngineOptions cramped = options(4, 2);
  cramped.max_num_batched_tokens = 19;
  cramped.kv_cache_tokens = 192;
  Engine engine(cramped);
  const std::vector<RequestOutput> outputs = engine.generate(mixed_requests());
  const std::vector<RequestOutput> expected = reference();
  for (size_t i = 0; i < expected.size(); ++i) expect_same(outputs[i], expected[i]);

  const EngineStats stats = engine.stats();
  EXPECT_GT(stats.preemptions, 0);
  EXPECT_GT(stats.prefill_chunks, 0);
  EXPECT_GT(std::ranges::min(stats.requests_per_replica), 0);
  EXPECT_EQ(stats.generated_tokens, 6 * 3 * 40);
  EXPECT_EQ(stats.kv_tokens_in_use, 0);
}

TEST_P(EngineTest, StreamsFromManyThreadsAddUpToTheUnstreamedOutputs) {
  const std::vector<RequestOutput> expected = reference();
  Engine engine(options(2, 2));
  std::vector<std::future<RequestOutput>> outputs;
  for (Request& request : mixed_requests()) {
    request.stream = true;
    outputs.push_back(std::async(std::launch::async, [&engine, request] {
      const OutputStream dropped = engine.submit(endless_stream());
      return engine.submit(request).collect();
    }));
  }
  for (size_t i = 0; i < expected.size(); ++i) expect_same(outputs[i].get(), expected[i]);
}

TEST_P(EngineTest, TheHostsRoundingModeChangesNothing) {
  const std::vector<RequestOutput> expected = reference();
  std::fesetround(FE_UPWARD);
  const std::vector<RequestOutput> outputs = Engine(options(2)).generate(mixed_requests());
  EXPECT_EQ(std::fegetround(), FE_UPWARD);
  std::fesetround(FE_TONEAREST);
  for (size_t i = 0; i < expected.size(); ++i) expect_same(outputs[i], expected[i]);
}

TEST_P(EngineTest, AnAbortedRolloutResumesExactly) {
  Engine engine(options(2));
  OutputStream stream = engine.submit(endless_stream());
  RequestOutput partial = stream.next().value();
  engine.abort(stream.id());
  partial.append(stream.collect());
  ASSERT_EQ(partial.outputs[0].finish_reason, FinishReason::kAbort);
  EXPECT_EQ(engine.stats().kv_tokens_in_use, 0);

  std::vector<TokenId> output = partial.outputs[0].token_ids;
  Request rest = request_of(5, 20);
  std::ranges::copy(output, std::back_inserter(std::get<std::vector<TokenId>>(rest.prompt)));
  const auto both = engine.generate({rest, request_of(5, static_cast<int>(output.size()) + 20)});
  std::ranges::copy(both[0].outputs[0].token_ids, std::back_inserter(output));
  EXPECT_EQ(output, both[1].outputs[0].token_ids);
}

TEST_P(EngineTest, ShutdownAbortsRunningAndWaitingRequests) {
  EngineOptions narrow = options(1, 2);
  narrow.max_num_seqs = 1;
  std::vector<OutputStream> streams;
  {
    Engine engine(narrow);
    for (int i = 0; i < 5; ++i) streams.push_back(engine.submit(request_of(5, kEndless)));
    engine.shutdown();
    EXPECT_ERROR(engine.submit(request_of(1, 1)), EngineError, "has been shut down");
  }
  for (OutputStream& stream : streams)
    EXPECT_EQ(stream.collect().outputs.at(0).finish_reason, FinishReason::kAbort);
}

TEST_P(EngineTest, AKilledWorkerFailsEveryRequestWithItsName) {
  for (const auto& [tp, dp] : {std::pair(2, 1), std::pair(1, 2)}) {
    Engine engine(options(tp, dp));
    OutputStream stream = engine.submit(endless_stream());
    stream.next();
    ::kill(child_processes().at(0), SIGKILL);
    EXPECT_THAT(
        [&] { stream.collect(); },
        testing::ThrowsMessage<EngineError>(testing::ContainsRegex("rank 1 .* died of SIGKILL")));
    EXPECT_ERROR(engine.submit(request_of(1, 1)), EngineError, "rank 1");
  }
}

TEST_P(EngineTest, AStoppedWorkerIsNamedAtTheTimeout) {
  EngineOptions impatient = options(2);
  impatient.timeout = 3;
  Engine engine(impatient);
  ::kill(child_processes().at(0), SIGSTOP);
  EXPECT_ERROR(engine.generate({request_of(5, 5)}), EngineError, "rank 1");
}

TEST_P(EngineTest, ACallbackMaySubmitAndThrowButNotShutDown) {
  Engine engine(options());
  std::promise<RequestOutput> second;
  engine.submit(request_of(3, 2), [&](const RequestOutput&) {
    EXPECT_ERROR(engine.shutdown(), InvalidArgument, "callback");
    engine.submit(request_of(3, 4),
                  [&](RequestOutput output) { second.set_value(std::move(output)); });
    throw std::runtime_error("on purpose");
  });
  EXPECT_EQ(second.get_future().get().outputs.at(0).token_ids.size(), 4);
}

TEST_P(EngineTest, UnseededRequestsFollowTheEnginesSeed) {
  EngineOptions seeded = options();
  seeded.seed = 7;
  Engine first(seeded);
  Engine second(seeded);
  Request request = request_of(4, 12);
  request.params.seed.reset();
  const auto outputs = first.generate({request, request});
  EXPECT_NE(outputs[0].outputs[0].token_ids, outputs[1].outputs[0].token_ids);
  request.seed_index = 1;
  expect_same(second.generate({request})[0], outputs[1]);
}

TEST_P(EngineTest, RefusesBadRequestsAndGoesOn) {
  EngineOptions small = options();
  small.max_model_len = 80;
  small.kv_cache_tokens = 64;
  Engine engine(small);
  const auto with = [](const SamplingParams& params) {
    return Request{std::vector<TokenId>{1}, params};
  };
  const std::pair<Request, std::string> cases[] = {
      {request_of(0, 1), "the prompt is empty"},
      {request_of(81, 1), "the prompt has 81 tokens; max_model_len is 80"},
      {request_of(60, 6), "the KV cache holds 64"},
      {{std::vector<TokenId>{101}}, "the token id 101 in the prompt"},
      {{"text"}, "no tokenizer.json"},
      {with({.n = 0}), "n is 0"},
      {with({.temperature = NAN}), "temperature is nan"},
      {with({.top_p = 0}), "top_p is 0"},
      {with({.min_tokens = 17}), "min_tokens is 17"},
      {with({.stop = {"\xFF"}}), "not valid UTF-8"},
      {with({.logit_bias = {{-1, 1}}}), "the token id -1 in logit_bias"},
  };
  for (const auto& bad : cases) EXPECT_ERROR(engine.submit(bad.first), InvalidArgument, bad.second);
  EXPECT_EQ(engine.generate({request_of(60, 5)})[0].outputs[0].token_ids.size(), 5);
}

TEST_P(EngineTest, ARefusedStartKeepsItsKindAndLeavesNoProcess) {
  EngineOptions bad = options(2);
  bad.load_format = LoadFormat::kAuto;
  EXPECT_ERROR(Engine{bad}, ModelError, "safetensors");
  bad = options(2);
  bad.kv_cache_tokens = int64_t{1} << 35;
  EXPECT_ERROR(Engine{bad}, ModelError, "does not fit in memory");
  bad = options(2);
  bad.platform = "abacus";
  EXPECT_ERROR(Engine{bad}, InvalidArgument, "these are known: cpu, strict");
  bad = options(2);
  bad.backend = "pigeon";
  EXPECT_ERROR(Engine{bad}, InvalidArgument, "shm");
}

}  // namespace
}  // namespace lockstep
