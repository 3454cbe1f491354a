// Samples that move from one replica to another.

#include <gmock/gmock.h>

#include <csignal>
#include <thread>

#include "base/mailbox.h"
#include "engine/fixture.h"
#include "engine/trainer.h"

namespace lockstep {
namespace {

constexpr int kSamples = 8;
const ControlOptions kKeeping{RunningRequests::kKeep};

class MovingTest : public EngineTest {
 protected:
  EngineOptions replicas(int dp, int tp = 1, int pp = 1) const {
    EngineOptions chosen = options(tp, dp);
    chosen.pipeline_parallel_size = pp;
    chosen.threads = 1;
    return chosen;
  }

  EngineOptions alone() const {
    EngineOptions plain = replicas(1);
    plain.platform = "cpu";
    return plain;
  }
};

INSTANTIATE_TEST_SUITE_P(, MovingTest, testing::Values("cpu", "strict"),
                         [](const auto& name) { return name.param; });

Request request_with_every_field() {
  Request request = request_of(70, 500, kSamples);
  request.params.top_k = 20;
  request.params.prompt_logprobs = 1;
  request.params.logprobs_mode = LogprobsMode::kProcessed;
  request.params.return_sampling_mask = request.params.return_drawn_logprobs = true;
  return request;
}

// On a busy host a request can end before its replica has been asked, so it has several tries.
void expect_same_after_moving(Engine& engine, const Request& request,
                              const RequestOutput& expected) {
  const EngineStats before = engine.stats();
  int tries = 0;
  for (; tries < 50 && engine.stats().moved_samples == before.moved_samples; ++tries)
    expect_same(engine.submit(request).collect(), expected);
  const EngineStats after = engine.stats();
  EXPECT_GT(after.moved_samples, before.moved_samples);
  EXPECT_EQ(after.prompt_tokens - before.prompt_tokens, tries * 70);
  EXPECT_EQ(after.generated_tokens - before.generated_tokens, tries * kSamples * 500);
  EXPECT_EQ(after.running_samples, 0);
  EXPECT_EQ(after.waiting_samples, 0);
  EXPECT_EQ(after.kv_tokens_in_use, 0);
}

TEST_P(MovingTest, OneRequestIsSplitAndNoFieldChanges) {
  Request request = request_with_every_field();
  const RequestOutput expected = Engine(alone()).submit(request).collect();
  request.stream = GetParam() == "cpu";  // Each layout streams on one of the platforms.
  EngineOptions cramped = replicas(2);
  cramped.max_model_len = 600;
  cramped.kv_cache_tokens = 640;
  cramped.max_num_seqs = 5;
  cramped.enable_prefix_caching = false;
  for (const EngineOptions& layout : {replicas(3), replicas(2, 2), replicas(2, 1, 2), cramped}) {
    Engine engine(layout);
    expect_same_after_moving(engine, request, expected);
    request.stream = !request.stream;
  }
}

TEST_P(MovingTest, PenaltiesCountTheTokensFromBeforeAMove) {
  Request request = request_with_every_field();
  request.params.repetition_penalty = 1.2;
  request.params.frequency_penalty = 0.3;
  Engine engine(replicas(2));
  expect_same_after_moving(engine, request, Engine(alone()).submit(request).collect());
}

TEST_P(MovingTest, NothingMovesWithAProcessorOrWithoutTheOption) {
  Request request = request_with_every_field();
  EngineOptions off = replicas(2);
  off.move_samples = false;
  Engine unmoving(off);
  unmoving.generate({request});
  EXPECT_EQ(unmoving.stats().moved_samples, 0);

  request.logits_processor =
      std::make_shared<LogitsProcessor>([](const TensorView&, std::span<const LogitsRow>) {});
  Engine engine(replicas(2));
  engine.generate({request});
  EXPECT_EQ(engine.stats().moved_samples, 0);
}

// An endless stream with some samples between two replicas. The driver asks for them before it
// delivers the first piece, and the callback then keeps it from reading the answer.
class Transit {
 public:
  explicit Transit(Engine& engine, const std::string& lora = "") : engine_(engine) {
    request_.params.n = kSamples;
    request_.lora = lora;
    id = engine.submit(request_, [this](RequestOutput piece) {
      pieces_.push(std::move(piece));
      gate_.pop();
    });
    output.append(pieces_.pop().value());
  }
  Transit(const Transit&) = delete;
  Transit& operator=(const Transit&) = delete;
  ~Transit() {
    gate_.close();
    engine_.shutdown();
  }

  void arrive_and_end() {
    read_until([] { return false; });
    EXPECT_EQ(output.outputs.size(), kSamples);
  }

  /// Lets all samples draw some tokens under that version, and then aborts them.
  void go_on_to(std::vector<int64_t> CompletionOutput::* versions, int64_t version) {
    read_until([&] {
      return std::ranges::all_of(output.outputs, [&](const CompletionOutput& sample) {
        return std::ranges::count(sample.*versions, version) > 1;
      });
    });
    engine_.abort(id);
    arrive_and_end();
    expect_aborted(RequestStatus::kFinished);
  }

