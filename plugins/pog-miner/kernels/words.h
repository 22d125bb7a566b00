// The few words in which CUDA C++ differs from GLSL. `words.glsl` has the other side.
typedef unsigned int uint;
typedef unsigned long long u64;
typedef long long i64;

#define FUNCTION static __device__ __forceinline__
#define INOUT
#define UNROLL _Pragma("unroll")
#define SHARED __shared__
#define BARRIER() __syncthreads()

#define WORD(address, index) ((uint *)(address))[index]
#define LONG(address, index) ((u64 *)(address))[index]
#define REAL(address, index) ((float *)(address))[index]
#define QUAD(address, index) ((uint4 *)(address))[index]
#define MAKE_QUAD make_uint4
