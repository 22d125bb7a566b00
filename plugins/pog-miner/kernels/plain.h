// Multiplies the panels `a` and `b` into `c` without tensor cores: 256 threads to 128 by 128 cells.
// The includer defines PLAIN, its name, and SUM and ADD_FOUR(sum, a, b), its arithmetic.

FUNCTION void PLAIN(Arguments p, uint group, uint thread) {
    Corner corner = corner_of(p, group, GROUP, GROUP);
    uint down = thread / 16u, across = thread % 16u;
    SUM sums[64];
    UNROLL for (uint i = 0u; i < 64u; i++) sums[i] = SUM(0);
    for (uint chunk = 0u; chunk < CHUNKS; chunk++) {
        UNROLL for (uint i = 0u; i < 8u; i++) {
            uint word = 256u * i + thread, place = word / 16u * 17u + word % 16u;
            staged_rows[place] = WORD(chunk_at(p.a, corner.row, chunk), word);
            staged_columns[place] = WORD(chunk_at(p.b, corner.column, chunk), word);
        }
        BARRIER();
        for (uint word = 0u; word < 16u; word++) {
            uint b[8];
            UNROLL for (uint j = 0u; j < 8u; j++) b[j] = staged_columns[(across + 16u * j) * 17u + word];
            UNROLL for (uint i = 0u; i < 8u; i++) {
                uint a = staged_rows[(down + 16u * i) * 17u + word];
                UNROLL for (uint j = 0u; j < 8u; j++) ADD_FOUR(sums[8u * i + j], a, b[j]);
            }
        }
        BARRIER();
    }
    UNROLL for (uint i = 0u; i < 64u; i++) {
        uint row = corner.row + down + i / 8u * 16u, column = corner.column + across + i % 8u * 16u;
        WORD(p.c, row * p.n + column) = uint(int(sums[i]));
    }
}