  void expect_aborted(RequestStatus status) const {
    EXPECT_EQ(output.status, status) << output.error;
    EXPECT_GT(engine_.stats().moved_samples, 0);
    for (const CompletionOutput& sample : output.outputs)
      EXPECT_EQ(sample.finish_reason, FinishReason::kAbort);
  }

  /// Each sample's tokens of that version are what `fresh` makes of all the tokens before them.
  void expect_tokens_of(Engine& fresh, std::vector<int64_t> CompletionOutput::* versions,
                        int64_t version) const {
    for (const CompletionOutput& sample : output.outputs) {
      const auto run = std::ranges::equal_range(sample.*versions, version);
      const auto first = run.begin() - (sample.*versions).begin();
      const auto count = std::min<int>(std::ssize(run), 50);
      ASSERT_GT(count, 0);
      Request rest = resumed_stream(std::span(sample.token_ids).first(first), count);
      rest.lora = request_.lora;
      *rest.params.seed += sample.index;
      EXPECT_TRUE(std::ranges::equal(fresh.generate({rest})[0].outputs.at(0).logprobs,
                                     std::span(sample.logprobs).subspan(first, count)));
    }
  }

  RequestId id = 0;
  RequestOutput output;

 private:
  void read_until(const std::function<bool()>& is_enough) {
    gate_.close();
    while (output.status == RequestStatus::kRunning && !is_enough())
      output.append(pieces_.pop().value());
  }

  Engine& engine_;
  Request request_ = endless_stream();
  Mailbox<RequestOutput> pieces_;
  Mailbox<int> gate_;
};

TEST_P(MovingTest, AnAbortReachesSamplesInTransit) {
  Engine engine(replicas(2));
  Transit transit(engine);
  engine.abort(transit.id);
  transit.arrive_and_end();
  transit.expect_aborted(RequestStatus::kFinished);
}

TEST_P(MovingTest, SamplesInTransitGoOnUnderTheNewWeights) {
  constexpr auto kVersions = &CompletionOutput::token_weight_versions;
  const StateDict weights(1);
  Engine engine(replicas(2));
  Transit transit(engine);
  engine.sleep(2, {}, kKeeping);
  engine.wake_up();
  engine.update_weights(weights.tensors, kKeeping);
  transit.go_on_to(kVersions, 1);

  Engine fresh(alone());
  transit.expect_tokens_of(fresh, kVersions, 0);
  fresh.update_weights(weights.tensors);
  transit.expect_tokens_of(fresh, kVersions, 1);
}

TEST_P(MovingTest, SamplesInTransitFollowTheirAdapter) {
  constexpr auto kVersions = &CompletionOutput::token_adapter_versions;
  const Lora first(1, 3);
  const Lora second(2, 4);
  Engine engine(replicas(2));
  engine.update_adapter("x", first.whole());
  Transit transit(engine, "x");
  const int64_t version = engine.update_adapter("x", second.whole(), kKeeping);
  transit.go_on_to(kVersions, version);

  Engine fresh(alone());
  transit.expect_tokens_of(fresh, kVersions, fresh.update_adapter("x", first.whole()));
  transit.expect_tokens_of(fresh, kVersions, fresh.update_adapter("x", second.whole()));
}

TEST_P(MovingTest, SamplesInTransitFailWithTheirAdapterThoughItsNameComesBack) {
  const Lora lora(1, 3);
  Engine engine(replicas(2));
  const int64_t version = engine.update_adapter("x", lora.whole());
  Transit transit(engine, "x");
  engine.remove_adapter("x", kKeeping);
  engine.update_adapter("x", lora.whole(), kKeeping);
  transit.arrive_and_end();
  transit.expect_aborted(RequestStatus::kFailed);
  EXPECT_THAT(transit.output.error, testing::HasSubstr("was removed"));
  for (const CompletionOutput& sample : transit.output.outputs) {
    EXPECT_EQ(sample.adapter_version, version);
    EXPECT_THAT(sample.token_adapter_versions, testing::Each(version));
  }
}

TEST_P(MovingTest, AShutdownAbortsSamplesInTransit) {
  Engine engine(replicas(2));
  Transit transit(engine);
  const std::jthread closing([&] { engine.shutdown(); });
  const auto is_healthy = [&] {
    try {
      engine.check_health();
      return true;
    } catch (const EngineError&) {
      return false;
    }
  };
  while (is_healthy()) std::this_thread::yield();
  transit.arrive_and_end();
  transit.expect_aborted(RequestStatus::kFinished);
}

TEST_P(MovingTest, SamplesOnTheirWayToADeadReplicaGetItsFailure) {
  Engine engine(replicas(2));
  Transit transit(engine);
  engine.reset_prefix_cache();  // The first replica has answered by now.
  ASSERT_EQ(::kill(child_processes().at(0), SIGKILL), 0);
  transit.arrive_and_end();
  EXPECT_EQ(transit.output.status, RequestStatus::kEngineFailed);
  EXPECT_THAT(transit.output.error, testing::HasSubstr("rank 1"));
}

}  // namespace
}  // namespace lockstep
