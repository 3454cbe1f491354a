#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

#include "base/error.h"
#include "cpu/kernels/kernel_set.h"
#include "tensor/half.h"

namespace lockstep::cpu {

/// Bytes that end where the memory does, so that a read past them is a fault. They start as NaNs.
class FencedBytes {
 public:
  explicit FencedBytes(size_t size) : usable_(round_up(size, kFence)) {
    void* mapped = ::mmap(nullptr, usable_ + kFence, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapped == MAP_FAILED || ::mprotect(mapped, usable_, PROT_READ | PROT_WRITE) != 0)
      fail_errno("cannot map {} bytes", size);
    mapping_ = static_cast<std::byte*>(mapped);
    data_ = mapping_ + usable_ - size;
    std::fill_n(data_, size, std::byte{0xFF});
  }
  FencedBytes(const FencedBytes&) = delete;
  FencedBytes& operator=(const FencedBytes&) = delete;
  ~FencedBytes() { ::munmap(mapping_, usable_ + kFence); }

  template <typename T = std::byte>
  T* at(size_t offset = 0) const {
    return reinterpret_cast<T*>(data_ + offset);
  }

 private:
  static constexpr size_t kFence = 64 << 10;  // The largest pages of Arm.

  size_t usable_;
  std::byte* mapping_ = nullptr;
  std::byte* data_ = nullptr;
};

/// Seeded rows and a panel of some lines, with NaNs between the rows.
class TileOperands {
 public:
  TileOperands(const KernelSet& kernels, Dtype dtype, int rows, int64_t lines)
      : tiles_(kernels.tiles(dtype)),
        dtype_(dtype),
        lines_(lines),
        depth_(static_cast<int64_t>(lines * kLaneBytes / size_of(dtype))),
        stride_(row_bytes(dtype, depth_) + kGap),
        in_(rows * stride_ - kGap),
        panel_(panel_bytes(dtype, depth_)),
        random_(rows * 1000 + lines) {
    for (int row = 0; row < rows; ++row) inputs_.push_back(draw_row(kernels, row));
    for (int output = 0; output < kPanelWidth; ++output) weights_.push_back(draw_weights(output));
  }

  /// The sums of some rows. The depth is cut before the line `cut`, unless that is 0.
  std::vector<float> multiply(Range rows, int64_t cut = 0) const {
    const FencedBytes out(rows.size() * kLineBytes);
    Tile tile{.in = in_.at(rows.begin * stride_),
              .in_stride = stride_,
              .panel = panel_.at(),
              .lines = cut,
              .out = out.at<float>(),
              .out_stride = kPanelWidth,
              .prefetch = panel_.at(),
              .prefetch_step = kLineBytes};
    if (cut > 0) tiles_(rows.size(), tile);
    tile.in += cut * kLaneBytes;
    tile.panel += cut * kLineBytes;
    tile.lines = lines_ - cut;
    tile.accumulate = cut > 0;
    tiles_(rows.size(), tile);
    return {tile.out, tile.out + rows.size() * kPanelWidth};
  }

  /// How far a sum is from the exact one, as a share of the sum of its terms' magnitudes.
  double error(float sum, int row, int output) const {
    double exact = 0;
    double magnitude = 0;
    for (int64_t k = 0; k < depth_; ++k) {
      exact += inputs_[row][k] * weights_[output][k];
      magnitude += std::abs(inputs_[row][k] * weights_[output][k]);
    }
    return std::abs(sum - exact) / magnitude;
  }

 private:
  static constexpr size_t kGap = 64;

  float draw() { return std::uniform_real_distribution<float>(-1, 1)(random_); }

  template <typename T>
  double draw_into(T& place) {
    place = T(draw());
    return static_cast<float>(place);
  }

  // These two store what they draw, and return the values that it stands for.

  std::vector<double> draw_row(const KernelSet& kernels, int row) {
    std::vector<double> values(depth_);
    if (dtype_ != Dtype::kI8) {
      for (int64_t k = 0; k < depth_; ++k) {
        values[k] = dtype_ == Dtype::kF32 ? draw_into(in_.at<float>(row * stride_)[k])
                                          : draw_into(in_.at<BFloat16>(row * stride_)[k]);
      }
      return values;
    }
    std::vector<float> wide(depth_);
    for (float& value : wide) value = draw();
    auto* const blocks = in_.at<Int8Block>(row * stride_);
    kernels.quantize(blocks, reinterpret_cast<const std::byte*>(wide.data()), Dtype::kF32, depth_);
    for (int64_t k = 0; k < depth_; ++k) {
      const Int8Block& block = blocks[k / Int8Block::kSize];
      values[k] = double{block.scale} * block.values[k % Int8Block::kSize];
      check_invariant(std::abs(values[k] - wide[k]) < 0.501 / 127, "a level is the nearest");
    }
    return values;
  }

  std::vector<double> draw_weights(int output) {
    std::vector<double> values(depth_);
    const double scale =
        dtype_ == Dtype::kI8 ? draw_into(panel_.at<float>(lines_ * kLineBytes)[output]) : 1;
    for (int64_t k = 0; k < depth_; ++k) {
      if (dtype_ == Dtype::kF32) {
        values[k] = draw_into(panel_.at<float>()[panel_index<float>(output, k)]);
      } else if (dtype_ == Dtype::kBF16) {
        values[k] = draw_into(panel_.at<BFloat16>()[panel_index<BFloat16>(output, k)]);
      } else {
        const auto level = static_cast<uint8_t>(random_());
        panel_.at<uint8_t>()[panel_index<uint8_t>(output, k)] = level;
        values[k] = scale * (level - Int8Block::kWeightOffset);
      }
    }
    return values;
  }

  TileKernels tiles_;
  Dtype dtype_;
  int64_t lines_;
  int64_t depth_;
  size_t stride_;
  FencedBytes in_;
  FencedBytes panel_;
  std::minstd_rand random_;
  std::vector<std::vector<double>> inputs_;
  std::vector<std::vector<double>> weights_;
};

}  // namespace lockstep::cpu
