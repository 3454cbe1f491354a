// Random schedules of requests and control calls, against a model of the rules in
// docs/reference/weight-updates.md.

#include <array>
#include <cmath>
#include <csignal>
#include <deque>
#include <list>
#include <map>
#include <random>
#include <set>

#include "base/env.h"
#include "engine/fixture.h"
#include "engine/trainer.h"
#include "support/expect_error.h"

namespace lockstep {
namespace {

constexpr int kNoAdapter = -1;

// What a trainer can send, and a fresh engine for each whole version that it makes.
class Versions {
 public:
  static constexpr int kCount = 3;

  explicit Versions(EngineOptions options) : options_(std::move(options)) {
    options_.enable_prefix_caching = false;
    for (int i = 0; i < kCount; ++i) {
      weights.emplace_back(1 + i);
      adapters.emplace_back(10 + i, 3 + i);
    }
  }

  CompletionOutput run_fresh(int weights_index, int adapter_index, Request request) {
    const auto [entry, is_new] = engines_.try_emplace({weights_index, adapter_index}, options_);
    Engine& engine = entry->second;
    if (is_new) engine.update_weights(weights[weights_index].tensors);
    if (is_new && adapter_index != kNoAdapter)
      engine.update_adapter("only", adapters[adapter_index].whole());
    request.lora = adapter_index != kNoAdapter ? "only" : "";
    return engine.generate({std::move(request)})[0].outputs.at(0);
  }

  std::deque<StateDict> weights;
  std::deque<Lora> adapters;

 private:
  EngineOptions options_;
  std::map<std::pair<int, int>, Engine> engines_;
};

// The state that the rules give an engine. Values are indices in Versions.
struct Rules {
  bool can_serve() const {
    return !is_missing && !is_paused && !asleep.weights && !asleep.kv_cache;
  }
  int64_t version() const { return std::ssize(weights) - 1; }
  int64_t version_of(const std::string& name) const {
    return adapters.contains(name) ? std::ssize(adapters.at(name)) - 1 : 0;
  }

  std::vector<int> weights = {-1};  // By version. The dummy weights never serve here.
  std::map<std::string, std::vector<int>> adapters = {{"", {kNoAdapter}}};
  std::set<std::string> loaded = {""};
  bool is_missing = false;
  bool is_paused = false;
  MemoryTags asleep{false, false};
};

// A request, and what the calls after it allow it to become.
struct Sent {
  Request request;
  OutputStream stream;
  RequestOutput output;
  std::pair<int64_t, int64_t> first_versions;  // Of the weights and its adapter.
  std::pair<int64_t, int64_t> last_versions;
  bool is_settled = false;  // A call has waited for it or ended it.
  bool may_abort = false;
  std::vector<testing::Matcher<std::string>> errors;
};

struct Tally {
  int whole = 0;
  int across_versions = 0;
  int aborted = 0;
  int failed = 0;
  int refused = 0;
  int moved = 0;
};

class Schedule {
 public:
  Schedule(uint32_t seed, const EngineOptions& options, Versions& versions, Tally& tally)
      : random_(seed), versions_(versions), tally_(tally), engine_(options) {
    engine_.update_weights(versions_.weights[0].tensors);
    commit(0);
  }

  void take_step() {
    using Action = void (Schedule::*)();
    constexpr Action kActions[] = {
        &Schedule::submit,      &Schedule::submit,         &Schedule::submit,
        &Schedule::submit,      &Schedule::abort,          &Schedule::update_whole,
        &Schedule::put_adapter, &Schedule::stream_update,  &Schedule::put_adapter,
        &Schedule::rest,        &Schedule::remove_adapter, &Schedule::compare_digests};
    const bool recovers = !rules_.can_serve() && below(2) == 0;
    (this->*(recovers ? &Schedule::recover : kActions[below(std::size(kActions))]))();
    EXPECT_EQ(engine_.weight_version(), rules_.version());
  }

