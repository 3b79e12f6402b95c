// The χ² solver on a GPU: one block per row.
//
// The entry point is plain C and links nothing of torch, so it builds wherever nvcc does.
// Its caller, fastvqa_kernels/chi2/cuda.py, checks the tensors and passes torch's current stream.
#include <cuda_runtime.h>

#include <cstdint>

#include "../chi2_solver.h"

namespace {

constexpr int kWarp = 32, kMaxThreads = 512;

// Every thread gets the same result, so the solver's branches are uniform across the block.
template <class Combine>
__device__ double block_reduce(double value, Combine combine) {
  __shared__ double partial[kMaxThreads / kWarp];
  for (int step = kWarp / 2; step > 0; step /= 2)
    value = combine(value, __shfl_xor_sync(0xffffffff, value, step));
  __syncthreads();
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) value = combine(value, partial[warp]);
  return value;
}

__device__ double block_sum(double value) {
  return block_reduce(value, [](double a, double b) { return a + b; });
}

__global__ void __launch_bounds__(kMaxThreads)
    solve_rows(const float* points, const bool* mask, const double* radius, float* weights, float* value,
               double* gain, int64_t n, bool project) {
  const int64_t row = blockIdx.x;
  const float* x = points + row * n;
  const auto counts = [=](int64_t i) { return !mask || mask[row * n + i]; };

  double top = -HUGE_VAL;  // any entry that is not finite makes this +inf
  for (int64_t i = threadIdx.x; i < n; i += blockDim.x)
    if (counts(i)) top = fmax(top, isfinite(x[i]) ? double(x[i]) : HUGE_VAL);
  top = block_reduce(top, [](double a, double b) { return fmax(a, b); });
  const bool broken = top == HUGE_VAL;
  if (!isfinite(top)) top = 0;

  const auto above = [&](double cut) {
    chi2::Moments m{0, 0, 0};
    for (int64_t i = threadIdx.x; i < n; i += blockDim.x) {
      const double d = x[i] - top;
      if (counts(i) && d > cut) m = {m.count + 1, m.sum + d, m.squares + d * d};
    }
    return chi2::Moments{block_sum(m.count), block_sum(m.sum), block_sum(m.squares)};
  };
  const chi2::Solution s = chi2::solve(above, radius[row], project);

  for (int64_t i = threadIdx.x; i < n; i += blockDim.x)
    weights[row * n + i] = !counts(i) ? 0.f : broken ? NAN : float(s.weight(x[i] - top));
  if (threadIdx.x == 0) {
    value[row] = broken ? NAN : float(top + s.value);
    gain[row] = broken ? NAN : s.gain;
  }
}

}  // namespace

// Returns null, or the text of a CUDA error.
extern "C" const char* fastvqa_chi2_solve(const float* points, const bool* mask, const double* radius,
                                          float* weights, float* value, double* gain, int64_t rows, int64_t n,
                                          bool project, int device, cudaStream_t stream) {
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) {
    const int threads = n <= 128 ? kWarp : n <= 2048 ? 128 : kMaxThreads;
    solve_rows<<<rows, threads, 0, stream>>>(points, mask, radius, weights, value, gain, n, project);
    error = cudaGetLastError();
  }
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}
