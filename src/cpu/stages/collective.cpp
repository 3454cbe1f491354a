#include <vector>

#include "base/error.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

TensorView view_of(const Matrix& matrix, int64_t rows) {
  const auto stride = static_cast<int64_t>(matrix.stride / size_of(matrix.type.dtype));
  return {matrix.data, matrix.type.dtype, {rows, matrix.type.width}, {stride, 1}};
}

// The thread that launched the program talks to the backend, while the others wait.
class CollectiveStage : public Stage {
 public:
  CollectiveStage(const StageContext& context, const Op& op)
      : group_(*context.group),
        operation_(op.operation),
        in_(context.input(op)),
        out_(context.output(op)),
        inputs_(group_.size()),
        outputs_(group_.size()) {}

  void run(const Step& step, ThreadTeam::Member& member, float* /*scratch*/) override {
    if (member.index() != 0) return;
    const TensorView in = view_of(in_, step.rows_of(in_).size());
    const TensorView out = view_of(out_, step.rows_of(out_).size());
    if (const auto* gather = std::get_if<op::AllGather>(&operation_)) {
      group_.all_gather(split_columns(out, gather->widths), in);
    } else if (const auto* exchange = std::get_if<op::AllToAll>(&operation_)) {
      group_.all_to_all(split_columns(out, exchange->widths), split_rows(in));
    } else {
      group_.all_reduce(out, in, ReduceOp::kSum);
    }
  }

 private:
  std::span<const TensorView> split_columns(const TensorView& out,
                                            std::span<const int64_t> widths) {
    int64_t column = 0;
    for (size_t rank = 0; rank < widths.size(); column += widths[rank++]) {
      outputs_[rank] = out.narrow(1, column, widths[rank]);
    }
    return outputs_;
  }

  std::span<const TensorView> split_rows(const TensorView& in) {
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range rows = even_share(in.shape[0], group_.size(), rank);
      inputs_[rank] = in.narrow(0, rows.begin, rows.size());
    }
    return inputs_;
  }

  Backend& group_;
  Operation operation_;
  Matrix in_;
  Matrix out_;
  std::vector<TensorView> inputs_;
  std::vector<TensorView> outputs_;
};

}  // namespace

StagePtr make_collective(const StageContext& context, const Op& op) {
  check_invariant(context.group != nullptr, "a program with collectives has a group");
  return std::make_unique<CollectiveStage>(context, op);
}

}  // namespace lockstep::cpu
