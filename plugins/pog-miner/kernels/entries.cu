#include "words.h"
#include "instructions.cuh"
#include "kernels.cuh"

#define STEP_ENTRY(number, name) \
    extern "C" __global__ void step_##number(Arguments p) { \
        uint thread = blockIdx.x * blockDim.x + threadIdx.x; \
        if (thread < p.count) name(p, p.first + thread); \
    }
EACH_STEP(STEP_ENTRY)

#define MULTIPLICATION(name) extern "C" __global__ __launch_bounds__(256) void name(Arguments p)
extern __shared__ __align__(128) uint4 given_memory[];

MULTIPLICATION(fp32) { multiply_in_fp32(p, blockIdx.x, threadIdx.x); }
#if __CUDA_ARCH__ >= 610
MULTIPLICATION(dp4a) { multiply_in_dp4a(p, blockIdx.x, threadIdx.x); }
#endif
#if __CUDA_ARCH__ >= 700
MULTIPLICATION(fp16) { multiply_in_fp16(p, blockIdx.x, threadIdx.x, given_memory); }
#endif
#if __CUDA_ARCH__ >= 750
MULTIPLICATION(int8) { multiply_in_int8(p, blockIdx.x, threadIdx.x, given_memory); }
#endif
