// Weight updates and sleep, in every way that an engine's ranks can be started.

#include <sys/resource.h>

#include <cmath>
#include <future>
#include <list>
#include <thread>

#include "engine/fixture.h"
#include "engine/trainer.h"
#include "lockstep/comm/group.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

class ControlTest : public EngineTest {
 protected:
  static CompletionOutput rollout(Engine& engine) {
    CompletionOutput output = engine.generate({request_of(70, 10)})[0].outputs.at(0);
    output.weight_version = 0;
    output.token_weight_versions.clear();
    return output;
  }

  CompletionOutput rollout_with(const StateDict& weights) const {
    Engine engine(options());
    engine.update_weights(weights.tensors);
    return rollout(engine);
  }

  const StateDict a_{1};
  const StateDict b_{2};
};

INSTANTIATE_TEST_SUITE_P(, ControlTest, testing::Values("cpu", "strict"),
                         [](const auto& name) { return name.param; });

TEST_P(ControlTest, AnUpdateLeavesNothingOfTheOldVersion) {
  Engine engine(options(3, 2));
  EXPECT_EQ(engine.update_weights(a_.tensors), 1);
  EXPECT_TRUE(rollout(engine) == rollout_with(a_));

  WeightUpdate update = engine.begin_update();
  for (const int piece : {1, 0}) {
    for (const NamedTensor& tensor : b_.shards(piece, 2)) update.put({&tensor, 1});
  }
  EXPECT_ERROR(rollout(engine), InvalidArgument, "would wait for itself");
  EXPECT_EQ(update.commit(), 2);
  EXPECT_TRUE(rollout(engine) == rollout_with(b_));
  EXPECT_EQ(engine.weights_digest(), digest(b_.tensors));
  EXPECT_NE(engine.weights_digest(), digest(a_.tensors));
}

TEST_P(ControlTest, ABadBatchLeavesTheOldVersionServing) {
  Engine engine(options(2));
  const CompletionOutput before = rollout(engine);
  const auto with = [&](const NamedTensor& last) {
    Tensors tensors = a_.tensors;
    tensors.back() = last;
    return tensors;
  };
  const std::vector<float> huge(70 * 99, 3.4e38F);  // Infinite in bfloat16.
  const NamedTensor last = a_.tensors.back();
  const std::pair<Tensors, std::string> cases[] = {
      {{}, "the update is empty"},
      {with({"lora_A.weight", last.values}), "the model has no tensor lora_A.weight"},
      {with({last.name, last.values.narrow(0, 0, 69)}), "has the shape [69, 99]"},
      {with({last.name, TensorView::contiguous(huge.data(), Dtype::kF32, {70, 99})}),
       "NaN or infinity"},
      {with({last.name, TensorView::contiguous(huge.data(), Dtype::kI32, {70, 99})}), "is int32"},
      {with(a_.shards(0, 3).back()), "only 2310 of the 6930 elements"},
      {with({"module." + a_.tensors[0].name, a_.tensors[0].values}), "twice"},
  };
  for (const auto& bad : cases) {
    EXPECT_ERROR(engine.update_weights(bad.first), InvalidArgument, bad.second);
    EXPECT_TRUE(rollout(engine) == before);
  }
  EXPECT_ERROR(engine.update_weights_from_disk(options().model), ModelError, "safetensors");
  EXPECT_EQ(engine.weight_version(), 0);
}

TEST_P(ControlTest, KnowsWhetherItsFilesAreStillThoseThatItRead) {
  const Engine engine(options());
  EXPECT_THAT(engine.model_files(), testing::ElementsAre("config.json"));
  engine.check_model_files();
  std::ofstream(options().model + "/config.json") << kConfig;
  EXPECT_ERROR(engine.check_model_files(), ModelError, "config.json changed");
}

TEST_P(ControlTest, AfterAHalfDoneStreamEveryTensorMustComeAgain) {
  Engine engine(options(2));
  OutputStream kept = engine.submit(endless_stream());
  kept.next();
  engine.begin_update({RunningRequests::kKeep}).put(std::span(a_.tensors).first(1));
  EXPECT_THAT(kept.collect().error, testing::HasSubstr("an update failed"));
  EXPECT_ERROR(engine.weights_digest(), NotServing, "lm_head.weight");

  engine.update_weights(std::span(b_.tensors).subspan(1));
  EXPECT_ERROR(rollout(engine), NotServing, "an update must send them: model.embed_tokens.weight");
  engine.update_weights(std::span(b_.tensors).first(1));
  EXPECT_TRUE(rollout(engine) == rollout_with(b_));
}

