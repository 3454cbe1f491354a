// A plugin that offers a platform named "cuda", for tests of what chooses and calls that platform.
//
// It computes on the CPU, and its device's memory is the host's. LOCKSTEP_MOCK_GPU_BYTES is how
// much of that there is; without it there is no device.

#include "base/env.h"
#include "lockstep/plugin/platform.h"
#include "lockstep/plugin/plugin.h"
#include "tensor/floats.h"

namespace lockstep {
namespace {

class MockGpu final : public Platform {
 public:
  MockGpu(const PlatformOptions& options, size_t bytes)
      : host_(make_cpu_platform(options)), bytes_(bytes) {
    host_->use_kernel_set(host_->kernel_sets().back());
  }

  PlatformTraits traits() const override {
    return {
        .keeps_same_bits = true, .device = {Device::kCuda}, .dtypes = {Dtype::kBF16}, .devices = 2};
  }
  std::vector<std::string> kernel_sets() const override { return {"mock"}; }
  void use_kernel_set(const std::string& /*name*/) override {}
  size_t available_memory() const override { return bytes_; }
  std::optional<Roofline> measure_roofline() override {
    return Roofline{.bytes_per_second = 1e12, .flops = 1e14};
  }

  Inspection inspect(const TensorView& values, Dtype dtype, const FingerprintKeys& keys) override {
    Inspection result;
    const size_t width = keys.columns.size();
    for (size_t i = 0; i < keys.rows.size() * width; ++i) {
      const float value = element(values, static_cast<int64_t>(i));
      const uint64_t bits = dtype == Dtype::kF32 ? std::bit_cast<uint32_t>(value)
                                                 : convert_float<BFloat16>(value).bits;
      result.fingerprint += bits * keys.rows[i / width] * keys.columns[i % width];
    }
    return result;
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    CompileOptions untimed = options;
    untimed.on_op = nullptr;
    return host_->compile(program, untimed);
  }
  size_t scratch_bytes(const Program& p, bool eager) const override {
    return host_->scratch_bytes(p, eager);
  }
  Buffer reserve(MemoryTag tag, size_t n) override { return host_->reserve(tag, n); }
  void commit(Location at, size_t n) override { host_->commit(at, n); }
  void decommit(Buffer b) override { host_->decommit(b); }
  void release(Buffer b) noexcept override { host_->release(b); }
  void copy(Location to, Location from, size_t n) override { host_->copy(to, from, n); }
  void upload(Location at, std::span<const std::byte> in) override { host_->upload(at, in); }
  void download(std::span<std::byte> out, Location at) override { host_->download(out, at); }
  size_t weight_bytes(Dtype d, const Shape& s) const override { return host_->weight_bytes(d, s); }
  size_t kv_block_bytes(const KvShape& s) const override { return host_->kv_block_bytes(s); }
  void write_weight(const Weight& w, const Box& box, const TensorView& in) override {
    host_->write_weight(w, box, in);
  }
  void read_weight(const Weight& w, const Box& box, const TensorView& out) override {
    host_->read_weight(w, box, out);
  }
  void synchronize() override { host_->synchronize(); }

 private:
  // By its place in row-major order.
  static float element(const TensorView& values, int64_t index) {
    int64_t offset = 0;
    for (int axis = values.ndim() - 1; axis >= 0; --axis) {
      offset += index % values.shape[axis] * values.strides[axis];
      index /= values.shape[axis];
    }
    float value = 0;
    with_float_type(values.dtype, [&]<typename Given>(Given) {
      value = convert_float<float>(static_cast<const Given*>(values.data)[offset]);
    });
    return value;
  }

  std::unique_ptr<Platform> host_;
  size_t bytes_;
};

std::unique_ptr<Platform> make_mock_gpu(const PlatformOptions& options) {
  const std::optional<std::string> bytes = env("LOCKSTEP_MOCK_GPU_BYTES");
  if (!bytes) throw InvalidArgument("the platform cuda finds no device: the mock has none");
  return std::make_unique<MockGpu>(options, std::stoull(*bytes));
}

}  // namespace
}  // namespace lockstep

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::PlatformEntry kPlatforms[] = {{"cuda", lockstep::make_mock_gpu}};
  static const lockstep::Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
