#include "program/lowering.h"

#include <algorithm>

#include "program/ops.h"

namespace lockstep::gpu {
namespace {

// Whether the op's kernel takes that input as a ColumnView.
bool reads_in_place(const Op& op, size_t input, const op::Columns& columns) {
  if (const auto* write = std::get_if<op::RotaryKvWrite>(&op.operation))
    return input < 3 && columns.count % write->cache.head_dim == 0;
  if (op.is<op::SigmoidGate, op::GatedHeadNorm>()) return input == 0;
  return op.is<op::CausalConvolution>() || (op.is<op::DeltaRule>() && input > 0);
}

}  // namespace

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
  if (!options.eager) find_views();
}

// The matrix behind a view lives for as long as the view is read.
void Lowering::find_views() {
  for (const Op& op : program_.ops) {
    for (size_t i = 0; i < op.inputs.size(); ++i) {
      const auto view = views_.find(op.inputs[i]);
      if (view == views_.end()) continue;
      if (!reads_in_place(op, i, std::get<op::Columns>(view->second->operation)))
        views_.erase(view);
    }
    if (op.is<op::Columns>()) views_[*op.output] = &op;
  }
  for (const auto& [value, op] : views_) {
    const Op*& last_reader = last_readers_[op->inputs[0]];
    last_reader = greater(last_reader, last_readers_[value]);
  }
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

KvView Lowering::view(const KvCache& cache) {
  (cache.window > 0 ? result_.needs.has_window_cache : result_.needs.has_full_cache) = true;
  return {address<std::byte>(cache.location), cache.block_stride, cache, cache.window};
}

StateView Lowering::view(const RecurrentState& state) {
  result_.needs.has_states = true;
  return {address<std::byte>(state.location), state.slot_stride};
}

ColumnView Lowering::columns(const Op& op, size_t index) const {
  const auto view = views_.find(op.inputs[index]);
  return view == views_.end() ? ColumnView::whole(input(op, index))
                              : picked_by(*this, *view->second);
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
