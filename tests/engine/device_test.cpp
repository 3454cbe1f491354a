// What the engine does for a platform like a GPU: it runs ahead, and takes its memory at the start.

#include <dlfcn.h>

#include <random>

#include "engine/fixture.h"
#include "engine/trainer.h"
#include "support/expect_error.h"
#include "support/strict_counts.h"

namespace lockstep {
namespace {

constexpr std::string_view kExpertsConfig = R"({
  "model_type": "qwen3_moe", "vocab_size": 101, "hidden_size": 70, "intermediate_size": 99,
  "num_hidden_layers": 2, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 10,
  "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 43,
  "max_position_embeddings": 1000, "eos_token_id": 2})";

// Of the rank in this process.
StrictCounts& counts() {
  static void* const plugin =
      ::dlopen((plugin_folder("platforms") + "/strict.so").c_str(), RTLD_NOW);
  return *reinterpret_cast<decltype(&strict_counts)>(::dlsym(plugin, "strict_counts"))();
}

// Samples that end at unforeseen steps, some of which need their tokens on the host.
std::vector<Request> random_requests(uint32_t seed) {
  std::mt19937 random(seed);
  const auto up_to = [&](int limit) { return 1 + static_cast<int>(random() % limit); };
  std::vector<Request> requests;
  for (int i = 0; i < 24; ++i) {
    Request& request = requests.emplace_back(request_of(up_to(100), up_to(50) - 1, up_to(3)));
    SamplingParams& params = request.params;
    params.ignore_eos = false;
    params.min_tokens = std::min(up_to(6) - 1, params.max_tokens);
    const int stops = up_to(3) == 1 ? 40 : 2;
    for (TokenId token = 0; token < stops; ++token) params.stop_token_ids.push_back(token + 50);
    if (up_to(4) == 1) params.logprobs = -1;
    if (up_to(5) == 1) params.prompt_logprobs = 1;
    if (up_to(5) == 1) params.temperature = 0;
    if (up_to(12) == 1) params.frequency_penalty = 1;
    if (up_to(12) == 1) request.logits_processor = ban_tokens({4, 9});
  }
  return requests;
}

int64_t planned_bytes(const EnginePlan& plan) {
  const RankPlan& rank = plan.ranks.front();
  return rank.weight_bytes + rank.scratch_bytes + plan.kv_cache_tokens * rank.kv_bytes_per_token;
}

class RunAheadTest : public EngineTest {
 protected:
  RunAheadTest() { experts_.write("config.json", kExpertsConfig); }

  EngineOptions dense(int tp = 1, int dp = 1) const {
    EngineOptions chosen = options(tp, dp);
    chosen.max_model_len = 1000;
    chosen.threads = 1;
    return chosen;
  }

  EngineOptions with_experts(int tp, int dp) const {
    EngineOptions chosen = dense(tp, dp);
    chosen.model = experts_.path();
    return chosen;
  }

  static EngineOptions on_cpu(const EngineOptions& like) {
    return {.model = like.model, .load_format = like.load_format, .threads = 1};
  }

  /// Returns the statistics of the engine with these options.
  static EngineStats expect_the_cpus_outputs(const EngineOptions& chosen, uint32_t seed) {
    Engine reference(on_cpu(chosen));
    Engine engine(chosen);
    const std::vector<RequestOutput> expected = reference.generate(random_requests(seed));
    const std::vector<RequestOutput> outputs = engine.generate(random_requests(seed));
    for (size_t i = 0; i < expected.size(); ++i) expect_same(outputs[i], expected[i]);
    EngineStats stats = engine.stats();
    EXPECT_EQ(stats.generated_tokens, reference.stats().generated_tokens);
    EXPECT_EQ(stats.kv_tokens_in_use, 0);
    return stats;
  }

 private:
  TempDir experts_;
};

INSTANTIATE_TEST_SUITE_P(, RunAheadTest, testing::Values("strict", "strict:device"),
                         [](const auto& name) { return name.index == 0 ? "strict" : "device"; });