  // Between any two tensors of an update.
  void kill_a_rank() {
    const Tensors& tensors = versions_.weights[0].tensors;
    const size_t sent = below(tensors.size());
    WeightUpdate update = engine_.begin_update({RunningRequests::kKeep});
    if (sent > 0) update.put(std::span(tensors).first(sent));
    const std::vector<pid_t> workers = child_processes();
    ASSERT_EQ(::kill(workers.at(below(workers.size())), SIGKILL), 0);
    EXPECT_ERROR(update.put(std::span(tensors).subspan(sent)), EngineError, "rank ");
    EXPECT_THROW(engine_.submit(request_of(5, 1)), EngineError);
    is_killed_ = true;
  }

  void check_replies() {
    while (!is_killed_ && !rules_.can_serve()) recover();
    for (Sent& sent : sent_) {
      try {
        while (std::optional<RequestOutput> piece = sent.stream.next())
          sent.output.append(std::move(*piece));
        check_ending(sent);
      } catch (const EngineError& error) {
        EXPECT_TRUE(is_killed_ && !sent.is_settled) << error.what();
      }
      for (const CompletionOutput& sample : sent.output.outputs) check_tokens(sent, sample);
    }
    tally_.moved += static_cast<int>(engine_.stats().moved_samples);
  }

 private:
  int below(size_t end) { return static_cast<int>(random_() % end); }
  std::string any_name() { return below(2) == 0 ? "x" : "y"; }

  void submit() {
    Request request = request_of(1 + below(70), 1 + below(80), below(6) == 0 ? 6 : 1 + below(2));
    request.stream = true;
    request.lora = below(2) == 0 ? "" : any_name();
    if (!rules_.can_serve() || !rules_.loaded.contains(request.lora)) {
      ++tally_.refused;
      if (rules_.can_serve()) {
        EXPECT_ERROR(engine_.submit(request), InvalidArgument, "no adapter");
      } else {
        EXPECT_THROW(engine_.submit(request), NotServing);
      }
      return;
    }
    const std::pair now{rules_.version(), rules_.version_of(request.lora)};
    Sent& sent = sent_.emplace_back(Sent{request, engine_.submit(request), {}, now, now});
    // So that the next call often finds it between two tokens.
    if (below(2) == 0) sent.output = sent.stream.next().value();
  }

  void abort() {
    if (sent_.empty()) return;
    sent_.back().may_abort = true;
    engine_.abort(sent_.back().stream.id());
  }

  // Draws a rule for the requests that a call concerns, and notes what it does to them.
  ControlOptions any_rule(const std::string& adapter = "") {
    const auto rule = static_cast<RunningRequests>(below(3));
    for_running(adapter, [&](Sent& sent) {
      sent.may_abort |= rule == RunningRequests::kAbort;
      sent.is_settled = rule == RunningRequests::kAbort ||
                        (rule == RunningRequests::kFinish && rules_.can_serve());
    });
    return {rule};
  }

  void for_running(const std::string& adapter, const std::function<void(Sent&)>& visit) {
    for (Sent& sent : sent_) {
      if (!sent.is_settled && (adapter.empty() || sent.request.lora == adapter)) visit(sent);
    }
  }

  // Half of the time, one tensor gets NaNs, a wrong shape or a wrong name. Returns its index.
  std::optional<size_t> spoil(Tensors& tensors) {
    if (below(2) == 0) return std::nullopt;
    const size_t index = below(tensors.size());
    auto& [name, values, shard] = tensors[index];
    switch (below(3)) {
      case 0: values = TensorView::contiguous(nans_.data(), Dtype::kF32, values.shape); break;
      case 1: values = values.narrow(0, 0, values.shape[0] - 1); break;
      default: name = "typo.weight";
    }
    return index;
  }

  void commit(int index) {
    rules_.weights.push_back(index);
    rules_.is_missing = rules_.asleep.weights = false;
    for_running("", [&](Sent& sent) { sent.last_versions.first = rules_.version(); });
  }

  void update_whole() {
    const int index = below(Versions::kCount);
    Tensors tensors = versions_.weights[index].tensors;
    if (spoil(tensors)) {
      EXPECT_THROW(engine_.update_weights(tensors, any_rule()), InvalidArgument);
      return;
    }
    engine_.update_weights(tensors, any_rule());
    commit(index);
  }

