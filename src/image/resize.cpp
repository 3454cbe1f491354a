#include "image/resize.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numbers>
#include <numeric>

// Pillow resizes in two passes with a rounding to bytes between them. Its weights are fixed-point
// numbers, so the sums are exact in any order, and only the weights need its very arithmetic.
namespace lockstep::image {
namespace {

constexpr int kFractionBits = 22;
// Bytes that are summed side by side: 32 pixels, and a whole number of vectors.
constexpr int kLanes = 96;

double sinc(double x) {
  return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi);
}

double lanczos(double x) { return x >= -3 && x < 3 ? sinc(x) * sinc(x / 3) : 0; }

double triangle(double x) { return std::max(0.0, 1 - std::abs(x)); }

double catmull_rom(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

struct Kernel {
  double (*weight)(double);
  double radius;
};

Kernel kernel_of(Filter filter) {
  if (filter == Filter::kBilinear) return {triangle, 1};
  return filter == Filter::kBicubic ? Kernel{catmull_rom, 2} : Kernel{lanczos, 3};
}

/// One line of the output, as a weighted sum of the input's lines from `first` on.
struct Taps {
  int first = 0;
  std::vector<int32_t> weights;
};

std::vector<Taps> plan_taps(int from, int to, Kernel kernel) {
  const double scale = static_cast<double>(from) / to;
  const double stretch = std::max(scale, 1.0);  // Shrinking widens the filter, against aliasing.
  const double radius = kernel.radius * stretch;
  std::vector<Taps> plan(to);
  std::vector<double> exact;
  for (int line = 0; line < to; ++line) {
    const double centre = (line + 0.5) * scale;
    const auto edge = [&](double side) {
      return std::clamp(static_cast<int>(std::floor(centre + side + 0.5)), 0, from);
    };
    plan[line].first = edge(-radius);
    exact.clear();
    for (int source = edge(-radius); source < edge(radius); ++source) {
      exact.push_back(kernel.weight((source - centre + 0.5) * (1 / stretch)));
    }
    const double total = std::accumulate(exact.begin(), exact.end(), 0.0);
    for (const double weight : exact) {
      plan[line].weights.push_back(std::lround(weight / total * (1 << kFractionBits)));
    }
  }
  return plan;
}

/// Up to kLanes bytes of one line of the output. The input's lines are `stride` apart.
[[gnu::always_inline]] inline void blend_lanes(const uint8_t* in, int64_t stride, const Taps& taps,
                                               int lanes, uint8_t* out) {
  int32_t sums[kLanes];
  std::fill_n(sums, kLanes, 1 << (kFractionBits - 1));
  in += taps.first * stride;
  for (const int32_t weight : taps.weights) {
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += in[lane] * weight;
    in += stride;
  }
  for (int lane = 0; lane < lanes; ++lane) {
    out[lane] = std::clamp(sums[lane] >> kFractionBits, 0, 255);
  }
}

/// Resizes across lines of `stride` bytes.
[[gnu::always_inline]] inline void blend_lines_inline(const uint8_t* in, int64_t stride,
                                                      std::span<const Taps> plan, uint8_t* out) {
  for (const Taps& taps : plan) {
    int64_t done = 0;
    for (; done + kLanes <= stride; done += kLanes) {
      blend_lanes(in + done, stride, taps, kLanes, out + done);
    }
    if (done < stride) blend_lanes(in + done, stride, taps, stride - done, out + done);
    out += stride;
  }
}

#if defined(__x86_64__)
// The baseline of x86-64 has no vector product of 32-bit integers.
[[gnu::target("avx2")]] void blend_lines_avx2(const uint8_t* in, int64_t stride,
                                              std::span<const Taps> plan, uint8_t* out) {
  blend_lines_inline(in, stride, plan, out);
}
#endif

void blend_lines(const uint8_t* in, int64_t stride, std::span<const Taps> plan, uint8_t* out) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return blend_lines_avx2(in, stride, plan, out);
#endif
  blend_lines_inline(in, stride, plan, out);
}

/// Copies `size` pixels with rows and columns exchanged. The strides are in bytes.
void transpose(const uint8_t* in, int64_t in_stride, Size size, uint8_t* out, int64_t out_stride) {
  for (int64_t y = 0; y < size.height; ++y) {
    for (int64_t x = 0; x < size.width; ++x) {
      std::memcpy(out + x * out_stride + y * kChannels, in + y * in_stride + x * kChannels,
                  kChannels);
    }
  }
}

RgbImage resize_height(RgbImage image, int height, Kernel kernel) {
  if (height == image.height) return image;
  RgbImage result = make_image({image.width, height});
  blend_lines(image.pixels.data(), int64_t{image.width} * kChannels,
              plan_taps(image.height, height, kernel), result.pixels.data());
  return result;
}

/// Transposes a band of rows at a time, which stays in the cache and puts its rows on the lanes.
RgbImage resize_width(RgbImage image, int width, Kernel kernel) {
  constexpr int kBand = kLanes / kChannels;
  if (width == image.width) return image;
  const std::vector<Taps> plan = plan_taps(image.width, width, kernel);
  RgbImage result = make_image({width, image.height});
  std::vector<uint8_t> before(image.width * kLanes);
  std::vector<uint8_t> after(width * kLanes);
  const int64_t in_stride = int64_t{image.width} * kChannels;
  const int64_t out_stride = int64_t{width} * kChannels;
  for (int top = 0; top < image.height; top += kBand) {
    const int rows = std::min(kBand, image.height - top);
    transpose(&image.pixels[top * in_stride], in_stride, {image.width, rows}, before.data(),
              kLanes);
    blend_lines(before.data(), kLanes, plan, after.data());
    transpose(after.data(), kLanes, {rows, width}, &result.pixels[top * out_stride], out_stride);
  }
  return result;
}

}  // namespace

RgbImage resize(RgbImage image, Size size, Filter filter) {
  const Kernel kernel = kernel_of(filter);
  // The order shows in the pixels. This is Pillow 13's; earlier ones nearly always began across.
  const int lost_rows = image.height - size.height;
  if (lost_rows > std::max(0, 2 * (image.width - size.width))) {
    image = resize_height(std::move(image), size.height, kernel);
  }
  return resize_height(resize_width(std::move(image), size.width, kernel), size.height, kernel);
}

}  // namespace lockstep::image
