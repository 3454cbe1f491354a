#include <algorithm>
#include <vector>

#include "cpu/stages/product.h"

namespace lockstep::cpu {
namespace {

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
  Matrix out;
};

// A task is 32 outputs of `kJoined` consecutive projections: of one, or of a gate and its up.
template <size_t kJoined>
class LinearStage : public Stage {
 public:
  LinearStage(const StageContext& context, std::span<const Projection> projections)
      : kernels_(context.kernels) {
    for (const Projection& projection : projections) resolved_.emplace_back(context, projection);
    for (size_t first = 0; first < resolved_.size(); first += kJoined) {
      for (int64_t panel = 0; panel < panel_count(resolved_[first].out.type.width); ++panel) {
        tasks_.push_back({&resolved_[first], panel});
      }
    }
  }

  size_t scratch_floats() const override { return kJoined * kTileFloats; }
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
      const Product& product = task.joined->product;
      product.run({0, step.rows_of(product.in()).size()}, panels_of(index), panels_of(index + 1),
                  scratch, [&](Range rows) { write_out(task, rows, scratch); });
    });
  }

 private:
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

  void write_out(const Task& task, Range rows, float* sums) const {
    const Matrix& out = task.joined->out;
    const int64_t column = task.panel * kPanelWidth;
    const size_t width = std::min<size_t>(kPanelWidth, out.type.width - column);
    for (size_t i = 0; i < kJoined; ++i) {
      const float* bias = task.joined[i].bias;
      for (int64_t row = 0; bias != nullptr && row < rows.size(); ++row) {
        float* const sum = sums + i * kTileFloats + row * kPanelWidth;
        kernels_.add(sum, sum, bias + column, width);
      }
    }
    if constexpr (kJoined == 2) {
      kernels_.gated_silu(sums, sums, sums + kTileFloats, rows.size() * kPanelWidth);
    }
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kPanelWidth) {
      kernels_.store(out.at(row, column), out.type.dtype, sums, width);
    }
  }

  const KernelSet& kernels_;
  std::vector<Resolved> resolved_;
  std::vector<Task> tasks_;
  Bytes afterwards_;
};

Projection projection_of(const StageContext& context, const Op& op, const Matrix& out) {
  return {context.input(op), std::get<op::Linear>(op.operation), out};
}

}  // namespace

StagePtr make_projections(const StageContext& context, std::span<const Projection> projections) {
  return std::make_unique<LinearStage<1>>(context, projections);
}

StagePtr make_linear(const StageContext& context, std::span<const Op> ops) {
  std::vector<Projection> projections;
  for (const Op& op : ops) projections.push_back(projection_of(context, op, context.output(op)));
  return make_projections(context, projections);
}

StagePtr make_gated_linear(const StageContext& context, std::span<const Op> ops) {
  const Matrix& out = context.output(ops[2]);
  const Projection pair[] = {projection_of(context, ops[0], out),
                             projection_of(context, ops[1], out)};
  return std::make_unique<LinearStage<2>>(context, pair);
}

}  // namespace lockstep::cpu
