// The ops that keep a state for each sequence. They work on copies of the batch's slots.

#include <algorithm>

#include "ops/ops.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

struct NewSlots {
  at::Tensor slots;  // Undefined if there are none.
};

// [slots, floats], with those of new sequences cleared.
at::Tensor open_states(Launch& launch, const RecurrentState& state, int64_t floats) {
  const at::Tensor all = launch.memory.items(state.location, at::kFloat, {});
  const auto stride = static_cast<int64_t>(state.slot_stride / sizeof(float));
  const at::Tensor slots =
      all.as_strided({(all.size(0) - floats) / stride + 1, floats}, {stride, 1});
  const NewSlots& fresh = launch.once({}, [&] {
    std::vector<int64_t> list;
    for (const Chunk& chunk : launch.batch.chunks) {
      if (chunk.position == 0) list.push_back(chunk.state);
    }
    return NewSlots{list.empty() ? at::Tensor() : launch.accelerator.upload(list)};
  });
  return fresh.slots.defined() ? slots.index_fill_(0, fresh.slots, 0) : slots;
}

// Indices into a history, which has the batch's rows and then each chunk's kept ones, oldest first.
struct Taps {
  at::Tensor slots;
  at::Tensor earlier;  // [kept, rows]: what each row's taps read, besides the row itself.
  at::Tensor kept;     // For each chunk, what it keeps from now on.
};

Taps plan_taps(const Launch& launch, int64_t kept) {
  const int64_t rows = launch.batch.rows();
  std::vector<int64_t> slots;
  std::vector<int64_t> earlier(kept * rows);
  std::vector<int64_t> last;
  for (const Chunk& chunk : launch.batch.chunks) {
    slots.push_back(chunk.state);
    const int64_t end_of_kept = rows + kept * std::ssize(slots);
    const auto place = [&](int64_t row) { return row + (row < 0 ? end_of_kept : chunk.first_row); };
    for (int64_t tap = 0; tap < kept; ++tap) {
      for (int64_t row = 0; row < chunk.rows; ++row)
        earlier[tap * rows + chunk.first_row + row] = place(row - kept + tap);
      last.push_back(place(chunk.rows - kept + tap));
    }
  }
  const Accelerator& device = launch.accelerator;
  return {device.upload(slots), device.upload(earlier).view({kept, rows}), device.upload(last)};
}

// Some sequences' next rows, padded to one number with a row of zeros that follows the batch's.
struct Round {
  at::Tensor slots;
  at::Tensor rows;  // Of each sequence in turn.
};

// The chunks come longest first. Padding may double a round's rows.
void plan_rounds_from(const Launch& launch, std::span<const Chunk> chunks, int64_t done,
                      int64_t most_rows, std::vector<Round>& rounds) {
  const auto left = [&](size_t i) {
    return i < chunks.size() ? std::min(chunks[i].rows - done, most_rows) : 0;
  };
  for (size_t next = 0; left(next) > 0;) {
    const int64_t length = left(next);
    std::vector<int64_t> slots;
    std::vector<int64_t> rows;
    for (; 2 * left(next) >= length && std::ssize(slots) < kStatesAtOnce; ++next) {
      slots.push_back(chunks[next].state);
      for (int64_t i = 0; i < length; ++i)
        rows.push_back(i < left(next) ? chunks[next].first_row + done + i : launch.batch.rows());
    }
    rounds.push_back({launch.accelerator.upload(slots), launch.accelerator.upload(rows)});
  }
}

std::vector<Round> plan_rounds(const Launch& launch) {
  constexpr int64_t kMostRows = 64;
  std::vector<Chunk> chunks(launch.batch.chunks.begin(), launch.batch.chunks.end());
  std::ranges::stable_sort(chunks, std::greater(), &Chunk::rows);
  std::vector<Round> rounds;
  for (int64_t done = 0; done < chunks.front().rows; done += kMostRows)
    plan_rounds_from(launch, chunks, done, kMostRows, rounds);
  return rounds;
}

// Each ends with the axes [value heads or rows, a head's width]. The gates' width is 1.
struct DeltaInputs {
  at::Tensor queries;
  at::Tensor keys;
  at::Tensor values;
  at::Tensor log_decays;
  at::Tensor betas;

  template <typename Change>
  DeltaInputs map(const Change& change) const {
    return {change(queries), change(keys), change(values), change(log_decays), change(betas)};
  }
};

