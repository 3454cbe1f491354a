// The platform, for the vendor that this module is linked with.

#include <ATen/Parallel.h>
#include <lockstep/plugin/platform.h>
#include <lockstep/plugin/plugin.h>

#include "comm/backend.h"
#include "executable.h"
#include "ops/paged_cache.h"
#include "vendor.h"
#include "views.h"
#include "weights.h"

namespace lockstep::aten {
namespace {

at::Tensor as_tensor(std::span<const std::byte> bytes) {
  return read_view(TensorView::contiguous(bytes.data(), Dtype::kU8, {std::ssize(bytes)}));
}

class TorchPlatform final : public Platform {
 public:
  explicit TorchPlatform(const PlatformOptions& options)
      : options_(options), accelerator_(options.device), memory_(accelerator_) {}

  // torch picks a kernel, and with it the order of each sum, by the shapes of the whole batch.
  PlatformTraits traits() const override {
    return {.keeps_same_bits = false,
            .device = to_device(accelerator_.device()),
            .backend = vendor().backend};
  }

  std::vector<std::string> kernel_sets() const override {
    return {"torch " LOCKSTEP_TORCH_VERSION};
  }
  void use_kernel_set(const std::string& /*name*/) override {}

  size_t available_memory() const override {
    if (!accelerator_.is_host()) return run([&] { return accelerator_.free_memory(); });
    return make_cpu_platform({.local_size = options_.local_size})->available_memory();
  }

  Buffer reserve(MemoryTag /*tag*/, size_t bytes) override { return memory_.reserve(bytes); }

  void commit(Location start, size_t /*bytes*/) override {
    run([&] { memory_.commit(start.buffer); });
  }

  void decommit(Buffer buffer) override {
    run([&] { memory_.decommit(buffer); });
  }

  void release(Buffer buffer) noexcept override {
    try {
      decommit(buffer);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a failed device keeps its memory.
    }
    memory_.forget(buffer);
  }

  void copy(Location destination, Location source, size_t bytes) override {
    run([&] { memory_.bytes(destination, bytes).copy_(memory_.bytes(source, bytes)); });
  }

  void upload(Location destination, std::span<const std::byte> source) override {
    run([&] { memory_.bytes(destination, source.size()).copy_(as_tensor(source)); });
  }

  void download(std::span<std::byte> destination, Location source) override {
    run([&] { as_tensor(destination).copy_(memory_.bytes(source, destination.size())); });
  }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    return stored_bytes(dtype, shape);
  }

  size_t kv_block_bytes(const KvShape& shape) const override {
    return PagedCache::block_bytes(shape);
  }

  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    run([&] { write_box(memory_, weight, box, read_view(values)); });
  }

  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    run([&] { write_view(values, read_box(memory_, weight, box)); });
  }

  Inspection inspect(const TensorView& values, Dtype dtype, const FingerprintKeys& keys) override {
    return run([&] { return inspect_values(read_view(values), dtype, keys); });
  }

  size_t scratch_bytes(const Program& program, bool /*eager*/) const override {
    return estimate_scratch(program);
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    // Not before, so that a process that only makes groups keeps its own setting.
    if (accelerator_.is_host()) at::set_num_threads(options_.threads);
    return make_executable(accelerator_, memory_, program, options);
  }

  void synchronize() override {
    run([&] { accelerator_.synchronize(); });
  }

  std::unique_ptr<Backend> create_backend(const BackendRequest& request) override {
    return run([&] { return make_backend(request, accelerator_); });
  }

 private:
  template <typename Action>
  std::invoke_result_t<Action> run(const Action& action) const {
    return accelerator_.run(action);
  }

  PlatformOptions options_;
  Accelerator accelerator_;
  Memory memory_;
};

std::unique_ptr<Platform> make_platform(const PlatformOptions& options) {
  return std::make_unique<TorchPlatform>(options);
}

}  // namespace
}  // namespace lockstep::aten

const lockstep::Plugin* lockstep_plugin() {
  using namespace lockstep;
  static const PlatformEntry kPlatforms[] = {{aten::vendor().platform, aten::make_platform}};
  static const Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
