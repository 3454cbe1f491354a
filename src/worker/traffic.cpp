#include "worker/traffic.h"

#include <numeric>

namespace lockstep::worker {
namespace {

int64_t row_bytes(const ValueType& type) {
  return type.width * static_cast<int64_t>(size_of(type.dtype));
}

// What this rank receives, on average over the rows.
int64_t collective_bytes(const Program& program, const Op& op) {
  const int64_t in = row_bytes(program.type(op.inputs[0]));
  const int64_t out = row_bytes(program.type(*op.output));
  const int ranks = program.group_size;
  if (op.is<op::AllGather>()) return out - in;
  if (op.is<op::AllToAll>()) return (out - in) / ranks;
  if (op.is<op::JoinRows>()) return in * (ranks - 1) / ranks;
  return in * (ranks - 1);
}

// A row goes to all members of the run that holds its expert. They gather its inner values, and
// each returns some of its columns. One rank of the stage sends it, and may be among those members.
void add_expert_traffic(const Program& program, const Op& op, Dtype compute, Traffic& traffic) {
  const auto& experts = std::get<op::Experts>(op.operation);
  const int64_t run = std::ssize(experts.inner_widths);
  const int64_t ranks = run * std::ssize(experts.slot_counts);
  if (ranks == 1) return;
  const int64_t top_k = program.type(op.inputs[1]).width / 2;
  const int64_t there_and_back =
      run * row_bytes(program.type(op.inputs[0])) + row_bytes(program.type(*op.output));
  const int64_t inner =
      row_bytes({compute, std::reduce(experts.inner_widths.begin(), experts.inner_widths.end())});
  traffic.expert_bytes +=
      top_k * (there_and_back * (ranks - 1) / ranks + (run - 1) * inner) / program.group_size;
  if (program.rank == 0) traffic.exchanges += run > 1 ? 3 : 2;
}

}  // namespace

void add_traffic(const Program& program, Dtype compute, Traffic& traffic) {
  for (const Op& op : program.ops) {
    if (op.is<op::Experts>()) add_expert_traffic(program, op, compute, traffic);
    if (!op.is_collective()) continue;
    traffic.tensor_bytes += collective_bytes(program, op);
    if (program.rank == 0) ++traffic.exchanges;
  }
}

}  // namespace lockstep::worker
