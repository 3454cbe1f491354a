// op::Experts. The rows that each slot gets are counted on the device, and that small table is all
// that the host reads of a layer: it gives the sizes of the exchange and of the products.

#include "arithmetic.h"
#include "ops/ops.h"
#include "views.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

// Consecutive slots whose rows are padded to one number, and go through one product.
struct SlotStack {
  int64_t first = 0;
  int64_t slots = 0;
  int64_t rows = 0;
};

// Padding, and idle slots in between, may double a stack's cost.
std::vector<SlotStack> stack_slots(const std::vector<int64_t>& rows) {
  constexpr int64_t kReadingCost = 64;  // The rows that take as long as a matrix takes to read.
  std::vector<SlotStack> stacks;
  int64_t unpadded = 0;
  for (int64_t slot = 0; slot < std::ssize(rows); ++slot) {
    if (rows[slot] == 0) continue;
    unpadded += rows[slot] + kReadingCost;
    if (!stacks.empty()) {
      SlotStack& last = stacks.back();
      const SlotStack wider{last.first, slot + 1 - last.first, std::max(last.rows, rows[slot])};
      if (wider.slots * (wider.rows + kReadingCost) <= 2 * unpadded) {
        last = wider;
        continue;
      }
    }
    stacks.push_back({slot, 1, rows[slot]});
    unpadded = rows[slot] + kReadingCost;
  }
  return stacks;
}

// A choice is one of a row's experts. Choices are sent in the order of their slots, and arrive by
// sender and then by slot.
class Mixture {
 public:
  Mixture(const op::Experts& experts, const Call& call)
      : experts_(experts),
        step_(call.launch),
        group_(*step_.options.expert_group),
        run_(*step_.options.expert_run),
        slots_(sum_of(experts.slot_counts)) {}

  // Returns each choice's result: [rows, top_k, width].
  at::Tensor run(const at::Tensor& x, const at::Tensor& chosen) {
    const at::Tensor slots = choose_slots(chosen.flatten());
    const at::Tensor order = slots.argsort(/*stable=*/true, /*dim=*/0);
    count_choices(slots);

    const at::Tensor sent = x.index_select(0, order.div(chosen.size(1), "floor"));
    const at::Tensor returned = send_back(compute(send(sent)));
    const at::Tensor in_order = at::empty_like(returned).index_copy_(0, order, returned);
    return in_order.unflatten(0, chosen.sizes());
  }

 private:
  // The copies of an expert take its rows in turn. Ranks and steps start at different ones, so that
  // even single rows are spread.
  at::Tensor choose_slots(const at::Tensor& chosen) const {
    const at::Tensor placement = step_.memory.tensor(experts_.placement, at::kInt, {slots_});
    const at::Tensor copies_so_far = (chosen.unsqueeze(1) == placement).cumsum(1);
    const int64_t start = step_.number + experts_.rank;
    const at::Tensor turns = at::arange(start, start + chosen.size(0), chosen.options());
    const at::Tensor copy = turns.remainder(copies_so_far.select(1, -1));
    return (copies_so_far <= copy.unsqueeze(1)).sum(1);
  }

  void count_choices(const at::Tensor& slots) {
    const at::Tensor all = at::zeros({group_.size(), slots_}, slots.options());
    all[experts_.rank].scatter_add_(0, slots, at::ones_like(slots));
    if (group_.size() > 1) {
      const auto rows = split_view(all, 0, std::vector<int64_t>(group_.size(), 1));
      group_.all_gather(rows, rows[experts_.rank]);
      group_.synchronize();  // An aborted call leaves numbers that must not be used as sizes.
    }
    step_.memory.tensor(experts_.load, at::kLong, {slots_}).add_(all.sum(0));
    const at::Tensor counts = all.cpu();
    by_run_ = counts.split_with_sizes(experts_.slot_counts, 1);
  }

  // [sender, own slot]
  const at::Tensor& own_counts() const { return by_run_[experts_.rank / run_.size()]; }

  std::vector<TensorView> by_sender(const at::Tensor& arrived) const {
    const at::Tensor rows = own_counts().sum(1);
    return split_view(arrived, 0, {rows.const_data_ptr<int64_t>(), by_run_.size() * run_.size()});
  }

  // All members of a run get the same rows.
  std::vector<TensorView> by_holder(const at::Tensor& sent) const {
    std::vector<int64_t> rows;
    rows.reserve(by_run_.size());
    for (const at::Tensor& counts : by_run_)
      rows.push_back(counts[experts_.rank].sum().item<int64_t>());
    std::vector<TensorView> views;
    for (const TensorView& view : split_view(sent, 0, rows))
      views.insert(views.end(), run_.size(), view);
    return views;
  }

  at::Tensor send(const at::Tensor& sent) const {
    if (group_.size() == 1) return sent;
    const at::Tensor arrived = sent.new_empty({own_counts().sum().item<int64_t>(), sent.size(1)});
    group_.all_to_all(by_sender(arrived), by_holder(sent));
    return arrived;
  }

