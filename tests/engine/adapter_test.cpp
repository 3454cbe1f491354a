// Adding, replacing and removing LoRA adapters. tests/models/test_lora.py checks what they compute.

#include <atomic>
#include <cmath>
#include <set>

#include "engine/fixture.h"
#include "engine/trainer.h"
#include "lockstep/comm/group.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

Request naming(const std::string& adapter, Request request = request_of(70, 10)) {
  request.lora = adapter;
  return request;
}

class AdapterTest : public EngineTest {
 protected:
  using Rollout = std::vector<PositionLogprobs>;

  static Rollout rollout(Engine& engine, const std::string& adapter) {
    return engine.generate({naming(adapter)})[0].outputs.at(0).logprobs;
  }

  Rollout rollout_with(const Lora& lora, const Request& request = request_of(70, 10)) const {
    Engine engine(options());
    engine.update_adapter("only", lora.whole());
    return engine.generate({naming("only", request)})[0].outputs.at(0).logprobs;
  }

  const Lora a_{1, 4};
  const Lora b_{2, 37};
};

INSTANTIATE_TEST_SUITE_P(, AdapterTest, testing::Values("cpu", "strict"),
                         [](const auto& name) { return name.param; });

TEST_P(AdapterTest, AddingReplacingAndRemovingLeaveTheOthersAlone) {
  Engine engine(options(3, 2));
  const Rollout base = rollout(engine, "");
  EXPECT_EQ(engine.update_adapter("x", a_.whole()), 1);
  EXPECT_EQ(engine.update_adapter("y", a_.whole()), 1);
  EXPECT_TRUE(rollout(engine, "x") == rollout_with(a_));
  EXPECT_FALSE(rollout(engine, "x") == base);

  EXPECT_EQ(engine.update_adapter("x", b_.whole()), 2);
  EXPECT_TRUE(rollout(engine, "x") == rollout_with(b_));
  const int64_t widths = 171 + 2 * (80 + 169);
  EXPECT_THAT(engine.adapters(), testing::ElementsAre(AdapterInfo{"x", 2, "", "", 37, 37 * widths},
                                                      AdapterInfo{"y", 1, "", "", 4, 4 * widths}));

  engine.remove_adapter("x");
  EXPECT_ERROR(rollout(engine, "x"), InvalidArgument, "no adapter \"x\"; these are loaded: y");
  EXPECT_ERROR(engine.remove_adapter("x"), InvalidArgument, "no adapter \"x\"");
  EXPECT_TRUE(rollout(engine, "y") == rollout_with(a_));
  EXPECT_TRUE(rollout(engine, "") == base);
  EXPECT_EQ(engine.update_adapter("x", a_.whole()), 3);
  EXPECT_EQ(engine.weight_version(), 0);
}

TEST_P(AdapterTest, ThePrefixCacheTellsAdaptersAndVersionsApart) {
  Engine engine(options());
  const auto cached = [&](const std::string& adapter) {
    return engine.generate({naming(adapter)})[0].num_cached_tokens;
  };
  EXPECT_EQ(cached(""), 0);
  engine.update_adapter("x", a_.whole());
  engine.update_adapter("y", a_.whole());
  for (const char* adapter : {"x", "y"}) EXPECT_EQ(cached(adapter), 0);
  engine.update_adapter("x", b_.whole());
  EXPECT_EQ(cached("x"), 0);
  for (const char* adapter : {"", "x", "y"}) EXPECT_EQ(cached(adapter), 64);
}

