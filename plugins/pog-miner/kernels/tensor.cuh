// Multiplies the panels `a` and `b` into `c` on tensor cores, with 256 threads to a work group.

#if __CUDA_ARCH__ >= 750
// A stage holds one chunk of 256 rows and 128 columns. src/cuda/mod.rs asks for the memory.
#define STAGES (__CUDA_ARCH__ >= 800 ? 4 : 2)
#define STAGE_QUADS 1536u

FUNCTION void fetch_stage(Arguments p, Corner corner, uint chunk, uint thread, uint4 *stages) {
    if (chunk < CHUNKS) {
        UNROLL for (uint i = 0; i < 6; i++) {
            u64 from = i < 4 ? chunk_at(p.a, corner.row + i / 2 * GROUP, chunk) : chunk_at(p.b, corner.column, chunk);
            copy_async(stages + chunk % STAGES * STAGE_QUADS + 256 * i + thread, &QUAD(from, i % 2 * 256 + thread));
        }
    }
    commit_copies();
}

// 256 by 128 cells, and 64 by 64 to a warp. The order of a sum's terms is free as long as both
// factors share it. So a lane takes 16 adjacent entries of line lane / 4 in one load, and feeds them
// to the instruction wherever it expects that lane's.
FUNCTION void multiply_in_int8(Arguments p, uint group, uint thread, uint4 *stages) {
    Corner corner = corner_of(p, group, 256, 128);
    uint lane = thread % 32, top = thread / 64 * 64, left = thread / 32 % 2 * 64;
    int sums[4][8][4] = {};
    for (uint chunk = 0; chunk < STAGES - 1; chunk++) fetch_stage(p, corner, chunk, thread, stages);
    for (uint chunk = 0; chunk < CHUNKS; chunk++) {
        await_copies<STAGES - 2>();
        BARRIER();
        fetch_stage(p, corner, chunk + STAGES - 1, thread, stages);
        const uint4 *stage = stages + chunk % STAGES * STAGE_QUADS + lane;
        uint4 b[8];
        UNROLL for (uint j = 0; j < 8; j++) b[j] = stage[4 * (256 + left + 8 * j)];
        UNROLL for (uint i = 0; i < 4; i++) {
            uint4 upper = stage[4 * (top + 16 * i)], lower = stage[4 * (top + 16 * i + 8)];
#if __CUDA_ARCH__ >= 800
#define TERMS(one, other) \
    UNROLL for (uint j = 0; j < 8; j++) \
        mma_16x8x32(sums[i][j], upper.one, lower.one, upper.other, lower.other, b[j].one, b[j].other);
            TERMS(x, y) TERMS(z, w)
#else
#define TERMS(one) \
    UNROLL for (uint j = 0; j < 8; j++) \
        mma_8x8x16(sums[i][j], upper.one, b[j].one), mma_8x8x16(sums[i][j] + 2, lower.one, b[j].one);
            TERMS(x) TERMS(y) TERMS(z) TERMS(w)
#endif
        }
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        UNROLL for (uint j = 0; j < 8; j++) {
            uint row = corner.row + top + 8 * i + lane / 4, column = corner.column + left + 8 * j + lane % 4 * 2;
            const int *pair = sums[i / 2][j] + i % 2 * 2;
            LONG(p.c, (row * p.n + column) / 2) = u64(uint(pair[1])) << 32 | uint(pair[0]);
        }
    }
}
#endif

#if __CUDA_ARCH__ >= 700
// A line's 64 halves are padded, so that lines start in different banks.
#define LINE_QUADS 9u

// 128 by 128 cells, and 64 by 32 to a warp. Sums are FP32, and so exact.
FUNCTION void multiply_in_fp16(Arguments p, uint group, uint thread, uint4 *lines) {
    Corner corner = corner_of(p, group, GROUP, GROUP);
    uint top = thread / 128 * 64, left = thread / 32 % 4 * 32;
    float sums[4][2][8] = {};
    for (uint chunk = 0; chunk < CHUNKS; chunk++) {
        UNROLL for (uint i = 0; i < 4; i++) {
            u64 from = i < 2 ? chunk_at(p.a, corner.row, chunk) : chunk_at(p.b, corner.column, chunk);
            uint4 x = QUAD(from, i % 2 * 256 + thread);
            uint4 *to = lines + (64 * i + thread / 4) * LINE_QUADS + thread % 4 * 2;
            to[0] = make_uint4(to_halves(x.x, 0), to_halves(x.x, 1), to_halves(x.y, 0), to_halves(x.y, 1));
            to[1] = make_uint4(to_halves(x.z, 0), to_halves(x.z, 1), to_halves(x.w, 0), to_halves(x.w, 1));
        }
        BARRIER();
        UNROLL for (uint k = 0; k < 8; k += 2) {
            uint a[8], b[2][8];
            UNROLL for (uint j = 0; j < 2; j++)
                wmma_load_columns(b[j], lines + (GROUP + left + 16 * j) * LINE_QUADS + k, 8 * LINE_QUADS);
            UNROLL for (uint i = 0; i < 4; i++) {
                wmma_load_rows(a, lines + (top + 16 * i) * LINE_QUADS + k, 8 * LINE_QUADS);
                UNROLL for (uint j = 0; j < 2; j++) wmma_multiply(sums[i][j], a, b[j]);
            }
        }
        BARRIER();
    }
    UNROLL for (uint i = 0; i < 8; i++) {
        int cells[8];
        UNROLL for (uint k = 0; k < 8; k++) cells[k] = int(sums[i / 2][i % 2][k]);
        wmma_store(&WORD(p.c, (corner.row + top + i / 2 * 16) * p.n + corner.column + left + i % 2 * 16), cells, p.n);
    }
}
#endif
