#include "cpu/layout/packing.h"
#include "cpu/stages/state_view.h"

namespace lockstep::cpu {
namespace {

// A task is a strip of one input's columns, in all chunks. A slot holds each strip's last rows
// together, oldest first.
class ConvolutionStage : public Stage {
 public:
  ConvolutionStage(const StageContext& context, const Op& op, const op::CausalConvolution& conv)
      : kernels_(context.kernels),
        state_(context.memory, conv.state),
        taps_(conv.taps()),
        out_(context.output(op)) {
    int64_t start = 0;
    for (size_t i = 0; i < conv.kernels.size(); ++i) {
      const Weight& kernel = conv.kernels[i];
      const std::byte* packed = context.memory.address(kernel.location);
      for (int64_t first = 0; first < kernel.shape[0]; first += kStripWidth) {
        const int64_t width = std::min(kStripWidth, kernel.shape[0] - first);
        strips_.push_back(
            {context.input(op, i).columns(first, width), kernel, packed, first, start + first});
      }
      start += kernel.shape[0];
    }
  }

  size_t scratch_floats() const override { return taps_ * kStripWidth; }
  std::string_view name() const override { return "convolution"; }

  void run(const Launch& launch, ThreadTeam::Member& member, float* scratch) override {
    member.for_each(strips_.size(), [&](int64_t task) {
      const Strip& strip = strips_[task];
      const int64_t width = strip.in.type.width;
      const Box box{{strip.first_in_kernel, 0}, {width, taps_}};
      unpack(strip.packed, strip.kernel, box, {scratch, Dtype::kF32, box.extent, {1, width}});
      for (const Chunk& chunk : launch.batch.chunks) convolve(strip, chunk, scratch);
    });
  }

 private:
  static constexpr int64_t kStripWidth = 256;

  struct Strip {
    Matrix in;
    Weight kernel;
    const std::byte* packed;
    int64_t first_in_kernel;
    int64_t first_in_output;
  };

  void convolve(const Strip& strip, const Chunk& chunk, const float* taps) const {
    const int64_t width = strip.in.type.width;
    const int64_t kept = taps_ - 1;
    float* const past = state_.open(chunk, strip.first_in_output * kept, width * kept);
    const auto input = [&](int64_t row) {
      return row < 0 ? past + (kept + row) * width : strip.in.row(chunk.first_row + row);
    };
    for (int64_t row = 0; row < chunk.rows; ++row) {
      float* const sums = out_.row(chunk.first_row + row) + strip.first_in_output;
      std::fill_n(sums, width, 0.0F);
      for (int64_t tap = 0; tap < taps_; ++tap)
        kernels_.add_products(sums, input(row - kept + tap), taps + tap * width, width);
      kernels_.sigmoid_gate(sums, sums, sums, width);
    }
    for (int64_t i = 0; i < kept; ++i)
      std::copy_n(input(chunk.rows - kept + i), width, past + i * width);
  }

  const KernelSet& kernels_;
  StateView state_;
  int64_t taps_;
  Matrix out_;
  std::vector<Strip> strips_;
};

}  // namespace

void add_stages(const StageContext& context, const Op& op, const op::CausalConvolution& convolution,
                Stages& stages) {
  stages.push_back(std::make_unique<ConvolutionStage>(context, op, convolution));
}

}  // namespace lockstep::cpu
