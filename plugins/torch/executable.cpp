#include "executable.h"

#include "arithmetic.h"
#include "ops/ops.h"
#include "ops/paged_cache.h"
#include "vendor.h"
#include "views.h"

namespace lockstep::aten {
namespace {

using Evaluator = at::Tensor (*)(const Call&);

// For each op, its overload of evaluate().
std::vector<Evaluator> find_evaluators(const Program& program) {
  const auto find = []<typename Kind>(const Kind& kind) -> Evaluator {
    if constexpr (requires(const Call& call) { evaluate(kind, call); }) {
      return [](const Call& call) { return evaluate(std::get<Kind>(call.op.operation), call); };
    } else {
      refuse_op(vendor().platform, kind);
    }
  };
  std::vector<Evaluator> evaluators;
  evaluators.reserve(program.ops.size());
  for (const Op& op : program.ops) evaluators.push_back(std::visit(find, op.operation));
  return evaluators;
}

bool involves_other_ranks(const Op& op) { return op.is_collective() || op.is<op::Experts>(); }

// For each op, the values that no later one reads.
std::vector<std::vector<size_t>> find_last_uses(const Program& program) {
  std::map<Value, size_t> last;
  for (size_t i = 0; i < program.ops.size(); ++i) {
    if (program.ops[i].output) last[*program.ops[i].output] = i;
    for (const Value input : program.ops[i].inputs) last[input] = i;
  }
  std::vector<std::vector<size_t>> uses(program.ops.size());
  for (const auto& [value, index] : last) uses[index].push_back(static_cast<size_t>(value));
  return uses;
}

// It has no graph mode: every launch goes op by op.
class TorchExecutable final : public Executable {
 public:
  TorchExecutable(const Accelerator& accelerator, const Memory& memory, const Program& program,
                  const CompileOptions& options)
      : accelerator_(accelerator),
        memory_(memory),
        program_(program),
        options_(options),
        evaluators_(find_evaluators(program)),
        last_uses_(find_last_uses(program)) {}

  void launch(const Batch& batch) override {
    accelerator_.run([&] {
      Launch launch(accelerator_, memory_, program_, options_, batch, launches_++);
      std::vector<at::Tensor> values(program_.values.size());
      for (size_t i = 0; i < program_.ops.size(); ++i) {
        const Op& op = program_.ops[i];
        at::Tensor output = run(evaluators_[i], {launch, op, values});
        if (op.output) values[static_cast<size_t>(*op.output)] = std::move(output);
        for (const size_t value : last_uses_[i]) values[value].reset();
      }
    });
  }

 private:
  static at::Tensor run(Evaluator evaluator, const Call& call) {
    if (call.op.output && !involves_other_ranks(call.op)) {
      const ValueType& type = call.output_type();
      if (call.launch.rows_of(type).count * type.width == 0) return call.empty_output();
    }
    return evaluator(call);
  }

  const Accelerator& accelerator_;
  const Memory& memory_;
  Program program_;
  CompileOptions options_;
  std::vector<Evaluator> evaluators_;
  std::vector<std::vector<size_t>> last_uses_;
  int64_t launches_ = 0;
};

int64_t widened_bytes(const Weight& matrix) {
  const bool is_native =
      matrix.dtype == Dtype::kF32 || (matrix.dtype == Dtype::kBF16 && vendor().has_wide_products);
  return is_native ? 0 : matrix.shape.numel() * int64_t{sizeof(float)};
}

// What an op takes besides its inputs and its output.
int64_t workspace_bytes(const Program& program, const Op& op) {
  constexpr int64_t kBytesPerLogit = 48;  // For a sort, and sums in float64.
  constexpr int64_t kCopiesOfRow = 6;
  if (op.inputs.empty()) return 0;
  const int64_t rows = program.max_rows;
  const int64_t width = program.type(op.inputs[0]).width;
  const int64_t copies = kCopiesOfRow * rows * width * int64_t{sizeof(float)};
  if (op.is<op::Sample>()) return ceil_div(rows, program.group_size) * width * kBytesPerLogit;
  if (op.is<op::PagedAttention, op::LatentAttention>())
    return copies + 2 * PagedCache::kWorkspaceBytes;
  if (const auto* linear = std::get_if<op::Linear>(&op.operation))
    return widened_bytes(linear->matrix);
  if (const auto* rule = std::get_if<op::DeltaRule>(&op.operation))
    return copies + kCopiesOfRow * kStatesAtOnce * rule->state_floats() * int64_t{sizeof(float)};
  if (const auto* convolution = std::get_if<op::CausalConvolution>(&op.operation))
    return kCopiesOfRow * rows * convolution->width() * int64_t{sizeof(float)};
  if (const auto* full = std::get_if<op::FullAttention>(&op.operation))
    return copies + copies * rows / full->head_dim / 2;
  if (const auto* experts = std::get_if<op::Experts>(&op.operation)) {
    // At worst every rank's rows choose only experts of this one.
    const int64_t ranks = std::ssize(experts->slot_counts) * std::ssize(experts->inner_widths);
    const int64_t top_k = program.type(op.inputs[1]).width / 2;
    const int64_t slots = std::ssize(experts->slots);
    return copies * top_k * ranks / program.group_size +
           (slots > 0 ? slots * widened_bytes(experts->slots.front().gate) : 0);
  }
  return copies;
}

}  // namespace

std::unique_ptr<Executable> make_executable(const Accelerator& accelerator, const Memory& memory,
                                            const Program& program, const CompileOptions& options) {
  for (const Backend* group : {options.group, options.expert_group, options.expert_run}) {
    if (group == nullptr || group->size() == 1) continue;
    if (group->device().reaches(to_device(accelerator.device()))) continue;
    throw InvalidArgument(c10::str("this backend moves host memory only; on the platform ",
                                   vendor().platform, ", use auto or ", kGloo));
  }
  return std::make_unique<TorchExecutable>(accelerator, memory, program, options);
}

size_t estimate_scratch(const Program& program) {
  const auto bytes_of = [&](size_t value) {
    return program.max_rows * program.values[value].width * int64_t{sizeof(float)};
  };
  const std::vector<std::vector<size_t>> last_uses = find_last_uses(program);
  int64_t live = 0;
  int64_t peak = 0;
  for (size_t i = 0; i < program.ops.size(); ++i) {
    const Op& op = program.ops[i];
    if (op.output) live += bytes_of(static_cast<size_t>(*op.output));
    peak = std::max(peak, live + workspace_bytes(program, op));
    for (const size_t value : last_uses[i]) live -= bytes_of(value);
  }
  return peak;
}

}  // namespace lockstep::aten