  void stream_update() {
    const int index = below(Versions::kCount);
    Tensors tensors = versions_.weights[index].tensors;
    std::ranges::shuffle(tensors, random_);
    const std::optional<size_t> bad = spoil(tensors);
    WeightUpdate update = engine_.begin_update(any_rule());
    for (size_t i = 0; i < bad.value_or(tensors.size()); ++i) update.put({&tensors[i], 1});
    if (!bad) {
      update.commit();
      return commit(index);
    }
    if (below(2) == 0) {
      EXPECT_THROW(update.put({&tensors[*bad], 1}), InvalidArgument);
    } else {
      update.abandon("the trainer has died");
    }
    if (*bad == 0) return;  // Nothing was written.
    rules_.is_missing = true;
    rules_.asleep.weights = false;
    for_running("", [](Sent& sent) { sent.errors.push_back(testing::HasSubstr("update failed")); });
  }

  void put_adapter() {
    const std::string name = any_name();
    const int index = below(Versions::kCount);
    const Lora& lora = versions_.adapters[index];
    Tensors tensors = lora.tensors;
    if (below(2) == 0 && spoil(tensors)) {
      EXPECT_THROW(engine_.update_adapter(name, lora.with(tensors), any_rule(name)),
                   InvalidArgument);
      return;
    }
    const int64_t version = engine_.update_adapter(name, lora.whole(), any_rule(name));
    rules_.adapters.try_emplace(name, 1, kNoAdapter).first->second.push_back(index);
    rules_.loaded.insert(name);
    EXPECT_EQ(version, rules_.version_of(name));
    for_running(name, [&](Sent& sent) { sent.last_versions.second = version; });
  }

  void remove_adapter() {
    const std::string name = any_name();
    if (below(2) == 0 || rules_.loaded.erase(name) == 0) return;
    engine_.remove_adapter(name, any_rule(name));
    for_running(name, [](Sent& sent) {
      sent.errors.push_back(testing::HasSubstr("adapter"));
      sent.is_settled = true;
    });
  }

  void rest() {
    const int level = below(3);
    if (level == 0) {
      engine_.pause(any_rule());
      rules_.is_paused = true;
      return;
    }
    const MemoryTags tags{below(3) > 0, below(3) > 0};
    engine_.sleep(level, tags, any_rule());
    rules_.asleep = {rules_.asleep.weights || tags.weights,
                     rules_.asleep.kv_cache || tags.kv_cache};
    rules_.is_missing |= level == 2 && tags.weights;
  }

  void recover() {
    if (rules_.is_missing && below(2) == 0) return update_whole();
    engine_.wake_up();
    engine_.resume();
    rules_.asleep = {false, false};
    rules_.is_paused = false;
  }

  void compare_digests() {
    if (rules_.is_missing) {
      EXPECT_ERROR(engine_.weights_digest(), NotServing, "missing");
      return;
    }
    std::map<std::string, AdapterTensors> adapters;
    for (const std::string& name : rules_.loaded) {
      if (!name.empty()) adapters[name] = versions_.adapters[rules_.adapters[name].back()].whole();
    }
    EXPECT_EQ(engine_.weights_digest(),
              digest(versions_.weights[rules_.weights.back()].tensors, adapters));
  }

  void check_ending(const Sent& sent) {
    if (sent.output.status == RequestStatus::kFailed) {
      ++tally_.failed;
      EXPECT_THAT(sent.output.error, testing::AnyOfArray(sent.errors));
      return;
    }
    EXPECT_EQ(std::ssize(sent.output.outputs), sent.request.params.n);
    for (const CompletionOutput& sample : sent.output.outputs) {
      const bool is_whole = std::ssize(sample.token_ids) == sent.request.params.max_tokens;
      ++(is_whole ? tally_.whole : tally_.aborted);
      EXPECT_EQ(sample.finish_reason, is_whole ? FinishReason::kLength : FinishReason::kAbort);
      EXPECT_TRUE(is_whole || sent.may_abort);
    }
  }

