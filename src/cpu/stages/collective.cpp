#include <vector>

#include "base/error.h"
#include "cpu/stages/stage.h"

namespace lockstep::cpu {
namespace {

// The thread that launched the program talks to the backend, while the others wait.
class CollectiveStage : public Stage {
 public:
  CollectiveStage(const StageContext& context, const Op& op)
      : group_(*context.options.group),
        operation_(op.operation),
        in_(context.input(op)),
        out_(context.output(op)),
        row_shares_(group_.size()),
        column_shares_(group_.size()) {}

  std::string_view name() const override { return OpRecord::kCollective; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* /*scratch*/) override {
    const TensorView in = in_.view({0, launch.rows_of(in_).size()});
    const TensorView out = out_.view({0, launch.rows_of(out_).size()});
    // The input or the output has all the rows, so every rank skips an empty call alike.
    if (member.index() != 0 || in.shape[0] + out.shape[0] == 0) return;
    if (const auto* gather = std::get_if<op::AllGather>(&operation_)) {
      group_.all_gather(split_columns(out, gather->widths), in);
    } else if (const auto* exchange = std::get_if<op::AllToAll>(&operation_)) {
      group_.all_to_all(split_columns(out, exchange->widths), split_rows(in));
    } else if (std::holds_alternative<op::JoinRows>(operation_)) {
      group_.all_gather(split_rows(out), in);
    } else {
      group_.all_reduce(out, in, ReduceOp::kSum);
    }
  }

 private:
  std::span<const TensorView> split_columns(const TensorView& out,
                                            std::span<const int64_t> widths) {
    int64_t column = 0;
    for (size_t rank = 0; rank < widths.size(); column += widths[rank++]) {
      column_shares_[rank] = out.narrow(1, column, widths[rank]);
    }
    return column_shares_;
  }

  std::span<const TensorView> split_rows(const TensorView& all) {
    for (int rank = 0; rank < group_.size(); ++rank) {
      const Range rows = even_share(all.shape[0], group_.size(), rank);
      row_shares_[rank] = all.narrow(0, rows.begin, rows.size());
    }
    return row_shares_;
  }

  Backend& group_;
  Operation operation_;
  Matrix in_;
  Matrix out_;
  std::vector<TensorView> row_shares_;
  std::vector<TensorView> column_shares_;
};

}  // namespace

StagePtr make_collective(const StageContext& context, const Op& op) {
  check_invariant(context.options.group != nullptr, "a program with collectives has a group");
  return std::make_unique<CollectiveStage>(context, op);
}

}  // namespace lockstep::cpu