TEST_P(ControlTest, RunningRequestsFinishOrAbortUnderTheOldVersion) {
  EngineOptions narrow = options(1, 2);
  narrow.max_num_seqs = 1;
  Engine engine(narrow);
  std::list<OutputStream> streams;
  for (int i = 0; i < 4; ++i) streams.push_back(engine.submit(request_of(5, 200)));
  engine.update_weights(a_.tensors);
  for (OutputStream& stream : streams) {
    EXPECT_EQ(stream.collect().outputs.at(0).token_weight_versions, std::vector<int64_t>(200, 0));
  }

  OutputStream endless = engine.submit(endless_stream());
  EXPECT_ERROR(engine.sleep(1, {}, {.poll = [] { throw Error("impatient"); }}), Error, "impatient");
  engine.update_weights(b_.tensors, {RunningRequests::kAbort});
  const CompletionOutput partial = endless.collect().outputs.at(0);
  EXPECT_EQ(partial.finish_reason, FinishReason::kAbort);
  EXPECT_THAT(partial.token_weight_versions, testing::Each(1));
}

TEST_P(ControlTest, AKeptRequestGoesOnAsIfItHadBeenResubmitted) {
  Engine engine(options(2));
  OutputStream stream = engine.submit(endless_stream());
  RequestOutput total = stream.next().value();
  engine.sleep(2, {}, {RunningRequests::kKeep});
  engine.update_weights(a_.tensors);
  engine.wake_up();
  const std::vector<int64_t>& versions = total.outputs[0].token_weight_versions;
  while (std::ranges::count(versions, 1) < 10) total.append(stream.next().value());

  const CompletionOutput& kept = total.outputs[0];
  const auto old_tokens = std::ranges::count(versions, 0);
  const Request rest = resumed_stream(std::span(kept.token_ids).first(old_tokens), 10);
  Engine fresh(options());
  fresh.update_weights(a_.tensors);
  EXPECT_TRUE(fresh.generate({rest})[0].outputs[0].logprobs ==
              std::vector(kept.logprobs.begin() + old_tokens, kept.logprobs.end()));
}

TEST_P(ControlTest, SleepsAndWakesByLevelAndTag) {
  Engine engine(options(2, 2));
  const CompletionOutput before = rollout(engine);
  engine.wake_up();
  engine.sleep();
  engine.sleep();
  EXPECT_ERROR(rollout(engine), NotServing, "asleep (weights, kv_cache)");
  engine.wake_up({.kv_cache = false});
  EXPECT_ERROR(rollout(engine), NotServing, "asleep (kv_cache)");
  engine.wake_up({.weights = false});
  EXPECT_FALSE(engine.is_sleeping());
  EXPECT_TRUE(rollout(engine) == before);

  EXPECT_ERROR(engine.sleep(3), InvalidArgument, "1 or 2");
  engine.sleep(2);
  engine.wake_up();
  EXPECT_ERROR(rollout(engine), NotServing, "and 22 more");
  engine.update_weights(a_.tensors);
  EXPECT_TRUE(rollout(engine) == rollout_with(a_));
}

TEST_P(ControlTest, AReplicaThatCannotWakeFailsTheEngine) {
  Engine engine(options(2, 2));
  engine.sleep();
  const rlimit no_files{};
  ASSERT_EQ(::prlimit(std::ranges::max(child_processes()), RLIMIT_NOFILE, &no_files, nullptr), 0);
  EXPECT_THROW(engine.wake_up(), EngineError);
}

TEST_P(ControlTest, RequestsOfOtherThreadsNeverMixVersions) {
  const CompletionOutput expected[] = {rollout_with(b_), rollout_with(a_)};
  Engine engine(options(2, 2));
  engine.update_weights(a_.tensors);
  std::atomic<bool> is_done = false;
  on_threads(3, [&](int thread) {
    for (int version = 2; thread == 0 && version < 20; ++version) {
      WeightUpdate update = engine.begin_update();
      for (const int piece : {0, 1}) update.put((version % 2 == 1 ? a_ : b_).shards(piece, 2));
      update.commit();
      engine.reset_prefix_cache();
    }
    if (thread == 0) is_done = true;
    while (!is_done) {
      const CompletionOutput output = engine.generate({request_of(70, 10)})[0].outputs.at(0);
      EXPECT_TRUE(output.logprobs == expected[output.weight_version % 2].logprobs);
    }
  });
}

