#include "kernels/arithmetic.h"
#include "kernels/rowwise.h"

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

struct ElementwiseKernel : Kernel<256> {
  using Kind = Elementwise::Kind;

  static LOCKSTEP_DEVICE float apply(const Elementwise& e, float a, float b) {
    switch (e.kind) {
      case Kind::kAdd: return a + b;
      case Kind::kScale: return a * e.factor;
      case Kind::kGelu: return gelu(a);
      case Kind::kGatedSilu: return gated_silu(a, b);
      default: return a;
    }
  }

  static LOCKSTEP_DEVICE void run(const Elementwise& e) {
    const int vectors = ceil_div(e.out.width, 4);
    const int64_t index = int64_t{block_index()} * kThreads + thread_index();
    const auto row = static_cast<int>(index / vectors);
    const auto column = static_cast<int>(index % vectors * 4);
    if (row >= e.rows->count) return;
    Vector<float> x = load_four(e.a.row<float>(row), column);
    const Vector<float> y = e.b.data != nullptr ? load_four(e.b.row<float>(row), column) : x;
    LOCKSTEP_UNROLL
    for (int i = 0; i < 4; ++i) x.at[i] = apply(e, x.at[i], y.at[i]);
    store_four(e.out, row, column, x, e.kind != Kind::kAdd && e.kind != Kind::kScale);
  }
};

// A block takes a row, and each thread reads again only what it has written itself.
struct NormKernel : Kernel<256> {
  using Shared = float[kThreads / kLanes];

  template <typename Term>
  static LOCKSTEP_DEVICE float sum_over(const float* x, int width, Term term) {
    float sum = 0;
    for (int column = 4 * thread_index(); column < width; column += 4 * thread_count()) {
      const Vector<float> four = load_four(x, column);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) sum += column + i < width ? term(four.at[i]) : 0;
    }
    return block_reduce(sum, shared_memory<Shared>(), Sum());
  }

  static LOCKSTEP_DEVICE const float* add(const Norm& n, int row) {
    if (n.addend.data == nullptr) return n.x.row<float>(row);
    for (int column = 4 * thread_index(); column < n.x.width; column += 4 * thread_count()) {
      Vector<float> x = load_four(n.x.row<float>(row), column);
      const Vector<float> y = load_four(n.addend.row<float>(row), column);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) x.at[i] += y.at[i];
      store_four(n.sum, row, column, x, false);
    }
    return n.sum.row<float>(row);
  }

  static LOCKSTEP_DEVICE void run(const Norm& n) {
    const int row = block_index();
    if (row >= n.rows->count) return;
    const int width = n.x.width;
    const float* x = add(n, row);
    float mean = 0;
    if (n.bias != nullptr)
      mean = sum_over(x, width, [](float one) { return one; }) / static_cast<float>(width);
    const float squares =
        sum_over(x, width, [mean](float one) { return (one - mean) * (one - mean); });
    const float inverse = inverse_root(squares, width, n.epsilon);
    for (int column = 4 * thread_index(); column < width; column += 4 * thread_count()) {
      Vector<float> four = load_four(x, column);
      const Vector<float> scale = load_four(n.scale, column);
      LOCKSTEP_UNROLL
      for (int i = 0; i < 4; ++i) {
        four.at[i] = (four.at[i] - mean) * inverse * scale.at[i];
        if (n.bias != nullptr) four.at[i] += n.bias[column + i];
      }
      store_four(n.out, row, column, four, n.is_rounded);
    }
  }
};

}  // namespace

void map_elements(Driver& driver, const Elementwise& elementwise, int rows) {
  const int64_t vectors = int64_t{rows} * ceil_div(elementwise.out.width, 4);
  launch<ElementwiseKernel>(driver, ceil_div(vectors, ElementwiseKernel::kThreads), elementwise);
}

void normalise(Driver& driver, const Norm& norm, int rows) {
  if (norm.x.width == 0) return;
  const int threads = lesser(round_up(ceil_div(norm.x.width, 4), kLanes), NormKernel::kThreads);
  launch<NormKernel>(driver, rows, norm, sizeof(NormKernel::Shared), threads);
}

}  // namespace lockstep::gpu
