#include <cusolverDn.h>

#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include <spool/core/raw.h>
#include <spool/cuda/cholesky/device_team.h>
#include <spool/cuda/common/cublas_handle.h>

namespace spool::detail::cuda {
namespace {

void check_solver(cusolverStatus_t status, const char* call) {
  if (status == CUSOLVER_STATUS_SUCCESS) return;
  const std::string message = std::string("cholesky: ") + call + " failed with status " +
                              std::to_string(static_cast<int>(status));
  if (status == CUSOLVER_STATUS_ALLOC_FAILED) throw OutOfMemory(message);
  throw DeviceError(message);
}

struct Solver {
  cusolverDnHandle_t handle = nullptr;
  cusolverDnParams_t params = nullptr;
  std::vector<char> host_workspace;
};

Solver* create_solver(cudaStream_t stream) {
  auto solver = std::make_unique<Solver>();
  check_solver(cusolverDnCreate(&solver->handle), "cusolverDnCreate");
  check_solver(cusolverDnSetStream(solver->handle, stream), "cusolverDnSetStream");
  check_solver(cusolverDnCreateParams(&solver->params), "cusolverDnCreateParams");
  return solver.release();
}

/// cuSOLVER does not say what it leaves in place of a pivot that fails.
template <class T>
__global__ void mark_failure(Block<T> a, const int* failed) {
  if (*failed > 0) a(*failed - 1, *failed - 1) = T(NAN);
}

template <class T>
cublasOperation_t operation(bool adjoint) {
  if (!adjoint) return CUBLAS_OP_N;
  return ComplexNumber<T> ? CUBLAS_OP_C : CUBLAS_OP_T;
}

/// TF32 is never used: it would leave a float32 factor with three digits.
template <class T>
void subtract(Device device, Block<T> c, Block<T> a, bool adjoint_a, Block<T> b, bool adjoint_b) {
  if (c.empty() || a.empty()) return;
  alignas(16) const T minus_one(-1);
  alignas(16) const T one(1);
  const cudaDataType type = data_type(dtype_of<T>);
  check(cublasGemmEx_64(CublasHandle(device), operation<T>(adjoint_a), operation<T>(adjoint_b),
                        c.rows, c.columns, adjoint_a ? a.rows : a.columns, &minus_one, a.data, type,
                        a.pitch, b.data, type, b.pitch, &one, c.data, type, c.pitch,
                        sizeof(RealOf<T>) == 8 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                        CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
}

template <class T>
void divide(Device device, cublasSideMode_t side, Block<T> l, Block<T> b, bool adjoint) {
  if (b.empty()) return;
  const auto call = [&]<class Native>(auto trsm, const Native& one) {
    check(trsm(CublasHandle(device), side, CUBLAS_FILL_MODE_LOWER, operation<T>(adjoint),
               CUBLAS_DIAG_NON_UNIT, b.rows, b.columns, &one, reinterpret_cast<Native*>(l.data),
               l.pitch, reinterpret_cast<Native*>(b.data), b.pitch),
          "cublasTrsm");
  };
  if constexpr (std::same_as<T, float>) call(cublasStrsm_64, 1.0F);
  if constexpr (std::same_as<T, double>) call(cublasDtrsm_64, 1.0);
  if constexpr (std::same_as<T, Complex<float>>) call(cublasCtrsm_64, cuComplex{1, 0});
  if constexpr (std::same_as<T, Complex<double>>) call(cublasZtrsm_64, cuDoubleComplex{1, 0});
}

}  // namespace

template <class T>
void DeviceTeam<T>::factor(Block<T> a) const {
  if (a.empty()) return;
  const cudaDataType type = data_type(dtype_of<T>);
  const LibraryHandle<Solver*, create_solver> borrowed(device);
  Solver* const solver = borrowed;
  std::size_t device_bytes = 0;
  std::size_t host_bytes = 0;
  check_solver(
      cusolverDnXpotrf_bufferSize(solver->handle, solver->params, CUBLAS_FILL_MODE_LOWER, a.rows,
                                  type, a.data, a.pitch, type, &device_bytes, &host_bytes),
      "cusolverDnXpotrf_bufferSize");
  const Tensor workspace = allocate({device_bytes + 1}, DType::uint8, device);
  const Tensor failed = allocate({1}, DType::int32, device);
  if (solver->host_workspace.size() < host_bytes) solver->host_workspace.resize(host_bytes);
  check_solver(cusolverDnXpotrf(solver->handle, solver->params, CUBLAS_FILL_MODE_LOWER, a.rows,
                                type, a.data, a.pitch, type, workspace.raw_data(), device_bytes,
                                solver->host_workspace.data(), host_bytes, failed.data<int>()),
               "cusolverDnXpotrf");
  launch(device, mark_failure<T>, 1, 1, a, failed.data<int>());
}

template <class T>
void DeviceTeam<T>::trsm_left(Block<T> l, Block<T> b, bool adjoint) const {
  divide(device, CUBLAS_SIDE_LEFT, l, b, adjoint);
}

template <class T>
void DeviceTeam<T>::trsm_right(Block<T> b, Block<T> l, bool adjoint) const {
  divide(device, CUBLAS_SIDE_RIGHT, l, b, adjoint);
}

template <class T>
void DeviceTeam<T>::subtract_gemm(Block<T> c, Block<T> a, Block<T> b, bool adjoint) const {
  subtract(device, c, a, adjoint, b, false);
}

template <class T>
void DeviceTeam<T>::subtract_herk(Block<T> c, Block<T> a) const {
  // Strips that are wide enough to fill the device skip most of the upper triangle.
  constexpr std::int64_t strip = 2048;
  for (std::int64_t begin = 0; begin < c.rows; begin += strip) {
    const std::int64_t end = std::min(begin + strip, c.rows);
    subtract(device, c.row_range(begin, c.rows).column_range(begin, end),
             a.row_range(begin, c.rows), false, a.row_range(begin, end), true);
  }
}

template <class T>
void DeviceTeam<T>::subtract_hemm(Block<T> c, Block<T> s, Block<T> b) const {
  each_lower(s.rows, s.rows, Mirror<T>{s});
  subtract(device, c, s, false, b, false);
}

template struct DeviceTeam<float>;
template struct DeviceTeam<double>;
template struct DeviceTeam<Complex<float>>;
template struct DeviceTeam<Complex<double>>;

}  // namespace spool::detail::cuda
