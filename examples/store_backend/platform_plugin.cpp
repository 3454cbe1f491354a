// A platform that brings its own backend: --platform relay. A vendor's would have
// its own memory and kernels too; this one borrows the CPU's.

#include <lockstep/plugin/platform.h>
#include <lockstep/plugin/plugin.h>

#include "store_backend.h"

namespace {

using namespace lockstep;

class RelayPlatform final : public Platform {
 public:
  explicit RelayPlatform(const PlatformOptions& options) : cpu_(make_cpu_platform(options)) {}

  PlatformTraits traits() const override { return {.keeps_same_bits = true, .backend = "relay"}; }

  std::unique_ptr<Backend> create_backend(const BackendRequest& request) override {
    return request.name == "relay" ? make_store_backend(request) : nullptr;
  }

  std::vector<std::string> kernel_sets() const override { return cpu_->kernel_sets(); }
  void use_kernel_set(const std::string& name) override { cpu_->use_kernel_set(name); }
  size_t available_memory() const override { return cpu_->available_memory(); }
  Buffer reserve(MemoryTag tag, size_t bytes) override { return cpu_->reserve(tag, bytes); }
  void commit(Location start, size_t bytes) override { cpu_->commit(start, bytes); }
  void decommit(Buffer buffer) override { cpu_->decommit(buffer); }
  void release(Buffer buffer) noexcept override { cpu_->release(buffer); }
  void copy(Location to, Location from, size_t bytes) override { cpu_->copy(to, from, bytes); }
  void upload(Location to, std::span<const std::byte> from) override { cpu_->upload(to, from); }
  void download(std::span<std::byte> to, Location from) override { cpu_->download(to, from); }
  void synchronize() override { cpu_->synchronize(); }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    return cpu_->weight_bytes(dtype, shape);
  }
  size_t kv_block_bytes(const KvShape& shape) const override { return cpu_->kv_block_bytes(shape); }
  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    cpu_->write_weight(weight, box, values);
  }
  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    cpu_->read_weight(weight, box, values);
  }
  size_t scratch_bytes(const Program& program, bool eager) const override {
    return cpu_->scratch_bytes(program, eager);
  }
  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    return cpu_->compile(program, options);
  }

 private:
  std::unique_ptr<Platform> cpu_;
};

std::unique_ptr<Platform> make_relay_platform(const PlatformOptions& options) {
  return std::make_unique<RelayPlatform>(options);
}

}  // namespace

const lockstep::Plugin* lockstep_plugin() {
  static constexpr PlatformEntry kPlatforms[] = {{"relay", make_relay_platform}};
  static constexpr Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
