#include <lockstep/plugin/scalar_math.h>

#include "kernels/arithmetic.h"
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

// A part of a latent head, after its norm. A warp works on it.
struct NormedHead {
  const float* x;
  int width;
  const float* scale;
  float inverse = 1;

  LOCKSTEP_DEVICE NormedHead(const float* values, int count, HeadNorm norm = {})
      : x(values), width(count), scale(norm.scale) {
    if (scale == nullptr) return;
    float squares = 0;
    for (int i = lane_index(); i < width; i += kLanes) squares = fmaf(x[i], x[i], squares);
    inverse = inverse_root(warp_reduce(squares, Sum()), width, norm.epsilon);
  }

  LOCKSTEP_DEVICE float at(int i) const {
    return scale != nullptr ? x[i] * inverse * scale[i] : x[i];
  }

  LOCKSTEP_DEVICE void store(Bf16* out) const {
    for (int i = lane_index(); i < width; i += kLanes) out[i] = to_bf16(at(i));
  }

  // Neighbours end up half a head apart, in queries and keys alike, which no score notices.
  LOCKSTEP_DEVICE void rotate(Bf16* out, const float* angles, bool pairs_neighbours) const {
    const int half = width / 2;
    for (int i = lane_index(); i < half; i += kLanes) {
      const float a = at(pairs_neighbours ? 2 * i : i);
      const float b = at(pairs_neighbours ? 2 * i + 1 : half + i);
      out[i] = to_bf16(fmaf(a, angles[i], -b * angles[half + i]));
      out[half + i] = to_bf16(fmaf(b, angles[i], a * angles[half + i]));
    }
  }
};

constexpr int kHeadsInBlock = 4;

LOCKSTEP_DEVICE int head_task() { return block_index() * kHeadsInBlock + warp_index(); }

LOCKSTEP_DEVICE Bf16* key_of_row(const KvView& cache, const DeviceBatch& batch, int row, int head) {
  return cache.key(batch.kv_blocks[row], head, batch.positions[row] % kBlockTokens);
}

// A warp takes a head of queries, keys or values, and holds its two halves in kHeld registers each.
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
    const float* angles = nullptr;
  };

  static LOCKSTEP_DEVICE Task find_task(const KvWrite& w, int row, int index) {
    const int dim = w.cache.shape.head_dim;
    const float* angles = w.angles.data != nullptr ? w.angles.row<float>(row) : nullptr;
    if (index >= 2 * w.cache.shape.heads) {
      const int column = (index - 2 * w.cache.shape.heads) * dim;
      return {w.queries.row<float>(row) + column, w.out.row<Bf16>(row) + column, w.query_norm,
              angles};
    }
    const int head = index / 2;
    Bf16* key = angles != nullptr ? key_of_row(w.cache, *w.batch, row, head)
                                  : w.cache.key(row / kBlockTokens, head, row % kBlockTokens);
    if (index % 2 == 0) return {w.keys.row<float>(row) + head * dim, key, w.key_norm, angles};
    return {w.values.row<float>(row) + head * dim, key + w.cache.value_offset()};
  }

  // Visits the halves, places and columns that this lane holds.
  template <typename Visit>
  static LOCKSTEP_DEVICE void for_each_held(int dim, Visit visit) {
    const int half = (dim + 1) / 2;
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int column = i * kLanes + lane_index();
      if (column < half) visit(0, i, column);
      if (half + column < dim) visit(1, i, half + column);
    }
  }

  static LOCKSTEP_DEVICE void load(Held& held, const float* from, int dim) {
    if (from != nullptr) for_each_held(dim, [&](int h, int i, int at) { held[h][i] = from[at]; });
  }

  static LOCKSTEP_DEVICE void normalise(Held& x, const Held& scale, int dim, float epsilon) {
    float squares = 0;
    for_each_held(dim, [&](int h, int i, int) { squares = fmaf(x[h][i], x[h][i], squares); });
    const float inverse = inverse_root(warp_reduce(squares, Sum()), dim, epsilon);
    for_each_held(dim, [&](int h, int i, int) { x[h][i] = x[h][i] * inverse * scale[h][i]; });
  }

  static LOCKSTEP_DEVICE void run(const KvWrite& w) {
    const int row = head_task() / tasks_in_row(w);
    if (row >= w.batch->inputs.all.count) return await_previous_kernel();
    const int dim = w.cache.shape.head_dim;
    const Task task = find_task(w, row, head_task() % tasks_in_row(w));
    Held scale = {};
    Held x = {};
    Held angles = {};
    load(scale, task.norm.scale, dim);
    await_previous_kernel();
    load(x, task.from, dim);
    load(angles, task.angles, dim);
    if (task.norm.scale != nullptr) normalise(x, scale, dim, task.norm.epsilon);
    for_each_held(dim, [&](int h, int i, int at) {
      const float across = h == 0 ? -x[1][i] : x[0][i];
      task.to[at] = to_bf16(
          task.angles != nullptr ? fmaf(x[h][i], angles[0][i], across * angles[1][i]) : x[h][i]);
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
