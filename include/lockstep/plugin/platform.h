#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/export.h"
#include "lockstep/info.h"
#include "lockstep/plugin/backend.h"
#include "lockstep/plugin/batch.h"
#include "lockstep/plugin/box.h"
#include "lockstep/plugin/program.h"

namespace lockstep {

struct PlatformOptions {
  std::string name;
  int threads = 1;
  int local_rank = 0;  ///< Among the ranks of this host.
  int local_size = 1;
  int device = 0;  ///< Which of the devices that this process sees is this rank's.
};

/// What a platform declares about itself.
struct PlatformTraits {
  /// Whether a row's results have the same bits whatever the batch, the cache and the layout.
  bool keeps_same_bits = false;
  /// Where its memory is. Unless that is the host, sleep moves the weights there.
  Device device;
  /// What the backend "auto" stands for in device groups.
  std::string backend = "auto";
  /// The dtypes that its matrices may have. An engine refuses the others by name.
  std::vector<Dtype> dtypes = {Dtype::kF32, Dtype::kBF16, Dtype::kI8};
  /// Whether it honours KvShape::is_fp8. If not, the engine refuses such a cache.
  bool has_fp8_kv = false;
  /// Equal on the ranks that share one device, and with it its memory. Empty if none do.
  std::string device_id;
  /// How many devices this process sees, if ranks beyond the last share them. Otherwise 0.
  int devices = 0;
  /// If not, the engine refuses to write a trace.
  bool times_ops = true;

  /// Whether the next step is planned and queued while one runs. Programs then use token slots, and
  /// the engine never waits for more than one Download between steps.
  bool runs_ahead = false;
  /// Whether an engine commits all its memory at the start, and not as it needs it. By default it
  /// then takes most of what is available.
  bool commits_at_start = false;
  int step_tokens = 512;  ///< The default of max_num_batched_tokens.
  /// Samples in one launch of the head. It bounds the logits' memory, and should be enough rows to
  /// hide the reading of the head's weights behind arithmetic.
  int head_rows = 64;
};

/// What the checks of an update need to know about some values.
struct Inspection {
  bool is_finite = true;
  /// Of the values and their places. Those of a tensor's parts add up to the whole's, however it is
  /// cut. It is made against accidents, not forgery.
  uint64_t fingerprint = 0;
};

/// A fingerprint is the sum, modulo 2^64, of each element's bits x its row's key x its column's.
/// The columns are the last axis, and the rows all others. Empty if no fingerprint is wanted.
struct FingerprintKeys {
  std::vector<uint64_t> rows;
  std::vector<uint32_t> columns;
};

enum class MemoryTag : uint8_t { kWeights, kKvCache, kScratch };

/// The arithmetic and the memory traffic that an op needs at least, whatever its kernel.
struct Work {
  double flops = 0;  ///< Of matrix products; a multiply-add is two.
  double bytes = 0;  ///< Of weights and KV.
};

/// One run of an op, or of several that were fused.
struct OpRecord {
  /// The name of every op that only moves values between ranks.
  static constexpr std::string_view kCollective = "collective";

  std::string_view name;  ///< Lasts as long as the platform.
  std::chrono::steady_clock::time_point start;
  std::chrono::steady_clock::time_point end;
  Work work;
};

/// How to compile a program. The groups must outlive the executable.
struct CompileOptions {
  bool eager = false;               ///< Launch op by op, with no fusion.
  Backend* group = nullptr;         ///< For the program's collectives.
  Backend* expert_group = nullptr;  ///< For op::Experts: all ranks,
  Backend* expert_run = nullptr;    ///< and those that hold parts of the same slots.
  /// A platform that times its ops calls this for each, by the end of the next synchronize().
  std::function<void(const OpRecord&)> on_op;
};

/// A compiled Program, with the scratch memory that it needs.
class LOCKSTEP_API Executable {
 public:
  virtual ~Executable() = default;

  /// Queues a run. The batch may be changed as soon as this returns.
  virtual void launch(const Batch& batch) = 0;

  /// Gives its scratch memory back until resume(), while its groups are suspended. One that returns
  /// false is destroyed instead, and compiled again.
  virtual bool suspend() { return false; }
  virtual void resume() {}
};

/// Bytes on their way to the host. It is destroyed before its platform.
class LOCKSTEP_API Download {
 public:
  virtual ~Download() = default;

  /// Waits for them, but not for what was queued later. They last as long as this object.
  virtual std::span<const std::byte> wait() = 0;
};

/// One rank's device: its memory, its weight layout and its kernels.
///
/// Calls come one at a time, except from within run_loaders(). They take effect in order, but
/// perhaps late: only downloads and synchronize() wait, and they throw what went wrong before them.
/// Executables are destroyed before their platform.
class LOCKSTEP_API Platform {
 public:
  virtual ~Platform() = default;

  virtual PlatformTraits traits() const = 0;

  /// The kernel sets that this device runs, slowest first. Each has its own bits, so the ranks pick
  /// the last one that they all have, before they write a weight. A platform may test the chosen
  /// set, and throw ModelError if it must not serve.
  virtual std::vector<std::string> kernel_sets() const = 0;
  virtual void use_kernel_set(const std::string& name) = 0;

