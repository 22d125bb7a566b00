// Runs the CUDA sources on the host. Keys are given, and results printed, in hexadecimal.
//   product A B LEAF NODE          the root for N = 256
//   memory FILL EPOCH LEAF NODE L  the first of L cells, and the epoch's root
//   multiply                       for each multiplication, the number of cells that are wrong
#include <cstdio>
#include <string>

#include "emulation.h"
#include "kernels.cuh"

static u64 allocate(size_t bytes) { return (u64)calloc(bytes, 1); }

static void read_key(const char *hex, uint *key) {
    for (int i = 0; i < 32; i++) sscanf(hex + 2 * i, "%2hhx", (unsigned char *)key + i);
}

static void print(u64 address, int bytes) {
    for (int i = 0; i < bytes; i++) printf("%02x", ((unsigned char *)address)[i]);
    puts("");
}

static void launch(void step(Arguments, uint), Arguments p, uint threads) {
    for (uint thread = 0; thread < threads; thread++) step(p, thread);
}

static u64 panel(Arguments p, uint lines) {
    p.a = allocate(lines * DEPTH);
    launch(generate, p, lines * CHUNKS);
    return p.a;
}

static uint cell(u64 a, u64 b, uint row, uint column) {
    int sum = 0;
    for (uint chunk = 0; chunk < CHUNKS; chunk++)
        for (uint k = 0; k < 64; k++)
            sum += ((signed char *)chunk_at(a, row, chunk))[k] * ((signed char *)chunk_at(b, column, chunk))[k];
    return sum;
}

static void print_root(const char *key, u64 nodes, uint count) {
    Arguments p = {.a = nodes, .b = nodes, .m = count};
    read_key(key, p.key);
    for (p.c = count; p.c > 1; p.c = (p.c + 1) / 2) launch(hash_pairs, p, (p.c + 1) / 2);
    print(nodes, 32);
}

static void product(char **keys) {
    Arguments p = {};
    u64 factors[2], cells = allocate(4 << 16), spare = allocate(8 << 12);
    for (int i = 0; i < 2; i++) read_key(keys[i], p.key), factors[i] = panel(p, 256);
    for (uint i = 0; i < 1 << 16; i++) WORD(cells, i) = cell(factors[0], factors[1], i / 256, i % 256);
    p = {.a = cells, .b = allocate(32 << 8), .c = spare, .d = spare, .e = spare, .f = spare, .m = 256, .n = 256};
    read_key(keys[2], p.leaf_key);
    launch(hash_tiles, p, 256);
    print_root(keys[3], p.b, 256);
}

static void memory(char **keys, uint cells) {
    Arguments p = {.a = allocate(64 * cells)};
    read_key(keys[0], p.key);
    launch(fill_cells, p, cells);
    print(p.a, 64);
    u64 slab = p.a;
    p = {.a = (u64)&slab, .b = allocate(cells / 2), .c = cells, .m = 30};
    read_key(keys[1], p.key);
    read_key(keys[2], p.leaf_key);
    launch(walk, p, cells / 64);
    print_root(keys[3], p.b, cells / 64);
}

static void multiply(const char *name, uint height, const std::function<void(Arguments, uint, uint)> &kernel) {
    const uint rows = 512, columns = 256;
    Arguments p = {.a = panel({.key = {1}}, rows), .b = panel({.key = {2}}, columns), .c = allocate(4 * rows * columns), .m = rows, .n = columns};
    for (uint group = 0; group < rows / height * columns / 128; group++) run_group([&](uint thread) { kernel(p, group, thread); });
    uint wrong = 0;
    for (uint i = 0; i < rows * columns; i++) wrong += WORD(p.c, i) != cell(p.a, p.b, i / columns, i % columns);
    printf("%s %u\n", name, wrong);
}

int main(int, char **words) {
    static uint4 shared[STAGES * STAGE_QUADS];
    if (words[1] == std::string("product")) return product(words + 2), 0;
    if (words[1] == std::string("memory")) return memory(words + 2, atoi(words[6])), 0;
    multiply("int8", 256, [](Arguments p, uint group, uint thread) { multiply_in_int8(p, group, thread, shared); });
    multiply("fp16", 128, [](Arguments p, uint group, uint thread) { multiply_in_fp16(p, group, thread, shared); });
    multiply("dp4a", 128, multiply_in_dp4a);
    multiply("fp32", 128, multiply_in_fp32);
}