  // A request that was kept goes on under the next version, so each run of tokens under one version
  // must be what a fresh engine with that version gives.
  void check_tokens(const Sent& sent, const CompletionOutput& sample) {
    const std::string& name = sent.request.lora;
    const auto versions_at = [&](size_t i) {
      return std::pair(sample.token_weight_versions.at(i),
                       name.empty() ? 0 : sample.token_adapter_versions.at(i));
    };
    Request rest = sent.request;
    rest.stream = false;
    rest.params.n = 1;
    *rest.params.seed += sample.index;
    std::pair earliest = sent.first_versions;
    for (size_t first = 0, end = 0; first < sample.token_ids.size(); first = end) {
      const auto [weights, adapter] = versions_at(first);
      ASSERT_TRUE(weights >= earliest.first && weights <= sent.last_versions.first);
      ASSERT_TRUE(adapter >= earliest.second && adapter <= sent.last_versions.second);
      earliest = versions_at(first);
      while (end < sample.token_ids.size() && versions_at(end) == earliest) ++end;
      tally_.across_versions += first > 0 ? 1 : 0;

      rest.params.max_tokens = static_cast<int>(end - first);
      const CompletionOutput fresh =
          versions_.run_fresh(rules_.weights[weights], rules_.adapters[name][adapter], rest);
      ASSERT_TRUE(std::ranges::equal(fresh.token_ids,
                                     std::span(sample.token_ids).subspan(first, end - first)));
      ASSERT_TRUE(std::ranges::equal(fresh.logprobs,
                                     std::span(sample.logprobs).subspan(first, end - first)));
      std::ranges::copy(fresh.token_ids,
                        std::back_inserter(std::get<std::vector<TokenId>>(rest.prompt)));
    }
  }

  std::mt19937 random_;
  Versions& versions_;
  Tally& tally_;
  Engine engine_;
  Rules rules_;
  std::list<Sent> sent_;
  bool is_killed_ = false;
  const std::vector<float> nans_ = std::vector<float>(101 * 99, NAN);
};

class ScheduleTest : public EngineTest {
 protected:
  EngineOptions small(int tp = 1, int dp = 1, int pp = 1) const {
    EngineOptions chosen = options(tp, dp);
    chosen.pipeline_parallel_size = pp;
    chosen.threads = 1;
    chosen.max_model_len = 200;
    chosen.kv_cache_tokens = 320;  // Some requests wait, and some are preempted.
    chosen.max_num_batched_tokens = 48;
    if (dp > 1) chosen.max_num_seqs = 3;  // So that it pays to move samples.
    return chosen;
  }
};

INSTANTIATE_TEST_SUITE_P(, ScheduleTest, testing::Values("cpu", "strict:device"),
                         [](const auto& name) { return name.index == 0 ? "cpu" : "device"; });

TEST_P(ScheduleTest, EachReplyIsAFreshEnginesOrANamedError) {
  constexpr std::array<int, 3> kLayouts[] = {{1, 1, 1}, {2, 1, 1}, {1, 2, 1}, {1, 1, 2},
                                             {2, 2, 1}, {2, 1, 2}, {1, 2, 2}};
  const uint32_t schedules = env("LOCKSTEP_TEST_LONG") == "1" ? 200 : 14;
  EngineOptions plain = small();
  plain.platform = "cpu";
  Versions versions(plain);
  Tally tally;
  for (uint32_t seed = 0; seed < schedules && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    const auto [tp, dp, pp] = kLayouts[seed % std::size(kLayouts)];
    Schedule schedule(seed, small(tp, dp, pp), versions, tally);
    for (int step = 0; step < 100; ++step) schedule.take_step();
    if (tp * dp * pp > 1 && seed % 3 != 1) schedule.kill_a_rank();
    schedule.check_replies();
  }
  const auto [whole, across_versions, aborted, failed, refused, moved] = tally;
  std::printf(
      "samples: %d whole, %d aborted, %d moved, %d changes of version; "
      "requests: %d failed, %d refused\n",
      whole, aborted, moved, across_versions, failed, refused);
  EXPECT_GT(std::min({whole, across_versions, aborted, failed, refused}), 0);
  EXPECT_EQ(moved > 0, GetParam() == "cpu") << "replicas that share a device move nothing";
}

}  // namespace
}  // namespace lockstep