TEST_P(AdapterTest, ARefusedReplacementLeavesTheOldVersionServing) {
  Engine engine(options(2));
  engine.update_adapter("x", a_.whole());
  const Rollout before = rollout(engine, "x");
  const auto check = [&](const AdapterTensors& bad, const std::string& cause) {
    EXPECT_ERROR(engine.update_adapter("x", bad), InvalidArgument, cause);
    EXPECT_TRUE(rollout(engine, "x") == before);
  };
  const NamedTensor last = b_.tensors.back();
  const auto check_last = [&](const NamedTensor& tensor, const std::string& cause) {
    Tensors tensors = b_.tensors;
    tensors.back() = tensor;
    check(b_.with(tensors), cause);
  };

  const std::vector<float> nan(last.values.numel(), NAN);
  check_last({last.name, TensorView::contiguous(nan.data(), Dtype::kF32, last.values.shape)},
             "NaN or infinity");
  check_last({last.name, last.values.narrow(0, 0, 69)}, "has the shape [69, 37]");
  check_last(b_.shards(0, 2).back(), "only 1330 of the 2590 elements");
  check_last(b_.tensors.front(), "twice");
  check_last(StateDict(1).tensors.front(), "it lacks model.layers.1.mlp.down_proj.lora_B.weight");
  check_last({"typo.weight", last.values}, "the model has no tensor typo.weight");
  check_last({"model.norm.lora_A.weight", last.values}, "no linear layer model.norm");
  check_last({"model.embed_tokens.lora_embedding_A", last.values}, "embeddings take no adapters");
  check(b_.with(Tensors()), "the adapter \"x\": it has no lora_A");
  check(b_.with(Tensors(b_.tensors.begin() + 2, b_.tensors.end())), "targets lm_head, but");
  check(b_.with("target_modules", ".*_proj"), "matrices for lm_head, which its config does not");
  check(b_.with("r", 36), "has the shape [37, 70]");
  check(b_.with("r", 0), "r: 0 is not from 1");
  check(b_.with("alpha_pattern", Json::Object{{"q_proj", Json()}}), "the alpha q_proj is null");
  check(b_.with("lora_alpha", 0), "lora_alpha is 0, so it would do nothing");
  check(b_.with("use_dora", true), "DoRA is not supported");
  check(b_.with("use_the_next_variant", true), "use_the_next_variant is set");
  check(b_.with("rank_pattern", Json::Object{{"(", 3}}), "bad pattern");
  check({"[", b_.tensors}, "in its config");
  EXPECT_ERROR(engine.update_adapter("", b_.whole()), InvalidArgument, "the name is empty");
  EXPECT_ERROR(engine.load_adapter("x", options().model), ModelError, "no adapter_config.json");
  EXPECT_EQ(engine.adapters().at(0).version, 1);
}

TEST_P(AdapterTest, OnlyTheRequestsThatNameItAreWaitedForOrAborted) {
  Engine engine(options(2));
  OutputStream bystander = engine.submit(endless_stream());
  engine.update_adapter("x", a_.whole());
  OutputStream finishing = engine.submit(naming("x", request_of(5, 200)));
  engine.update_adapter("x", b_.whole());
  EXPECT_EQ(finishing.collect().outputs.at(0).token_adapter_versions, std::vector<int64_t>(200, 1));

  OutputStream aborted = engine.submit(naming("x", endless_stream()));
  engine.update_adapter("x", a_.whole(), {RunningRequests::kAbort});
  const CompletionOutput partial = aborted.collect().outputs.at(0);
  EXPECT_EQ(partial.finish_reason, FinishReason::kAbort);
  EXPECT_THAT(partial.token_adapter_versions, testing::Each(2));

  OutputStream kept = engine.submit(naming("x", endless_stream()));
  kept.next();
  engine.remove_adapter("x", {RunningRequests::kKeep});
  EXPECT_EQ(kept.collect().error, "the adapter \"x\" was removed");

  EXPECT_GT(engine.stats().kv_tokens_in_use, 0);
  engine.abort(bystander.id());
  const CompletionOutput untouched = bystander.collect().outputs.at(0);
  const auto length = static_cast<int>(untouched.token_ids.size());
  EXPECT_EQ(untouched.finish_reason, FinishReason::kAbort);
  EXPECT_TRUE(untouched.logprobs ==
              engine.generate({request_of(5, length)})[0].outputs[0].logprobs);
}

TEST_P(AdapterTest, ARequestThatWaitsOutTheRemovalFailsAlone) {
  Engine engine(options());
  engine.update_adapter("x", a_.whole());
  const OutputStream running = engine.submit(naming("x", endless_stream()));
  std::optional<OutputStream> late;
  const auto submit_and_end_the_wait = [&] {
    on_threads(1, [&](int) { late = engine.submit(naming("x")); });
    engine.abort(running.id());
  };
  engine.remove_adapter("x", {.poll = submit_and_end_the_wait});
  EXPECT_THAT(late.value().collect().error, testing::HasSubstr("there is no adapter \"x\""));
  EXPECT_EQ(rollout(engine, "").size(), 10);
}

TEST_P(AdapterTest, AKeptRequestGoesOnAsIfItHadBeenResubmitted) {
  Engine engine(options(2));
  engine.update_adapter("x", a_.whole());
  OutputStream stream = engine.submit(naming("x", endless_stream()));
  RequestOutput total = stream.next().value();
  while (total.outputs[0].token_ids.size() < 40) total.append(stream.next().value());
  engine.update_adapter("x", b_.whole(), {RunningRequests::kKeep});
  const std::vector<int64_t>& versions = total.outputs[0].token_adapter_versions;
  while (std::ranges::count(versions, 2) < 10) total.append(stream.next().value());

  const CompletionOutput& kept = total.outputs[0];
  const auto old_tokens = std::ranges::count(versions, 1);
  const Request rest = resumed_stream(std::span(kept.token_ids).first(old_tokens), 10);
  EXPECT_EQ(kept.adapter_version, 2);
  EXPECT_TRUE(rollout_with(b_, rest) ==
              std::vector(kept.logprobs.begin() + old_tokens, kept.logprobs.end()));
}

