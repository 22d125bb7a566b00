// All of the CUDA code but its instructions and entry points, so that a host can compile it too.
#include "layout.h"
#include "hashes.h"
#include "steps.h"
#include "staging.h"
#include "tensor.cuh"

#define PLAIN multiply_in_fp32
#define SUM float
#define ADD_FOUR ADD_FOUR_REALS
#include "plain.h"
#undef PLAIN
#undef SUM
#undef ADD_FOUR

#if __CUDA_ARCH__ >= 610
#define PLAIN multiply_in_dp4a
#define SUM int
#define ADD_FOUR(sum, a, b) sum = __dp4a(int(a), int(b), sum)
#include "plain.h"
#endif
