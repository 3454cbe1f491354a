#include "worker/leader/pipeline.h"

#include <algorithm>

#include "base/error.h"

namespace lockstep::worker {
namespace {

template <typename Message>
Message read_due(comm::MessageQueue& queue) {
  const std::optional<std::string> bytes = queue.read();
  if (!bytes) fail<CommError>("a stage has left the pipeline during a step");
  return wire::decode<Message>(*bytes);
}

// Each stage leaves the others' layers 0.
void merge_routes(RoutedExperts& all, const RoutedExperts& more) {
  all.ids.resize(std::max(all.ids.size(), more.ids.size()));
  std::ranges::transform(more.ids, all.ids, all.ids.begin(), std::plus<int16_t>());
}

// `reported` is what the leader has, and is brought up to date.
StageResult result_of(Samples samples, ExpertStats experts, ExpertStats& reported) {
  StageResult result{std::move(samples)};
  const auto& loads = experts.load_per_expert;
  for (int layer = 0; layer < std::ssize(loads); ++layer) {
    for (int expert = 0; expert < std::ssize(loads[layer]); ++expert) {
      if (loads[layer][expert] != reported.load_per_expert[layer][expert])
        result.changed_loads.push_back(
            {static_cast<int16_t>(layer), static_cast<int16_t>(expert), loads[layer][expert]});
    }
  }
  reported.load_per_expert = std::exchange(experts.load_per_expert, {});
  result.experts = std::move(experts);
  return result;
}

void take_expert_stats(StageResult& result, ExpertStats& known) {
  result.experts.load_per_expert = std::move(known.load_per_expert);
  known = std::move(result.experts);
  for (const auto [layer, expert, load] : result.changed_loads)
    known.load_per_expert[layer][expert] = load;
}

}  // namespace

Pipeline::Pipeline(comm::World& world, const std::vector<int>& firsts, Stage& own) : own_(own) {
  if (firsts.size() == 1) return;
  const int leader = firsts.front();
  const std::vector<int> later(firsts.begin() + 1, firsts.end());
  const auto joins_leader_to = [&](int stage) {
    return world.rank() == leader || world.rank() == stage;
  };
  // With a deadline, the watcher names a stage that is alive but stuck.
  constexpr comm::QueueOptions kDue{.has_deadline = true};
  const int slots = std::max(kDue.slots, static_cast<int>(firsts.size()));
  orders_.emplace(world, leader, later, "stages", comm::QueueOptions{.slots = slots});
  for (const int stage : later) {
    if (joins_leader_to(stage))
      results_.emplace_back(world, stage, std::vector{leader}, "results", kDue);
  }
  if (joins_leader_to(later.back()))
    processed_.emplace(world, leader, std::vector{later.back()}, "logits", kDue);

  if (world.rank() != leader) {
    results_.front().write(wire::encode(own_.expert_stats()));
    return;
  }
  for (comm::MessageQueue& queue : results_) later_experts_.push_back(read_due<ExpertStats>(queue));
  listener_ = std::async(std::launch::async, &Pipeline::listen, this);
}

Pipeline::~Pipeline() {
  due_.close();
  for (comm::MessageQueue& queue : results_) queue.close();
}

ModelRunner::Ticket Pipeline::submit(const sched::StepPlan& plan, const ProcessLogits& process,
                                     const AwaitMasks& await_masks) {
  if (!orders_) return own_.submit(plan, process, await_masks);
  Order order(plan);
  std::get<sched::StepPlan>(order).tiles.clear();  // Only this stage encodes them.
  orders_->write(wire::encode(order));
  ModelRunner::Ticket ticket = own_.submit(plan, {}, {});
  due_.push({});
  return ticket;
}

void Pipeline::listen() try {
  while (due_.pop()) {
    for (auto queue = results_.begin(); queue != results_.end();) {
      auto message = read_due<StageMessage>(*queue);
      if (std::holds_alternative<StageResult>(message)) ++queue;
      arrived_.push(std::move(message));
    }
  }
} catch (...) {
  arrived_.close();
  throw;
}

Samples Pipeline::collect(ModelRunner::Ticket ticket, const ProcessLogits& process) {
  Samples all = own_.collect(std::move(ticket));
  for (ExpertStats& experts : later_experts_) {
    StageResult result = await_result(process);
    all.append(result.samples);
    merge_routes(all.routes, result.samples.routes);
    take_expert_stats(result, experts);
  }
  return all;
}

StageResult Pipeline::await_result(const ProcessLogits& process) {
  while (std::optional<StageMessage> message = arrived_.pop()) {
    if (auto* result = std::get_if<StageResult>(&*message)) return std::move(*result);
    auto& [first, rows, values] = std::get<LogitsToProcess>(*message);
    process(first,
            TensorView::contiguous(values.data(), Dtype::kF32, {rows, std::ssize(values) / rows}));
    processed_->write(wire::encode(values));
  }
  listener_.get();
  fail("the listener for the stages' results has ended without a cause");
}

Status Pipeline::execute(const Control& control) {
  if (orders_) orders_->write(wire::encode(Order(control)));
  return own_.execute(control);
}

ExpertStats Pipeline::expert_stats() {
  ExpertStats all = own_.expert_stats();
  for (const ExpertStats& stage : later_experts_) {
    all.rebalances += stage.rebalances;
    all.moved_experts += stage.moved_experts;
    std::ranges::copy(stage.load_per_rank, std::back_inserter(all.load_per_rank));
    std::ranges::copy(stage.load_per_expert, std::back_inserter(all.load_per_expert));
  }
  return all;
}

void Pipeline::close() {
  if (orders_) orders_->close();
  own_.close();
}

void Pipeline::serve() {
  const auto process = [this](size_t first, const TensorView& logits) {
    have_processed(first, logits);
  };
  ExpertStats reported = own_.expert_stats();
  while (const std::optional<std::string> message = orders_->read()) {
    const auto order = wire::decode<Order>(*message);
    if (const auto* control = std::get_if<Control>(&order)) {
      own_.execute(*control);
      continue;
    }
    Samples samples = own_.collect(own_.submit(std::get<sched::StepPlan>(order), process, {}));
    results_.front().write(
        wire::encode(StageMessage(result_of(std::move(samples), own_.expert_stats(), reported))));
  }
  own_.close();
}

// The processor is the user's code, and lives in the leader's process.
void Pipeline::have_processed(size_t first, const TensorView& logits) {
  auto* const values = static_cast<float*>(logits.data);
  results_.front().write(wire::encode(
      StageMessage(LogitsToProcess{first, logits.shape[0], {values, values + logits.numel()}})));
  std::ranges::copy(read_due<std::vector<float>>(*processed_), values);
}

}  // namespace lockstep::worker
