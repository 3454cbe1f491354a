// The gated delta rule takes a chunk's rows one by one, so that prefill and decoding are the same
// arithmetic. Its speed comes from keeping that chain short: a first kernel does all that needs no
// state, and the second spreads each head over several multiprocessors, with S in registers.

#include <lockstep/plugin/program.h>
#include <lockstep/plugin/scalar_math.h>

#include "kernels/arithmetic.h"
#include "kernels/recurrent.h"

namespace lockstep::gpu {
namespace {

LOCKSTEP_DEVICE const float* query_of(const DeltaRecurrence& d, int row, int key_head) {
  return d.qkv.row<float>(row) + key_head * d.key_dim;
}

LOCKSTEP_DEVICE const float* key_of(const DeltaRecurrence& d, int row, int key_head) {
  return query_of(d, row, d.key_heads + key_head);
}

// A block takes a row. Its warps measure the key heads, and then its threads take the value heads.
struct DeltaFactorsKernel : Kernel<512> {
  struct Measures {
    float inverse_query;  // With the output's 1 / sqrt(key_dim).
    float inverse_key;
    float overlap;  // q^T k
  };

  static LOCKSTEP_DEVICE Measures measure(const float* q, const float* k, int dim) {
    float sums[3] = {};
    for (int i = lane_index(); i < dim; i += kLanes) {
      sums[0] = fmaf(q[i], q[i], sums[0]);
      sums[1] = fmaf(k[i], k[i], sums[1]);
      sums[2] = fmaf(q[i], k[i], sums[2]);
    }
    LOCKSTEP_UNROLL
    for (float& sum : sums) sum = warp_reduce(sum, Sum());
    return {1 / sqrtf((sums[0] + op::DeltaRule::kEpsilon) * static_cast<float>(dim)),
            1 / sqrtf(sums[1] + op::DeltaRule::kEpsilon), sums[2]};
  }

  static LOCKSTEP_DEVICE void run(const DeltaRecurrence& d) {
    const int row = block_index();
    if (row >= d.batch->inputs.all.count) return;
    Measures* measures = &shared_memory<Measures>();
    for (int head = warp_index(); head < d.key_heads; head += thread_count() / kLanes) {
      const Measures found = measure(query_of(d, row, head), key_of(d, row, head), d.key_dim);
      if (lane_index() == 0) measures[head] = found;
    }
    sync_block();
    for (int head = thread_index(); head < d.value_heads(); head += thread_count()) {
      const Measures m = measures[head / d.group_size];
      const auto [decay, beta] = delta_gates(*d.b.at(row, head), *d.a.at(row, head),
                                             d.log_rates[head], d.step_biases[head]);
      d.factors[row * d.value_heads() + head] = {.decay = decay,
                                                 .recall = decay * m.inverse_key,
                                                 .write = beta * m.inverse_key,
                                                 .read = decay * m.inverse_query,
                                                 .echo = m.overlap * m.inverse_query};
    }
  }
};

// The functions below move up to `count` floats, and read zeros for the rest of the four. In real
// models all four are there, and are aligned.
LOCKSTEP_DEVICE bool is_vector(const float* start, int count) {
  return count >= 4 && reinterpret_cast<uintptr_t>(start) % sizeof(Vector<float>) == 0;
}

LOCKSTEP_DEVICE Vector<float> load_floats(const float* from, int count) {
  if (is_vector(from, count)) return *reinterpret_cast<const Vector<float>*>(from);
  Vector<float> four;
  LOCKSTEP_UNROLL
  for (int i = 0; i < 4; ++i) four.at[i] = i < count ? from[i] : 0;
  return four;
}

LOCKSTEP_DEVICE void store_floats(float* to, const Vector<float>& four, int count) {
  if (is_vector(to, count)) {
    *reinterpret_cast<Vector<float>*>(to) = four;
    return;
  }
  LOCKSTEP_UNROLL
  for (int i = 0; i < 4; ++i)
    if (i < count) to[i] = four.at[i];
}

LOCKSTEP_DEVICE void fetch_floats(Vector<float>* to, const float* from, int count) {
  if (is_vector(from, count)) return copy_async(to, from, sizeof(Vector<float>));
  *to = load_floats(from, count);
}

// A block takes a panel of one head's columns through one chunk, so 32 heads of 128 give 128 blocks
// for one prompt. Eight lanes share two columns, and each has every eighth vector of their keys.
struct DeltaRuleKernel : Kernel<4 * kLanes, 4> {
  static constexpr int kSharers = 8;
  static constexpr int kPanel = 2 * kThreads / kSharers;
  static constexpr int kKeyVectors = DeltaRecurrence::kWidestKey / 4;
  static constexpr int kHeld = kKeyVectors / kSharers;
  static constexpr int kTileRows = 16;
  static_assert(kKeyVectors == kLanes && kTileRows * kPanel / 4 == kThreads);

