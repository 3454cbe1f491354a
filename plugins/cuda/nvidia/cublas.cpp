#include <cublasLt.h>

#include <bit>

#include "nvidia/nvidia.h"

namespace lockstep::gpu {
namespace {

struct CublasApi {
  SharedLibrary library{"libcublasLt.so." + std::to_string(CUBLAS_VER_MAJOR)};
  LOCKSTEP_IMPORT(cublasLtCreate);
  LOCKSTEP_IMPORT(cublasLtDestroy);
  LOCKSTEP_IMPORT(cublasLtMatmul);
  LOCKSTEP_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  LOCKSTEP_IMPORT(cublasLtMatmulDescInit_internal);
  LOCKSTEP_IMPORT(cublasLtMatmulDescSetAttribute);
  LOCKSTEP_IMPORT(cublasLtMatrixLayoutInit_internal);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceInit_internal);
  LOCKSTEP_IMPORT(cublasLtMatmulPreferenceSetAttribute);
};

// cuBLAS counts by columns, so it computes out^T = matrix x^T. A descriptor that it refuses makes
// the calls that use it fail.
struct Descriptors {
  Descriptors(const CublasApi& api, const Library::Problem& problem, const float* bias) {
    api.cublasLtMatmulDescInit_internal(&product, sizeof product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, const auto& value) {
      // NOLINTNEXTLINE(bugprone-sizeof-expression): one value is a pointer.
      api.cublasLtMatmulDescSetAttribute(&product, attribute, static_cast<const void*>(&value),
                                         sizeof value);
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (problem.has_bias) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, CUDA_R_32F);
      set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    }
    const auto describe = [&](cublasLtMatrixLayoutOpaque_t& layout, cudaDataType type, int width,
                              int count) {
      api.cublasLtMatrixLayoutInit_internal(&layout, sizeof layout, type, width, count,
                                            padded(width));
    };
    describe(matrix, CUDA_R_16BF, problem.depth, problem.columns);
    describe(x, CUDA_R_16BF, problem.depth, problem.rows);
    describe(out, CUDA_R_32F, problem.columns, problem.rows);
  }

  cublasLtMatmulDescOpaque_t product{};
  cublasLtMatrixLayoutOpaque_t matrix{};
  cublasLtMatrixLayoutOpaque_t x{};
  cublasLtMatrixLayoutOpaque_t out{};
};

class Cublas final : public Library {
 public:
  Cublas(const Context& context, cudaStream_t stream) : context_(context), stream_(stream) {
    const Context::Scope scope(context_);
    if (api_.cublasLtCreate(&handle_) != CUBLAS_STATUS_SUCCESS)
      throw InvalidArgument("cuBLASLt does not start");
  }

  ~Cublas() override {
    const Context::Scope scope(context_);
    api_.cublasLtDestroy(handle_);
  }

  std::vector<Algorithm> propose(const Problem& problem) override {
    const Context::Scope scope(context_);
    cublasLtMatmulPreferenceOpaque_t wishes{};
    api_.cublasLtMatmulPreferenceInit_internal(&wishes, sizeof wishes);
    const uint64_t workspace = kWorkspaceBytes;
    api_.cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                              &workspace, sizeof workspace);
    // One that splits the depth would only fail the check.
    const uint32_t unsplit = CUBLASLT_REDUCTION_SCHEME_NONE;
    api_.cublasLtMatmulPreferenceSetAttribute(&wishes, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                              &unsplit, sizeof unsplit);

    Descriptors d(api_, problem, nullptr);
    std::array<cublasLtMatmulHeuristicResult_t, 4> found{};
    int count = 0;
    if (api_.cublasLtMatmulAlgoGetHeuristic(handle_, &d.product, &d.matrix, &d.x, &d.out, &d.out,
                                            &wishes, found.size(), found.data(),
                                            &count) != CUBLAS_STATUS_SUCCESS) {
      return {};
    }
    std::vector<Algorithm> algorithms;
    for (const cublasLtMatmulHeuristicResult_t& result : std::span(found).first(count))
      algorithms.push_back(std::bit_cast<Algorithm>(result.algo));
    return algorithms;
  }

  bool multiply(const Problem& problem, const Algorithm& algorithm,
                const Operands& operands) override {
    const Context::Scope scope(context_);
    Descriptors d(api_, problem, operands.bias);
    const auto chosen = std::bit_cast<cublasLtMatmulAlgo_t>(algorithm);
    const float one = 1;
    const float zero = 0;
    return api_.cublasLtMatmul(handle_, &d.product, &one, operands.matrix, &d.matrix, operands.x,
                               &d.x, &zero, operands.out, &d.out, operands.out, &d.out, &chosen,
                               operands.workspace, kWorkspaceBytes,
                               stream_) == CUBLAS_STATUS_SUCCESS;
  }

 private:
  CublasApi api_;
  Context context_;
  cudaStream_t stream_;
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Library> open_cublas(const Context& context, cudaStream_t stream) {
  try {
    return std::make_unique<Cublas>(context, stream);
  } catch (const InvalidArgument& error) {
    std::fprintf(stderr, "lockstep: warning: large products will be slow without cuBLASLt: %s\n",
                 error.what());
    return nullptr;
  }
}

}  // namespace lockstep::gpu