TEST_P(RunAheadTest, SamplesThatStopUnforeseenHaveTheCpusOutputs) {
  for (const int tp : {1, 3}) {
    expect_the_cpus_outputs(dense(tp), tp);
    EngineOptions cramped = dense(tp);
    cramped.kv_cache_tokens = 224;
    cramped.max_num_batched_tokens = 9;
    EXPECT_GT(expect_the_cpus_outputs(cramped, 10 + tp).preemptions, 0);
  }
}

TEST_P(RunAheadTest, ReplicasThatShareExpertsDrainEachOnItsOwn) {
  expect_the_cpus_outputs(with_experts(1, 3), 1);
  EngineOptions balanced = with_experts(2, 2);
  balanced.enable_eplb = true;
  balanced.num_redundant_experts = 2;
  balanced.eplb_interval = 7;
  balanced.kv_cache_tokens = 256;
  EXPECT_GT(expect_the_cpus_outputs(balanced, 2).experts.moved_experts, 0);
}

TEST_P(RunAheadTest, SteadyDecodingWaitsOnlyForTheOlderStep) {
  for (const EngineOptions& chosen : {dense(), dense(2), with_experts(1, 1), with_experts(1, 2)}) {
    Engine engine(chosen);
    Request request = request_of(5, 100, 3);
    request.stream = true;  // So that each step is reported, with its statistics.
    const int64_t stalls = counts().stalls;
    const int64_t overlapped = counts().overlapped_waits;
    engine.submit(request).collect();
    EXPECT_LE(counts().stalls - stalls, 2);  // For the last step's samples and loads.
    EXPECT_GE(counts().overlapped_waits - overlapped, 99);

    const EngineStats stats = engine.stats();
    EXPECT_EQ(stats.steps, 100);
    EXPECT_EQ(stats.computed_tokens, 5 + 3 * 99);
    if (stats.experts.load_per_expert.empty()) continue;
    const std::vector<int64_t>& first_layer = stats.experts.load_per_expert.front();
    EXPECT_EQ(std::reduce(first_layer.begin(), first_layer.end()), 2 * stats.computed_tokens);
  }
}

TEST_P(RunAheadTest, ABlockThatTheLastStepFillsIsCached) {
  Engine engine(dense());
  Request request = request_of(5, 60);
  const RequestOutput first = engine.generate({request})[0];
  const Request longer = resumed_stream(first.outputs[0].token_ids, 5);
  const RequestOutput second = engine.generate({longer})[0];
  EXPECT_EQ(second.num_cached_tokens, 64);
  expect_same(second, Engine(on_cpu(dense())).generate({longer})[0]);
}

TEST_P(RunAheadTest, AbortsAndControlCallsLeaveTheOtherSamplesAlone) {
  Request kept = request_of(5, 900, 2);
  const RequestOutput expected = Engine(on_cpu(dense())).generate({kept})[0];
  kept.stream = true;
  Engine engine(dense(2));
  OutputStream stream = engine.submit(kept);
  for (int round = 0; round < 5; ++round) {
    OutputStream dropped = engine.submit(kept);
    dropped.next();
    engine.abort(dropped.id());
    engine.sleep(1, {}, {RunningRequests::kKeep});
    engine.wake_up();
  }
  expect_same(stream.collect(), expected);
}

class DeviceMemoryTest : public RunAheadTest {};

INSTANTIATE_TEST_SUITE_P(, DeviceMemoryTest, testing::Values("strict:device"),
                         [](const auto&) { return "device"; });