  at::Tensor send_back(const at::Tensor& results) const {
    if (group_.size() == 1) return results;
    int64_t choices = 0;
    for (const at::Tensor& counts : by_run_) choices += counts[experts_.rank].sum().item<int64_t>();
    const at::Tensor returned = results.new_empty({choices, sum_of(experts_.outer_widths)});
    std::vector<TensorView> parts = by_holder(returned);
    int64_t column = 0;
    for (size_t holder = 0; holder < parts.size(); ++holder) {
      const size_t member = holder % run_.size();
      if (member == 0) column = 0;
      parts[holder] = parts[holder].narrow(1, column, experts_.outer_widths[member]);
      column += experts_.outer_widths[member];
    }
    group_.all_to_all(parts, by_sender(results));
    return returned;
  }

  // This rank's columns of each arrival's result.
  at::Tensor compute(const at::Tensor& arrived) const {
    if (arrived.size(0) == 0)
      return arrived.new_empty({0, experts_.outer_widths[run_.rank()]}, at::kFloat);
    const at::Tensor rows = own_counts().sum(0);
    const std::vector<SlotStack> stacks = stack_slots(
        {rows.const_data_ptr<int64_t>(), rows.const_data_ptr<int64_t>() + rows.numel()});
    const auto [sources, places] = pad(stacks);

    using Slot = op::Experts::Slot;
    const at::Tensor x = arrived.index_select(0, sources);
    at::Tensor inner = activate(multiply(x, stacks, &Slot::gate, &Slot::gate_bias),
                                multiply(x, stacks, &Slot::up, &Slot::up_bias));
    const bool is_int8 = experts_.slots.front().down.dtype == Dtype::kI8;
    inner = gather_columns(inner.to(is_int8 ? at::kBFloat16 : x.scalar_type()));
    if (is_int8) inner = round_to_int8(inner);
    return multiply(inner, stacks, &Slot::down, &Slot::down_bias).index_select(0, places);
  }

  at::Tensor activate(const at::Tensor& gate, const at::Tensor& up) const {
    if (!experts_.clamp) return at::silu(gate) * up;
    const auto [alpha, limit] = *experts_.clamp;
    const at::Tensor g = gate.clamp_max(limit);
    return g * (g * alpha).sigmoid_() * up.clamp(-limit, limit).add_(1);
  }

  // The arrival for each row of the stacks, and the reverse. Padding repeats the first arrival.
  std::pair<at::Tensor, at::Tensor> pad(const std::vector<SlotStack>& stacks) const {
    std::vector<int64_t> next_row(experts_.slots.size());
    int64_t padded_rows = 0;
    for (const SlotStack& stack : stacks) {
      for (int64_t i = 0; i < stack.slots; ++i, padded_rows += stack.rows)
        next_row[stack.first + i] = padded_rows;
    }
    std::vector<int64_t> sources(padded_rows);
    std::vector<int64_t> places;
    const auto counts = own_counts().accessor<int64_t, 2>();
    for (int64_t sender = 0; sender < counts.size(0); ++sender) {
      for (int64_t slot = 0; slot < counts.size(1); ++slot) {
        for (int64_t i = 0; i < counts[sender][slot]; ++i) {
          sources[next_row[slot]] = std::ssize(places);
          places.push_back(next_row[slot]++);
        }
      }
    }
    return {step_.accelerator.upload(sources), step_.accelerator.upload(places)};
  }

  at::Tensor multiply(const at::Tensor& padded, const std::vector<SlotStack>& stacks,
                      Weight op::Experts::Slot::* which,
                      std::optional<Weight> op::Experts::Slot::* bias) const {
    std::vector<at::Tensor> products;
    int64_t row = 0;
    for (const auto& [first, slots, rows] : stacks) {
      std::vector<Weight> matrices(slots);
      std::vector<at::Tensor> biases;
      for (int64_t i = 0; i < slots; ++i) {
        const op::Experts::Slot& slot = experts_.slots[first + i];
        matrices[i] = slot.*which;
        if (slot.*bias) biases.push_back(elements_of(step_.memory, *(slot.*bias)));
      }
      const at::Tensor x = padded.narrow(0, row, slots * rows).unflatten(0, {slots, rows});
      const at::Tensor product = multiply_each(step_.memory, x, matrices);
      if (!biases.empty()) product.add_(at::stack(biases).unsqueeze(1));
      products.push_back(product.flatten(0, 1));
      row += slots * rows;
    }
    return products.size() == 1 ? products.front() : at::cat(products);
  }

  at::Tensor gather_columns(const at::Tensor& own) const {
    if (run_.size() == 1) return own;
    const at::Tensor all = own.new_empty({own.size(0), sum_of(experts_.inner_widths)});
    run_.all_gather(split_view(all, 1, experts_.inner_widths), view_of(own));
    return all;
  }

  const op::Experts& experts_;
  const Launch& step_;
  Backend& group_;
  Backend& run_;
  int64_t slots_;
  std::vector<at::Tensor> by_run_;  // On the host: each run's [sender, slot] of the counts.
};

}  // namespace

at::Tensor evaluate(const op::Experts& experts, const Call& call) {
  const auto [first, count] = call.launch.rows_of(call.output_type());
  const std::vector<at::Tensor> routes = call.input(1).narrow(0, first, count).chunk(2, 1);
  const at::Tensor results =
      Mixture(experts, call).run(call.input(0).narrow(0, first, count), routes[0].to(at::kLong));
  return (results * routes[1].unsqueeze(2)).sum(1);
}

}  // namespace lockstep::aten