  struct Row {
    Vector<float> query[kKeyVectors];
    Vector<float> key[kKeyVectors];
    Vector<float> values[kPanel / 4];
    DeltaFactors factors;
  };
  using Shared = Row[2][kTileRows];

  static constexpr int tasks_in_chunk(const DeltaRecurrence& d) {
    return d.value_heads() * ceil_div(d.value_dim, kPanel);
  }

  struct Walk {
    const DeltaRecurrence& d;
    Chunk chunk;
    int head;
    int first_column;  // Of the panel.
    int own_column = thread_index() / kSharers * 2;
    int sharer = thread_index() % kSharers;
    Vector<float> state[2][kHeld] = {};

    // Visits each vector of `state`, with its place in the slot and how much of it exists.
    template <typename Visit>
    LOCKSTEP_DEVICE void for_each_held(Visit visit) {
      LOCKSTEP_UNROLL
      for (int i = 0; i < 2 * kHeld; ++i) {
        const int column = first_column + own_column + i / kHeld;
        const int key = 4 * (i % kHeld * kSharers + sharer);
        visit(state[i / kHeld][i % kHeld],
              d.state.of(chunk) + ((head * d.value_dim + column) * d.key_dim + key),
              column < d.value_dim ? d.key_dim - key : 0);
      }
    }

    LOCKSTEP_DEVICE void start_tile(Row* tile, int first) const {
      const int count = lesser(chunk.rows - first, kTileRows);
      const int first_row = chunk.first_row + first;
      const int key_head = head / d.group_size;
      const int key = 4 * lane_index();
      for (int i = warp_index(); i < count; i += kThreads / kLanes) {
        fetch_floats(&tile[i].query[lane_index()], query_of(d, first_row + i, key_head) + key,
                     d.key_dim - key);
        fetch_floats(&tile[i].key[lane_index()], key_of(d, first_row + i, key_head) + key,
                     d.key_dim - key);
      }
      const int i = thread_index() / kSharers;
      if (i < count) {
        const int column = first_column + 4 * sharer;
        const float* values = key_of(d, first_row + i, d.key_heads) + head * d.value_dim;
        fetch_floats(&tile[i].values[sharer], values + column, d.value_dim - column);
        const DeltaFactors* factors = d.factors + (first_row + i) * d.value_heads() + head;
        if (sharer < 2) {
          copy_async(reinterpret_cast<Vector<float>*>(&tile[i].factors) + sharer,
                     reinterpret_cast<const Vector<float>*>(factors) + sharer, 16);
        }
      }
      commit_copies();
    }

