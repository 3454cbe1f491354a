// The "strict" platform plugin: the CPU's kernels behind the manners of an accelerator.
//
// Its memory belongs to a private platform, so the host has no address to read it by. Every call
// takes effect late and on another thread, and new memory is full of NaN. An engine that assumes
// more than platform.h promises gets wrong results or an error here. The engine runs ahead of it.
//
// "strict:device" is also as small as a GPU: it has little memory, which all ranks share and commit
// at the start, no int8, and programs that last through sleep.

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "base/env.h"
#include "base/error.h"
#include "cpu/cpu_platform.h"
#include "lockstep/comm/group.h"
#include "lockstep/plugin/plugin.h"
#include "support/late_stream.h"
#include "support/strict_counts.h"
#include "tensor/copy.h"

namespace lockstep {
namespace {

constexpr size_t kDeviceMemory = 16 << 20;

template <typename T>
std::vector<T> copy_of(std::span<const T> items) {
  return {items.begin(), items.end()};
}

// The stream, and what the host learns by waiting for it.
class Queue {
 public:
  LateStream& stream() { return stream_; }
  void note_step() { last_step_ = stream_.end(); }

  // The callback belongs to the host's thread.
  void report_later(std::function<void()> report) {
    const std::lock_guard lock(mutex_);
    reports_.push_back(std::move(report));
  }

  void wait_for(size_t place) {
    ++(place < last_step_ ? strict_counts()->overlapped_waits : strict_counts()->stalls);
    stream_.wait_for(place);
    const std::lock_guard lock(mutex_);
    for (const auto& report : std::exchange(reports_, {})) report();
  }

 private:
  std::mutex mutex_;
  std::vector<std::function<void()>> reports_;
  size_t last_step_ = 0;
  LateStream stream_;
};

class LateDownload : public Download {
 public:
  LateDownload(Queue& queue, Platform& inner, Location source, size_t bytes)
      : queue_(queue),
        content_(std::make_shared<std::vector<std::byte>>(bytes, std::byte{0xFF})),
        place_(queue.stream().enqueue(
            [&inner, source, content = content_] { inner.download(*content, source); })) {}

  std::span<const std::byte> wait() override {
    queue_.wait_for(place_);
    return *content_;
  }

 private:
  Queue& queue_;
  std::shared_ptr<std::vector<std::byte>> content_;
  size_t place_;
};

class LateExecutable : public Executable {
 public:
  struct Manners {
    bool can_suspend = false;
    bool needs_most_rows = false;
    std::function<void(const Batch&)> check_memory;
  };

  LateExecutable(Queue& queue, std::shared_ptr<Executable> inner, Manners manners)
      : queue_(queue), inner_(std::move(inner)), manners_(std::move(manners)) {}
  ~LateExecutable() override { queue_.stream().settle(); }  // Its groups may go next.

  void launch(const Batch& batch) override {
    check_invariant(!is_suspended_, "a suspended program is not launched");
    check_invariant(!manners_.needs_most_rows || batch.most_rows >= batch.rows(),
                    "replicas that share experts know the most rows");
    manners_.check_memory(batch);
    queue_.stream().enqueue([inner = inner_, tokens = copy_of(batch.tokens),
                             chunks = copy_of(batch.chunks), table = copy_of(batch.block_table),
                             sources = copy_of(batch.source_rows),
                             outputs = copy_of(batch.output_rows), samples = copy_of(batch.samples),
                             adjustments = copy_of(batch.adjustments),
                             listed = copy_of(batch.listed_tokens), masks = copy_of(batch.masks)] {
      inner->launch({tokens, chunks, table, sources, outputs, samples, adjustments, listed, masks});
    });
    if (batch.samples.empty()) queue_.note_step();
  }

  bool suspend() override { return is_suspended_ = manners_.can_suspend; }
  void resume() override {
    check_invariant(std::exchange(is_suspended_, false), "only a suspended program is resumed");
  }

