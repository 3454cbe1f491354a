// draft_driver MODEL_FOLDER TOKEN...
// Prints the prediction layer's float32 log-probabilities for each token but the first, as JSON.

#include <iostream>
#include <numeric>

#include "base/json/json.h"
#include "cpu/cpu_platform.h"
#include "worker/resource_plan.h"
#include "worker/step/model_runner.h"
#include "worker/update/weight_store.h"

namespace lockstep::worker {
namespace {

sched::StepPlan plan_one_chunk(std::span<const TokenId> tokens) {
  std::vector<sched::BlockId> blocks(ceil_div(std::ssize(tokens) + 1, kBlockTokens));
  std::iota(blocks.begin(), blocks.end(), 0);
  sched::StepPlan plan{.extents = {static_cast<int32_t>(blocks.size())}};
  plan.add_chunk(tokens, 0, blocks);
  return plan;
}

Json predict(ModelRunner& runner, std::span<const TokenId> tokens, int vocab_size) {
  runner.collect(runner.submit(plan_one_chunk(tokens)));
  sched::StepPlan plan = plan_one_chunk(tokens.subspan(1));
  plan.is_draft = true;
  plan.listed_tokens.resize(vocab_size);
  std::iota(plan.listed_tokens.begin(), plan.listed_tokens.end(), 0);
  for (int32_t row = 0; row < std::ssize(plan.tokens); ++row) {
    plan.source_rows.push_back(row);
    plan.samples.push_back(
        {.source_row = row, .wants_logprobs = true, .listed_tokens = vocab_size});
  }

  std::vector<std::vector<double>> rows;
  for (const auto [token, logprob] : runner.collect(runner.submit(plan)).logprobs) {
    if (token == 0) rows.emplace_back();
    rows.back().push_back(logprob);
  }
  return rows;
}

Json run(const std::string& folder, std::span<const TokenId> tokens) {
  const EngineOptions options{
      .model = folder, .dtype = "float32", .speculative_method = SpeculativeMethod::kMtp};
  const models::ModelSpec spec = models::read_model_spec(folder);
  const auto platform = cpu::make_platform({});
  const EnginePlan plan = plan_memory(spec, options, {}, *platform, platform->available_memory());
  comm::World world({});
  comm::Group alone(world, {0}, "alone");
  RankGroups groups(world, alone, options, true, *platform, 0);
  ModelRunner runner(spec, options, plan, *platform, groups, nullptr);
  WeightStore weights(*platform, runner.weight_memory(), runner.weight_table(), {alone, alone},
                      [] {});
  weights.load(options, alone);
  return predict(runner, tokens, spec.vocab_size);
}

}  // namespace
}  // namespace lockstep::worker

int main(int argc, char** argv) try {
  std::vector<lockstep::TokenId> tokens;
  for (int i = 2; i < argc; ++i) tokens.push_back(std::stoi(argv[i]));
  std::cout << lockstep::worker::run(argv[1], tokens).dump() << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
