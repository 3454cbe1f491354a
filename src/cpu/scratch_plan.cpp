#include "cpu/scratch_plan.h"

#include <algorithm>
#include <numeric>

namespace lockstep::cpu {
namespace {

size_t index_of(Value value) { return static_cast<size_t>(value); }

// The value whose memory a value lies in, and at which byte of its rows.
struct Home {
  size_t owner = 0;
  size_t column_offset = 0;
};

std::vector<Home> find_homes(const Program& program) {
  std::vector<Home> homes(program.values.size());
  for (size_t value = 0; value < homes.size(); ++value) homes[value].owner = value;
  for (const Op& op : program.ops) {
    const auto* gather = std::get_if<op::AllGather>(&op.operation);
    if (gather == nullptr) continue;
    const int64_t column =
        std::reduce(gather->widths.begin(), gather->widths.begin() + program.rank);
    homes[index_of(op.inputs[0])] = {index_of(*op.output),
                                     column * size_of(program.type(*op.output).dtype)};
  }
  return homes;
}

// The ops of a group whose outputs reach memory. Products that are fused with their activation
// store only its output.
OpGroup writers(OpGroup group) {
  return group.front().is<op::Linear>() && !group.back().is<op::Linear>() ? group.last(1) : group;
}

// For each owner, the groups from the first that writes to it to the last that reads it.
std::vector<Range> find_lives(std::span<const OpGroup> groups, std::span<const Home> homes) {
  std::vector<Range> lives(homes.size());
  for (int64_t time = 0; time < std::ssize(groups); ++time) {
    for (const Op& op : writers(groups[time])) {
      if (!op.output) continue;
      Range& life = lives[homes[index_of(*op.output)].owner];
      life = {life.empty() ? time : life.begin, time + 1};
    }
    for (const Op& op : groups[time]) {
      for (const Value input : op.inputs) {
        Range& life = lives[homes[index_of(input)].owner];
        if (!life.empty()) life.end = time + 1;
      }
    }
  }
  return lives;
}

size_t group_workspace(const Program& program, OpGroup group) {
  const Op& op = group[0];
  if (op.is<op::Linear>()) return linear_workspace(program, group);
  const auto bytes = [&](const auto& kind) -> size_t {
    if constexpr (requires { workspace_bytes(program, op, kind); }) {
      return workspace_bytes(program, op, kind);
    } else {
      return 0;
    }
  };
  return std::visit(bytes, op.operation);
}

}  // namespace

ScratchPlan plan_scratch(const Program& program, std::span<const OpGroup> groups) {
  const std::vector<Home> homes = find_homes(program);
  const std::vector<Range> lives = find_lives(groups, homes);

  // Layers repeat a few sizes, so reusing slots of the very same size wastes little.
  struct Slot {
    size_t offset;
    size_t bytes;
    int64_t free_from;
  };
  std::vector<Slot> slots;
  ScratchPlan plan{.placements = std::vector<Placement>(homes.size())};
  for (size_t value = 0; value < homes.size(); ++value) {
    if (lives[value].empty()) continue;
    const ValueType& type = program.values[value];
    const int64_t rows =
        type.own_rows ? ceil_div(program.max_rows, program.group_size) : program.max_rows;
    const size_t bytes = rows * row_stride(type);
    auto slot = std::ranges::find_if(slots, [&](const Slot& candidate) {
      return candidate.bytes == bytes && candidate.free_from <= lives[value].begin;
    });
    if (slot == slots.end()) {
      slot = slots.insert(slot, {plan.bytes, bytes, 0});
      plan.bytes += bytes;
    }
    slot->free_from = lives[value].end;
    plan.placements[value] = {slot->offset, row_stride(type)};
  }

  for (size_t value = 0; value < homes.size(); ++value) {
    plan.placements[value] = plan.placements[homes[value].owner];
    plan.placements[value].offset += homes[value].column_offset;
  }
  plan.workspace_offset = plan.bytes;
  for (const OpGroup group : groups)
    plan.bytes = std::max(plan.bytes, plan.workspace_offset + group_workspace(program, group));
  return plan;
}

}  // namespace lockstep::cpu
