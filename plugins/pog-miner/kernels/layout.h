// What every kernel is given, and how matrices lie in device memory.

// `Arguments` in src/gpu/accelerator.rs is the same.
struct Arguments {
    uint key[8];
    uint leaf_key[8];
    u64 a, b, c, d, e, f;
    // This launch's threads are first .. first + count.
    uint first, count;
    uint m, n;
};

// A line is a row of A or a column of B: CHUNKS pieces of 64 entries, one byte each.
#ifndef CHUNKS
#define CHUNKS 256u
#endif
#define DEPTH (CHUNKS * 64u)

// Lines lie in groups, chunk by chunk, so that what a multiplication needs next is contiguous.
#define GROUP 128u

FUNCTION u64 chunk_at(u64 panel, uint line, uint chunk) {
    return panel + 64u * u64((line / GROUP * CHUNKS + chunk) * GROUP + line % GROUP);
}

FUNCTION int entry(uint word, uint place) {
    return int(word << (24u - 8u * place)) >> 24;
}

// Where a work group's tile of the product starts. Groups that run together get a squarish patch,
// whose lines then fit the cache. `m` is the number of rows, and `n` of columns.
struct Corner {
    uint row, column;
};

FUNCTION Corner corner_of(Arguments p, uint group, uint height, uint width) {
    uint per_band = 8u * (p.n / width), band = group / per_band, place = group % per_band;
    uint left = p.m / height - 8u * band, rows = left < 8u ? left : 8u;
    Corner corner;
    corner.row = (8u * band + place % rows) * height;
    corner.column = place / rows * width;
    return corner;
}
