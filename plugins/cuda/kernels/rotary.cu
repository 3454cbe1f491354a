#include <lockstep/plugin/scalar_math.h>

#include "kernels/normed_head.h"
#include "kernels/rotary.h"

namespace lockstep::gpu {
namespace {

struct AnglesKernel : Kernel<128> {
  static LOCKSTEP_DEVICE void run(const Angles& a) {
    const int half = a.out.width / 2;
    const int index = block_index() * kThreads + thread_index();
    const int row = index / half;
    const int i = index % half;
    if (row >= a.batch->inputs.all.count) return;
    const auto position = static_cast<float>(a.batch->positions[row]);
    const CosineSine angle = cosine_sine(position * a.frequencies[i]);
    a.out.row<float>(row)[i] = static_cast<float>(angle.cosine) * a.scale;
    a.out.row<float>(row)[half + i] = static_cast<float>(angle.sine) * a.scale;
  }
};

LOCKSTEP_DEVICE Bf16* key_of_row(const KvView& cache, const DeviceBatch& batch, int row, int head) {
  const int32_t* blocks = cache.window > 0 ? batch.window_blocks : batch.kv_blocks;
  return cache.key(blocks[row], head, batch.positions[row] % kBlockTokens);
}

// A warp takes a head of queries, keys or values, and each lane holds kHeld pairs of its elements.
// The first pairs are those that turn together, and the rest of the head is paired in the same way.
template <int kHeld>
struct KvWriteKernel : EarlyKernel<kHeadsInBlock * kLanes> {
  using Held = float[2][kHeld];

  static constexpr int tasks_in_row(const KvWrite& w) {
    return w.queries.width / w.cache.shape.head_dim + 2 * w.cache.shape.heads;
  }

  struct Task {
    const float* from = nullptr;
    Bf16* to = nullptr;
    HeadNorm norm;
    int turned = 0;  // Elements, from the first on.
  };

  static LOCKSTEP_DEVICE Task find_task(const KvWrite& w, int row, int index) {
    const int dim = w.cache.shape.head_dim;
    if (index >= 2 * w.cache.shape.heads) {
      const int column = (index - 2 * w.cache.shape.heads) * dim;
      return {w.queries.at(row, column), w.out.row<Bf16>(row) + column, w.query_norm,
              w.angles.width};
    }
    const int head = index / 2;
    Bf16* key = w.is_paged ? key_of_row(w.cache, *w.batch, row, head)
                           : w.cache.key(row / kBlockTokens, head, row % kBlockTokens);
    if (index % 2 == 0) return {w.keys.at(row, head * dim), key, w.key_norm, w.angles.width};
    return {w.values.at(row, head * dim), key + w.cache.value_offset()};
  }

  // Visits the halves, places and columns that this lane holds.
  template <typename Visit>
  static LOCKSTEP_DEVICE void for_each_held(const KvWrite& w, Visit visit) {
    const int dim = w.cache.shape.head_dim;
    const int half = (dim + 1) / 2;
    const int turning = w.angles.width / 2;
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int pair = i * kLanes + lane_index();
      const int second = pair + (pair < turning ? turning : half);
      if (pair < half) visit(0, i, pair < turning ? pair : pair + turning);
      if (second < dim) visit(1, i, second);
    }
  }

  static LOCKSTEP_DEVICE void load(const KvWrite& w, Held& held, const float* from, int width) {
    for_each_held(w, [&](int h, int i, int at) {
      if (at < width) held[h][i] = from[at];
    });
  }

  static LOCKSTEP_DEVICE void normalise(const KvWrite& w, Held& x, const Held& scale,
                                        const HeadNorm& norm) {
    float squares = 0;
    for_each_held(w, [&](int h, int i, int) { squares = fmaf(x[h][i], x[h][i], squares); });
    const float inverse =
        inverse_root(warp_reduce(squares, Sum()), w.cache.shape.head_dim, norm.epsilon);
    for_each_held(
        w, [&](int h, int i, int) { x[h][i] = x[h][i] * inverse * (scale[h][i] + norm.offset); });
  }

  static LOCKSTEP_DEVICE void run(const KvWrite& w) {
    const int row = head_task() / tasks_in_row(w);
    if (row >= w.batch->inputs.all.count) return await_previous_kernel();
    const int dim = w.cache.shape.head_dim;
    const Task task = find_task(w, row, head_task() % tasks_in_row(w));
    Held scale = {};
    Held x = {};
    Held angles = {};
    if (task.norm.scale != nullptr) load(w, scale, task.norm.scale, dim);
    await_previous_kernel();
    load(w, x, task.from, dim);
    load(w, angles, w.angles.row<float>(row), task.turned);
    if (task.norm.scale != nullptr) normalise(w, x, scale, task.norm);
    for_each_held(w, [&](int h, int i, int at) {
      const float across = h == 0 ? -x[1][i] : x[0][i];
      task.to[at] =
          to_bf16(at < task.turned ? fmaf(x[h][i], angles[0][i], across * angles[1][i]) : x[h][i]);
    });
  }
};

struct LatentWriteKernel : Kernel<kHeadsInBlock * kLanes> {
  static LOCKSTEP_DEVICE void run(const LatentWrite& w) {
    const int row = head_task() / (w.heads + 1);
    if (row >= w.batch->inputs.all.count) return;
    const int head = head_task() % (w.heads + 1);
    const int latent_dim = w.cache.shape.latent_dim;
    const int rotary_dim = w.cache.shape.head_dim - latent_dim;
    const float* angles = w.angles.row<float>(row);
    if (head == w.heads) {
      const float* x = w.keys.row<float>(row);
      Bf16* key = key_of_row(w.cache, *w.batch, row, 0);
      NormedHead(x, latent_dim, w.latent_norm).store(key);
      NormedHead(x + latent_dim, rotary_dim).rotate(key + latent_dim, angles, w.rotates_neighbours);
      return;
    }
    const float* x = w.queries.row<float>(row) + head * (w.plain_dim + rotary_dim);
    NormedHead(x, w.plain_dim).store(w.plain.row<Bf16>(row) + head * padded(w.plain_dim));
    Bf16* rotated = w.absorbed.row<Bf16>(row) + head * w.cache.stride() + latent_dim;
    NormedHead(x + w.plain_dim, rotary_dim).rotate(rotated, angles, w.rotates_neighbours);
  }
};

}  // namespace

void compute_angles(Driver& driver, const Angles& angles, int rows) {
  const int64_t threads = int64_t{rows} * (angles.out.width / 2);
  launch<AnglesKernel>(driver, ceil_div(threads, AnglesKernel::kThreads), angles);
}

void write_kv(Driver& driver, const KvWrite& write, int rows) {
  const int64_t blocks =
      ceil_div(int64_t{rows} * KvWriteKernel<1>::tasks_in_row(write), kHeadsInBlock);
  const int dim = write.cache.shape.head_dim;
  if (dim <= 2 * kLanes) return launch<KvWriteKernel<1>>(driver, blocks, write);
  if (dim <= 4 * kLanes) return launch<KvWriteKernel<2>>(driver, blocks, write);
  launch<KvWriteKernel<4>>(driver, blocks, write);
}

void write_latent(Driver& driver, const LatentWrite& write, int rows) {
  launch<LatentWriteKernel>(driver, ceil_div(int64_t{rows} * (write.heads + 1), kHeadsInBlock),
                            write);
}

}  // namespace lockstep::gpu
