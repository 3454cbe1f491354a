#pragma once

#include <lockstep/plugin/program.h>

#include "kernels/moves.h"

/// The kernels around the experts' products. A "choice" is a row's i-th expert, and has the number
/// row * top_k + i. Results are stored by that number, so the order of the work changes nothing.
namespace lockstep::gpu {

/// op::Route
struct Routing {
  const RowRange* rows = nullptr;
  Matrix logits;
  Matrix out;
  const float* bias = nullptr;
  op::Route::Score score = op::Route::Score::kSoftmax;
  int groups = 1;
  int kept_groups = 1;
  int group_top = 1;
  bool normalises = false;
  float scale = 1;
};

void route(Driver& driver, const Routing& routing, int rows);

/// Packs `count` of this rank's own rows for the others: each row's input, and then its experts.
/// Rows past the batch's choose none.
struct ChoicePacking {
  const RowRange* own = nullptr;
  int first = 0;
  int count = 0;
  Matrix x;
  Matrix routes;
  Matrix packed_x;
  Matrix packed_routes;
};

void pack_choices(Driver& driver, const ChoicePacking& packing);

/// Gives every choice a slot, alike on all ranks, and lists the work of this rank's slots.
struct ChoiceSorting {
  const DeviceBatch* batch = nullptr;
  const RowRange* rows = nullptr;  ///< Null for all of `row_bound`.
  int row_bound = 0;
  Matrix routes;
  int top_k = 0;
  int experts = 0;
  int slots = 0;
  RowRange own_slots;
  const int32_t* placement = nullptr;
  int64_t* load = nullptr;
  int tile_rows = 0;

  int32_t* slot_of_choice = nullptr;
  int32_t* sorted_choices = nullptr;
  RowJob* job_list = nullptr;
  RowJobs* jobs = nullptr;
};

void sort_choices(Driver& driver, const ChoiceSorting& sorting);

/// Adds up the results of `count` own rows, each in routing order.
struct ChoiceCombining {
  const RowRange* own = nullptr;
  int first = 0;
  int count = 0;
  Matrix routes;
  const int32_t* slot_of_choice = nullptr;  ///< From the first of these rows on.
  const int32_t* run_of_slot = nullptr;
  int run_size = 1;
  const float* results = nullptr;
  const Share* shares = nullptr;  ///< For each rank. Each has a row for each of these choices.
  Matrix out;
};

void combine_choices(Driver& driver, const ChoiceCombining& combining);

}  // namespace lockstep::gpu
