#include "tensor/copy.h"

#include <algorithm>
#include <cstring>

namespace lockstep {
namespace {

/// Walks through a view in runs of adjacent bytes.
class Cursor {
 public:
  Cursor(const std::byte* data, size_t length)
      : run_start_(const_cast<std::byte*>(data)), run_(length) {}

  Cursor(const TensorView& view, size_t offset)
      : view_(&view),
        run_start_(static_cast<std::byte*>(view.data)),
        element_(static_cast<int64_t>(size_of(view.dtype))),
        outer_axes_(view.ndim()) {
    int64_t adjacent = 1;
    for (; outer_axes_ > 0; --outer_axes_) {
      const int axis = outer_axes_ - 1;
      if (view.shape[axis] != 1 && view.strides[axis] != adjacent) break;
      adjacent *= view.shape[axis];
    }
    run_ = adjacent * element_;
    used_ = outer_axes_ == 0 ? offset : offset % run_;
    auto runs = static_cast<int64_t>(outer_axes_ == 0 ? 0 : offset / run_);
    for (int axis = outer_axes_ - 1; axis >= 0; --axis) {
      index_[axis] = runs % view.shape[axis];
      runs /= view.shape[axis];
      run_start_ += index_[axis] * view.strides[axis] * element_;
    }
  }

  std::byte* data() const { return run_start_ + used_; }
  size_t left_in_run() const { return run_ - used_; }

  void advance(size_t length) {
    used_ += length;
    if (used_ < run_) return;
    used_ = 0;
    for (int axis = outer_axes_ - 1; axis >= 0; --axis) {
      const int64_t stride = view_->strides[axis] * element_;
      if (++index_[axis] < view_->shape[axis]) {
        run_start_ += stride;
        return;
      }
      run_start_ -= (view_->shape[axis] - 1) * stride;
      index_[axis] = 0;
    }
  }

 private:
  const TensorView* view_ = nullptr;
  std::byte* run_start_;
  size_t run_ = 0;
  size_t used_ = 0;
  int64_t element_ = 1;
  int outer_axes_ = 0;
  int64_t index_[Shape::kMaxDims];
};

void copy_runs(Cursor&& from, Cursor&& to, size_t length) {
  while (length > 0) {
    const size_t step = std::min({length, from.left_in_run(), to.left_in_run()});
    std::memcpy(to.data(), from.data(), step);
    from.advance(step);
    to.advance(step);
    length -= step;
  }
}

}  // namespace

void pack(const TensorView& from, size_t offset, size_t length, std::byte* to) {
  if (length > 0) copy_runs({from, offset}, {to, length}, length);
}

void unpack(const std::byte* from, const TensorView& to, size_t offset, size_t length) {
  if (length > 0) copy_runs({from, length}, {to, offset}, length);
}

void copy_bytes(const TensorView& from, const TensorView& to, size_t offset, size_t length) {
  if (length > 0 && from.data != to.data) copy_runs({from, offset}, {to, offset}, length);
}

}  // namespace lockstep
