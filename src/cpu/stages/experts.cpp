// The stages of op::Experts. A row's result from an expert doesn't depend on the rows beside it,
// and its owner adds the results in routing order, so the layout changes no bits.

#include <cstring>
#include <functional>
#include <numeric>

#include "cpu/stages/expert_dispatch.h"
#include "cpu/stages/product.h"

namespace lockstep::cpu {
namespace {

// See ExpertDispatch for the three orders. On one rank they are the same.
struct Buffers {
  Buffers(Workspace& workspace, const Program& program, const Op& op) {
    const auto& experts = std::get<op::Experts>(op.operation);
    const ExpertDispatch::Capacity rows(program, op);
    const ValueType& x = program.type(op.inputs[0]);
    const size_t part = experts.rank % experts.inner_widths.size();
    const Range columns = laid_end_to_end(experts.inner_widths)[part];
    const int64_t width = std::reduce(experts.inner_widths.begin(), experts.inner_widths.end());
    const bool is_quantized = x.dtype == Dtype::kI8;

    grouped = sent = workspace.take(rows.sent, x.dtype, x.width);
    inner_operand = inner =
        workspace.take(rows.arrived, is_quantized ? Dtype::kBF16 : x.dtype, width);
    own_inner = columns;
    if (is_quantized) inner_operand = workspace.take(rows.arrived, x.dtype, width);
    results = returned = workspace.take(rows.sent, Dtype::kF32, x.width);
    if (rows.arrived == rows.sent) return;
    arrived = workspace.take(rows.arrived, x.dtype, x.width);
    grouped = workspace.take(rows.arrived, x.dtype, x.width);
    results = workspace.take(rows.arrived, Dtype::kF32, experts.outer_widths[part]);
  }

  Matrix sent;
  Matrix arrived;
  Matrix grouped;
  Matrix inner;  // Grouped.
  Range own_inner;
  Matrix inner_operand;
  Matrix results;   // As they arrived.
  Matrix returned;  // As they were sent.
};

void copy_row(const Matrix& from, int64_t from_row, const Matrix& to, int64_t to_row) {
  std::memcpy(to.at(to_row, 0), from.at(from_row, 0), row_bytes(to.type.dtype, to.type.width));
}

// What the stages of one op share.
class Mixture {
 public:
  using Member = ThreadTeam::Member;

  Mixture(const StageContext& context, const Op& op, Workspace workspace)
      : kernels_(context.kernels),
        in_(context.input(op, 0)),
        routes_(context.input(op, 1)),
        out_(context.output(op)),
        buffers_(workspace, context.program, op),
        dispatch_(context, op) {}

  const Buffers& buffers() const { return buffers_; }
  const ExpertDispatch& dispatch() const { return dispatch_; }

  void plan(const Launch& launch, Member& member) {
    if (member.index() == 0) dispatch_.plan(routes_, launch.rows_of(out_));
  }

  void pack(const Launch& launch, Member& member) {
    const Range rows = launch.rows_of(out_);
    member.for_each(rows.size(), [&](int64_t row) {
      for (int64_t choice = 0; choice < dispatch_.top_k(); ++choice)
        copy_row(in_, rows.begin + row, buffers_.sent, dispatch_.sent_row(row, choice));
    });
  }

  void send(const Launch& /*launch*/, Member& member) {
    if (member.index() == 0) dispatch_.send(buffers_.sent, buffers_.arrived);
  }

  void group(const Launch& /*launch*/, Member& member) {
    member.for_each(dispatch_.grouped_rows(), [&](int64_t row) {
      copy_row(buffers_.arrived, dispatch_.arrived_row(row), buffers_.grouped, row);
    });
  }

  void gather_inner(const Launch& /*launch*/, Member& member) {
    if (member.index() == 0) dispatch_.gather_inner(buffers_.inner);
  }

