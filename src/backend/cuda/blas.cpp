#include "backend/cuda/blas.h"

#include <cublasLt.h>

#include <map>
#include <mutex>

namespace ortmlx::cuda {
namespace {

using Description = Handle<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy>;
using Matrix = Handle<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
using Preference = Handle<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy>;

void check(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuBLAS: ", cublasLtGetStatusString(status));
}

template <class Setter, class Owner, class Attribute, class Value>
void set(Setter setter, const Owner& owner, Attribute attribute, Value value) {
  check(setter(owner.get(), attribute, &value, sizeof value));
}

// Kept for the life of the process, since making one takes long and destroying one stops the device.
cublasLtHandle_t library(int device_id) {
  static std::mutex mutex;
  static auto& handles = *std::make_unique<std::map<int, cublasLtHandle_t>>().release();
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device_id];
  if (handle == nullptr) check(cublasLtCreate(&handle));
  return handle;
}

// cuBLAS is column-major, so it is asked for the transposed result: right times left'.
class Problem {
 public:
  Problem(const Gpu& gpu, const MatrixJob& job)
      : job_(job),
        library_(library(gpu.id)),
        compute_(is_double()                                        ? CUBLAS_COMPUTE_64F
                 : job.type == Type::f32 && gpu.settings.allow_tf32 ? CUBLAS_COMPUTE_32F_FAST_TF32
                                                                    : CUBLAS_COMPUTE_32F),
        result_(matrix(0, job.columns, job.rows, job.result_stride)),
        left_(matrix(1, job.depth, job.rows, job.left_stride)),
        right_(matrix(2, job.depth, job.columns, job.right_stride)) {}

  std::vector<cublasLtMatmulHeuristicResult_t> algorithms(const steps::Operands& operands, int most) const {
    cublasLtMatmulPreference_t raw = nullptr;
    check(cublasLtMatmulPreferenceCreate(&raw));
    const Preference preference(raw);
    const auto prefer = [&](auto attribute, auto value) {
      set(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, uint64_t{Queue::kWorkspaceBytes});
    // Partial sums must not be rounded to half precision.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, alignment_of(operands));
    }
    std::vector<cublasLtMatmulHeuristicResult_t> found(most);
    int count = 0;
    const cublasStatus_t status =
        cublasLtMatmulAlgoGetHeuristic(library_, description(operands).get(), right_.get(), left_.get(), result_.get(),
                                       result_.get(), preference.get(), most, found.data(), &count);
    found.resize(status == CUBLAS_STATUS_SUCCESS ? count : 0);
    return found;
  }

  void launch(const cublasLtMatmulAlgo_t& algorithm, const steps::Operands& operands, Queue& queue) const {
    const std::array<double, 2> doubles{job_.alpha, job_.has_residual ? 1.0 : 0.0};
    const std::array singles{static_cast<float>(doubles[0]), static_cast<float>(doubles[1])};
    const auto factor = [&](int i) { return is_double() ? static_cast<const void*>(&doubles[i]) : &singles[i]; };
    queue.call([&] {
      check(cublasLtMatmul(library_, description(operands).get(), factor(0), operands.at[2], right_.get(),
                           operands.at[1], left_.get(), factor(1), operands.at[job_.has_residual ? 4 : 0],
                           result_.get(), operands.at[0], result_.get(), &algorithm, queue.workspace(),
                           Queue::kWorkspaceBytes, queue.stream()));
    });
  }

 private:
  bool is_double() const { return job_.type == Type::f64; }

  Matrix matrix(int operand, int length, int count, int64_t stride) const {
    const cudaDataType type = is_double()              ? CUDA_R_64F
                              : job_.type == Type::f32 ? CUDA_R_32F
                              : job_.type == Type::f16 ? CUDA_R_16F
                                                       : CUDA_R_16BF;
    cublasLtMatrixLayout_t raw = nullptr;
    check(cublasLtMatrixLayoutCreate(&raw, type, length, count, count == 1 ? length : stride));
    Matrix layout(raw);
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
        static_cast<int32_t>(job_.batch.count));
    set(cublasLtMatrixLayoutSetAttribute, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
        job_.batch.strides[operand][0]);
    return layout;
  }

  // It holds the address of the bias, so runs cannot share one.
  Description description(const steps::Operands& operands) const {
    cublasLtMatmulDesc_t raw = nullptr;
    check(cublasLtMatmulDescCreate(&raw, compute_, is_double() ? CUDA_R_64F : CUDA_R_32F));
    Description result(raw);
    set(cublasLtMatmulDescSetAttribute, result, CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (job_.has_bias) {
      set(cublasLtMatmulDescSetAttribute, result, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
      set(cublasLtMatmulDescSetAttribute, result, CUBLASLT_MATMUL_DESC_BIAS_POINTER,
          static_cast<const void*>(operands.at[3]));
    }
    return result;
  }

  MatrixJob job_;
  cublasLtHandle_t library_;
  cublasComputeType_t compute_;
  Matrix result_, left_, right_;
};

}  // namespace

size_t blas_version() { return cublasLtGetVersion(); }

std::vector<Launcher> blas_launchers(const Gpu& gpu, const MatrixJob& job, const steps::Operands& operands, int most) {
  const auto& batch = job.batch;
  const bool has_plain_rows =
      (job.rows == 1 || job.left_stride >= job.depth) && (job.columns == 1 || job.right_stride >= job.depth);
  const bool has_plain_batch = batch.rank == 1 && batch.count <= INT32_MAX && batch.strides[1][0] >= 0 &&
                               batch.strides[2][0] >= 0 && batch.strides[3][0] == 0;
  // With an alpha of 0 cuBLAS would skip the product, and with it any NaN.
  if (job.windowed || !has_plain_rows || !has_plain_batch || (job.alpha == 0 && job.type != Type::f64)) return {};
  const auto problem = std::make_shared<Problem>(gpu, job);
  std::vector<Launcher> launchers;
  for (const auto& found : problem->algorithms(operands, most)) {
    launchers.emplace_back([problem, algorithm = found.algo](const steps::Operands& actual, Queue& queue) {
      problem->launch(algorithm, actual, queue);
    });
  }
  return launchers;
}

}  // namespace ortmlx::cuda
