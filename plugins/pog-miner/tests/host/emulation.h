// A work group of threads on the host, with the instructions as NVIDIA's PTX manual defines them.
#include <barrier>
#include <cstring>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __shared__ static
struct uint4 { unsigned x, y, z, w; };
static uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
#include "words.h"

static std::barrier group_barrier(256);
static std::deque<std::barrier<>> warp_barriers;
static thread_local uint own_thread;
static void __syncthreads() { group_barrier.arrive_and_wait(); }

static void run_group(const std::function<void(uint)> &kernel) {
    while (warp_barriers.size() < 8) warp_barriers.emplace_back(32);
    std::vector<std::jthread> threads;
    for (uint thread = 0; thread < 256; thread++) threads.emplace_back([&, thread] { kernel(own_thread = thread); });
}

// Shows each lane the registers of its whole warp. Two sets in turn make one barrier enough.
struct Registers { uint a[8], b[8]; };
static const Registers *share(const Registers &own) {
    static Registers sets[2][256];
    static thread_local uint turn;
    turn ^= 1;
    sets[turn][own_thread] = own;
    warp_barriers[own_thread / 32].arrive_and_wait();
    return &sets[turn][own_thread / 32 * 32];
}

static int __dp4a(int a, int b, int sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
    return sum;
}

// A copy lands as late as it may, so a kernel that reads too early gets stale data.
static thread_local std::deque<std::vector<std::pair<uint4 *, const uint4 *>>> copies(1);
static void copy_async(uint4 *shared, const uint4 *global) { copies.back().push_back({shared, global}); }
static void commit_copies() { copies.emplace_back(); }
template <size_t STILL_PENDING> static void await_copies() {
    for (; copies.size() > STILL_PENDING + 1; copies.pop_front())
        for (auto [shared, global] : copies.front()) *shared = *global;
}

// Lanes 4g .. 4g + 3 hold row g of A and column g of B. Lane 4g + t gets cells (g, 2t) and (g, 2t + 1).
static void add_products(int *sums, const Registers *warp, int a, int b) {
    uint lane = own_thread % 32;
    for (uint cell = 0; cell < 2; cell++)
        for (uint t = 0; t < 4; t++)
            sums[cell] = __dp4a(warp[lane / 4 * 4 + t].a[a], warp[(lane % 4 * 2 + cell) * 4 + t].b[b], sums[cell]);
}

static void mma_8x8x16(int *sums, uint a, uint b) { add_products(sums, share({{a}, {b}}), 0, 0); }

// a1 and a3 are of row g + 8, as are the last two sums. a2, a3 and b1 hold the second 16 terms.
static void mma_16x8x32(int *sums, uint a0, uint a1, uint a2, uint a3, uint b0, uint b1) {
    const Registers *warp = share({{a0, a1, a2, a3}, {b0, b1}});
    for (int a = 0; a < 4; a++) add_products(sums + a % 2 * 2, warp, a, a / 2);
}

// WMMA's fragments are opaque, so any layout will do: a lane has half a line, and half a row of cells.
static uint to_halves(uint word, uint pair) {
    _Float16 halves[2] = {(_Float16)(signed char)(word >> 16 * pair), (_Float16)(signed char)(word >> (16 * pair + 8))};
    memcpy(&word, halves, 4);
    return word;
}

static void wmma_load_rows(uint *a, const void *from, uint stride) {
    memcpy(a, (const _Float16 *)from + own_thread % 32 / 2 * stride + own_thread % 2 * 8, 16);
}
static auto wmma_load_columns = wmma_load_rows;

static void wmma_multiply(float *sums, const uint *a, const uint *b) {
    const Registers *warp = share({{a[0], a[1], a[2], a[3]}, {b[0], b[1], b[2], b[3]}});
    for (uint cell = 0; cell < 8; cell++) {
        for (uint half = 0; half < 2; half++) {
            _Float16 row[8], column[8];
            memcpy(row, warp[own_thread % 32 / 2 * 2 + half].a, 16);
            memcpy(column, warp[(own_thread % 2 * 8 + cell) * 2 + half].b, 16);
            for (uint k = 0; k < 8; k++) sums[cell] += float(row[k]) * float(column[k]);
        }
    }
}

static void wmma_store(void *to, const int *cells, uint stride) {
    memcpy((int *)to + own_thread % 32 / 2 * stride + own_thread % 2 * 8, cells, 32);
}
