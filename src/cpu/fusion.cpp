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
  if (is<op::FullAttention>(op)) return StageKind::kFullAttention;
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
  if (kind == StageKind::kLinear) return first.inputs[0] == next.inputs[0];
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

// Whether `ops` start with that many Linear ops, and then an activation that alone reads them.
template <typename Activation>
bool starts_activated(std::span<const Op> ops, size_t linears, std::span<const int> uses) {
  if (ops.size() <= linears || !is<op::Linear>(ops[0]) || !is<Activation>(ops[linears]))
    return false;
  for (size_t i = 0; i < linears; ++i) {
    const Value input = ops[linears].inputs[i];
    if (!can_join(ops[0], ops[i]) || ops[i].output != input) return false;
    if (uses[static_cast<size_t>(input)] != 1) return false;
  }
  return true;
}

OpGroup longest_group(std::span<const Op> ops, std::span<const int> uses) {
  if (starts_activated<op::Gelu>(ops, 1, uses)) return {StageKind::kActivatedLinear, ops.first(2)};
  if (starts_activated<op::GatedSilu>(ops, 2, uses))
    return {StageKind::kActivatedLinear, ops.first(3)};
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
