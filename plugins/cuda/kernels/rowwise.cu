#include "kernels/normed_head.h"

namespace lockstep::gpu {
namespace {

// Rows are padded, and so are vectors of weights, so the last four can be read and written whole.
LOCKSTEP_DEVICE Vector<float> load_four(const float* row, int column) {
  return *reinterpret_cast<const Vector<float>*>(row + column);
}

LOCKSTEP_DEVICE void store_four(const Matrix& out, int row, int column, const Vector<float>& x,
                                bool is_rounded) {
  if (is_rounded) {
    struct alignas(8) Pairs {
      uint32_t low;
      uint32_t high;
    };
    *reinterpret_cast<Pairs*>(out.row<Bf16>(row) + column) = {pack_bf16(x.at[0], x.at[1]),
                                                              pack_bf16(x.at[2], x.at[3])};
  } else {
    *reinterpret_cast<Vector<float>*>(out.row<float>(row) + column) = x;
  }
}

// A thread takes four elements.
struct FoursKernel : Kernel<256> {
  struct Place {
    int row;
    int column;
  };

  static int64_t blocks(int rows, int width) {
    return ceil_div(int64_t{rows} * ceil_div(width, 4), kThreads);
  }

  static LOCKSTEP_DEVICE Place find_place(int width) {
    const int vectors = ceil_div(width, 4);
    const int64_t index = int64_t{block_index()} * kThreads + thread_index();
    return {static_cast<int>(index / vectors), static_cast<int>(index % vectors * 4)};
  }
};

struct ElementwiseKernel : FoursKernel {
  using Kind = Elementwise::Kind;

  static LOCKSTEP_DEVICE float apply(const Elementwise& e, float a, float b) {
    switch (e.kind) {
      case Kind::kAdd: return a + b;
      case Kind::kScale: return a * e.factor;
      case Kind::kSoftCap: return e.factor * hyperbolic_tangent(a / e.factor);
      case Kind::kGelu: return gelu(a);
      case Kind::kGated: return activate(e.activation, a, b);
      default: return a;
    }
  }

  static LOCKSTEP_DEVICE void run(const Elementwise& e) {
    const auto [row, column] = find_place(e.out.width);
    if (row >= e.rows->count) return;
    Vector<float> x = load_four(e.a.row<float>(row), column);
    const Vector<float> y = e.b.data != nullptr ? load_four(e.b.row<float>(row), column) : x;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i) x.at[i] = apply(e, x.at[i], y.at[i]);
    store_four(e.out, row, column, x, Elementwise::rounds(e.kind));
  }
};

struct SigmoidGateKernel : FoursKernel {
  static LOCKSTEP_DEVICE void run(const SigmoidGating& g) {
    const auto [row, first] = find_place(g.out.width);
    if (row >= g.rows->count) return;
    Vector<float> gated;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int column = lesser(first + i, g.out.width - 1);
      const float x =
          g.is_rounded ? widen(g.x.row<Bf16>(row)[column]) : g.x.row<float>(row)[column];
      gated.at[i] = sigmoid(*g.gate.at(row, column)) * x;
    }
    store_four(g.out, row, first, gated, g.is_rounded);
  }
};

struct HeadGateKernel : Kernel<kHeadsInBlock * kLanes> {
  static LOCKSTEP_DEVICE void run(const HeadGating& g) {
    const int heads = g.out.width / g.head_dim;
    const int row = head_task() / heads;
    if (row >= g.rows->count) return;
    const int first = head_task() % heads * g.head_dim;
    const NormedHead head(g.x.row<float>(row) + first, g.head_dim, g.norm);
    for (int i = lane_index(); i < g.head_dim; i += kLanes)
      g.out.row<Bf16>(row)[first + i] =
          to_bf16(activate({}, *g.gate.at(row, first + i), head.at(i)));
  }
};

