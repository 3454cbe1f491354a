#include "conformance.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "base/error.h"
#include "tensor/half.h"

namespace lockstep::comm {
namespace {

using Extents = std::vector<int64_t>;

/// The reference's tensor: the bits of each element, in row-major order.
struct Dense {
  Dtype dtype = Dtype::kF32;
  Shape shape;
  std::vector<uint64_t> bits;

  bool operator==(const Dense&) const = default;
};

std::byte* element(const TensorView& view, int64_t index) {
  int64_t offset = 0;
  for (int axis = view.ndim() - 1; axis >= 0; --axis) {
    offset += index % view.shape[axis] * view.strides[axis];
    index /= view.shape[axis];
  }
  return static_cast<std::byte*>(view.data) + offset * static_cast<int64_t>(size_of(view.dtype));
}

Dense read(const TensorView& view) {
  Dense dense{view.dtype, view.shape, std::vector<uint64_t>(view.numel())};
  for (int64_t i = 0; i < std::ssize(dense.bits); ++i) {
    std::memcpy(&dense.bits[i], element(view, i), size_of(view.dtype));
  }
  return dense;
}

/// The elements that one index on `axis` spans.
int64_t inner_size(const Shape& shape, int axis) {
  return std::accumulate(shape.begin() + axis + 1, shape.end(), int64_t{1}, std::multiplies());
}

std::vector<Dense> split(const Dense& whole, int axis, const Extents& extents) {
  std::vector<Dense> pieces(extents.size(), {whole.dtype, whole.shape});
  for (size_t i = 0; i < pieces.size(); ++i) pieces[i].shape[axis] = extents[i];
  for (auto next = whole.bits.begin(); next != whole.bits.end();) {
    for (Dense& piece : pieces) {
      const int64_t count = piece.shape[axis] * inner_size(whole.shape, axis);
      piece.bits.insert(piece.bits.end(), next, next + count);
      next += count;
    }
  }
  return pieces;
}

Dense join(const std::vector<Dense>& pieces, int axis) {
  Dense whole{pieces[0].dtype, pieces[0].shape};
  whole.shape[axis] = 0;
  for (const Dense& piece : pieces) whole.shape[axis] += piece.shape[axis];
  for (int64_t outer = 0; std::ssize(whole.bits) < whole.shape.numel(); ++outer) {
    for (const Dense& piece : pieces) {
      const int64_t count = piece.shape[axis] * inner_size(whole.shape, axis);
      whole.bits.insert(whole.bits.end(), piece.bits.begin() + outer * count,
                        piece.bits.begin() + (outer + 1) * count);
    }
  }
  return whole;
}

template <typename T>
uint64_t bits_of(T value) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  return bits;
}

/// `Wide` holds any sum or product of the integers without overflow, or is what floats are added
/// in.
template <typename T, typename Wide>
Dense fold_as(const std::vector<Dense>& terms, ReduceOp op) {
  const auto load = [](uint64_t bits) {
    T value;
    std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
    return value;
  };
  Dense result = terms[0];
  // NOLINTBEGIN(bugprone-signed-char-misuse): int8 is a number here.
  for (size_t i = 0; i < result.bits.size(); ++i) {
    auto total = Wide(load(terms[0].bits[i]));
    for (size_t term = 1; term < terms.size(); ++term) {
      const auto next = Wide(load(terms[term].bits[i]));
      if (op == ReduceOp::kSum) total += next;
      if (op == ReduceOp::kProduct) total *= next;
      if (op == ReduceOp::kMin) total = std::min(total, next);
      if (op == ReduceOp::kMax) total = std::max(total, next);
      if constexpr (std::is_integral_v<T>) total = Wide(T(total));
    }
    result.bits[i] = bits_of(T(total));
  }
  // NOLINTEND(bugprone-signed-char-misuse)
  return result;
}

Dense fold(const std::vector<Dense>& terms, ReduceOp op) {
  switch (terms[0].dtype) {
    case Dtype::kF32: return fold_as<float, float>(terms, op);
    case Dtype::kF64: return fold_as<double, double>(terms, op);
    case Dtype::kF16: return fold_as<Float16, float>(terms, op);
    case Dtype::kBF16: return fold_as<BFloat16, float>(terms, op);
    case Dtype::kI8: return fold_as<int8_t, __int128>(terms, op);
    case Dtype::kU8: return fold_as<uint8_t, __int128>(terms, op);
    case Dtype::kI32: return fold_as<int32_t, __int128>(terms, op);
    case Dtype::kF8:
    case Dtype::kI64: break;
  }
  return fold_as<int64_t, __int128>(terms, op);
}

class Conformance {
 public:
  Conformance(Group& group, uint64_t seed)
      : group_(group),
        rank_(group.rank()),
        size_(group.size()),
        seed_(seed),
        common_(seed),
        private_(seed + 1 + rank_) {}

