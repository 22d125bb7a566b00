// The PTX instructions that `tensor.cuh` is made of. `tests/host/emulation.h` has the same
// functions in plain C++.

FUNCTION void copy_async(uint4 *shared, const uint4 *global) {
#if __CUDA_ARCH__ >= 800
    asm volatile("{ .reg .u64 at; cvta.to.shared.u64 at, %0; cp.async.cg.shared.global [at], [%1], 16; }"
                 ::"l"(shared), "l"(global) : "memory");
#else
    *shared = *global;
#endif
}

FUNCTION void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int STILL_PENDING> FUNCTION void await_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(STILL_PENDING) : "memory");
#endif
}

#if __CUDA_ARCH__ >= 750
FUNCTION void mma_8x8x16(int *sums, uint a, uint b) {
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+r"(sums[0]), "+r"(sums[1]) : "r"(a), "r"(b));
}
#endif

#if __CUDA_ARCH__ >= 800
FUNCTION void mma_16x8x32(int *sums, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
#endif

#if __CUDA_ARCH__ >= 700
#define EIGHT(kind, x) kind(x[0]), kind(x[1]), kind(x[2]), kind(x[3]), kind(x[4]), kind(x[5]), kind(x[6]), kind(x[7])
#define FIRST_EIGHT "{%0, %1, %2, %3, %4, %5, %6, %7}"

// Entries 2 * pair and 2 * pair + 1 of a word, in FP16. 0x6400 + x is 1024 + x, and 0x6480 is 1152.
FUNCTION uint to_halves(uint word, uint pair) {
    uint halves = __byte_perm(word ^ 0x80808080u, 0x64646464u, pair ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x64806480u));
    return halves;
}

// Strides count halves, or cells.
FUNCTION void wmma_load_rows(uint *a, const void *from, uint stride) {
    asm volatile("wmma.load.a.sync.aligned.row.m16n16k16.f16 " FIRST_EIGHT ", [%8], %9;"
                 : EIGHT("=r", a) : "l"(from), "r"(stride) : "memory");
}

FUNCTION void wmma_load_columns(uint *b, const void *from, uint stride) {
    asm volatile("wmma.load.b.sync.aligned.col.m16n16k16.f16 " FIRST_EIGHT ", [%8], %9;"
                 : EIGHT("=r", b) : "l"(from), "r"(stride) : "memory");
}

FUNCTION void wmma_multiply(float *sums, const uint *a, const uint *b) {
    asm volatile("wmma.mma.sync.aligned.row.col.m16n16k16.f32.f32 " FIRST_EIGHT
                 ", {%8, %9, %10, %11, %12, %13, %14, %15}, {%16, %17, %18, %19, %20, %21, %22, %23}, " FIRST_EIGHT ";"
                 : EIGHT("+f", sums) : EIGHT("r", a), EIGHT("r", b));
}

// A store moves bits, so integers can stand in the floats' places.
FUNCTION void wmma_store(void *to, const int *cells, uint stride) {
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.f32 [%8], " FIRST_EIGHT ", %9;"
                 :: EIGHT("r", cells), "l"(to), "r"(stride) : "memory");
}
#endif
