#pragma once

#include <vector>

#include "cpu/stages/stage.h"

namespace lockstep::cpu {

/// Sends the rows of one op::Experts to their experts, and brings the results back. A row travels
/// once for each expert that it has chosen, and has a place in three orders:
///
/// - sent: this rank's rows, by slot;
/// - arrived: the rows for this rank's slots, by sender and then by slot;
/// - grouped: the same rows by slot and then by sender, so that each slot is one matrix product.
///
/// One thread calls the methods that are not const. None allocates.
class ExpertDispatch {
 public:
  struct Group {
    int64_t slot = 0;  ///< Among this rank's.
    Range rows;
  };

  struct Capacity {
    Capacity(const Program& program, const Op& op);

    int64_t sent;
    int64_t arrived;
  };

  ExpertDispatch(const StageContext& context, const Op& op);

  int ranks() const { return ranks_; }
  int64_t top_k() const { return top_k_; }

  /// Gives each choice of these rows a slot, and tells all ranks. Collective.
  void plan(const Matrix& routes, Range rows);
  /// Of a choice of a row, counted from the first that was planned.
  int32_t sent_row(int64_t row, int64_t choice) const { return sent_rows_[row * top_k_ + choice]; }
  int32_t arrived_row(int64_t grouped_row) const { return arrived_rows_[grouped_row]; }
  /// The slots that have rows.
  std::span<const Group> groups() const { return groups_; }
  int64_t grouped_rows() const { return groups_.empty() ? 0 : groups_.back().rows.end; }

  /// These three are collective.
  void send(const Matrix& sent, const Matrix& arrived);
  /// Fills in the columns of the other ranks that hold parts of these slots.
  void gather_inner(const Matrix& grouped);
  /// `arrived` has this rank's columns, and `sent` gets all.
  void send_back(const Matrix& arrived, const Matrix& sent);

 private:
  void index_copies();
  void choose_slots(const Matrix& routes, Range rows);
  void order_sent(int64_t choices);
  void order_arrived();
  void cut_views(const Matrix& sent, const Matrix& arrived);
  int32_t* counts_of(int rank) { return &counts_[rank * slots_]; }

  Backend* group_;  // These two may be null on a single rank.
  Backend* run_;
  const int32_t* placement_;
  int64_t* load_;
  int rank_;
  int ranks_;
  int64_t top_k_;
  int64_t slots_;
  std::vector<Range> run_slots_;
  std::vector<Range> inner_columns_;
  std::vector<Range> outer_columns_;

  // The slots of an expert form a ring, and its rows take them in turn.
  std::vector<int32_t> next_copy_;
  std::vector<int32_t> turn_;
  int64_t launches_ = 0;

  std::vector<int32_t> counts_;       // [rank, slot]
  std::vector<int32_t> sent_starts_;  // Of each slot, and the end.
  std::vector<int32_t> sent_rows_;
  std::vector<int32_t> arrived_starts_;  // Of each sender, and the end.
  std::vector<int32_t> arrived_rows_;
  std::vector<int32_t> cursors_;
  std::vector<Group> groups_;
  std::vector<TensorView> sent_views_;
  std::vector<TensorView> arrived_views_;
};

}  // namespace lockstep::cpu
