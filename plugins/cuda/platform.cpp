#include "platform.h"

#include <lockstep/plugin/gpu_traits.h>

#include <thread>

#include "peers/backend.h"
#include "program/executable.h"
#include "program/ops.h"
#include "runtime/coded_io.h"
#include "self_check.h"

namespace lockstep::gpu {
namespace {

class CudaPlatform final : public Platform {
 public:
  CudaPlatform(std::unique_ptr<Driver> driver, int threads)
      : resources_(std::move(driver)),
        stream_(*resources_.stream),
        io_(resources_.stream),
        coded_io_(resources_.stream, io_),
        loaders_(lesser(threads, kMaxLoaders)) {}

  PlatformTraits traits() const override {
    PlatformTraits traits = gpu_traits();
    traits.device = io_.device();
    traits.backend = kBackendName;
    traits.device_id = driver().properties().uuid;
    traits.devices = driver().properties().devices;
    return traits;
  }

  std::vector<std::string> kernel_sets() const override {
    return {driver().properties().kernel_set};
  }

  void use_kernel_set(const std::string& /*name*/) override {
    if (const std::optional<std::string> fault = find_fault(*this)) {
      throw ModelError("the platform cuda failed its own check on the " +
                       driver().properties().name + ", and will not serve: " + *fault);
    }
  }

  // The rest is for what no plan can count: graphs, NCCL's buffers, kernels and rounding to pages.
  size_t available_memory() const override {
    const size_t reserve = lesser(driver().properties().memory_bytes / 16, size_t{2} << 30);
    return greater(driver().free_memory(), reserve) - reserve;
  }

  Buffer reserve(MemoryTag /*tag*/, size_t bytes) override {
    return buffers().add(std::make_unique<Mapping>(resources_.stream, bytes));
  }

  void commit(Location start, size_t bytes) override {
    buffers().at(start.buffer).grow_to(start.offset + bytes);
  }

  void decommit(Buffer buffer) override {
    buffers().at(buffer).decommit();
    io_.free_staging();
    coded_io_.free_staging();
  }

  void release(Buffer buffer) noexcept override { buffers().remove(buffer); }

  void copy(Location destination, Location source, size_t bytes) override {
    const Stream::Blocking blocking(stream_);
    if (bytes > 0) driver().copy(buffers().address(destination), buffers().address(source), bytes);
  }

  void upload(Location destination, std::span<const std::byte> source) override {
    stream_.upload(buffers().address(destination), source);
  }

  void download(std::span<std::byte> destination, Location source) override {
    stream_.download(destination, buffers().address(source));
  }

  std::unique_ptr<Download> start_download(Location source, size_t bytes) override {
    return stream_.start_download(buffers().address(source), bytes);
  }

  void copy_in(Location destination, const TensorView& source) override {
    io_.copy(source, io_.view_of(buffers().address(destination), source.dtype, source.shape));
  }

  void copy_out(const TensorView& destination, Location source) override {
    io_.copy(io_.view_of(buffers().address(source), destination.dtype, destination.shape),
             destination);
  }

  size_t weight_bytes(Dtype dtype, const Shape& shape) const override {
    if (dtype == Dtype::kI8) refuse(dtype);
    const int64_t rows = shape.ndim() == 1 ? 1 : shape[0];
    const size_t row_bytes =
        padded(shape[shape.ndim() - 1]) * size_of(stored_dtype(dtype, shape.ndim()));
    return round_up(rows * row_bytes, kAlignment);
  }

  size_t coded_bytes(const Weight& weight) const override {
    if (weight.dtype != Dtype::kBF16) refuse(weight.dtype);
    return round_up(CodedMatrix::of(weight, nullptr).bytes(), kAlignment);
  }

  size_t kv_block_bytes(const KvShape& shape) const override {
    if (shape.dtype != Dtype::kBF16) refuse(shape.dtype);
    return KvView::block_bytes(shape);
  }

  void write_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    const std::lock_guard lock(writing_);
    if (weight.coding != Coding::kNone) return coded_io_.write(coded_matrix(weight), box, values);
    io_.copy(values, slice(view_of(weight), box), weight.dtype == Dtype::kBF16);
  }

  void write_codes(const Weight& weight, const Box& box, const CodedValues& coded) override {
    const std::lock_guard lock(writing_);
    coded_io_.write_codes(coded_matrix(weight), box, coded);
  }

  void read_weight(const Weight& weight, const Box& box, const TensorView& values) override {
    if (weight.coding != Coding::kNone) return coded_io_.read(coded_matrix(weight), box, values);
    io_.copy(slice(view_of(weight), box), values);
  }

  void read_tensor(const TensorView& destination, const TensorView& source) override {
    io_.copy(source, destination);
  }

  void run_loaders(const std::function<void()>& loader) override {
    std::vector<std::jthread> helpers;
    for (int i = 1; i < loaders_; ++i) helpers.emplace_back(loader);
    loader();
  }

  Inspection inspect(const TensorView& values, Dtype dtype, const FingerprintKeys& keys) override {
    return io_.inspect(values, dtype, keys);
  }

  size_t scratch_bytes(const Program& program, bool eager) const override {
    return executable_bytes(resources_, program, eager);
  }

  std::unique_ptr<Executable> compile(const Program& program,
                                      const CompileOptions& options) override {
    return make_executable(resources_, program, options);
  }

  void synchronize() override { stream_.synchronize(); }
  std::optional<Roofline> measure_roofline() override { return measure_device(resources_.stream); }

  std::unique_ptr<Backend> create_backend(const BackendRequest& request) override {
    return request.name == kBackendName ? make_backend(resources_.stream, request) : nullptr;
  }

 private:
  static constexpr int kMaxLoaders = 8;  // More would only wait for their turn to upload.

  Driver& driver() const { return stream_.driver(); }
  Buffers& buffers() { return resources_.buffers; }

  TensorView view_of(const Weight& weight) {
    const Shape& shape = weight.shape;
    TensorView view = io_.view_of(buffers().address(weight.location),
                                  stored_dtype(weight.dtype, shape.ndim()), shape);
    if (shape.ndim() == 2) view.strides[0] = padded(shape[1]);
    return view;
  }

  CodedMatrix coded_matrix(const Weight& weight) {
    return CodedMatrix::of(weight, buffers().address(weight.location));
  }

  Resources resources_;
  Stream& stream_;
  TensorIo io_;
  CodedIo coded_io_;
  int loaders_;
  std::mutex writing_;
};

}  // namespace

int choose_device(const PlatformOptions& options, int count) {
  // By default no rank's device is above its place on the host, so a higher one was asked for.
  if (options.device < 0 || (options.device >= count && options.device > options.local_rank)) {
    throw InvalidArgument("this rank needs device " + std::to_string(options.device) +
                          " of the platform " + options.name + ", but its process sees only " +
                          std::to_string(count));
  }
  return options.device % count;
}

std::unique_ptr<Platform> make_platform(std::unique_ptr<Driver> driver, int threads) {
  return std::make_unique<CudaPlatform>(std::move(driver), threads);
}

}  // namespace lockstep::gpu