  void quantize_inner(const Launch& /*launch*/, Member& member) {
    const Matrix& inner = buffers_.inner;
    member.for_each(dispatch_.grouped_rows(), [&](int64_t row) {
      kernels_.quantize(buffers_.inner_operand.row<Int8Block>(row), inner.at(row, 0),
                        inner.type.dtype, inner.type.width);
    });
  }

  void send_back(const Launch& /*launch*/, Member& member) {
    if (member.index() == 0) dispatch_.send_back(buffers_.results, buffers_.returned);
  }

  void combine(const Launch& launch, Member& member) {
    const Range rows = launch.rows_of(out_);
    member.for_each(rows.size(), [&](int64_t row) {
      const float* weights = routes_.row(rows.begin + row) + dispatch_.top_k();
      std::fill_n(out_.row(row), out_.type.width, 0.0F);
      for (int64_t choice = 0; choice < dispatch_.top_k(); ++choice) {
        kernels_.add_scaled(out_.row(row), buffers_.returned.row(dispatch_.sent_row(row, choice)),
                            weights[choice], out_.type.width);
      }
    });
  }

 private:
  const KernelSet& kernels_;
  Matrix in_;
  Matrix routes_;
  Matrix out_;
  Buffers buffers_;
  ExpertDispatch dispatch_;
};

class MixtureStage : public Stage {
 public:
  using Method = void (Mixture::*)(const Launch&, ThreadTeam::Member&);

  MixtureStage(std::shared_ptr<Mixture> mixture, Method method, std::string_view name)
      : mixture_(std::move(mixture)), method_(method), name_(name) {}

  std::string_view name() const override { return name_; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* /*scratch*/) override {
    std::invoke(method_, *mixture_, launch, member);
  }

 private:
  std::shared_ptr<Mixture> mixture_;
  Method method_;
  std::string_view name_;
};

// A grouped product: gate and up joined, or down. A task is 32 outputs of one slot that has rows.
template <size_t kJoined>
class GroupedStage : public Stage {
 public:
  struct Member {
    Weight op::Experts::Slot::* matrix;
    std::optional<Weight> op::Experts::Slot::* bias;
  };
  using Matrices = std::array<Member, kJoined>;

  GroupedStage(const StageContext& context, const op::Experts& experts, const Matrices& matrices,
               const ExpertDispatch& dispatch, const Matrix& in, const Matrix& out)
      : kernels_(context.kernels),
        dispatch_(dispatch),
        product_(context.kernels, in),
        out_(out),
        panels_(panel_count(out.type.width)),
        clamp_(experts.clamp) {
    for (const op::Experts::Slot& slot : experts.slots) {
      for (const auto [matrix, bias] : matrices) {
        weights_.emplace_back(context.memory.address((slot.*matrix).location), slot.*matrix);
        if (slot.*bias) biases_.push_back(context.vector(*(slot.*bias)));
      }
    }
  }

  size_t scratch_floats() const override {
    return kJoined * (kTileFloats + product_.room_floats(coding()));
  }
  std::string_view name() const override { return "experts"; }

  Work work(const Launch& /*launch*/) const override {
    Work total;
    for (const auto& group : dispatch_.groups())
      total += product_.work(group.rows.size(), kJoined * out_.type.width, coding());
    return total;
  }

  void run(const Launch& /*launch*/, ThreadTeam::Member& member, float* scratch) override {
    member.for_each(task_count(), [&](int64_t task) {
      product_.run(
          dispatch_.groups()[task / panels_].rows, panels_of(task), panels_of(task + 1), scratch,
          [&](Range rows) { write_out(task, rows, scratch); }, scratch + kJoined * kTileFloats);
    });
  }

 private:
  int64_t task_count() const { return std::ssize(dispatch_.groups()) * panels_; }

  // All of a layer's experts have the same.
  Coding coding() const { return weights_.empty() ? Coding::kNone : weights_.front().coding(); }

