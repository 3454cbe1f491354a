#include "cpu/stages/expert_dispatch.h"

#include <numeric>
#include <utility>

namespace lockstep::cpu {
namespace {

const op::Experts& experts_of(const Op& op) { return std::get<op::Experts>(op.operation); }

}  // namespace

// At worst every rank's rows choose only experts of this one.
ExpertDispatch::Capacity::Capacity(const Program& program, const Op& op)
    : sent(ceil_div(program.max_rows, program.group_size) * program.type(op.inputs[1]).width / 2) {
  const op::Experts& experts = experts_of(op);
  arrived = sent * std::ssize(experts.slot_counts) * std::ssize(experts.inner_widths);
}

ExpertDispatch::ExpertDispatch(const StageContext& context, const Op& op)
    : group_(context.options.expert_group),
      run_(context.options.expert_run),
      placement_(context.memory.address<int32_t>(experts_of(op).placement)),
      load_(context.memory.address<int64_t>(experts_of(op).load)),
      rank_(experts_of(op).rank),
      ranks_(group_ != nullptr ? group_->size() : 1),
      top_k_(context.input(op, 1).type.width / 2),
      run_slots_(laid_end_to_end(experts_of(op).slot_counts)),
      inner_columns_(laid_end_to_end(experts_of(op).inner_widths)),
      outer_columns_(laid_end_to_end(experts_of(op).outer_widths)),
      turn_(experts_of(op).experts),
      arrived_starts_(ranks_ + 1),
      sent_views_(ranks_),
      arrived_views_(ranks_) {
  slots_ = run_slots_.back().end;
  const Capacity capacity(context.program, op);
  next_copy_.resize(slots_);
  counts_.resize(ranks_ * slots_);
  sent_starts_.resize(slots_ + 1);
  sent_rows_.resize(capacity.sent);
  arrived_rows_.resize(capacity.arrived);
  cursors_.resize(std::max<int64_t>(slots_, ranks_));
  groups_.reserve(slots_);
}

void ExpertDispatch::plan(const Matrix& routes, Range rows) {
  index_copies();
  choose_slots(routes, rows);
  order_sent(rows.size() * top_k_);
  if (ranks_ > 1) {
    for (int rank = 0; rank < ranks_; ++rank)
      arrived_views_[rank] = TensorView::contiguous(counts_of(rank), Dtype::kI32, {slots_});
    group_->all_gather(arrived_views_, arrived_views_[rank_]);
  }
  for (size_t i = 0; i < counts_.size(); ++i) load_[i % slots_] += counts_[i];
  order_arrived();
}

// Which copy gets a row changes no bits. Ranks and steps start at different ones, so that even
// single rows are spread.
void ExpertDispatch::index_copies() {
  std::ranges::fill(turn_, -1);
  for (int32_t slot = 0; slot < slots_; ++slot) {
    int32_t& first = turn_[placement_[slot]];
    next_copy_[slot] = first < 0 ? slot : std::exchange(next_copy_[first], slot);
    if (first < 0) first = slot;
  }
  ++launches_;
  for (int32_t& turn : turn_) {
    int64_t copies = 1;
    for (int32_t slot = next_copy_[turn]; slot != turn; slot = next_copy_[slot]) ++copies;
    for (int64_t skip = (launches_ + rank_) % copies; skip > 0; --skip) turn = next_copy_[turn];
  }
}

// Leaves each choice's slot where its sent row will be.
void ExpertDispatch::choose_slots(const Matrix& routes, Range rows) {
  int32_t* const counts = counts_of(rank_);
  std::fill_n(counts, slots_, 0);
  auto slot = sent_rows_.begin();
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    for (const float expert : std::span(routes.row(row), top_k_)) {
      int32_t& turn = turn_[static_cast<size_t>(expert)];
      *slot = std::exchange(turn, next_copy_[turn]);
      ++counts[*slot++];
    }
  }
}

void ExpertDispatch::order_sent(int64_t choices) {
  std::partial_sum(counts_of(rank_), counts_of(rank_) + slots_, sent_starts_.begin() + 1);
  std::copy_n(sent_starts_.begin(), slots_, cursors_.begin());
  for (int32_t& entry : std::span(sent_rows_).first(choices)) entry = cursors_[entry]++;
}

void ExpertDispatch::order_arrived() {
  const Range own = run_slots_[rank_ / inner_columns_.size()];
  for (int sender = 0; sender < ranks_; ++sender) {
    const int32_t* counts = counts_of(sender);
    cursors_[sender] = arrived_starts_[sender];
    arrived_starts_[sender + 1] =
        std::reduce(counts + own.begin, counts + own.end, cursors_[sender]);
  }
  groups_.clear();
  int64_t row = 0;
  for (int64_t slot = own.begin; slot < own.end; ++slot) {
    const int64_t first = row;
    for (int sender = 0; sender < ranks_; ++sender) {
      for (int32_t i = 0; i < counts_of(sender)[slot]; ++i)
        arrived_rows_[row++] = cursors_[sender]++;
    }
    if (row > first) groups_.push_back({slot - own.begin, {first, row}});
  }
}

void ExpertDispatch::cut_views(const Matrix& sent, const Matrix& arrived) {
  for (int rank = 0; rank < ranks_; ++rank) {
    const Range slots = run_slots_[rank / inner_columns_.size()];
    sent_views_[rank] = sent.view({sent_starts_[slots.begin], sent_starts_[slots.end]});
    arrived_views_[rank] = arrived.view({arrived_starts_[rank], arrived_starts_[rank + 1]});
  }
}

void ExpertDispatch::send(const Matrix& sent, const Matrix& arrived) {
  cut_views(sent, arrived);
  group_->all_to_all(arrived_views_, sent_views_);
}

void ExpertDispatch::gather_inner(const Matrix& grouped) {
  const std::span parts = std::span(arrived_views_).first(run_->size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const Range columns = inner_columns_[i];
    parts[i] = grouped.columns(columns.begin, columns.size()).view({0, grouped_rows()});
  }
  run_->all_gather(parts, parts[run_->rank()]);
}

void ExpertDispatch::send_back(const Matrix& arrived, const Matrix& sent) {
  cut_views(sent, arrived);
  for (int rank = 0; rank < ranks_; ++rank) {
    const Range columns = outer_columns_[rank % outer_columns_.size()];
    sent_views_[rank] = sent_views_[rank].narrow(1, columns.begin, columns.size());
  }
  group_->all_to_all(sent_views_, arrived_views_);
}

}  // namespace lockstep::cpu
