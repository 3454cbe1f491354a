#include <bit>
#include <cstdlib>
#include <set>
#include <thread>

#include "nvidia/nvidia.h"
#include "platform.h"

namespace lockstep::gpu {
namespace {

using Scope = Context::Scope;

class CudaEvent final : public Event {
 public:
  CudaEvent(const Context& context, cudaStream_t stream) : context_(context) {
    const Scope scope(context_);
    check(cudaEventCreate(&event_), "make an event");
    check(cudaEventRecord(event_, stream), "record an event");
  }

  ~CudaEvent() override {
    const Scope scope(context_);
    cudaEventDestroy(event_);
  }

  bool is_reached() override {
    const Scope scope(context_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status == cudaErrorNotReady) return false;
    check(status, "finish its work");
    return true;
  }

  // CUDA's own wait has no deadline.
  bool wait_for(std::chrono::microseconds limit) override {
    const auto deadline = std::chrono::steady_clock::now() + limit;
    while (!is_reached()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    return true;
  }

  double seconds_since(const Event& earlier) const override {
    const Scope scope(context_);
    float milliseconds = 0;
    check(
        cudaEventElapsedTime(&milliseconds, static_cast<const CudaEvent&>(earlier).event_, event_),
        "time its work");
    return milliseconds / 1000.0;
  }

 private:
  Context context_;
  cudaEvent_t event_ = nullptr;
};

class CudaGraph final : public Graph {
 public:
  CudaGraph(const Context& context, cudaStream_t stream, cudaGraph_t captured)
      : context_(context), stream_(stream) {
    check(cudaGraphInstantiateWithFlags(&graph_, captured, 0), "make a graph");
    check(cudaGraphUpload(graph_, stream_), "give a graph its memory");
  }

  ~CudaGraph() override {
    const Scope scope(context_);
    cudaGraphExecDestroy(graph_);
  }

  void launch() override {
    const Scope scope(context_);
    check(cudaGraphLaunch(graph_, stream_), "launch a graph");
  }

