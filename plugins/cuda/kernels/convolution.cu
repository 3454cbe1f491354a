#include "kernels/arithmetic.h"
#include "kernels/recurrent.h"

namespace lockstep::gpu {
namespace {

// A thread takes one column of a segment. That of a chunk's first segment reads the old state and
// also writes the new one, so no thread waits for another.
struct ConvolutionKernel : Kernel<128> {
  static constexpr int kTaps = Convolution::kMostTaps;
  static constexpr int kRowsAtOnce = 8;
  static_assert(kTaps - 1 <= Segment::kRows);

  // One column of a chunk's inputs, and of those before it.
  struct Column {
    const float* x;
    int64_t stride;
    float* past;
    int past_stride;
    bool is_new;

    LOCKSTEP_DEVICE float at(int row) const {
      if (row >= 0) return x[row * stride];
      return is_new ? 0 : past[(-1 - row) * past_stride];
    }

    // The rows before `row`, newest first. Past the last tap there are zeros.
    LOCKSTEP_DEVICE void load_before(float (&recent)[kTaps - 1], int row, int taps) const {
      LOCKSTEP_UNROLL
      for (int age = 1; age < kTaps; ++age) recent[age - 1] = age < taps ? at(row - age) : 0;
    }
  };

  static LOCKSTEP_DEVICE float take_row(float x, float (&recent)[kTaps - 1],
                                        const float (&weights)[kTaps], int taps) {
    float sum = x * weights[0];
    LOCKSTEP_UNROLL
    for (int age = kTaps - 1; age > 0; --age) {
      if (age < taps) sum = fmaf(recent[age - 1], weights[age], sum);
      recent[age - 1] = age > 1 ? recent[age - 2] : x;
    }
    return sum * rough_sigmoid(sum);
  }

  static LOCKSTEP_DEVICE void take_segment(const Convolution& c, const Segment& segment,
                                           int column) {
    const Chunk chunk = c.batch->recurrences.chunks[segment.chunk];
    const Convolution::Input* input = c.inputs;
    int own = column;
    while (own >= input->x.width) own -= input++->x.width;
    const Column in{input->x.at(chunk.first_row, own), input->x.stride, c.state.of(chunk) + column,
                    c.out.width, chunk.position == 0};
    float weights[kTaps];
    LOCKSTEP_UNROLL
    for (int age = 0; age < kTaps; ++age)
      weights[age] =
          age < c.taps ? widen(input->kernel[own * padded(c.taps) + c.taps - 1 - age]) : 0;

    const int first = segment.rows.first - chunk.first_row;
    const int end = first + segment.rows.count;
    float recent[kTaps - 1];
    in.load_before(recent, first, c.taps);
    for (int row = first; row < end; row += kRowsAtOnce) {
      float
          x[kRowsAtOnce];  // All loads come before the stores, so that they are under way together.
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) x[i] = row + i < end ? in.x[(row + i) * in.stride] : 0;
      LOCKSTEP_UNROLL
      for (int i = 0; i < kRowsAtOnce; ++i) {
        if (row + i < end)
          c.out.row<float>(chunk.first_row + row + i)[column] =
              take_row(x[i], recent, weights, c.taps);
      }
    }
    if (first > 0) return;
    if (end < chunk.rows) in.load_before(recent, chunk.rows, c.taps);
    LOCKSTEP_UNROLL
    for (int age = 1; age < kTaps; ++age)
      if (age < c.taps) in.past[(age - 1) * in.past_stride] = recent[age - 1];
  }

  static LOCKSTEP_DEVICE void run(const Convolution& c) {
    const Recurrences& work = c.batch->recurrences;
    const int strips = ceil_div(c.out.width, kThreads);
    for (int task = block_index(); task < work.segment_count * strips; task += block_count()) {
      const int column = task % strips * kThreads + thread_index();
      if (column < c.out.width) take_segment(c, Segment(work.segments[task / strips]), column);
    }
  }
};

}  // namespace

// The grid is bounded, since a prompt has far fewer segments than rows.
void convolve(Driver& driver, const Convolution& convolution, int rows) {
  const int64_t most = int64_t{rows} * ceil_div(convolution.out.width, ConvolutionKernel::kThreads);
  launch<ConvolutionKernel>(driver, lesser<int64_t>(most, 64 * driver.properties().multiprocessors),
                            convolution);
}

}  // namespace lockstep::gpu
