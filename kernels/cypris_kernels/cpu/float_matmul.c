// Products of many tokens with a plain matrix, all in float32.
//
// A panel of rows is transposed once, so that each lane sums one output. The sums across lanes in matmul.c cost
// a narrow model a fifth of its time.

#include "threads.h"
#include "vectors.h"

enum {
    PANEL_VECTORS = 3,
    PANEL = PANEL_VECTORS * LANES,
    TILE = LANES == 8 ? 4 : 8,  // Tokens whose sums for a panel the registers hold.
    SLAB = 2048,  // Columns of a panel that stay in the second-level cache while the tokens pass.
    TOKENS_AT_LEAST = 128,  // That a thread takes of a panel.
};

typedef struct {
    float *out;
    const float *x, *weights, *bias;
    Size tokens, rows, inputs;
} Product;

// Rows past the matrix's last are zeros.
static void transpose_panel(float *to, const float *from, Size stride, Size rows, Size columns) {
    Size whole_rows = rows / LANES * LANES, whole_columns = columns / LANES * LANES;
    for (Size row = 0; row < whole_rows; row += LANES)
        for (Size column = 0; column < whole_columns; column += LANES)
            transpose(to + column * PANEL + row, PANEL, from + row * stride + column, stride);
    for (Size row = 0; row < PANEL; row++)
        for (Size column = row < whole_rows ? whole_columns : 0; column < columns; column++)
            to[column * PANEL + row] = row < rows ? from[row * stride + column] : 0;
}

// Each token's line of `out` becomes its line of `start` plus the products.
INLINE void multiply_tile(int tokens, float *out, Size out_stride, const float *start, Size start_stride,
                          const float *x, Size x_stride, const float *panel, Size columns) {
    Floats sums[TILE][PANEL_VECTORS], weights[PANEL_VECTORS];
    UNROLLED for (int n = 0; n < tokens; n++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            sums[n][v] = LOAD(Floats, start + n * start_stride + v * LANES);
            __builtin_prefetch(out + n * out_stride + v * LANES, 1);
        }
    _Pragma("GCC unroll 4") for (Size column = 0; column < columns; column++) {
        __builtin_prefetch(x + TILE * (x_stride + column), 0, 2);  // The next tile's lines, which are adjacent.
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) weights[v] = load_once(panel + column * PANEL + v * LANES);
        UNROLLED for (int n = 0; n < tokens; n++)
            UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) sums[n][v] += x[n * x_stride + column] * weights[v];
    }
    UNROLLED for (int n = 0; n < tokens; n++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) STORE(out + n * out_stride + v * LANES, sums[n][v]);
}

static void multiply_panel(const Product *p, Size first_row, Size first_token, Size end_token) {
    Size rows = MIN(PANEL, p->rows - first_row);
    _Alignas(64) float panel[SLAB * PANEL], bias[PANEL] = {0}, edge[TILE][PANEL] = {0};
    if (p->bias) memcpy(bias, p->bias + first_row, rows * sizeof *bias);
    for (Size first = 0; first < p->inputs; first += SLAB) {
        Size columns = MIN(SLAB, p->inputs - first);
        transpose_panel(panel, p->weights + first_row * p->inputs + first, p->inputs, rows, columns);
        for (Size token = first_token, count; token < end_token; token += count) {
            count = end_token - token >= TILE ? TILE : end_token - token >= 2 ? 2 : 1;
            float *own = p->out + token * p->rows + first_row, *out = rows < PANEL ? *edge : own;  // Whole vectors.
            Size stride = rows < PANEL ? PANEL : p->rows, start_stride = first ? stride : 0;
            const float *start = first ? out : bias, *x = p->x + token * p->inputs + first;
            for (Size n = 0; out != own && first && n < count; n++)
                memcpy(edge[n], own + n * p->rows, rows * sizeof *own);
            if (count == TILE) multiply_tile(TILE, out, stride, start, start_stride, x, p->inputs, panel, columns);
            else if (count == 2) multiply_tile(2, out, stride, start, start_stride, x, p->inputs, panel, columns);
            else multiply_tile(1, out, stride, start, start_stride, x, p->inputs, panel, columns);
            for (Size n = 0; out != own && n < count; n++) memcpy(own + n * p->rows, edge[n], rows * sizeof *own);
        }
    }
}

// An item is a panel and some tokens.
static void multiply_items(const void *shared, Size first, Size end) {
    const Product *p = shared;
    Size pieces = CEIL_DIV(p->tokens, TOKENS_AT_LEAST);
    for (Size panel = first / pieces; panel * pieces < end; panel++) {
        Size first_token = MAX(0, first - panel * pieces) * TOKENS_AT_LEAST;
        multiply_panel(p, panel * PANEL, first_token, MIN(p->tokens, (end - panel * pieces) * TOKENS_AT_LEAST));
    }
}

void multiply_floats(const Product *p) {
    in_parallel(multiply_items, p, CEIL_DIV(p->rows, PANEL) * CEIL_DIV(p->tokens, TOKENS_AT_LEAST), 1);
}
