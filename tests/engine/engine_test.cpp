// The C++ API, on real worker processes, on the CPU platform and on the strict one.

#include "lockstep/engine.h"

#include <gtest/gtest.h>

#include <cfenv>
#include <cmath>
#include <csignal>
#include <future>
#include <thread>

#include "engine/fixture.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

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

// The last stage cannot finish writing a step's results until they are read, while the leader is
// waiting for it to take the next step.
TEST_P(EngineTest, ResultsThatOutgrowTheirQueueDoNotStopAPipeline) {
  constexpr int kVocabulary = 110'000;
  EngineOptions staged = options();
  staged.pipeline_parallel_size = 2;
  staged.hf_overrides = R"({"vocab_size": 110000})";
  staged.max_num_batched_tokens = 32;  // Their 28 MB are more than the queue's 6 slots of 4 MiB.
  staged.timeout = 60;
  Request request = request_of(40, 1);
  request.params.prompt_logprobs = kVocabulary;
  // A longer prompt beside it keeps the chunks whole.
  const RequestOutput output = Engine(staged).generate({request, request_of(100, 1)}).front();
  EXPECT_EQ(output.status, RequestStatus::kFinished) << output.error;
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

TEST_P(EngineTest, AProcessorActsAfterThePenaltiesAndLeavesRawLogprobsAlone) {
  Engine engine(options(3, 2));
  Request biased = request_of(7, 12, 20);
  biased.params.frequency_penalty = 1;
  biased.params.logprob_token_ids = {4, 100};
  Request processed = biased;
  biased.params.logit_bias = {{4, -HUGE_VAL}, {9, -HUGE_VAL}};
  processed.logits_processor = ban_tokens({4, 9});
  Request broken = request_of(3, 5);
  broken.logits_processor = ban_tokens({101});

  const auto outputs = engine.generate({biased, processed, broken});
  expect_same(outputs[1], outputs[0]);
  EXPECT_EQ(outputs[1].outputs[0].logprobs[0].listed.at(1).token, 100);
  EXPECT_EQ(outputs[2].status, RequestStatus::kFailed);
  EXPECT_THAT(outputs[2].error, testing::HasSubstr("the token id 101 is out of range"));
}

TEST_P(EngineTest, AThinkingBudgetEndsTheThought) {
  Request request = request_of(4, 8);  // The prompt is 0, 1, 2, 3.
  request.params.logit_bias = {{50, 100}};
  request.logits_processor = limit_thinking({.tokens = 4, .start = 1, .end = 60, .newline = 61});
  EXPECT_THAT(Engine(options()).generate({request})[0].outputs[0].token_ids,
              testing::ElementsAre(50, 50, 61, 60, 50, 50, 50, 50));
}

TEST_P(EngineTest, ScoringFromAStartUsesTheCacheAndKeepsTheBits) {
  Engine engine(options(2));
  Request request = request_of(80, 0);
  request.params.prompt_logprobs = 1;
  const std::vector<PositionLogprobs> all = engine.generate({request})[0].prompt_logprobs;
  request.params.prompt_logprobs_start = 70;
  const RequestOutput tail = engine.generate({request})[0];
  EXPECT_EQ(tail.num_cached_tokens, 64);
  EXPECT_TRUE(tail.prompt_logprobs == std::vector(all.begin() + 70, all.end()));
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

TEST_P(EngineTest, RefusesARequestThatCouldExhaustTheMemory) {
  Request greedy = request_of(5, 100, SamplingParams::kMaxSamples);
  greedy.params.logprobs = -1;
  EXPECT_ERROR(Engine(options()).submit(greedy), InvalidArgument, "165478400 log-probabilities");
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
  EXPECT_ERROR(Engine{bad}, InvalidArgument, "these are known: cpu, cuda-emulator, strict");
  bad = options(2);
  bad.backend = "pigeon";
  EXPECT_ERROR(Engine{bad}, InvalidArgument, "shm");
}

}  // namespace
}  // namespace lockstep
