#include <algorithm>
#include <vector>

#include "cpu/stages/adapters.h"

namespace lockstep::cpu {
namespace {

// What is applied to a tile of sums before it is stored.
enum class Activation : uint8_t { kNone, kGelu, kGatedSilu };

// A projection with its addresses resolved.
struct Resolved {
  Resolved(const StageContext& context, const Projection& projection)
      : product(context.kernels, projection.in),
        weights(context.memory.address(projection.linear.matrix.location)),
        out(projection.out) {
    if (const auto& vector = projection.linear.bias)
      bias = context.memory.address<float>(vector->location);
  }

  Product product;
  const std::byte* weights;
  const float* bias = nullptr;
  Adapters adapters;
  Matrix out;
};

// A task is 32 outputs of `kJoined` consecutive projections: of one, or of a gate and its up.
template <Activation kActivation>
class LinearStage : public Stage {
 public:
  LinearStage(const StageContext& context, std::vector<Resolved> resolved, bool has_adapters)
      : kernels_(context.kernels),
        resolved_(std::move(resolved)),
        term_floats_(has_adapters ? context.program.max_rows * kPanelWidth : 0) {
    for (size_t first = 0; first < resolved_.size(); first += kJoined) {
      for (int64_t panel = 0; panel < panel_count(resolved_[first].out.type.width); ++panel) {
        tasks_.push_back({&resolved_[first], panel});
      }
    }
  }

  size_t scratch_floats() const override { return kJoined * (kTileFloats + term_floats_); }
  std::string_view name() const override { return kJoined == 1 ? "linear" : "gate and up"; }
  Bytes first_weights() const override { return tasks_.empty() ? Bytes() : panels_of(0)[0]; }
  void prefetch_afterwards(Bytes weights) override { afterwards_ = weights; }

  Work work(const Step& step) const override {
    Work total;
    for (const Resolved& one : resolved_)
      total += one.product.work(step.rows_of(one.product.in()).size(), one.out.type.width);
    return total;
  }

  void run(const Step& step, ThreadTeam::Member& member, float* scratch) override {
    member.for_each(tasks_.size(), [&](int64_t index) {
      const Task& task = tasks_[index];
      const Terms terms = expand_adapters(step, task, scratch);
      const Product& product = task.joined->product;
      product.run({0, step.rows_of(product.in()).size()}, panels_of(index), panels_of(index + 1),
                  scratch, [&](Range rows) { write_out(task, rows, terms, scratch); });
    });
  }

 private:
  static constexpr size_t kJoined = kActivation == Activation::kGatedSilu ? 2 : 1;

  // What adapters add to each row of each projection, or null.
  using Terms = std::array<const float*, kJoined>;

  struct Task {
    const Resolved* joined;
    int64_t panel;
  };

  std::array<Bytes, kJoined> panels_of(size_t index) const {
    std::array<Bytes, kJoined> panels{afterwards_};
    for (size_t i = 0; index < tasks_.size() && i < kJoined; ++i) {
      const Resolved& one = tasks_[index].joined[i];
      panels[i] = one.product.panel(one.weights, tasks_[index].panel);
    }
    return panels;
  }

  Terms expand_adapters(const Step& step, const Task& task, float* scratch) const {
    Terms terms{};
    for (size_t i = 0; i < kJoined; ++i) {
      if (!task.joined[i].adapters.applies(step)) continue;
      float* const room = scratch + kJoined * kTileFloats + i * term_floats_;
      task.joined[i].adapters.expand(step, task.panel, room, scratch);
      terms[i] = room;
    }
    return terms;
  }

  void write_out(const Task& task, Range rows, const Terms& terms, float* sums) const {
    const Matrix& out = task.joined->out;
    const int64_t column = task.panel * kPanelWidth;
    const size_t width = std::min<size_t>(kPanelWidth, out.type.width - column);
    const size_t floats = rows.size() * kPanelWidth;
    for (size_t i = 0; i < kJoined; ++i) {
      float* const tile = sums + i * kTileFloats;
      if (const float* bias = task.joined[i].bias)
        kernels_.add_to_tile(tile, bias + column, rows.size(), width);
      if (terms[i] != nullptr)
        kernels_.add(tile, tile, terms[i] + rows.begin * kPanelWidth, floats);
    }
    if (kActivation == Activation::kGelu) kernels_.gelu(sums, sums, floats);
    if (kActivation == Activation::kGatedSilu)
      kernels_.gated_silu(sums, sums, sums + kTileFloats, floats);
    kernels_.store_tile(out.at(rows.begin, column), out.stride, out.type.dtype, sums, rows.size(),
                        width);
  }

  const KernelSet& kernels_;
  std::vector<Resolved> resolved_;
  size_t term_floats_;
  std::vector<Task> tasks_;
  Bytes afterwards_;
};

// `activated` takes the place of the ops' own outputs.
template <Activation kActivation>
void add_linear_stages(const StageContext& context, std::span<const Op> ops,
                       const Matrix* activated, Stages& stages) {
  Workspace workspace(context.workspace);
  std::vector<Resolved> resolved;
  std::vector<Adapters> adapters;
  for (const Op& op : ops) {
    const auto& linear = std::get<op::Linear>(op.operation);
    const Matrix& out = activated != nullptr ? *activated : context.output(op);
    resolved.emplace_back(context, Projection{context.input(op), linear, out});
    if (!linear.adapters.empty())
      resolved.back().adapters = adapters.emplace_back(context, op, workspace);
  }
  const bool has_adapters = !adapters.empty();
  if (has_adapters) stages.push_back(make_shrink(std::move(adapters)));
  stages.push_back(
      std::make_unique<LinearStage<kActivation>>(context, std::move(resolved), has_adapters));
}

}  // namespace

StagePtr make_projections(const StageContext& context, std::span<const Projection> projections) {
  std::vector<Resolved> resolved;
  for (const Projection& projection : projections) resolved.emplace_back(context, projection);
  return std::make_unique<LinearStage<Activation::kNone>>(context, std::move(resolved), false);
}

void add_linear(const StageContext& context, std::span<const Op> ops, Stages& stages) {
  add_linear_stages<Activation::kNone>(context, ops, nullptr, stages);
}

void add_activated_linear(const StageContext& context, std::span<const Op> ops, Stages& stages) {
  const Matrix* out = &context.output(ops.back());
  if (std::holds_alternative<op::Gelu>(ops.back().operation)) {
    add_linear_stages<Activation::kGelu>(context, ops.first(1), out, stages);
  } else {
    add_linear_stages<Activation::kGatedSilu>(context, ops.first(2), out, stages);
  }
}

size_t linear_workspace(const Program& program, std::span<const Op> ops) {
  Workspace workspace;
  for (const Op& op : ops) {
    if (std::holds_alternative<op::Linear>(op.operation))
      Adapters::take_room(program, op, workspace);
  }
  return workspace.bytes();
}

}  // namespace lockstep::cpu
