// The ops that move values between ranks. Their messages have the extent's size, whatever the
// batch.

#include "program/ops.h"

namespace lockstep::gpu {
namespace {

// `adds` sums the shares, which then all have the same columns.
void add_gather(Lowering& l, const Op& op, std::span<const int64_t> widths, bool adds) {
  const SharedColumns shares(l, widths, adds ? 1 : widths.size(), l.element_bytes(*op.output),
                             l.program().max_rows);
  l.add([=, &driver = l.driver(), group = l.use_group(l.options().group), rows = l.rows(*op.output),
         in = l.input(op), out = l.output(op)](const Extent& extent) {
    shares.all_gather(*group, in, rows.bound(extent));
    ShareJoin join = shares.join(rows.bound(extent), out);
    join.rows = rows.range();
    join.adds = adds;
    join_shares(driver, join);
  });
}

}  // namespace

SharedColumns::SharedColumns(Lowering& l, std::span<const int64_t> widths, size_t period,
                             int element_bytes, int64_t max_rows)
    : element_bytes_(element_bytes) {
  Share next;
  for (const int64_t width : widths) {
    if (shares_.size() % period == 0) next.first_column = 0;
    next.width = static_cast<int32_t>(width);
    shares_.push_back(next);
    next = {next.first_column + next.width, 0, next.strides_before + padded(width)};
  }
  table_ = l.table(shares_);
  memory_ = l.workspace<std::byte>(max_rows * next.strides_before * element_bytes);
}

TensorView SharedColumns::message(std::byte* start, int64_t elements, const Backend& group) const {
  TensorView view = TensorView::contiguous(start, Dtype::kU8, {elements * element_bytes_});
  view.device = group.device();
  return view;
}

std::vector<TensorView> SharedColumns::arrivals(const Backend& group, int rows) const {
  std::vector<TensorView> views;
  views.reserve(shares_.size());
  for (const Share& share : shares_) {
    views.push_back(message(memory_ + share.offset(rows, 0) * element_bytes_,
                            int64_t{rows} * padded(share.width), group));
  }
  return views;
}

void SharedColumns::all_gather(Backend& group, const Matrix& own, int rows) const {
  group.all_gather(arrivals(group, rows), message(own.data, int64_t{rows} * own.stride, group));
}

void SharedColumns::all_to_all(Backend& group, const Matrix& own, int rows) const {
  const int64_t each = int64_t{rows} * own.stride;
  std::vector<TensorView> parts(shares_.size());
  for (size_t member = 0; member < parts.size(); ++member)
    parts[member] = message(own.data + member * each * element_bytes_, each, group);
  group.all_to_all(arrivals(group, rows), parts);
}

ShareJoin SharedColumns::join(int rows, const Matrix& to) const {
  return {.from = memory_,
          .shares = table_,
          .share_count = static_cast<int>(shares_.size()),
          .share_rows = rows,
          .element_bytes = element_bytes_,
          .to = to};
}

void lower_op(Lowering& l, const Op& op, const op::AllReduce& /*reduce*/) {
  add_gather(l, op, std::vector<int64_t>(l.program().group_size, l.input(op).width), true);
}

void lower_op(Lowering& l, const Op& op, const op::AllGather& gather) {
  add_gather(l, op, gather.widths, false);
}

void lower_op(Lowering& l, const Op& op, const op::AllToAll& exchange) {
  const Rows all = l.rows(op.inputs[0]);
  const Rows own = l.rows(*op.output);
  const int max_own = ceil_div(l.program().max_rows, own.sharers);
  const RowMove spread{.batch = l.batch(),
                       .rows = all.range(),
                       .kind = RowMove::Kind::kSpread,
                       .from = l.input(op),
                       .to = l.workspace<float>(int64_t{max_own} * own.sharers, l.input(op).width),
                       .ranks = own.sharers};
  const SharedColumns shares(l, exchange.widths, exchange.widths.size(), sizeof(float), max_own);
  l.add([=, &driver = l.driver(), group = l.use_group(l.options().group),
         out = l.output(op)](const Extent& extent) {
    RowMove move = spread;
    move.rank_rows = own.bound(extent);
    move_rows(driver, move, all.bound(extent));
    shares.all_to_all(*group, move.to, move.rank_rows);
    ShareJoin join = shares.join(move.rank_rows, out);
    join.rows = own.range();
    join_shares(driver, join);
  });
}

void lower_op(Lowering& l, const Op& op, const op::JoinRows& /*join*/) {
  const Rows own = l.rows(op.inputs[0]);
  const Rows all = l.rows(*op.output);
  const Matrix in = l.input(op);
  const SharedColumns shares(l, std::vector<int64_t>(own.sharers, in.width), 1, sizeof(float),
                             ceil_div(l.program().max_rows, own.sharers));
  const RowMove collect{.batch = l.batch(),
                        .rows = all.range(),
                        .kind = RowMove::Kind::kCollect,
                        .from = shares.stacked(),
                        .to = l.output(op),
                        .ranks = own.sharers};
  l.add([=, &driver = l.driver(), group = l.use_group(l.options().group)](const Extent& extent) {
    RowMove move = collect;
    move.rank_rows = own.bound(extent);
    shares.all_gather(*group, in, move.rank_rows);
    move_rows(driver, move, all.bound(extent));
  });
}

}  // namespace lockstep::gpu