  std::array<Panel, kJoined> panels_of(int64_t task) const {
    std::array<Panel, kJoined> panels;
    for (size_t i = 0; task < task_count() && i < kJoined; ++i) {
      const int64_t slot = dispatch_.groups()[task / panels_].slot;
      panels[i] = weights_[slot * kJoined + i].panel(task % panels_);
    }
    return panels;
  }

  void activate(float* gate, const float* up, size_t count) const {
    if (!clamp_) return kernels_.gated_silu(gate, gate, up, count);
    kernels_.gated_clamped(gate, gate, up, clamp_->alpha, clamp_->limit, count);
  }

  // The last product writes its rows in the order in which they go back.
  void write_out(int64_t task, Range rows, float* sums) const {
    const int64_t column = task % panels_ * kPanelWidth;
    const size_t width = std::min<size_t>(kPanelWidth, out_.type.width - column);
    const int64_t slot = dispatch_.groups()[task / panels_].slot;
    for (size_t i = 0; i < kJoined && !biases_.empty(); ++i) {
      kernels_.add_to_tile(sums + i * kTileFloats, biases_[slot * kJoined + i] + column,
                           rows.size(), width);
    }
    if constexpr (kJoined == 2) activate(sums, sums + kTileFloats, rows.size() * kPanelWidth);
    for (int64_t row = rows.begin; row < rows.end; ++row, sums += kPanelWidth) {
      const int64_t out_row = kJoined == 2 ? row : dispatch_.arrived_row(row);
      kernels_.store(out_.at(out_row, column), out_.type.dtype, sums, width);
    }
  }

  const KernelSet& kernels_;
  const ExpertDispatch& dispatch_;
  Product product_;
  Matrix out_;
  int64_t panels_;
  std::optional<op::Experts::Clamp> clamp_;
  std::vector<PackedMatrix> weights_;
  std::vector<const float*> biases_;
};

}  // namespace

size_t workspace_bytes(const Program& program, const Op& op, const op::Experts& /*experts*/) {
  Workspace workspace;
  const Buffers buffers(workspace, program, op);
  return workspace.bytes();
}

void add_stages(const StageContext& context, const Op& op, const op::Experts& experts,
                Stages& stages) {
  using Slot = op::Experts::Slot;
  const auto mixture = std::make_shared<Mixture>(context, op, Workspace(context.workspace));
  const Buffers& buffers = mixture->buffers();
  const ExpertDispatch& dispatch = mixture->dispatch();
  const auto add = [&](MixtureStage::Method method, std::string_view name) {
    stages.push_back(std::make_unique<MixtureStage>(mixture, method, name));
  };

  add(&Mixture::plan, "dispatch");
  add(&Mixture::pack, "dispatch");
  if (dispatch.ranks() > 1) {
    add(&Mixture::send, OpRecord::kCollective);
    add(&Mixture::group, "dispatch");
  }
  stages.push_back(std::make_unique<GroupedStage<2>>(
      context, experts,
      GroupedStage<2>::Matrices{{{&Slot::gate, &Slot::gate_bias}, {&Slot::up, &Slot::up_bias}}},
      dispatch, buffers.grouped,
      buffers.inner.columns(buffers.own_inner.begin, buffers.own_inner.size())));
  if (experts.inner_widths.size() > 1) add(&Mixture::gather_inner, OpRecord::kCollective);
  if (buffers.inner_operand.type.dtype == Dtype::kI8) add(&Mixture::quantize_inner, "rowwise");
  stages.push_back(std::make_unique<GroupedStage<1>>(
      context, experts, GroupedStage<1>::Matrices{{{&Slot::down, &Slot::down_bias}}}, dispatch,
      buffers.inner_operand, buffers.results));
  if (dispatch.ranks() > 1) add(&Mixture::send_back, OpRecord::kCollective);
  add(&Mixture::combine, "dispatch");
}

}  // namespace lockstep::cpu