 private:
  Queue& queue_;
  std::shared_ptr<Executable> inner_;
  Manners manners_;
  bool is_suspended_ = false;
};

bool shares_experts_among_replicas(const Program& program, const CompileOptions& options) {
  return options.group != nullptr && options.expert_group != nullptr &&
         options.expert_group->size() > options.group->size() &&
         std::ranges::any_of(program.ops, [](const Op& op) { return op.is<op::Experts>(); });
}

comm::Tensor stage(const TensorView& values) {
  const comm::Tensor staged = comm::Tensor::empty(values.dtype, values.shape);
  copy_bytes(values, staged);
  return staged;
}

class StrictPlatform : public Platform {
 public:
  explicit StrictPlatform(const PlatformOptions& options)
      : is_small_(options.name == "strict:device"),
        local_rank_(options.local_rank),
        inner_(cpu::make_platform(options)) {}

  PlatformTraits traits() const override {
    PlatformTraits traits{.keeps_same_bits = true, .device = {Device::kOther}, .runs_ahead = true};
    if (!is_small_) return traits;
    traits.dtypes = {Dtype::kBF16};
    traits.device_id = "strict-0";
    traits.commits_at_start = true;
    traits.step_tokens = 48;
    traits.head_rows = 7;
    return traits;
  }

  std::vector<std::string> kernel_sets() const override { return inner_->kernel_sets(); }

  void use_kernel_set(const std::string& name) override {
    if (has_fault("self-check")) fail<ModelError>("the kernels have failed their self-check");
    inner_->use_kernel_set(name);
  }

  size_t available_memory() const override {
    return is_small_ ? kDeviceMemory - committed_ : inner_->available_memory();
  }

  Buffer reserve(MemoryTag tag, size_t bytes) override {
    const auto held = stream_.hold();
    const Buffer buffer = inner_->reserve(tag, bytes);
    extents_[buffer] = {.reserved = bytes};
    return buffer;
  }

  void commit(Location start, size_t bytes) override {
    const Extent& extent = extents_.at(start.buffer);
    check_invariant(start.offset == extent.committed && start.offset + bytes <= extent.reserved,
                    "memory is committed once, inside its buffer");
    if (is_small_ && (bytes > available_memory() || has_fault("commit")))
      fail<ModelError>("the device is out of memory");
    ++strict_counts()->commits;
    set_committed(start.buffer, extent.committed + bytes);
    stream_.enqueue([=, this] {
      inner_->commit(start, bytes);
      // All ones is a NaN as float32 and as bfloat16.
      inner_->upload(start, std::vector(bytes, std::byte{0xFF}));
    });
  }

  void decommit(Buffer buffer) override {
    set_committed(buffer, 0);
    stream_.enqueue([=, this] { inner_->decommit(buffer); });
  }

  void release(Buffer buffer) noexcept override {
    set_committed(buffer, 0);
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
    std::ranges::copy(start_download(source, destination.size())->wait(), destination.begin());
  }

  std::unique_ptr<Download> start_download(Location source, size_t bytes) override {
    check_committed(source, bytes);
    return std::make_unique<LateDownload>(queue_, *inner_, source, bytes);
  }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    return inner_->weight_bytes(dtype, shape);
  }

  size_t coded_bytes(const Weight& weight) const override { return inner_->coded_bytes(weight); }

  size_t kv_block_bytes(const KvShape& shape) const override {
    return inner_->kv_block_bytes(shape);
  }

  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    const bool is_coded = weight.coding != Coding::kNone;
    check_committed(weight.location,
                    is_coded ? coded_bytes(weight) : weight_bytes(weight.dtype, weight.shape));
    stream_.enqueue(
        [=, this, staged = stage(values)] { inner_->write_weight(weight, box, staged); });
  }

