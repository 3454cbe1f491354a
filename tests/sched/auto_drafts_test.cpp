#include "sched/auto_drafts.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace lockstep::sched {
namespace {

// Its times are made up, and one step in twenty loses its core for a while.
struct Machine {
  double fixed_rows = 12;  // What a step costs beside its rows.
  double free_rows = 0;    // Those that hide behind the reading of the weights.

  double cost(double rows) const { return fixed_rows + std::max(rows, free_rows); }
  double noisy_cost(double rows, std::mt19937& random) const {
    const double jitter = 0.9 + static_cast<double>(random() % 200) / 1000;
    return cost(rows) * jitter * (random() % 20 == 0 ? 5 : 1);
  }
};

struct Rollouts {
  int prompts = 1;
  int n = 1;
  int length = 200;
  int first_seed = 0;
  double in_common = 0;  // The chance that a token is the one that all samples tend to have there.
  uint64_t salt = 0;
};

struct Outcome {
  double time = 0;
  int64_t accepted = 0;
  int64_t rejected = 0;
};

// Drives a scheduler as a replica does. Each sample is a request of its own.
class SimulatedReplica {
 public:
  static constexpr Limits kRoomy{.max_sequences = 256, .max_tokens = 2048, .blocks = 4096};

  explicit SimulatedReplica(Machine machine, int most_drafts = 8, const Limits& limits = kRoomy)
      : scheduler(limits), drafts(limits, most_drafts), machine_(machine), most_(most_drafts) {}

  void submit(const Rollouts& job) {
    in_common_ = job.in_common;
    for (int i = 0; i < job.prompts * job.n; ++i) {
      const std::vector<TokenId> prompt{1, 2, i / job.n};
      const SamplingState sampling(rules_, params_, job.first_seed + i % job.n);
      Sequence& sample = samples_.emplace_back(
          Sequence{.request = static_cast<RequestId>(samples_.size()), .sampling = sampling});
      sample.max_length = 3 + job.length;
      sample.cache_salt = {job.salt};
      scheduler.add({&sample, 1}, prompt);
    }
  }

  double step() {
    const ScheduledStep step = scheduler.schedule();
    const Sequence* done = nullptr;
    for (Sequence* owner : step.owners) {
      if (owner != done && !commit(*owner)) done = owner;
    }
    const auto rows = static_cast<double>(step.plan.tokens.size());
    drafts.end_step(step, scheduler.running(), machine_.noisy_cost(rows, random_));
    for (const Sequence* owner : step.owners)
      EXPECT_LE(std::ssize(owner->drafts), std::min(most_, owner->draft_room()));
    return machine_.cost(rows);
  }

  Outcome run(const Rollouts& job) {
    const Scheduler::Counters before = scheduler.counters();
    submit(job);
    double time = 0;
    while (scheduler.has_work()) time += step();
    EXPECT_EQ(drafts.indexed_prompts(), 0);
    return {time, scheduler.counters().accepted_drafts - before.accepted_drafts,
            scheduler.counters().rejected_drafts - before.rejected_drafts};
  }

  Scheduler scheduler;
  AutoDrafts drafts;

 private:
  bool commit(Sequence& sequence) {
    const uint64_t common = hash_combine(sequence.tokens[2], sequence.length());
    const uint64_t own = hash_combine(common, *sequence.sampling.seed());
    const bool is_common = static_cast<double>(mix_bits(own) % 1000) < 1000 * in_common_;
    sequence.append(static_cast<TokenId>((is_common ? common : own) % rules_.vocab_size));
    const bool was_drafted = scheduler.check_draft(sequence);
    if (sequence.length() < sequence.max_length) return was_drafted;
    scheduler.finish(sequence);
    return false;
  }

