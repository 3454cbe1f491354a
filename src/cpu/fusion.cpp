#include "cpu/fusion.h"

namespace lockstep::cpu {
namespace {

template <typename... Kinds>
bool is(const Op& op) {
  return (std::holds_alternative<Kinds>(op.operation) || ...);
}

StageKind kind_of(const Op& op) {
  if (is<op::Linear>(op)) return StageKind::kLinear;
  if (is<op::RotaryKvWrite>(op)) return StageKind::kRotaryKvWrite;
  if (is<op::PagedAttention>(op)) return StageKind::kAttention;
  if (is<op::LatentAttention>(op)) return StageKind::kLatentAttention;
  if (is<op::Experts>(op)) return StageKind::kExperts;
  if (is<op::AllReduce, op::AllGather, op::AllToAll, op::JoinRows>(op))
    return StageKind::kCollective;
  if (is<op::Sample>(op)) return StageKind::kSample;
  return StageKind::kRowwise;
}

bool can_join(const Op& first, const Op& next) {
  const StageKind kind = kind_of(first);
  if (kind != kind_of(next)) return false;
  if (kind == StageKind::kLinear) return first.inputs == next.inputs;
  // These read other rows than their own, which the ops before them may not have written yet.
  return kind == StageKind::kRowwise && !is<op::GatherRows, op::SelectRows>(next);
}

std::vector<int> count_uses(const Program& program) {
  std::vector<int> uses(program.values.size());
  for (const Op& op : program.ops) {
    for (const Value input : op.inputs) ++uses[static_cast<size_t>(input)];
  }
  return uses;
}

bool starts_gated_linear(std::span<const Op> ops, std::span<const int> uses) {
  if (ops.size() < 3 || !is<op::Linear>(ops[0]) || !can_join(ops[0], ops[1])) return false;
  const Value gate = *ops[0].output;
  const Value up = *ops[1].output;
  return is<op::GatedSilu>(ops[2]) && ops[2].inputs == std::vector{gate, up} &&
         uses[static_cast<size_t>(gate)] == 1 && uses[static_cast<size_t>(up)] == 1;
}

OpGroup longest_group(std::span<const Op> ops, std::span<const int> uses) {
  if (starts_gated_linear(ops, uses)) return {StageKind::kGatedLinear, ops.first(3)};
  size_t count = 1;
  while (count < ops.size() && can_join(ops[0], ops[count])) ++count;
  return {kind_of(ops[0]), ops.first(count)};
}

}  // namespace

std::vector<OpGroup> group_ops(const Program& program, bool eager) {
  const std::vector<int> uses = count_uses(program);
  std::vector<OpGroup> groups;
  for (std::span<const Op> rest = program.ops; !rest.empty();) {
    groups.push_back(longest_group(eager ? rest.first(1) : rest, uses));
    rest = rest.subspan(groups.back().ops.size());
  }
  return groups;
}

}  // namespace lockstep::cpu