    // Both sums are over the old state, so that their shuffles are under way together. Returns the
    // output of column `sharer % 2`.
    LOCKSTEP_DEVICE float take_row(const Row& row) {
      const DeltaFactors f = row.factors;
      Vector<float> keys[kHeld];
      float recalled[2] = {};
      float read[2] = {};
      LOCKSTEP_UNROLL
      for (int j = 0; j < kHeld; ++j) {
        const Vector<float> query = row.query[j * kSharers + sharer];
        keys[j] = row.key[j * kSharers + sharer];
        LOCKSTEP_UNROLL
        for (int i = 0; i < 8; ++i) {
          const float s = state[i % 2][j].at[i / 2];
          recalled[i % 2] = fmaf(keys[j].at[i / 2], s, recalled[i % 2]);
          read[i % 2] = fmaf(query.at[i / 2], s, read[i % 2]);
        }
      }
      const bool is_odd = sharer % 2 != 0;
      float own_read = is_odd ? read[1] : read[0];
      LOCKSTEP_UNROLL
      for (int mask = 1; mask < kSharers; mask *= 2) {
        recalled[0] += shuffle_xor(recalled[0], mask);
        recalled[1] += shuffle_xor(recalled[1], mask);
        own_read += shuffle_xor(mask > 1 ? own_read : is_odd ? read[0] : read[1], mask);
      }
      const FloatPair v = reinterpret_cast<const FloatPair*>(row.values)[own_column / 2];
      const float changes[2] = {f.write * fmaf(-f.recall, recalled[0], v.first),
                                f.write * fmaf(-f.recall, recalled[1], v.second)};
      LOCKSTEP_UNROLL
      for (int i = 0; i < 8 * kHeld; ++i) {
        float& s = state[i % 2][i / 8].at[i / 2 % 4];
        s = fmaf(keys[i / 8].at[i / 2 % 4], changes[i % 2], s * f.decay);
      }
      return fmaf(f.echo, is_odd ? changes[1] : changes[0], f.read * own_read);
    }

    LOCKSTEP_DEVICE void run(Shared& tiles) {
      start_tile(tiles[0], 0);
      if (chunk.position > 0) {
        for_each_held([](Vector<float>& s, float* at, int count) { s = load_floats(at, count); });
      }
      const int column = first_column + own_column + sharer;
      const bool stores = sharer < 2 && column < d.value_dim;
      float* out = d.out.row<float>(chunk.first_row) + head * d.value_dim + column;
      for (int first = 0, turn = 0; first < chunk.rows; first += kTileRows, turn ^= 1) {
        wait_copies<0>();
        sync_block();
        start_tile(tiles[turn ^ 1], first + kTileRows);
        for (int i = 0; i < lesser(chunk.rows - first, kTileRows); ++i, out += d.out.stride) {
          const float output = take_row(tiles[turn][i]);
          if (stores) *out = output;
        }
      }
      for_each_held([](Vector<float>& s, float* at, int count) { store_floats(at, s, count); });
      sync_block();
    }
  };

  static LOCKSTEP_DEVICE void run(const DeltaRecurrence& d) {
    const Recurrences& work = d.batch->recurrences;
    const int each = tasks_in_chunk(d);
    const int panels = ceil_div(d.value_dim, kPanel);
    for (int task = block_index(); task < work.chunk_count * each; task += block_count()) {
      Walk{d, work.chunks[task / each], task % each / panels, task % panels * kPanel}.run(
          shared_memory<Shared>());
    }
  }
};

}  // namespace

void apply_delta_rule(Driver& driver, const DeltaRecurrence& recurrence, int rows) {
  launch<DeltaFactorsKernel>(driver, rows, recurrence,
                             sizeof(DeltaFactorsKernel::Measures) * recurrence.key_heads,
                             lesser(recurrence.key_heads * kLanes, DeltaFactorsKernel::kThreads));
  // Far more blocks than fit at once, so that the short chunks flow round those of a prompt.
  const int64_t blocks =
      lesser<int64_t>(int64_t{rows} * DeltaRuleKernel::tasks_in_chunk(recurrence),
                      64 * driver.properties().multiprocessors);
  launch<DeltaRuleKernel>(driver, blocks, recurrence, sizeof(DeltaRuleKernel::Shared));
}

}  // namespace lockstep::gpu