 private:
  Context context_;
  cudaStream_t stream_;
  cudaGraphExec_t graph_ = nullptr;
};

std::string describe(const cudaUUID_t& uuid) {
  std::string text;
  for (const char byte : uuid.bytes) {
    for (const int shift : {4, 0}) text += "0123456789abcdef"[byte >> shift & 15];
  }
  return text;
}

bool is_switched_off(const char* variable) {
  const char* setting = std::getenv(variable);
  return setting != nullptr && std::string_view(setting) == "0";
}

bool uses_hopper(const cudaDeviceProp& device) {
  return device.major == 9 && !is_switched_off("LOCKSTEP_CUDA_HOPPER");
}

std::string name_kernel_set(const cudaDeviceProp& device) {
  return "sm_" + std::to_string(10 * device.major + device.minor) +
         (uses_hopper(device) ? "a" : "");
}

CUdeviceptr as_address(std::byte* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class CudaDriver final : public Driver {
 public:
  CudaDriver(int index, int count, const cudaDeviceProp& device)
      : context_(index),
        overlaps_kernels_(device.major >= 9),
        most_shared_bytes_(static_cast<int>(device.sharedMemPerBlockOptin)),
        properties_{.name = device.name,
                    .kernel_set = name_kernel_set(device),
                    .uuid = describe(device.uuid),
                    .index = index,
                    .devices = count,
                    .multiprocessors = device.multiProcessorCount,
                    .is_hopper = uses_hopper(device),
                    .cache_bytes = static_cast<size_t>(device.l2CacheSize),
                    .memory_bytes = device.totalGlobalMem} {
    const Scope scope(context_);
    memory_kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    memory_kind_.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    memory_kind_.location.id = index;
    check(api_.cuMemGetAllocationGranularity(&properties_.page_bytes, &memory_kind_,
                                             CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "use virtual memory");
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "make a stream");
  }

  ~CudaDriver() override {
    const Scope scope(context_);
    library_.reset();
    cudaStreamDestroy(stream_);
  }

  const Properties& properties() const override { return properties_; }

  size_t free_memory() override {
    const Scope scope(context_);
    size_t free = 0;
    size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "read the free memory");
    return free;
  }

  BoxMap map_boxes(const BoxedArray& array) const override {
    const Scope scope(context_);
    const auto count = [](int n) { return static_cast<cuuint32_t>(n); };
    const cuuint64_t sizes[] = {count(array.columns), count(array.lines), count(array.layers)};
    const cuuint64_t strides[] = {array.line_bytes, array.layer_bytes};
    const cuuint32_t box[] = {kPanelWidth, count(array.box_lines), count(array.box_layers)};
    const cuuint32_t steps[] = {1, 1, 1};
    CUtensorMap map{};
    check(api_.cuTensorMapEncodeTiled(
              &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 3, const_cast<Bf16*>(array.start), sizes,
              strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "describe an array");
    return std::bit_cast<BoxMap>(map);
  }

  std::byte* reserve(size_t bytes) override {
    const Scope scope(context_);
    CUdeviceptr start = 0;
    check(api_.cuMemAddressReserve(&start, bytes, properties_.page_bytes, 0, 0),
          "reserve addresses");
    return reinterpret_cast<std::byte*>(start);  // NOLINT(performance-no-int-to-ptr)
  }

  void unreserve(std::byte* start, size_t bytes) noexcept override {
    const Scope scope(context_);
    api_.cuMemAddressFree(as_address(start), bytes);
  }

  // The handle is released at once, so that the memory goes when it is unmapped.
  void map(std::byte* start, size_t bytes) override {
    const Scope scope(context_);
    const std::string action = "take " + std::to_string(ceil_div(bytes, 1 << 20)) + " MiB";
    CUmemGenericAllocationHandle handle = 0;
    check(api_.cuMemCreate(&handle, bytes, &memory_kind_, 0), action.c_str());
    const CUresult mapped = api_.cuMemMap(as_address(start), bytes, 0, handle, 0);
    api_.cuMemRelease(handle);
    check(mapped, action.c_str());
    const CUmemAccessDesc access{memory_kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    const CUresult opened = api_.cuMemSetAccess(as_address(start), bytes, &access, 1);
    if (opened != CUDA_SUCCESS) unmap(start, bytes);
    check(opened, action.c_str());
  }

  void unmap(std::byte* start, size_t bytes) noexcept override {
    const Scope scope(context_);
    api_.cuMemUnmap(as_address(start), bytes);
  }

  std::shared_ptr<std::byte> allocate_pinned(size_t bytes) override {
    const Scope scope(context_);
    void* memory = nullptr;
    check(cudaMallocHost(&memory, bytes), "pin host memory");
    return {static_cast<std::byte*>(memory), [context = context_](std::byte* pinned) {
              const Scope freeing(context);
              cudaFreeHost(pinned);
            }};
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const Scope scope(context_);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "copy memory");
  }

  void launch(const void* kernel, const Grid& grid, std::span<const std::byte> argument) override {
    const Scope scope(context_);
    if (known_kernels_.insert(kernel).second) give_shared_memory(kernel);
    cudaLaunchAttribute early_start{};
    early_start.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early_start.val.programmaticStreamSerializationAllowed = 1;
    cudaLaunchConfig_t config{};
    config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
    config.blockDim = dim3(grid.threads);
    config.dynamicSmemBytes = grid.shared_bytes;
    config.stream = stream_;
    config.attrs = &early_start;
    config.numAttrs = is_capturing_ && overlaps_kernels_ ? 1 : 0;
    void* arguments[] = {const_cast<std::byte*>(argument.data())};
    check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
  }

  std::unique_ptr<Event> record() override {
    return std::make_unique<CudaEvent>(context_, stream_);
  }

  // Relaxed, so that other threads may go on using CUDA, short of waiting for the whole device.
  std::unique_ptr<Graph> capture(const std::function<void()>& work) override {
    const Scope scope(context_);
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "start a graph");
    is_capturing_ = true;
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    is_capturing_ = false;
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream_, &graph);
    const std::unique_ptr<CUgraph_st, decltype(&cudaGraphDestroy)> owner(graph, cudaGraphDestroy);
    if (error) std::rethrow_exception(error);
    check(status, "capture a graph");
    return std::make_unique<CudaGraph>(context_, stream_, graph);
  }

  Library* library() override {
    if (!std::exchange(has_sought_library_, true) && !is_switched_off("LOCKSTEP_CUDA_LIBRARY"))
      library_ = open_cublas(context_, stream_);
    return library_.get();
  }

  std::unique_ptr<Link> connect(const BackendRequest& request) override {
    return connect_nccl(context_, stream_, request);
  }

 private:
  // Kernels can share a multiprocessor only if they divide its memory alike.
  void give_shared_memory(const void* kernel) const {
    const auto set = [&](cudaFuncAttribute attribute, int value) {
      check(cudaFuncSetAttribute(kernel, attribute, value), "give a kernel its shared memory");
    };
    set(cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes_);
    if (overlaps_kernels_)
      set(cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
  }

  const DriverApi& api_ = driver_api();
  Context context_;
  bool overlaps_kernels_;
  int most_shared_bytes_;
  Properties properties_;
  CUmemAllocationProp memory_kind_{};
  cudaStream_t stream_ = nullptr;
  bool is_capturing_ = false;
  std::set<const void*> known_kernels_;
  bool has_sought_library_ = false;
  std::unique_ptr<Library> library_;
};

}  // namespace

std::unique_ptr<Driver> open_device(const PlatformOptions& options) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    const bool lacks_driver = status == cudaErrorInsufficientDriver;
    throw InvalidArgument("the platform cuda finds no device: " +
                          (lacks_driver ? "NVIDIA's driver is missing, or older than CUDA " +
                                              std::to_string(CUDART_VERSION / 1000)
                                        : cudaGetErrorString(status)));
  }
  const int index = choose_device(options, count);
  cudaDeviceProp device{};
  check(cudaGetDeviceProperties(&device, index), "describe the device");
  if (device.major < 8) {
    throw InvalidArgument(std::string("the platform cuda needs sm_80 or later, and the ") +
                          device.name + " is older");
  }
  return std::make_unique<CudaDriver>(index, count, device);
}

}  // namespace lockstep::gpu