TEST_P(AdapterTest, AdaptersOutlastSleepAndChangeDuringIt) {
  const StateDict weights(3);
  Engine engine(options(2, 2));
  engine.update_weights(weights.tensors);
  engine.update_adapter("x", a_.whole());
  engine.update_adapter("y", b_.whole());
  const Rollout with_a = rollout(engine, "x");
  const Rollout with_b = rollout(engine, "y");

  engine.sleep(2);
  engine.update_adapter("z", b_.whole());
  engine.remove_adapter("y");
  EXPECT_TRUE(engine.is_sleeping());
  engine.update_weights(weights.tensors);
  engine.wake_up();
  EXPECT_TRUE(rollout(engine, "x") == with_a);
  EXPECT_TRUE(rollout(engine, "z") == with_b);
  EXPECT_EQ(engine.weights_digest(),
            digest(weights.tensors, {{"x", a_.whole()}, {"z", b_.whole()}}));
}

TEST_P(AdapterTest, TheDigestTellsNamesValuesAndScalesApartOnEveryLayout) {
  const StateDict weights(3);
  const Lora retrained(5, 4);
  const std::map<std::string, AdapterTensors> sets[] = {{},
                                                        {{"x", a_.whole()}},
                                                        {{"y", a_.whole()}},
                                                        {{"x", retrained.whole()}},
                                                        {{"x", a_.with("lora_alpha", 3)}},
                                                        {{"x", a_.whole()}, {"y", b_.whole()}},
                                                        {{"x", b_.whole()}, {"y", a_.whole()}}};
  std::set<std::string> seen;
  for (const int tp : {1, 3}) {
    Engine engine(options(tp));
    engine.update_weights(weights.tensors);
    for (const auto& adapters : sets) {
      for (const auto& [name, adapter] : adapters) engine.update_adapter(name, adapter);
      EXPECT_EQ(engine.weights_digest(), digest(weights.tensors, adapters));
      EXPECT_THAT(engine.weights_digest(), testing::StartsWith(digest(weights.tensors)));
      seen.insert(engine.weights_digest());
      for (const auto& [name, adapter] : adapters) engine.remove_adapter(name);
    }
  }
  EXPECT_EQ(seen.size(), std::size(sets));
}

TEST_P(AdapterTest, RequestsOfOtherThreadsNeverMixVersions) {
  const Rollout expected[] = {rollout_with(b_), rollout_with(a_)};
  Engine engine(options(2, 2));
  engine.update_adapter("x", a_.whole());
  std::atomic<bool> is_done = false;
  on_threads(3, [&](int thread) {
    for (int version = 2; thread == 0 && version < 20; ++version)
      engine.update_adapter("x", (version % 2 == 1 ? a_ : b_).whole());
    if (thread == 0) is_done = true;
    while (!is_done) {
      const CompletionOutput output = engine.generate({naming("x")})[0].outputs.at(0);
      EXPECT_TRUE(output.logprobs == expected[output.adapter_version % 2]);
    }
  });
}

TEST_P(AdapterTest, TwoEnginesTakeShardsFromAllFourRanks) {
  const Rollout expected = rollout_with(b_);
  const comm::StoreServer store;
  on_threads(4, [&](int rank) {
    comm::Group trainers = comm::Group::stateless(
        {.port = store.port(), .rank = rank, .size = 4, .prefix = "trainers"});
    Engine engine(in_pairs(store.port(), rank));
    EXPECT_EQ(engine.update_adapter("x", b_.with(b_.shards(rank, 4)), {}, &trainers), 1);

    Tensors shards = a_.shards(rank, 4);
    AdapterTensors adapter = a_.with(shards);
    if (rank == 3) adapter.config_json = a_.with("lora_alpha", 5).config_json;
    EXPECT_ERROR(engine.update_adapter("x", adapter, {}, &trainers), InvalidArgument,
                 "got different adapters");
    if (rank == 2) shards[1].name = "lm_head.lora_magnitude_vector";
    EXPECT_ERROR(engine.update_adapter("x", a_.with(shards), {}, &trainers), InvalidArgument,
                 "on rank 2: lm_head.lora_magnitude_vector is not supported");
    EXPECT_ERROR(engine.update_adapter(rank % 2 == 0 ? "x" : "y", a_.whole()), InvalidArgument,
                 "made different calls");
    EXPECT_THAT(
        [&] {
          rank % 2 == 0 ? engine.update_adapter("x", a_.whole()) : engine.load_adapter("x", "/");
        },
        testing::ThrowsMessage<Error>(testing::HasSubstr("/ has no adapter_config.json")));
    if (rank % 2 == 0) {
      EXPECT_TRUE(rollout(engine, "x") == expected);
    }
    trainers.barrier();
  });
}

}  // namespace
}  // namespace lockstep
