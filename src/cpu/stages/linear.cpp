#include <algorithm>
#include <vector>

#include "cpu/runtime/prefetch.h"
#include "cpu/stages/adapters.h"

namespace lockstep::cpu {
namespace {

// Threads that split a prefill by rows, as the stages around do, keep their activations in their
// own caches. This many rows hide the cost of reading the weights once more.
constexpr int64_t kBlockRows = 256;

// What is applied to a tile of sums before it is stored.
enum class Activation : uint8_t { kNone, kGelu, kGatedSilu, kGatedGelu };

// A projection with its addresses resolved.
struct Resolved {
  Resolved(const StageContext& context, const Projection& projection)
      : product(context.kernels, projection.in),
        weights(context.memory.address(projection.linear.matrix.location),
                projection.linear.matrix),
        out(projection.out) {
    if (const auto& vector = projection.linear.bias)
      bias = context.memory.address<float>(vector->location);
  }

  Product product;
  PackedMatrix weights;
  const float* bias = nullptr;
  Adapters adapters;
  Matrix out;
};

// A column is 32 outputs of `kJoined` consecutive projections: of one, or of a gate and its up. A
// task is one column of a block of rows.
template <Activation kActivation>
class LinearStage : public Stage {
 public:
  LinearStage(const StageContext& context, std::vector<Resolved> resolved, bool has_adapters)
      : kernels_(context.kernels),
        threads_(context.threads),
        resolved_(std::move(resolved)),
        term_floats_(has_adapters ? context.program.max_rows * kPanelWidth : 0) {
    for (const Resolved& one : resolved_)
      room_floats_ = std::max(room_floats_, one.product.room_floats(one.weights.coding()));
    for (size_t first = 0; first < resolved_.size(); first += kJoined) {
      for (int64_t panel = 0; panel < panel_count(resolved_[first].out.type.width); ++panel) {
        columns_.push_back({&resolved_[first], panel});
      }
    }
  }

  size_t scratch_floats() const override {
    return kJoined * (kTileFloats + term_floats_ + room_floats_);
  }
  std::string_view name() const override { return kJoined == 1 ? "linear" : "gate and up"; }
  Bytes first_weights(int member) const override {
    const Range own = even_share(std::ssize(columns_), threads_, member);
    return own.empty() ? Bytes() : panels_of(own.begin)[0].bytes;
  }
  void prefetch_afterwards(const Stage& next) override { next_ = &next; }

  Work work(const Launch& launch) const override {
    Work total;
    for (const Resolved& one : resolved_) {
      total += one.product.work(launch.rows_of(one.product.in()).size(), one.out.type.width,
                                one.weights.coding());
    }
    return total;
  }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    const int64_t rows = launch.rows_of(resolved_[0].product.in()).size();
    const int64_t blocks = ceil_div(rows, kBlockRows);
    const int64_t columns = std::ssize(columns_);
    const int64_t last_own = even_share(blocks * columns, threads_, member.index()).end - 1;
    const Panels afterwards{
        Panel{next_ != nullptr ? next_->first_weights(member.index()) : Bytes()}};
    member.for_each(blocks * columns, [&](int64_t task) {
      const Range block = even_share(rows, blocks, task / columns);
      const Column& column = columns_[task % columns];
      const Panels next = task == last_own ? afterwards : panels_of((task + 1) % columns);
      const Terms terms = expand_adapters(launch, column, block, scratch);
      claim_outputs(column, block);
      const auto finish = [&](Range done) {
        write_out(column, done, terms, scratch);
        claim_outputs(column, {done.end, block.end});
      };
      column.joined->product.run(block, panels_of(task % columns), next, scratch, finish,
                                 scratch + kJoined * (kTileFloats + term_floats_));
    });
  }

 private:
  static constexpr size_t kJoined =
      kActivation == Activation::kGatedSilu || kActivation == Activation::kGatedGelu ? 2 : 1;

  // What adapters add to each row of each projection, or null.
  using Terms = std::array<const float*, kJoined>;

  using Panels = std::array<Panel, kJoined>;

