// What `plain.h` works in. A line takes 17 words, so that neighbours read from different banks.
SHARED uint staged_rows[GROUP * 17u];
SHARED uint staged_columns[GROUP * 17u];

#define ADD_FOUR_REALS(sum, a, b) \
    UNROLL for (uint k = 0u; k < 4u; k++) sum += SUM(entry(a, k)) * SUM(entry(b, k))