TEST_P(ControlTest, TwoEnginesTakeShardsFromAllFourRanks) {
  const CompletionOutput expected = rollout_with(a_);
  const comm::StoreServer store;
  on_threads(4, [&](int rank) {
    comm::Group trainers = comm::Group::stateless(
        {.port = store.port(), .rank = rank, .size = 4, .prefix = "trainers"});
    Engine engine(in_pairs(store.port(), rank));
    engine.update_weights(a_.shards(rank, 4), {}, &trainers);
    EXPECT_EQ(engine.weights_digest(), digest(a_.tensors));

    Tensors shards = b_.shards(rank, 4);
    if (rank == 3) shards[2].name = "typo";
    EXPECT_ERROR(engine.update_weights(shards, {}, &trainers), InvalidArgument,
                 "on rank 3: the model has no tensor typo");
    EXPECT_ERROR(engine.update_weights((rank % 2 == 0 ? a_ : b_).tensors), InvalidArgument,
                 "ranks 0 and 1 hold different values");
    EXPECT_ERROR(engine.sleep(1 + rank % 2), InvalidArgument, "made different calls");
    if (rank % 2 == 0) {
      EXPECT_TRUE(rollout(engine) == expected);
    } else {
      EXPECT_ERROR(rollout(engine), InvalidArgument, "only the first process");
    }

    WeightUpdate update = engine.begin_update();
    update.put(b_.shards(rank, 4), &trainers);
    if (rank == 1) return update.abandon("out of ideas");
    EXPECT_ERROR(update.commit(), InvalidArgument, "out of ideas");
  });
}

TEST_P(ControlTest, AnEngineWithWorkersRefusesShardHoldersAndLives) {
  const comm::StoreServer store;
  on_threads(2, [&](int rank) {
    comm::Group trainers = comm::Group::stateless({.port = store.port(), .rank = rank, .size = 2});
    Engine engine(options(1 + rank));
    const CompletionOutput before = rollout(engine);
    EXPECT_ERROR(engine.update_weights(a_.shards(rank, 2), {}, &trainers), InvalidArgument,
                 "this engine has worker processes");
    EXPECT_TRUE(rollout(engine) == before);
  });
}

TEST_P(ControlTest, NoThreadThatHasUsedAnUpdateWaitsForIt) {
  Engine engine(options());
  WeightUpdate update = engine.begin_update();
  on_threads(1, [&](int) {
    update.put(a_.tensors);
    EXPECT_ERROR(engine.sleep(1, {}, {.poll = [] { throw Error("it waits"); }}), InvalidArgument,
                 "would wait for itself");
  });
  EXPECT_ERROR(engine.wake_up(), InvalidArgument, "would wait for itself");
  EXPECT_EQ(update.commit(), 1);
}

TEST_P(ControlTest, AProcessorThatThrowsAnythingFailsOnlyItsRequest) {
  Engine engine(options(2));
  Request request = request_of(5, 10);
  request.logits_processor = std::make_shared<LogitsProcessor>([](auto&&...) { throw 7; });
  const RequestOutput output = engine.generate({request})[0];
  EXPECT_EQ(output.status, RequestStatus::kFailed);
  EXPECT_THAT(output.error, testing::HasSubstr("the logits processor failed"));
  EXPECT_EQ(rollout(engine).token_ids.size(), 10);
}

TEST_P(ControlTest, ReplicasWithTheirOwnDriversDoNotWaitForEachOther) {
  const comm::StoreServer store;
  std::promise<std::vector<TokenId>> first_has_left;
  on_threads(2, [&](int process) {
    EngineOptions joined = options(2, 2);
    joined.seed = 3;
    joined.rendezvous = {.port = store.port(), .process = process, .processes = 2};
    Engine engine(joined);
    const auto unseeded = engine.generate({{std::vector<TokenId>{1}, {.ignore_eos = true}}})[0]
                              .outputs.at(0)
                              .token_ids;
    if (process == 0) {
      engine.shutdown();
      return first_has_left.set_value(unseeded);
    }
    EXPECT_NE(first_has_left.get_future().get(), unseeded);
    engine.sleep(2);
    engine.wake_up();
    engine.update_weights(a_.tensors);
    EXPECT_TRUE(rollout(engine) == rollout_with(a_));
  });
}

TEST_P(ControlTest, ASenderThatLeavesHalfWayCanJoinAgain) {
  Engine engine(options(2));
  const comm::StoreServer store;
  const auto transfer = [&](const std::function<void(comm::Group&)>& send) {
    const auto join = [&](int rank) {
      return comm::Group::stateless({.port = store.port(), .rank = rank, .size = 2});
    };
    const std::jthread sender([&] {
      comm::Group group = join(0);
      send(group);
    });
    comm::Group group = join(1);
    return engine.receive_weights(group);
  };
  const auto leave = [&](comm::Group& group) {
    WeightSender sender(group);
    sender.put(a_.tensors[0]);
    group.close();
  };
  const auto send_all = [&](comm::Group& group) {
    WeightSender sender(group);
    for (const NamedTensor& tensor : b_.tensors) sender.put(tensor);
    sender.commit();
  };
  EXPECT_THROW(transfer(leave), CommError);
  EXPECT_THROW(rollout(engine), NotServing);
  EXPECT_EQ(transfer(send_all), 1);
  EXPECT_TRUE(rollout(engine) == rollout_with(b_));
}

}  // namespace
}  // namespace lockstep
