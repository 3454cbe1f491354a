#include "program/lowering.h"

#include <algorithm>

#include "program/ops.h"

namespace lockstep::gpu {

Lowering::Lowering(const Program& program, const CompileOptions& options, const Target& target)
    : program_(program), options_(options), target_(target) {
  result_.needs = {program.rank, program.group_size};
  std::set<int32_t> adapters;
  for (const Op& op : program.ops) {
    for (const Value input : op.inputs) last_readers_[input] = &op;
    if (op.output) last_readers_[*op.output] = &op;
    if (const auto* linear = std::get_if<op::Linear>(&op.operation)) {
      for (const op::Linear::Adapter& adapter : linear->adapters) adapters.insert(adapter.id);
    }
  }
  result_.needs.adapters.assign(adapters.begin(), adapters.end());
}

Lowered Lowering::lower(const Program& program, const CompileOptions& options,
                        const Target& target) {
  Lowering lowering(program, options, target);
  for (std::span<const Op> ops = program.ops; !ops.empty();) {
    const size_t taken = lowering.lower_next(options.eager ? ops.first(1) : ops);
    const Op* last = &ops[taken - 1];
    std::erase_if(lowering.allocations_, [last](const auto& entry) {
      return entry.second.last_reader == nullptr || entry.second.last_reader <= last;
    });
    ops = ops.subspan(taken);
  }
  return std::move(lowering.result_);
}

// Returns how many of the ops it has taken.
size_t Lowering::lower_next(std::span<const Op> ops) {
  return std::visit(
      [&]<typename Operation>(const Operation& operation) -> size_t {
        if constexpr (requires { lower_fused(*this, ops, operation); }) {
          return lower_fused(*this, ops, operation);
        } else if constexpr (requires { lower_op(*this, ops[0], operation); }) {
          lower_op(*this, ops[0], operation);
          return 1;
        } else {
          refuse_op("cuda", operation);
        }
      },
      ops[0].operation);
}

const Bf16* Lowering::matrix(const Weight& weight) const {
  if (weight.dtype != Dtype::kBF16) refuse(weight.dtype);
  return address<Bf16>(weight.location);
}

int Lowering::element_bytes(Value value) const {
  return static_cast<int>(size_of(program_.type(value).dtype));
}

Rows Lowering::rows(Value value) const {
  const ValueType& type = program_.type(value);
  const RowSet* set = nullptr;
  if (batch() != nullptr) set = type.output_rows ? &batch()->outputs : &batch()->inputs;
  return {set, type.output_rows, type.own_rows ? program_.group_size : 1};
}

Matrix Lowering::output(const Op& op) {
  const Value value = *op.output;
  const auto width = static_cast<int>(program_.type(value).width);
  const size_t count = rows(value).bound({program_.max_rows, program_.max_rows});
  std::byte* data = take(count * padded(width) * element_bytes(value), last_readers_.at(value));
  return values_[value] = {data, padded(width), width};
}

// The first gap that is large enough.
std::byte* Lowering::take(size_t bytes, const Op* last_reader) {
  bytes = round_up(greater<size_t>(bytes, 1), kAlignment);
  size_t offset = 0;
  for (const auto& [start, allocation] : allocations_) {
    if (offset + bytes <= start) break;
    offset = start + allocation.bytes;
  }
  allocations_[offset] = {bytes, last_reader};
  result_.arena_bytes = greater(result_.arena_bytes, offset + bytes);
  return target_.arena != nullptr ? target_.arena + offset : nullptr;
}

std::byte* Lowering::add_table(std::span<const std::byte> bytes) {
  const size_t offset = round_up(result_.tables.size(), 16);
  result_.tables.resize(offset);
  result_.tables.insert(result_.tables.end(), bytes.begin(), bytes.end());
  return target_.tables != nullptr ? target_.tables + offset : nullptr;
}

Backend* Lowering::use_group(Backend* group) {
  result_.communicates = true;
  if (target_.buffers != nullptr && group->device().type != Device::kCuda) {
    throw InvalidArgument(
        "the platform cuda needs its own backend, nccl, which also serves ranks that share a GPU");
  }
  return group;
}

}  // namespace lockstep::gpu
