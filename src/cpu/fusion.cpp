#include "cpu/fusion.h"

namespace lockstep::cpu {
namespace {

bool can_join(const Op& first, const Op& next) {
  if (first.is<op::Linear>()) return next.is<op::Linear>() && first.inputs[0] == next.inputs[0];
  // These two read other rows than their own, which the ops before them may not have written yet.
  return is_rowwise(first) && is_rowwise(next) && !next.is<op::GatherRows, op::SelectRows>();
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
  if (ops.size() <= linears || !ops[0].is<op::Linear>() || !ops[linears].is<Activation>())
    return false;
  for (size_t i = 0; i < linears; ++i) {
    const Value input = ops[linears].inputs[i];
    if (!can_join(ops[0], ops[i]) || ops[i].output != input) return false;
    if (uses[static_cast<size_t>(input)] != 1) return false;
  }
  return true;
}

OpGroup longest_group(std::span<const Op> ops, std::span<const int> uses) {
  if (starts_activated<op::Gelu>(ops, 1, uses)) return ops.first(2);
  if (starts_activated<op::GatedSilu>(ops, 2, uses)) return ops.first(3);
  if (starts_activated<op::GatedGelu>(ops, 2, uses)) return ops.first(3);
  size_t count = 1;
  while (count < ops.size() && can_join(ops[0], ops[count])) ++count;
  return ops.first(count);
}

}  // namespace

std::vector<OpGroup> group_ops(const Program& program, bool eager) {
  const std::vector<int> uses = count_uses(program);
  std::vector<OpGroup> groups;
  for (std::span<const Op> rest = program.ops; !rest.empty();) {
    groups.push_back(longest_group(eager ? rest.first(1) : rest, uses));
    rest = rest.subspan(groups.back().size());
  }
  return groups;
}

}  // namespace lockstep::cpu