  void run_round(int round) {
    round_ = round;
    for (const auto check : {&Conformance::all_reduce, &Conformance::reduce_scatter,
                             &Conformance::gathers, &Conformance::all_to_all,
                             &Conformance::into_strided_views, &Conformance::broadcast_and_send,
                             &Conformance::byte_strings, &Conformance::named_tensors}) {
      draw_case();
      (this->*check)();
      storage_.clear();
    }
    group_.barrier();
  }

 private:
  int below(int64_t limit) { return static_cast<int>(common_() % limit); }

  void draw_case() {
    dtype_ = static_cast<Dtype>(below(8));
    op_ = static_cast<ReduceOp>(below(4));
    root_ = below(size_);
    shape_ = Shape::filled(1 + below(4), 0);
    for (int axis = 0; axis < shape_.ndim(); ++axis) shape_[axis] = below(20) ? 1 + below(5) : 0;
    // Now and then, enough for several rounds and for the all-reduce of large tensors.
    if (below(4) == 0) {
      shape_[below(shape_.ndim())] *= 1 + below(12'000 / std::max<int64_t>(shape_.numel(), 1));
    }
    axis_ = below(shape_.ndim());
    dim_ = below(2) ? axis_ : axis_ - shape_.ndim();
  }

  // Floats are finite and of mixed magnitudes, so that the order of a sum shows.
  uint64_t random_element() {
    const uint64_t bits = common_();
    const double value =
        static_cast<int32_t>(bits) * 0x1p-29 / static_cast<double>(1 << (bits >> 61));
    switch (dtype_) {
      case Dtype::kF32: return bits_of(static_cast<float>(value));
      case Dtype::kF64: return bits_of(value / 3);
      case Dtype::kF16: return bits_of(Float16(static_cast<float>(value)));
      case Dtype::kBF16: return bits_of(BFloat16(static_cast<float>(value)));
      default: return bits >> (64 - 8 * size_of(dtype_));
    }
  }

  Dense random_dense(const Shape& shape) {
    Dense dense{dtype_, shape, std::vector<uint64_t>(shape.numel())};
    std::ranges::generate(dense.bits, [&] { return random_element(); });
    return dense;
  }

  std::vector<Dense> one_each() {
    std::vector<Dense> all(size_);
    std::ranges::generate(all, [&] { return random_dense(shape_); });
    return all;
  }

  Extents ragged(int64_t total) {
    Extents extents(size_);
    for (int64_t left = total; left > 0;) {
      const int64_t step = 1 + below(left);
      extents[below(size_)] += step;
      left -= step;
    }
    return extents;
  }

  Extents dealt_in_turn(int64_t total) const {
    Extents extents(size_);
    for (int64_t i = 0; i < total; ++i) ++extents[i % size_];
    return extents;
  }

  /// A copy in this member's own layout: perhaps padded, reversed or with its axes in another
  /// order.
  TensorView place(const Dense& dense) {
    TensorView view = TensorView::contiguous(nullptr, dense.dtype, dense.shape);
    std::vector<int> axes(view.ndim());
    std::iota(axes.rbegin(), axes.rend(), 0);
    const bool plain = private_() % 2 == 0;
    if (!plain && private_() % 2 == 0) std::ranges::shuffle(axes, private_);
    int64_t span = 1;
    int64_t origin = 0;
    for (const int axis : axes) {
      const bool reversed = !plain && view.shape[axis] > 0 && private_() % 8 == 0;
      view.strides[axis] = reversed ? -span : span;
      if (reversed) origin += span * (view.shape[axis] - 1);
      span *= view.shape[axis] + (plain ? 0 : static_cast<int64_t>(private_() % 2));
    }
    storage_.push_back(Tensor::empty(dense.dtype, {span + origin}));
    view.data = static_cast<std::byte*>(storage_.back().data) + origin * size_of(dense.dtype);
    for (int64_t i = 0; i < std::ssize(dense.bits); ++i) {
      std::memcpy(element(view, i), &dense.bits[i], size_of(view.dtype));
    }
    return view;
  }

  TensorView blank_like(Dense dense) {
    std::ranges::fill(dense.bits, 0x5555'5555'5555'5555);
    return place(dense);
  }

  void expect(bool holds, std::string_view what) const {
    if (holds) return;
    fail("{} is wrong on member {} of {}: seed {}, round {}, {} {}, dim {}", what, rank_, size_,
         seed_, round_, to_string(dtype_), to_string(shape_), dim_);
  }

  void all_reduce() {
    if (below(10) == 0) shape_ = {};
    const std::vector<Dense> inputs = one_each();
    const Dense expected = fold(inputs, op_);
    const TensorView input = place(inputs[rank_]);
    expect(read(group_.all_reduce(input, op_)) == expected, "all_reduce");
    expect(read(input) == inputs[rank_], "all_reduce's input");
    group_.backend().all_reduce(input, input, op_);
    expect(read(input) == expected, "all_reduce in place");
  }

  void reduce_scatter() {
    const std::vector<Dense> inputs = one_each();
    const Extents sizes = below(2) ? ragged(shape_[axis_]) : Extents();
    const Extents extents = sizes.empty() ? dealt_in_turn(shape_[axis_]) : sizes;
    const Tensor result = group_.reduce_scatter(place(inputs[rank_]), dim_, op_, sizes);
    expect(read(result) == split(fold(inputs, op_), axis_, extents)[rank_], "reduce_scatter");
  }

  void gathers() {
    const Extents sizes = below(2) ? ragged(shape_[axis_]) : Extents();
    const auto inputs = sizes.empty() ? one_each() : split(random_dense(shape_), axis_, sizes);
    const Dense expected = join(inputs, axis_);
    const TensorView input = place(inputs[rank_]);
    expect(read(group_.all_gather(input, dim_, sizes)) == expected, "all_gather");
    const std::optional<Tensor> result = group_.gather(input, root_, dim_, sizes);
    expect(rank_ == root_ ? result && read(*result) == expected : !result, "gather");
  }

  void all_to_all() {
    const int gather_axis = below(shape_.ndim());
    const bool even = below(2) == 0;
    // Along two different axes, all senders must cut alike. Along one, each is free.
    Extents cut = even ? dealt_in_turn(shape_[axis_]) : ragged(shape_[axis_]);
    std::vector<Dense> arrivals;
    Extents scatter_sizes;
    Extents gather_sizes;
    TensorView input;
    for (int sender = 0; sender < size_; ++sender) {
      Shape shape = shape_;
      shape[gather_axis] = below(shape_[gather_axis] + 2);
      if (gather_axis == axis_) cut = even ? dealt_in_turn(shape[axis_]) : ragged(shape[axis_]);
      const Dense dense = random_dense(shape);
      arrivals.push_back(split(dense, axis_, cut)[rank_]);
      gather_sizes.push_back(arrivals.back().shape[gather_axis]);
      if (sender == rank_) input = place(dense);
      if (sender == rank_ && !even) scatter_sizes = cut;
    }
    if (private_() % 2 == 0) gather_sizes.clear();
    const Tensor result = group_.all_to_all(input, dim_, gather_axis, scatter_sizes, gather_sizes);
    expect(read(result) == join(arrivals, gather_axis), "all_to_all");
  }

  void into_strided_views() {
    const Dense whole = random_dense(shape_);
    const Extents extents = ragged(shape_[axis_]);
    const std::vector<Dense> shares = split(whole, axis_, extents);
    std::vector<TensorView> views;
    views.reserve(size_);
    for (int i = 0; i < size_; ++i) {
      views.push_back(i == rank_ ? place(shares[i]) : blank_like(shares[i]));
    }
    group_.backend().all_gather(views, views[rank_]);
    for (int i = 0; i < size_; ++i) expect(read(views[i]) == shares[i], "all_gather in place");

    const TensorView output = blank_like(shares[rank_]);
    group_.backend().reduce_scatter(output, views, op_);
    expect(read(output) == fold(std::vector(size_, shares[rank_]), op_), "strided reduce_scatter");
  }

  void broadcast_and_send() {
    const Dense dense = random_dense(shape_);
    const TensorView tensor = rank_ == root_ ? place(dense) : blank_like(dense);
    group_.broadcast(tensor, root_);
    expect(read(tensor) == dense, "broadcast");

    const int peer = below(size_);
    if (peer == root_) return;
    if (rank_ == root_) group_.send(tensor, peer);
    if (rank_ != peer) return;
    const TensorView received = blank_like(dense);
    group_.recv(received, root_);
    expect(read(received) == dense, "recv");
  }

  void byte_strings() {
    std::vector<std::string> texts(size_);
    for (std::string& text : texts) {
      text.resize(below(3) ? below(shape_.numel() + 1) : 0);
      std::ranges::generate(text, [&] { return static_cast<char>(common_()); });
    }
    const std::string& own = texts[rank_];
    expect(group_.all_gather_bytes(own) == texts, "all_gather_bytes");
    expect(group_.broadcast_bytes(own, root_) == texts[root_], "broadcast_bytes");
    expect(group_.gather_bytes(own, root_) == (rank_ == root_ ? texts : decltype(texts)()),
           "gather_bytes");
    if (rank_ != root_) return group_.send_bytes(own, root_);
    for (int peer = 0; peer < size_; ++peer) {
      expect(peer == root_ || group_.recv_bytes(peer) == texts[peer], "recv_bytes");
    }
  }

  void named_tensors() {
    const std::vector<Dense> all = one_each();
    const auto holds = [&](const TensorDict& tensors, int member) {
      return tensors.size() == 2 && read(tensors.at("x")) == all[member] &&
             read(tensors.at(std::to_string(member))) == all[0];
    };
    const TensorViewDict own = {{"x", place(all[rank_])}, {std::to_string(rank_), place(all[0])}};
    expect(holds(group_.broadcast_tensors(own, root_), root_), "broadcast_tensors");
    const std::vector<TensorDict> gathered = group_.gather_tensors(own, root_);
    expect(std::ssize(gathered) == (rank_ == root_ ? size_ : 0), "gather_tensors");
    if (rank_ != root_) return group_.send_tensors(own, root_);
    for (int peer = 0; peer < size_; ++peer) {
      expect(holds(gathered[peer], peer), "gather_tensors");
      expect(peer == root_ || holds(group_.recv_tensors(peer), peer), "recv_tensors");
    }
  }

  Group& group_;
  int rank_;
  int size_;
  uint64_t seed_;
  int round_ = 0;
  /// Gives the same numbers on all members, and the other different ones.
  std::mt19937_64 common_;
  std::mt19937_64 private_;
  std::vector<Tensor> storage_;

  Dtype dtype_ = Dtype::kF32;
  ReduceOp op_ = ReduceOp::kSum;
  int root_ = 0;
  Shape shape_;
  int axis_ = 0;
  int dim_ = 0;
};

}  // namespace

void check_conformance(Group& group, uint64_t seed, int rounds) {
  Conformance conformance(group, seed);
  for (int round = 0; round < rounds; ++round) conformance.run_round(round);
}

}  // namespace lockstep::comm