  struct Column {
    const Resolved* joined;
    int64_t panel;
  };

  Panels panels_of(size_t index) const {
    Panels panels;
    for (size_t i = 0; i < kJoined; ++i)
      panels[i] = columns_[index].joined[i].weights.panel(columns_[index].panel);
    return panels;
  }

  Terms expand_adapters(const Launch& launch, const Column& column, Range rows,
                        float* scratch) const {
    Terms terms{};
    for (size_t i = 0; i < kJoined; ++i) {
      if (!column.joined[i].adapters.applies(launch)) continue;
      float* const room = scratch + kJoined * kTileFloats + i * term_floats_;
      column.joined[i].adapters.expand(launch, column.panel, rows, room, scratch);
      terms[i] = room;
    }
    return terms;
  }

  // An output's last panel may be narrower than the rest.
  static size_t width_of(const Column& column) {
    const int64_t left = column.joined->out.type.width - column.panel * kPanelWidth;
    return std::min<size_t>(kPanelWidth, left);
  }

  // Claims the cache lines of the next tile's outputs, which another core is likely to hold.
  static void claim_outputs(const Column& column, Range rows_left) {
    const Matrix& out = column.joined->out;
    const int64_t end = std::min(rows_left.end, rows_left.begin + kMaxTileRows);
    const size_t bytes = row_bytes(out.type.dtype, width_of(column));
    for (int64_t row = rows_left.begin; row < end; ++row)
      prefetch_for_writing(out.at(row, column.panel * kPanelWidth), bytes);
  }

  void write_out(const Column& column, Range rows, const Terms& terms, float* sums) const {
    const Matrix& out = column.joined->out;
    const int64_t first = column.panel * kPanelWidth;
    const size_t width = width_of(column);
    const size_t floats = rows.size() * kPanelWidth;
    for (size_t i = 0; i < kJoined; ++i) {
      float* const tile = sums + i * kTileFloats;
      if (const float* bias = column.joined[i].bias)
        kernels_.add_to_tile(tile, bias + first, rows.size(), width);
      if (terms[i] != nullptr)
        kernels_.add(tile, tile, terms[i] + rows.begin * kPanelWidth, floats);
    }
    if (kActivation == Activation::kGelu) kernels_.gelu(sums, sums, floats);
    if (kActivation == Activation::kGatedSilu)
      kernels_.gated_silu(sums, sums, sums + kTileFloats, floats);
    if (kActivation == Activation::kGatedGelu)
      kernels_.gated_gelu(sums, sums, sums + kTileFloats, floats);
    kernels_.store_tile(out.at(rows.begin, first), out.stride, out.type.dtype, sums, rows.size(),
                        width);
  }

  const KernelSet& kernels_;
  int threads_;
  std::vector<Resolved> resolved_;
  size_t term_floats_;
  size_t room_floats_ = 0;
  std::vector<Column> columns_;
  const Stage* next_ = nullptr;
};

// `activated` takes the place of the ops' own outputs.
template <Activation kActivation>
void add_linear_stages(const StageContext& context, OpGroup ops, const Matrix* activated,
                       Stages& stages) {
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

void add_linear(const StageContext& context, OpGroup ops, Stages& stages) {
  const Matrix* last = &context.output(ops.back());
  if (ops.back().is<op::Gelu>()) {
    add_linear_stages<Activation::kGelu>(context, ops.first(1), last, stages);
  } else if (ops.back().is<op::GatedSilu>()) {
    add_linear_stages<Activation::kGatedSilu>(context, ops.first(2), last, stages);
  } else if (ops.back().is<op::GatedGelu>()) {
    add_linear_stages<Activation::kGatedGelu>(context, ops.first(2), last, stages);
  } else {
    add_linear_stages<Activation::kNone>(context, ops, nullptr, stages);
  }
}

size_t linear_workspace(const Program& program, OpGroup ops) {
  Workspace workspace;
  for (const Op& op : ops) {
    if (op.is<op::Linear>()) Adapters::take_room(program, op, workspace);
  }
  return workspace.bytes();
}

}  // namespace lockstep::cpu