  void write_codes(const Weight& weight, const Box& box, const CodedValues& coded) override {
    check_committed(weight.location, coded_bytes(weight));
    stream_.enqueue([=, this, codes = stage(coded.codes), scales = stage(coded.scales)] {
      inner_->write_codes(weight, box, {weight.coding, codes, scales});
    });
  }

  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    stream_.enqueue([=, this] { inner_->read_weight(weight, box, values); });
    synchronize();
  }

  size_t scratch_bytes(const Program& program, bool eager) const override {
    return inner_->scratch_bytes(program, eager);
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    ++strict_counts()->compilations;
    CompileOptions late = options;
    if (options.on_op) {
      late.on_op = [this, on_op = options.on_op](const OpRecord& record) {
        queue_.report_later([on_op, record] { on_op(record); });
      };
    }
    const bool is_shared = shares_experts_among_replicas(program, options);
    if (is_shared) stream_.start_running_unasked();
    const auto held = stream_.hold();
    const auto check_memory = [this, ops = program.ops](const Batch& batch) {
      for (const Op& op : ops) {
        std::visit([&](const auto& operation) { check_memory_of(operation, batch); }, op.operation);
      }
    };
    return std::make_unique<LateExecutable>(
        queue_, inner_->compile(program, late),
        LateExecutable::Manners{is_small_, is_shared, check_memory});
  }

  void synchronize() override { queue_.wait_for(stream_.end()); }

 private:
  struct Extent {
    size_t reserved = 0;
    size_t committed = 0;
  };

  void check_committed(Location start, size_t bytes) const {
    check_invariant(start.offset + bytes <= extents_.at(start.buffer).committed,
                    "only committed memory is used");
  }

  // A device may read any block that a table names, also where a window has left it.
  template <typename Kind>
  void check_memory_of(const Kind& op, const Batch& batch) const {
    if constexpr (requires { op.cache; }) {
      const size_t bytes = kv_block_bytes(op.cache);
      for (const Chunk& chunk : batch.chunks) {
        const size_t first = chunk.table_for(op.cache.window);
        const size_t count = (chunk.position + chunk.rows - 1) / kBlockTokens + 1;
        check_invariant(first + count <= batch.block_table.size(), "a table covers its sequence");
        for (const int32_t block : batch.block_table.subspan(first, count))
          check_item(op.cache.location, block, op.cache.block_stride, bytes);
      }
    } else if constexpr (requires { op.state; }) {
      std::set<int32_t> slots;
      for (const Chunk& chunk : batch.chunks) {
        check_invariant(slots.insert(chunk.state).second, "no two chunks have one state");
        check_item(op.state.location, chunk.state, op.state.slot_stride,
                   op.state_floats() * sizeof(float));
      }
    }
  }

  void check_item(Location start, int32_t index, size_t stride, size_t bytes) const {
    check_invariant(index >= 0, "a batch names only blocks and states that exist");
    if (bytes > 0) check_committed(start + index * stride, bytes);
  }

  bool has_fault(std::string_view kind) const {
    return local_rank_ == 1 && env("LOCKSTEP_TEST_FAULT_OF_RANK_1") == kind;
  }

  void set_committed(Buffer buffer, size_t bytes) {
    const size_t before = std::exchange(extents_[buffer].committed, bytes);
    committed_ += bytes - before;
    strict_counts()->committed_bytes += static_cast<int64_t>(bytes - before);
  }

  bool is_small_;
  int local_rank_;
  std::unique_ptr<Platform> inner_;
  std::map<Buffer, Extent> extents_;
  size_t committed_ = 0;
  Queue queue_;
  LateStream& stream_ = queue_.stream();
};

std::unique_ptr<Platform> make_strict_platform(const PlatformOptions& options) {
  return std::make_unique<StrictPlatform>(options);
}

}  // namespace
}  // namespace lockstep

StrictCounts* strict_counts() {
  static StrictCounts counts;
  return &counts;
}

const lockstep::Plugin* lockstep_plugin() {
  static constexpr lockstep::PlatformEntry kPlatforms[] = {
      {"strict", lockstep::make_strict_platform},
      {"strict:device", lockstep::make_strict_platform}};
  static const lockstep::Plugin kPlugin{.platforms = kPlatforms};
  return &kPlugin;
}