  Machine machine_;
  int most_;
  SamplingRules rules_{.vocab_size = 1 << 20};
  SamplingParams params_;
  double in_common_ = 0;
  std::deque<Sequence> samples_;
  std::mt19937 random_{1};
};

// The time of a second epoch with drafts over that without.
double second_epochs_ratio(Machine machine, Rollouts job, int second_seed) {
  const auto time_with = [&](int most_drafts) {
    SimulatedReplica replica(machine, most_drafts);
    replica.run(job);
    Rollouts second = job;
    second.first_seed = second_seed;
    return replica.run(second).time;
  };
  return time_with(8) / time_with(0);
}

TEST(StepCost, LearnsTheCostOfRowsThroughNoiseAndDrift) {
  for (const Machine machine : {Machine{1}, Machine{12}, Machine{200}, Machine{0, 16}}) {
    std::mt19937 random(1);
    StepCost cost;
    for (int step = 0; step < 1000; ++step) {
      const int rows = 4 + static_cast<int>(random() % 29);
      cost.add_step(rows, (1 + step / 200.0) * machine.noisy_cost(rows, random));
    }
    for (const int rows : {4, 8, 16}) {
      const double truth = std::log2(machine.cost(2 * rows) / machine.cost(rows));
      EXPECT_NEAR(cost.elasticity(rows), truth, 0.12) << machine.fixed_rows << ", " << rows;
    }
  }
}

TEST(StepCost, ComparesNoStepsAcrossASkippedOne) {
  StepCost cost;
  cost.add_step(4, 1);
  cost.skip_step();
  cost.add_step(8, 100);
  EXPECT_EQ(cost.elasticity(4), StepCost().elasticity(4));
}

TEST(AutoDrafts, DraftsNothingOfTextThatNeverRepeats) {
  const Outcome outcome = SimulatedReplica({}).run({.prompts = 2, .n = 4});
  EXPECT_EQ(outcome.accepted + outcome.rejected, 0);
}

TEST(AutoDrafts, ASecondEpochGainsByTheFirst) {
  EXPECT_LT(second_epochs_ratio({}, {.n = 2}, 0), 0.35);
  EXPECT_LT(second_epochs_ratio({}, {.n = 2, .in_common = 0.9}, 100), 0.65);
}

TEST(AutoDrafts, NeverCostsMoreThanThreePercent) {
  for (const Machine machine : {Machine{0.2}, Machine{3}, Machine{40}, Machine{0, 12}}) {
    for (const int prompts : {1, 3, 12}) {
      for (const double in_common : {0.2, 0.5, 0.7, 0.9}) {
        const Rollouts job{.prompts = prompts, .n = 3, .length = 120, .in_common = in_common};
        EXPECT_LT(second_epochs_ratio(machine, job, 100), 1.03)
            << machine.fixed_rows << ", " << prompts << ", " << in_common;
      }
    }
  }
}

TEST(AutoDrafts, TakesMoreRisksWhereRowsAreCheap) {
  const auto rejected_on = [](Machine machine) {
    SimulatedReplica replica(machine);
    replica.run({.n = 4, .in_common = 0.7});
    return replica.run({.n = 4, .first_seed = 4, .in_common = 0.7}).rejected;
  };
  EXPECT_GT(rejected_on({200}), 5 * rejected_on({0.5}));
}

TEST(AutoDrafts, AFullBatchIsNotEvenIndexedButIsRemembered) {
  SimulatedReplica replica({});
  replica.submit({.prompts = 32, .n = 8, .length = 20});
  while (replica.scheduler.has_work()) {
    replica.step();
    ASSERT_EQ(replica.drafts.indexed_prompts(), 0);
  }
  EXPECT_GT(replica.run({.length = 20}).accepted, 10);
}

TEST(AutoDrafts, TheIndexesOfManyLongSamplesStayWithinTheirBudget) {
  SimulatedReplica replica({200}, 8, {.max_sequences = 40, .max_tokens = 2048, .blocks = 12'000});
  replica.submit({.prompts = 40, .length = 9000});
  size_t most = 0;
  while (replica.scheduler.has_work()) {
    replica.step();
    most = std::max(most, replica.drafts.index_slots());
  }
  EXPECT_GT(most, AutoDrafts::kMostIndexSlots / 2);
  EXPECT_LE(most, AutoDrafts::kMostIndexSlots);
}

TEST(AutoDrafts, ASampleFollowsASiblingThatIsAhead) {
  SimulatedReplica replica({});
  replica.submit({.in_common = 1});
  for (int step = 0; step < 100; ++step) replica.step();
  EXPECT_GT(replica.run({.length = 100, .first_seed = 1, .in_common = 1}).accepted, 70);
}

TEST(AutoDrafts, SiblingsThatAreLevelTeachItNoFalseHope) {
  SimulatedReplica replica({});
  replica.run({.n = 4, .in_common = 1});
  EXPECT_LE(replica.run({.first_seed = 4}).rejected, 1);
}

TEST(AutoDrafts, NothingPassesBetweenSaltsOrWithoutThePrefixCache) {
  SimulatedReplica replica({});
  replica.run({});
  EXPECT_GT(replica.run({}).accepted, 150);
  const Outcome salted = replica.run({.salt = 1});
  EXPECT_EQ(salted.accepted + salted.rejected, 0);

  Limits uncached = SimulatedReplica::kRoomy;
  uncached.prefix_caching = false;
  SimulatedReplica forgetful({}, 8, uncached);
  forgetful.run({});
  EXPECT_EQ(forgetful.run({}).accepted, 0);
}

TEST(AutoDrafts, ForgetsASequenceThatLeftUnannounced) {
  SimulatedReplica replica({});
  replica.submit({.prompts = 3});
  replica.step();
  EXPECT_EQ(replica.drafts.indexed_prompts(), 3);
  replica.scheduler.remove(1);
  replica.step();
  EXPECT_EQ(replica.drafts.indexed_prompts(), 2);
}

TEST(AutoDrafts, GoesOnThroughPreemptionsAndSmallSteps) {
  SimulatedReplica replica({}, 8, {.max_sequences = 6, .max_tokens = 9, .blocks = 10});
  const Rollouts job{.prompts = 4, .n = 3, .length = 100, .in_common = 0.9};
  replica.run(job);
  EXPECT_GT(replica.run(job).accepted, 0);
  EXPECT_GT(replica.scheduler.counters().preemptions, 0);
}

}  // namespace
}  // namespace lockstep::sched