DeltaInputs prepare_rows(const op::DeltaRule& rule, const Call& call) {
  const Memory& memory = call.launch.memory;
  const int64_t key_width = int64_t{rule.key_heads} * rule.key_dim;
  const auto unit_heads = [&](int64_t first) {
    const at::Tensor x =
        call.input().narrow(1, first, key_width).unflatten(1, {-1, 1, rule.key_dim});
    const at::Tensor unit = x * (x.square().sum(-1, true) + op::DeltaRule::kEpsilon).rsqrt();
    return unit.expand({-1, -1, rule.group_size, -1}).flatten(1, 2);
  };
  const at::Tensor steps = at::softplus(call.input(2) + elements_of(memory, rule.step_bias));
  return {unit_heads(0) / std::sqrt(rule.key_dim), unit_heads(key_width),
          call.input().slice(1, 2 * key_width).unflatten(1, {-1, rule.value_dim}),
          (-elements_of(memory, rule.log_rate).exp() * steps).unsqueeze(2),
          call.input(1).sigmoid().unsqueeze(2)};
}

// A round's rows at once. What each row writes depends linearly on what those before it wrote, so
// one triangular system gives them all. Returns the outputs and the new states.
std::pair<at::Tensor, at::Tensor> take_round(const DeltaInputs& in, const at::Tensor& states) {
  const int64_t length = in.keys.size(2);
  // From after row j to after row i. A difference of running sums would lose the small decays.
  const at::Tensor between =
      in.log_decays.expand({-1, -1, -1, length}).tril(-1).cumsum(2).exp().tril();
  const at::Tensor since_start = in.log_decays.cumsum(2).exp();
  const at::Tensor writes = at::linalg_solve_triangular(
      in.betas * between * in.keys.matmul(in.keys.mT()),
      in.betas * (in.values - since_start * in.keys.matmul(states)), /*upper=*/false, /*left=*/true,
      /*unitriangular=*/true);
  const at::Tensor until_end = between.slice(2, -1).mT();
  return {since_start * in.queries.matmul(states) +
              (between * in.queries.matmul(in.keys.mT())).matmul(writes),
          since_start.slice(2, -1) * states + (until_end * in.keys).mT().matmul(writes)};
}

}  // namespace

at::Tensor evaluate(const op::CausalConvolution& convolution, const Call& call) {
  Launch& launch = call.launch;
  std::vector<at::Tensor> inputs;
  std::vector<at::Tensor> kernels;
  for (size_t i = 0; i < convolution.kernels.size(); ++i) {
    inputs.push_back(call.input(i));
    kernels.push_back(elements_of(launch.memory, convolution.kernels[i]));
  }
  const at::Tensor x = at::cat(inputs, 1);
  const at::Tensor weights = at::cat(kernels).to(at::kFloat).t();
  const int64_t kept = convolution.taps() - 1;
  const at::Tensor sums = x * weights[kept];
  if (kept == 0) return at::silu(sums);

  const Taps& taps = launch.once({kept}, [&] { return plan_taps(launch, kept); });
  const at::Tensor states = open_states(launch, convolution.state, convolution.state_floats());
  const at::Tensor history = at::cat({x, states.index_select(0, taps.slots).view({-1, x.size(1)})});
  for (int64_t tap = 0; tap < kept; ++tap)
    sums.addcmul_(history.index_select(0, taps.earlier[tap]), weights[tap]);
  states.index_copy_(0, taps.slots, history.index_select(0, taps.kept).view({-1, states.size(1)}));
  return at::silu(sums);
}

at::Tensor evaluate(const op::DeltaRule& rule, const Call& call) {
  Launch& launch = call.launch;
  const int64_t heads = rule.value_heads();
  const at::Tensor slots = open_states(launch, rule.state, heads * rule.key_dim * rule.value_dim);
  const DeltaInputs all = prepare_rows(rule, call).map([](const at::Tensor& x) {
    return at::constant_pad_nd(x, {0, 0, 0, 0, 0, 1});
  });
  const at::Tensor output = all.values.new_empty(all.values.sizes());
  for (const Round& round : launch.once({}, [&] { return plan_rounds(launch); })) {
    const int64_t count = round.slots.size(0);
    const auto [results, states] = take_round(
        all.map([&](const at::Tensor& x) {
          return x.index_select(0, round.rows).unflatten(0, {count, -1}).transpose(1, 2);
        }),
        slots.index_select(0, round.slots).view({count, heads, rule.key_dim, rule.value_dim}));
    output.index_copy_(0, round.rows, results.transpose(1, 2).flatten(0, 1));
    slots.index_copy_(0, round.slots, states.flatten(1));
  }
  return output.slice(0, 0, -1).flatten(1);
}

}  // namespace lockstep::aten