// A block takes a row, and holds it in its registers.
template <int kHeld>
struct NormKernel : EarlyKernel<512> {
  static constexpr int kWidest = 4 * kHeld * kThreads;
  using Held = Vector<float>[kHeld];
  using Shared = float[kThreads / kLanes];

  static LOCKSTEP_DEVICE int column_of(int i) { return 4 * (i * thread_count() + thread_index()); }

  static LOCKSTEP_DEVICE void load(Held& held, const float* row, int width) {
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = column_of(i) < width ? load_four(row, column_of(i)) : Vector<float>{};
  }

  template <typename Term>
  static LOCKSTEP_DEVICE float sum_over(const Held& x, int width, Term term) {
    float sum = 0;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4 * kHeld; ++i)
      sum += column_of(i / 4) + i % 4 < width ? term(x[i / 4].at[i % 4]) : 0;
    return block_reduce(sum, shared_memory<Shared>(), Sum());
  }

  static LOCKSTEP_DEVICE void add(const Norm& n, int row, Held& x) {
    Held y;
    load(y, n.addend.row<float>(row), n.x.width);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      LOCKSTEP_UNROLL
      for (int j = 0; j < 4; ++j) x[i].at[j] += y[i].at[j];
      if (column_of(i) < n.x.width) store_four(n.sum, row, column_of(i), x[i], false);
    }
  }

  static LOCKSTEP_DEVICE void run(const Norm& n) {
    const int row = block_index();
    const int rows = n.rows->count;
    const int width = n.x.width;
    Held scale;
    load(scale, n.scale, width);
    await_previous_kernel();
    if (row >= rows) return;
    Held x;
    load(x, n.x.row<float>(row), width);
    if (n.addend.data != nullptr) add(n, row, x);
    float mean = 0;
    if (n.bias != nullptr)
      mean = sum_over(x, width, [](float one) { return one; }) / static_cast<float>(width);
    const float squares =
        sum_over(x, width, [mean](float one) { return (one - mean) * (one - mean); });
    const float inverse = inverse_root(squares, width, n.epsilon);
    LOCKSTEP_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (column_of(i) >= width) continue;
      LOCKSTEP_UNROLL
      for (int j = 0; j < 4; ++j) {
        x[i].at[j] = (x[i].at[j] - mean) * inverse * (scale[i].at[j] + n.offset);
        if (n.bias != nullptr) x[i].at[j] += n.bias[column_of(i) + j];
      }
      store_four(n.out, row, column_of(i), x[i], n.is_rounded);
    }
  }
};
static_assert(kWidestNorm == NormKernel<8>::kWidest);

template <int kHeld>
void launch_norm(Driver& driver, const Norm& norm, int rows) {
  using K = NormKernel<kHeld>;
  const int threads = round_up(ceil_div(norm.x.width, 4 * kHeld), kLanes);
  launch<K>(driver, rows, norm, sizeof(typename K::Shared), threads);
}

}  // namespace

void map_elements(Driver& driver, const Elementwise& elementwise, int rows) {
  launch<ElementwiseKernel>(driver, FoursKernel::blocks(rows, elementwise.out.width), elementwise);
}

void gate_by_sigmoid(Driver& driver, const SigmoidGating& gating, int rows) {
  launch<SigmoidGateKernel>(driver, FoursKernel::blocks(rows, gating.out.width), gating);
}

void normalise_heads(Driver& driver, const HeadGating& gating, int rows) {
  const int64_t heads = int64_t{rows} * (gating.out.width / gating.head_dim);
  launch<HeadGateKernel>(driver, ceil_div(heads, kHeadsInBlock), gating);
}

void normalise(Driver& driver, const Norm& norm, int rows) {
  if (norm.x.width == 0) return;
  if (norm.x.width <= NormKernel<2>::kWidest) return launch_norm<2>(driver, norm, rows);
  if (norm.x.width <= NormKernel<4>::kWidest) return launch_norm<4>(driver, norm, rows);
  launch_norm<8>(driver, norm, rows);
}

}  // namespace lockstep::gpu
