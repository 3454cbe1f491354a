// The "strict" platform plugin: the CPU's kernels behind the manners of an accelerator.
//
// Its memory belongs to a private platform, so the host has no address to read it by. Every call
// takes effect late and on another thread, and new memory is full of NaN. An engine that assumes
// more than platform.h promises gets wrong results or an error here.

#include <deque>
#include <functional>
#include <future>
#include <map>
#include <utility>

#include "base/error.h"
#include "cpu/cpu_platform.h"
#include "lockstep/comm/group.h"
#include "lockstep/plugin/plugin.h"
#include "tensor/copy.h"

namespace lockstep {
namespace {

// Work waits in the queue until the host waits for it: as late as the interface allows.
class Stream {
 public:
  void enqueue(std::function<void()> work) { queue_.push_back(std::move(work)); }

  void drain() {
    const auto run_all = [queue = std::exchange(queue_, {})] {
      for (const auto& work : queue) work();
    };
    std::async(std::launch::async, run_all).get();
  }

 private:
  std::deque<std::function<void()>> queue_;
};

template <typename T>
std::vector<T> copy_of(std::span<const T> items) {
  return {items.begin(), items.end()};
}

class LateExecutable : public Executable {
 public:
  LateExecutable(Stream& stream, std::shared_ptr<Executable> inner)
      : stream_(stream), inner_(std::move(inner)) {}

  void launch(const Batch& batch) override {
    stream_.enqueue([inner = inner_, tokens = copy_of(batch.tokens), chunks = copy_of(batch.chunks),
                     table = copy_of(batch.block_table), sources = copy_of(batch.source_rows),
                     outputs = copy_of(batch.output_rows), samples = copy_of(batch.samples),
                     adjustments = copy_of(batch.adjustments),
                     listed = copy_of(batch.listed_tokens)] {
      inner->launch({tokens, chunks, table, sources, outputs, samples, adjustments, listed});
    });
  }

 private:
  Stream& stream_;
  std::shared_ptr<Executable> inner_;
};

class StrictPlatform : public Platform {
 public:
  explicit StrictPlatform(const PlatformOptions& options) : inner_(cpu::make_platform(options)) {}

  PlatformTraits traits() const override {
    return {.keeps_same_bits = true, .device = {Device::kOther}};
  }

  std::vector<std::string> kernel_sets() const override { return inner_->kernel_sets(); }
  void use_kernel_set(const std::string& name) override { inner_->use_kernel_set(name); }
  size_t available_memory() const override { return inner_->available_memory(); }

  Buffer reserve(MemoryTag tag, size_t bytes) override {
    const Buffer buffer = inner_->reserve(tag, bytes);
    extents_[buffer] = {.reserved = bytes};
    return buffer;
  }

  void commit(Location start, size_t bytes) override {
    Extent& extent = extents_.at(start.buffer);
    check_invariant(start.offset == extent.committed && start.offset + bytes <= extent.reserved,
                    "memory is committed once, inside its buffer");
    extent.committed += bytes;
    stream_.enqueue([=, this] {
      inner_->commit(start, bytes);
      // All ones is a NaN as float32 and as bfloat16.
      inner_->upload(start, std::vector(bytes, std::byte{0xFF}));
    });
  }

  void decommit(Buffer buffer) override {
    extents_.at(buffer).committed = 0;
    stream_.enqueue([=, this] { inner_->decommit(buffer); });
  }

  void release(Buffer buffer) noexcept override {
    extents_.erase(buffer);
    stream_.enqueue([=, this] { inner_->release(buffer); });
  }

  void copy(Location destination, Location source, size_t bytes) override {
    check_committed(destination, bytes);
    check_committed(source, bytes);
    stream_.enqueue([=, this] { inner_->copy(destination, source, bytes); });
  }

  void upload(Location destination, std::span<const std::byte> source) override {
    check_committed(destination, source.size());
    stream_.enqueue([=, this, bytes = copy_of(source)] { inner_->upload(destination, bytes); });
  }

  void download(std::span<std::byte> destination, Location source) override {
    check_committed(source, destination.size());
    stream_.enqueue([=, this] { inner_->download(destination, source); });
    stream_.drain();
  }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    return inner_->weight_bytes(dtype, shape);
  }

  size_t kv_block_bytes(const KvShape& shape) const override {
    return inner_->kv_block_bytes(shape);
  }

  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    check_committed(weight.location, weight_bytes(weight.dtype, weight.shape));
    const comm::Tensor staged = comm::Tensor::empty(values.dtype, values.shape);
    copy_bytes(values, staged);
    stream_.enqueue([=, this] { inner_->write_weight(weight, box, staged); });
  }

  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    stream_.enqueue([=, this] { inner_->read_weight(weight, box, values); });
    stream_.drain();
  }

  size_t scratch_bytes(const Program& program, bool eager) const override {
    return inner_->scratch_bytes(program, eager);
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    return std::make_unique<LateExecutable>(stream_, inner_->compile(program, options));
  }

  void synchronize() override { stream_.drain(); }

 private:
  struct Extent {
    size_t reserved = 0;
    size_t committed = 0;
  };

  void check_committed(Location start, size_t bytes) const {
    check_invariant(start.offset + bytes <= extents_.at(start.buffer).committed,
                    "only committed memory is used");
  }

  std::unique_ptr<Platform> inner_;
  std::map<Buffer, Extent> extents_;
  Stream stream_;
};

std::unique_ptr<Platform> make_strict_platform(const PlatformOptions& options) {
  return std::make_unique<StrictPlatform>(options);
}

}  // namespace
}  // namespace lockstep

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::PlatformEntry kPlatforms[] = {
      {"strict", lockstep::make_strict_platform}};
  static const lockstep::Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
