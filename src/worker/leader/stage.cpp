#include "worker/leader/stage.h"

#include <deque>

namespace lockstep::worker {

template <typename Kind>
void Stage::give(const Kind& order) {
  if (tp_.size() > 1) tp_.queue().write(wire::encode(Order(order)));
}

ModelRunner::Ticket Stage::submit(const sched::StepPlan& plan, const ProcessLogits& process,
                                  const AwaitMasks& await_masks) {
  give(plan);
  return runner_.submit(plan, process, [&] {
    Masks masks{await_masks()};
    give(masks);
    return std::move(masks.words);
  });
}

Samples Stage::collect(ModelRunner::Ticket ticket) {
  if (runs_ahead_) give(Collect());
  return runner_.collect(std::move(ticket));
}

Status Stage::execute(const Control& control) {
  give(control);
  return controller_.execute(control);
}

void Stage::follow() {
  std::deque<ModelRunner::Ticket> in_flight;
  const auto collect_oldest = [&] {
    runner_.collect(std::move(in_flight.front()));
    in_flight.pop_front();
  };
  const auto await_masks = [&] {
    for (;; collect_oldest()) {
      auto order = wire::decode<Order>(tp_.queue().read().value());
      if (auto* masks = std::get_if<Masks>(&order)) return std::move(masks->words);
    }
  };
  while (const std::optional<std::string> message = tp_.queue().read()) {
    auto order = wire::decode<Order>(*message);
    if (const auto* control = std::get_if<Control>(&order)) {
      controller_.execute(*control);
      continue;
    }
    if (auto* plan = std::get_if<sched::StepPlan>(&order)) {
      in_flight.push_back(runner_.submit(std::move(*plan), {}, await_masks));
      if (runs_ahead_) continue;
    }
    collect_oldest();
  }
}

}  // namespace lockstep::worker