TEST_P(DeviceMemoryTest, AllIsCommittedAtTheStartAndAtWakeAndProgramsLastThroughSleep) {
  Engine engine(dense());
  const int64_t compilations = counts().compilations;
  const int64_t taken = counts().committed_bytes;
  EXPECT_LE(taken, planned_bytes(engine.plan()));
  EXPECT_GT(taken, 0.85 * engine.plan().available_bytes);
  for (uint32_t round = 0; round < 2; ++round) {
    const int64_t commits = counts().commits;
    Request processed = request_of(3, 3, 20);
    processed.logits_processor = ban_tokens({4});
    processed.params.logprobs = -1;
    EXPECT_EQ(engine.generate({processed})[0].status, RequestStatus::kFinished);
    engine.generate(random_requests(round));
    EXPECT_EQ(counts().commits, commits);
    engine.sleep();
    EXPECT_EQ(counts().committed_bytes, 0);
    engine.wake_up();
    EXPECT_EQ(counts().committed_bytes, taken);
  }
  EXPECT_EQ(counts().compilations, compilations);
}

TEST_P(DeviceMemoryTest, AdaptersLeaveTheDeviceInSleep) {
  const StateDict weights(1);
  const Lora lora(1, 4);
  Request request = request_of(70, 10);
  request.lora = "x";
  Engine engine(dense());
  engine.update_weights(weights.tensors);
  engine.update_adapter("x", lora.whole());
  const auto expected = engine.generate({request})[0].outputs.at(0).logprobs;
  for (const int level : {1, 2}) {
    engine.sleep(level);
    engine.update_adapter("y", lora.whole());
    if (level == 1) engine.weights_digest();
    EXPECT_EQ(counts().committed_bytes, 0);
    if (level == 2) engine.update_weights(weights.tensors);
    engine.wake_up();
    for (const char* name : {"x", "y"}) {
      request.lora = name;
      EXPECT_TRUE(engine.generate({request})[0].outputs.at(0).logprobs == expected);
    }
  }
}

TEST_P(DeviceMemoryTest, TheCacheFillsTheEnginesShare) {
  EngineOptions chosen = dense();
  const auto expect_share = [&](double share) {
    const EnginePlan plan = plan_engine(chosen);
    const double left = share * plan.available_bytes - planned_bytes(plan);
    EXPECT_GE(left, 0);
    EXPECT_LT(left, 32 * plan.ranks[0].kv_bytes_per_token);
  };
  expect_share(0.9);
  for (const double share : {0.3, 1.0}) {
    chosen.gpu_memory_utilization = share;
    expect_share(share);
  }
  chosen.max_num_seqs = 2;
  EXPECT_EQ(plan_engine(chosen).kv_cache_tokens, 2 * 1024);
  chosen.gpu_memory_utilization = 0.001;
  EXPECT_ERROR(Engine{chosen}, InvalidArgument, "weights and scratch memory alone");
  chosen.gpu_memory_utilization = 1.5;
  EXPECT_ERROR(Engine{chosen}, InvalidArgument, "gpu_memory_utilization is 1.5");
}

TEST_P(DeviceMemoryTest, RanksThatShareADeviceDivideItsMemory) {
  EXPECT_EQ(Engine(dense(2, 2)).plan().available_bytes, Engine(dense()).plan().available_bytes / 4);
}

TEST_P(DeviceMemoryTest, WhatThePlatformLacksIsRefusedByName) {
  EngineOptions chosen = dense(2);
  chosen.quantization = Quantization::kInt8;
  EXPECT_ERROR(Engine{chosen}, InvalidArgument, "the platform strict:device has no int8");
  chosen = dense();
  chosen.dtype = "float32";
  EXPECT_ERROR(plan_engine(chosen), InvalidArgument, "has no float32; it has bfloat16");
}

TEST_P(DeviceMemoryTest, ARankThatCannotStartStopsAllWithItsMessage) {
  ::setenv("LOCKSTEP_TEST_FAULT_OF_RANK_1", "self-check", 1);
  EXPECT_ERROR(Engine{dense(3)}, ModelError, "on rank 1: the kernels have failed their self-check");
  ::setenv("LOCKSTEP_TEST_FAULT_OF_RANK_1", "commit", 1);
  EXPECT_ERROR(Engine{dense(3)}, ModelError, "on rank 1: the device is out of memory");
  ::unsetenv("LOCKSTEP_TEST_FAULT_OF_RANK_1");
}

}  // namespace
}  // namespace lockstep