  /// How much more this rank can commit.
  virtual size_t available_memory() const = 0;
  /// Reserves addresses, which have no memory until commit(). That memory starts with any content.
  virtual Buffer reserve(MemoryTag tag, size_t bytes) = 0;
  virtual void commit(Location start, size_t bytes) = 0;
  /// Gives all of a buffer's memory back. Its handle, and what was compiled with it, stay valid.
  virtual void decommit(Buffer buffer) = 0;
  virtual void release(Buffer buffer) noexcept = 0;
  virtual void copy(Location destination, Location source, size_t bytes) = 0;
  /// The source may be changed as soon as this returns.
  virtual void upload(Location destination, std::span<const std::byte> source) = 0;
  virtual void download(std::span<std::byte> destination, Location source) = 0;
  /// Downloads the bytes as they are at this point of the queue. The default waits for them at
  /// once.
  virtual std::unique_ptr<Download> start_download(Location source, size_t bytes) {
    struct Finished : Download {
      std::span<const std::byte> wait() override { return content; }
      std::vector<std::byte> content;
    };
    auto finished = std::make_unique<Finished>();
    finished->content.resize(bytes);
    download(finished->content, source);
    return finished;
  }
  /// These two copy the bytes of a trainer's contiguous tensor, which may be on the platform's
  /// device. The caller leaves the tensor alone until synchronize().
  virtual void copy_in(Location destination, const TensorView& source) {
    upload(destination, host_bytes(source));
  }
  virtual void copy_out(const TensorView& destination, Location source) {
    download(host_bytes(destination), source);
  }

  /// These two sizes are multiples of the alignment that the platform needs.
  virtual size_t weight_bytes(Dtype dtype, const Shape& shape) const = 0;
  virtual size_t kv_block_bytes(const KvShape& shape) const = 0;
  /// Converts and packs values, of any floating dtype and strides, into a box of the weight. Those
  /// on the host may be changed as soon as this returns, and those on a device after synchronize().
  ///
  /// It quantises the values of a coded weight, as plugin/coding.h says. The box is then made of
  /// whole blocks, so it may have rows before the weight's first and after its last.
  virtual void write_weight(const Weight& weight, const Box& box, const TensorView& values) = 0;
  /// The reverse. Into host memory it waits, as download() does. Only a platform that keeps the
  /// same bits is asked to read into its device's.
  virtual void read_weight(const Weight& weight, const Box& box, const TensorView& values) = 0;
  /// What weight_bytes() is to a plain weight. The default refuses every coding.
  virtual size_t coded_bytes(const Weight& weight) const { refuse_coding(weight.coding); }
  /// What write_weight() does, for blocks that are coded already.
  virtual void write_codes(const Weight& weight, const Box& /*box*/, const CodedValues& /*coded*/) {
    refuse_coding(weight.coding);
  }
  /// Converts a trainer's values on the device into host memory, where the pieces of a block wait
  /// for the rest. It waits. Only a platform with coded weights needs it.
  virtual void read_tensor(const TensorView& /*destination*/, const TensorView& source) {
    throw InvalidArgument("this platform cannot read a tensor on " + to_string(source.device));
  }
  /// Runs a function that doesn't throw, once on each host thread that the platform lends for
  /// loading. Those may all be in write_weight() at once, for boxes that don't overlap.
  virtual void run_loaders(const std::function<void()>& loader) { loader(); }
  /// Reads an update's values on a device, as rounded to float32 or bfloat16. It waits.
  virtual Inspection inspect(const TensorView& /*values*/, Dtype /*dtype*/,
                             const FingerprintKeys& /*keys*/) {
    throw InvalidArgument("this platform takes weights from host memory only");
  }

  /// What compile() would take for the program's values.
  virtual size_t scratch_bytes(const Program& program, bool eager) const = 0;
  virtual std::unique_ptr<Executable> compile(const Program& program,
                                              const CompileOptions& options) = 0;
  virtual void synchronize() = 0;
  /// The limits of this one device, if the platform can measure them.
  virtual std::optional<Roofline> measure_roofline() { return std::nullopt; }

  /// The platform's own collectives on its own memory, or null for a name that it doesn't know.
  virtual std::unique_ptr<Backend> create_backend(const BackendRequest& /*request*/) {
    return nullptr;
  }

 protected:
  [[noreturn]] static void refuse_coding(Coding coding) {
    throw InvalidArgument("this platform cannot hold weights in " + std::string(to_string(coding)) +
                          "; the platforms cpu and cuda can");
  }

  static std::span<std::byte> host_bytes(const TensorView& tensor) {
    if (!tensor.device.is_host())
      throw InvalidArgument("this platform cannot reach a tensor on " + to_string(tensor.device));
    return {static_cast<std::byte*>(tensor.data), tensor.nbytes()};
  }
};

/// The built-in platform, for a plugin to build on or to compare with.
LOCKSTEP_API std::unique_ptr<Platform> make_cpu_platform(const PlatformOptions& options);

}  // namespace lockstep
