// Routing and experts, with no read by the host. Ranks cannot learn in time how many rows each
// expert gets, so every rank sees all rows, and results travel back in messages of the largest
// size.

#include <numeric>

#include "kernels/experts.h"
#include "program/ops.h"

namespace lockstep::gpu {
namespace {

int sum_of(std::span<const int64_t> counts) {
  return static_cast<int>(std::reduce(counts.begin(), counts.end()));
}

class ExpertsStage {
 public:
  ExpertsStage(Lowering& l, const Op& op, const op::Experts& experts)
      : driver_(&l.driver()),
        rows_(l.rows(*op.output)),
        rank_(experts.rank),
        run_size_(static_cast<int>(experts.inner_widths.size())),
        ranks_(run_size_ * static_cast<int>(experts.slot_counts.size())),
        top_k_(l.input(op, 1).width / 2),
        round_rows_(ceil_div(l.program().max_rows, ranks_)),
        max_choices_(round_rows_ * ranks_ * top_k_) {
    if (ranks_ > 1) prepare_exchanges(l, op, experts);
    prepare_sorting(l, op, experts);
    prepare_products(l, op, experts);
    prepare_combining(l, op, experts);
  }

  // Several replicas' rows may take several rounds, so that memory does not grow with their number.
  void operator()(const Extent& extent) const {
    const int own_rows = rows_.bound(extent);
    for (int first = 0; first < own_rows; first += round_rows_)
      run_round(first, lesser(own_rows - first, round_rows_));
  }

 private:
  struct Exchanges {
    Backend* group;
    Backend* run;
    ChoicePacking packing;
    Matrix packed;  // A row has the input, and then the experts as floats.
    SharedColumns inputs;
    SharedColumns inner;
    SharedColumns results;
  };

  static Matrix routes_in(const Matrix& packed, int input_width, int top_k) {
    return {packed.data + sizeof(Bf16) * padded(input_width), packed.stride / 2, top_k};
  }

  void prepare_exchanges(Lowering& l, const Op& op, const op::Experts& experts) {
    const Matrix x = l.input(op);
    const Matrix packed = l.workspace<Bf16>(round_rows_, x.stride + 2 * top_k_);
    std::vector<int64_t> outer_widths(ranks_);
    for (int rank = 0; rank < ranks_; ++rank)
      outer_widths[rank] = experts.outer_widths[rank % run_size_];
    exchanges_.emplace(Exchanges{
        l.use_group(l.options().expert_group),
        l.options().expert_run,
        {.own = rows_.range(),
         .x = x,
         .routes = l.input(op, 1),
         .packed_x = packed,
         .packed_routes = routes_in(packed, x.width, top_k_)},
        packed,
        {l, std::vector<int64_t>(ranks_, packed.width), 1, sizeof(Bf16), round_rows_},
        {l, experts.inner_widths, experts.inner_widths.size(), sizeof(Bf16),
         run_size_ > 1 ? max_choices_ : 0},
        {l, outer_widths, experts.outer_widths.size(), sizeof(float), max_choices_ / ranks_}});
  }

  void prepare_sorting(Lowering& l, const Op& op, const op::Experts& experts) {
    const std::span<const int64_t> counts = experts.slot_counts;
    const RowRange own_slots{sum_of(counts.first(rank_ / run_size_)),
                             static_cast<int>(experts.slots.size())};
    sorting_ = {.batch = l.batch(),
                .rows = exchanges_ ? nullptr : rows_.range(),
                .routes = exchanges_
                              ? routes_in(exchanges_->inputs.stacked(), l.input(op).width, top_k_)
                              : l.input(op, 1),
                .top_k = top_k_,
                .experts = experts.experts,
                .slots = sum_of(counts),
                .own_slots = own_slots,
                .placement = l.address<int32_t>(experts.placement),
                .load = l.address<int64_t>(experts.load),
                .slot_of_choice = l.workspace<int32_t>(max_choices_),
                .sorted_choices = l.workspace<int32_t>(max_choices_),
                .job_list = l.workspace<RowJob>(most_jobs(max_choices_, own_slots.count, 0)),
                .jobs = l.workspace<RowJobs>(1)};
  }

