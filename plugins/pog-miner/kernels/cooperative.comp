#version 460
// Multiplies the panels `a` and `b` into `c` in INT8: a subgroup to 4 by 4 matrices of the shape
// that the device offers.
#extension GL_GOOGLE_include_directive : require
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#include "words.glsl"
#include "layout.h"

layout(local_size_x_id = 0) in;
layout(constant_id = 1) const uint M = 16;
layout(constant_id = 2) const uint N = 16;
layout(constant_id = 3) const uint K = 16;
layout(push_constant, std430) uniform Given { Arguments given; };

#define Rows coopmat<int8_t, gl_ScopeSubgroup, M, K, gl_MatrixUseA>
#define Columns coopmat<int8_t, gl_ScopeSubgroup, K, N, gl_MatrixUseB>
#define Sums coopmat<int32_t, gl_ScopeSubgroup, M, N, gl_MatrixUseAccumulator>

void main() {
    Corner corner = corner_of(given, gl_WorkGroupID.x, 4u * M, 4u * N);
    Sums sums[16];
    UNROLL for (uint i = 0u; i < 16u; i++) sums[i] = Sums(0);
    for (uint k = 0u; k < DEPTH; k += K) {
        // Offsets and strides count words, and a chunk of a line has sixteen.
        AlignedWords rows = AlignedWords(chunk_at(given.a, corner.row, k / 64u));
        AlignedWords columns = AlignedWords(chunk_at(given.b, corner.column, k / 64u));
        Columns b[4];
        UNROLL for (uint j = 0u; j < 4u; j++)
            coopMatLoad(b[j], columns.at, 16u * N * j + k % 64u / 4u, 16u, gl_CooperativeMatrixLayoutColumnMajor);
        UNROLL for (uint i = 0u; i < 4u; i++) {
            Rows a;
            coopMatLoad(a, rows.at, 16u * M * i + k % 64u / 4u, 16u, gl_CooperativeMatrixLayoutRowMajor);
            UNROLL for (uint j = 0u; j < 4u; j++) sums[4u * i + j] = coopMatMulAdd(a, b[j], sums[4u * i + j]);
        }
    }
    AlignedWords cells = AlignedWords(given.c);
    UNROLL for (uint i = 0u; i < 16u; i++) {
        uint first = (corner.row + i / 4u * M) * given.n + corner.column + i % 4u * N;
        coopMatStore(sums[i], cells.at, first, given.n, gl_CooperativeMatrixLayoutRowMajor);
    }
}
