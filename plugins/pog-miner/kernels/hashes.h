// ChaCha8 and keyed BLAKE3, on blocks of sixteen words.

FUNCTION uint rotate_left(uint x, uint bits) {
    return (x << bits) | (x >> (32u - bits));
}

FUNCTION void load_block(u64 address, INOUT uint x[16]) {
    UNROLL for (uint i = 0u; i < 4u; i++) {
        uint4 quad = QUAD(address, i);
        x[4u * i] = quad.x, x[4u * i + 1u] = quad.y, x[4u * i + 2u] = quad.z, x[4u * i + 3u] = quad.w;
    }
}

FUNCTION void store_block(u64 address, uint x[16]) {
    UNROLL for (uint i = 0u; i < 4u; i++)
        QUAD(address, i) = MAKE_QUAD(x[4u * i], x[4u * i + 1u], x[4u * i + 2u], x[4u * i + 3u]);
}

FUNCTION void store_hash(u64 address, uint x[8]) {
    QUAD(address, 0u) = MAKE_QUAD(x[0], x[1], x[2], x[3]);
    QUAD(address, 1u) = MAKE_QUAD(x[4], x[5], x[6], x[7]);
}

#define STEP(sum, addend, turned, bits) v[sum] += addend, v[turned] = rotate_left(v[turned] ^ v[sum], bits);

#define QUARTER(a, b, c, d) STEP(a, v[b], d, 16u) STEP(c, v[d], b, 12u) STEP(a, v[b], d, 8u) STEP(c, v[d], b, 7u)

// Eight rounds, with the input added back.
FUNCTION void chacha(INOUT uint x[16]) {
    uint v[16];
    UNROLL for (uint i = 0u; i < 16u; i++) v[i] = x[i];
    UNROLL for (uint pair = 0u; pair < 4u; pair++) {
        QUARTER(0, 4, 8, 12) QUARTER(1, 5, 9, 13) QUARTER(2, 6, 10, 14) QUARTER(3, 7, 11, 15)
        QUARTER(0, 5, 10, 15) QUARTER(1, 6, 11, 12) QUARTER(2, 7, 8, 13) QUARTER(3, 4, 9, 14)
    }
    UNROLL for (uint i = 0u; i < 16u; i++) x[i] += v[i];
}

FUNCTION void keystream(uint key[8], u64 counter, uint stream, INOUT uint x[16]) {
    x[0] = 0x61707865u, x[1] = 0x3320646eu, x[2] = 0x79622d32u, x[3] = 0x6b206574u;
    UNROLL for (uint i = 0u; i < 8u; i++) x[4u + i] = key[i];
    x[12] = uint(counter), x[13] = uint(counter >> 32), x[14] = stream, x[15] = 0u;
    chacha(x);
}

// Every input here is at most one of BLAKE3's chunks, so its last block is also the root.
#define KEYED 16u
#define FIRST_BLOCK 1u
#define LAST_BLOCK (2u | 8u)

#define MIX(a, b, c, d, i) \
    STEP(a, v[b] + w[i], d, 16u) STEP(c, v[d], b, 20u) STEP(a, v[b] + w[i + 1], d, 24u) STEP(c, v[d], b, 25u)

FUNCTION void compress(INOUT uint state[8], uint block[16], uint flags) {
    uint v[16], w[16];
    UNROLL for (uint i = 0u; i < 16u; i++) w[i] = block[i];
    UNROLL for (uint i = 0u; i < 8u; i++) v[i] = state[i];
    v[8] = 0x6a09e667u, v[9] = 0xbb67ae85u, v[10] = 0x3c6ef372u, v[11] = 0xa54ff53au;
    v[12] = 0u, v[13] = 0u, v[14] = 64u, v[15] = flags | KEYED;
    UNROLL for (uint turn = 0u; turn < 7u; turn++) {
        MIX(0, 4, 8, 12, 0) MIX(1, 5, 9, 13, 2) MIX(2, 6, 10, 14, 4) MIX(3, 7, 11, 15, 6)
        MIX(0, 5, 10, 15, 8) MIX(1, 6, 11, 12, 10) MIX(2, 7, 8, 13, 12) MIX(3, 4, 9, 14, 14)
        // The message's permutation is two cycles of eight.
        uint held = w[0];
        w[0] = w[2], w[2] = w[3], w[3] = w[10], w[10] = w[12], w[12] = w[9], w[9] = w[11], w[11] = w[5], w[5] = held;
        held = w[1];
        w[1] = w[6], w[6] = w[4], w[4] = w[7], w[7] = w[13], w[13] = w[14], w[14] = w[15], w[15] = w[8], w[8] = held;
    }
    UNROLL for (uint i = 0u; i < 8u; i++) state[i] = v[i] ^ v[i + 8u];
}

FUNCTION void hash_block(uint key[8], uint block[16], u64 target) {
    uint state[8];
    UNROLL for (uint i = 0u; i < 8u; i++) state[i] = key[i];
    compress(state, block, FIRST_BLOCK | LAST_BLOCK);
    store_hash(target, state);
}
