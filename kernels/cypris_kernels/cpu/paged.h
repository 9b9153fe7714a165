#pragma once

#include "float8.h"

// A step's tokens and one layer's cache: see paged.py.
typedef struct {
    uint8_t *keys, *values;
    const float *scales;
    const int32_t *page_table;
    Size table_stride, cache_type, kv_heads, page_size, head_size, window;
    const int32_t *rows, *positions;
    Size tokens, heads, type;
} Paged;

// The index, among the keys or the values, at which a head's entry starts.
INLINE Size slot(const Paged *paged, Size token, Size position, Size kv_head) {
    Size page = paged->page_table[paged->rows[token] * paged->table_stride + position / paged->page_size];
    return ((page * paged->kv_heads + kv_head) * paged->page_size + position % paged->page_size) * paged->head_size;
}