  void prepare_products(Lowering& l, const Op& op, const op::Experts& experts) {
    const int hidden = l.input(op).width;
    own_inner_ = l.workspace<Bf16>(max_choices_, experts.inner_widths[rank_ % run_size_]);
    const Matrix inner =
        run_size_ > 1 ? l.workspace<Bf16>(max_choices_, sum_of(experts.inner_widths)) : own_inner_;
    results_ = l.workspace<float>(max_choices_, experts.outer_widths[rank_ % run_size_]);
    std::vector<Factor> ups;
    std::vector<Factor> downs;
    for (const op::Experts::Slot& slot : experts.slots) {
      ups.push_back({.matrix = l.matrix(slot.gate),
                     .bias = l.vector(slot.gate_bias),
                     .up = l.matrix(slot.up),
                     .up_bias = l.vector(slot.up_bias),
                     .out = own_inner_,
                     .depth = hidden});
      downs.push_back({.matrix = l.matrix(slot.down),
                       .bias = l.vector(slot.down_bias),
                       .out = results_,
                       .depth = inner.width});
    }
    for (size_t i = 0; i < experts.slots.size(); ++i) {
      ups[i].lead_rows = ups[i].up_lead_rows = experts.slots[i].gate.lead_rows;
      downs[i].lead_rows = experts.slots[i].down.lead_rows;
    }
    up_ = {.x = exchanges_ ? exchanges_->inputs.stacked() : l.input(op),
           .epilogue = Epilogue::kGated,
           .activation = activation_of(op),
           .table = l.table(ups),
           .table_width = own_inner_.width,
           .jobs = sorting_.jobs,
           .entries_per_input = top_k_};
    down_ = {
        .x = inner, .table = l.table(downs), .table_width = results_.width, .jobs = sorting_.jobs};
    if (!experts.slots.empty()) up_.coding = down_.coding = experts.slots[0].gate.coding;
  }

  void prepare_combining(Lowering& l, const Op& op, const op::Experts& experts) {
    std::vector<int32_t> run_of_slot;
    for (int32_t run = 0; run < std::ssize(experts.slot_counts); ++run)
      run_of_slot.insert(run_of_slot.end(), experts.slot_counts[run], run);
    combining_ = {.own = rows_.range(),
                  .routes = l.input(op, 1),
                  .run_of_slot = l.table(run_of_slot),
                  .run_size = run_size_,
                  .results = (exchanges_ ? exchanges_->results.stacked() : results_).row<float>(0),
                  .shares = exchanges_ ? exchanges_->results.table()
                                       : l.table(std::vector{Share{.width = results_.width}}),
                  .out = l.output(op)};
  }

  // For `count` of each rank's own rows.
  void run_round(int first, int count) const {
    const int choices = count * ranks_ * top_k_;
    if (exchanges_) {
      ChoicePacking packing = exchanges_->packing;
      packing.first = first;
      packing.count = count;
      pack_choices(*driver_, packing);
      exchanges_->inputs.all_gather(*exchanges_->group, exchanges_->packed, count);
    }
    const int tile = guess_tile(*driver_, up_, ceil_div(choices, sorting_.slots));
    ChoiceSorting sorting = sorting_;
    sorting.row_bound = count * ranks_;
    sorting.tile_rows = kTiles[tile].rows;
    sort_choices(*driver_, sorting);

    const int jobs = most_jobs(choices, sorting_.own_slots.count, tile);
    multiply(*driver_, up_, tile, jobs);
    if (run_size_ > 1) {
      exchanges_->inner.all_gather(*exchanges_->run, own_inner_, choices);
      join_shares(*driver_, exchanges_->inner.join(choices, down_.x));
    }
    multiply(*driver_, down_, tile, jobs);
    if (exchanges_) exchanges_->results.all_to_all(*exchanges_->group, results_, count * top_k_);

    ChoiceCombining combining = combining_;
    combining.first = first;
    combining.count = count;
    combining.slot_of_choice = sorting_.slot_of_choice + rank_ * count * top_k_;
    combine_choices(*driver_, combining);
  }

  Driver* driver_;
  Rows rows_;
  int rank_;
  int run_size_;
  int ranks_;
  int top_k_;
  int round_rows_;
  int max_choices_;
  std::optional<Exchanges> exchanges_;
  ChoiceSorting sorting_;
  Matrix own_inner_;
  Matrix results_;
  Product up_;
  Product down_;
  ChoiceCombining combining_;
};

}  // namespace

void lower_op(Lowering& l, const Op& op, const op::Route& routing) {
  const Rows rows = l.rows(*op.output);
  const Routing argument{.rows = rows.range(),
                         .logits = l.input(op),
                         .out = l.output(op),
                         .bias = l.vector(routing.bias),
                         .score = routing.score,
                         .groups = routing.groups,
                         .kept_groups = routing.kept_groups,
                         .group_top = routing.group_top,
                         .normalises = routing.normalises,
                         .scale = routing.scale};
  l.add([=, &driver = l.driver()](const Extent& extent) {
    route(driver, argument, rows.bound(extent));
  });
}

void lower_op(Lowering& l, const Op& op, const op::Experts& experts) {
  l.add(ExpertsStage(l, op, experts));
}

}  // namespace lockstep::gpu
