// Products with plain and packed matrices.
//
// One token multiplies the weights as they are decoded. For more, four rows at a time are decoded into the first-level
// cache and multiplied with every token. Arithmetic is float32, unless the activations have only 16 bits and fixed
// point is faster: then tokens and decoded rows are scaled to 16-bit integers, which lose about as much as float16.
// The second way gives a token the same bits among any others, so an invariant product takes it for one token too.

#include <stdlib.h>

#include "threads.h"
#include "weights.h"

enum {
    SLAB = 768,  // Columns of four rows that stay in the first-level cache while the activations pass through it.
    TOKENS_AT_ONCE = 128,  // Their slab of activations stays in the second-level cache.
    LEAST_PRODUCTS = 65536,  // Fewer are not worth handing to another thread.
};

// In fixed point, the largest weight and activation, and the most that the sizes of the activations in one lane of a
// slab add up to. The first times the last fits an int32, with room for the rounding, so no sum overflows.
static const float WEIGHT_PEAK = 16000, ACTIVATION_PEAK = 32000, LANE_TOTAL = 130000;

typedef struct {
    Matrix matrix;
    char *out;
    const char *x, *bias;
    Size type, bias_type, tokens, gated, invariant;
} Product;

typedef struct {
    Product product;
    Size first_row, width;  // The rows that take part start here. If gated, there are twice as many as outputs.
    Size direct, fixed, slab_blocks, stride;
    float *lines;  // The activations, ready to multiply.
    float *units;  // By token: what 1 stands for in fixed point.
} Job;

typedef float Sums[PANEL];  // Of one token.

// In place. Returns the unit, which is not finite if an activation is not.
static float to_fixed_point(float *line, const Job *job) {
    Size columns = job->product.matrix.columns, slab = job->slab_blocks * BLOCK;
    Floats peaks = {0}, totals = {0};
    for (Size first = 0; first < columns; first += slab) {
        Floats own = {0};
        for (Size n = first; n < MIN(first + slab, columns); n += LANES) {
            peaks = larger_size(peaks, LOAD(Floats, line + n));
            own += size_of(LOAD(Floats, line + n));
        }
        totals = larger_size(totals, own);
    }
    float gain = gain_for(largest_size(larger_size(peaks, totals * (ACTIVATION_PEAK / LANE_TOTAL))), ACTIVATION_PEAK);
    for (Size block = 0; block < columns / BLOCK; block++) {
        Floats scaled[VECTORS];
        UNROLLED for (int n = 0; n < VECTORS; n++) scaled[n] = LOAD(Floats, line + block * BLOCK + n * LANES) * gain;
        store_block(line, block, scaled, 1);
    }
    return 1 / gain;
}

// Where `to_pairs` puts an element of a block.
INLINE int paired_place(int n) { return n - n % (2 * LANES) + n % LANES / 4 * 8 + n / LANES % 2 * 4 + n % 4; }

static void prepare_lines(const void *shared, Size first, Size end) {
    const Job *job = shared;
    const Product *p = &job->product;
    const Matrix m = p->matrix;
    int paired = job->direct && job->fixed, permuted = paired || m.order || m.format >= TABLE, columns[BLOCK];
    for (int n = 0; n < BLOCK; n++) columns[n] = paired ? paired_place(n) : column_at(m.format, n);
    float plain[m.inputs + LANES];
    for (Size token = first; token < end; token++) {
        float *line = job->lines + token * job->stride;
        memset(line + m.columns - BLOCK, 0, BLOCK * sizeof *line);
        widen(permuted ? plain : line, element(p->x, p->type, token * m.inputs), p->type, m.inputs);
        for (Size start = 0; permuted && start < m.columns; start += BLOCK)
            UNROLLED for (int n = 0; n < BLOCK; n++) {
                Size input = input_of(&m, start + columns[n]);
                line[start + n] = input < 0 ? 0 : plain[input];
            }
        job->units[token] = job->fixed ? to_fixed_point(line, job) : 1;
    }
}

// Four decoded rows, part of the way through the tokens.
typedef struct {
    const float *rows, *lines;
    Size words, stride;
    float *out;
    const char *ahead;  // Weights are fetched for later, `pace` bytes with each vector.
    Size pace;
} Pass;

// Adds the products with the next few lines to their sums. Every height of tile must round alike, so it is not left to
// the compiler whether to fuse.
INLINE void multiply_tile(int fixed, int tokens, Pass *pass) {
    Floats sums[4][4] = {0}, x[4];
    for (Size word = 0; word < pass->words; word += LANES, pass->ahead += pass->pace) {
        __builtin_prefetch(pass->ahead, 0, 2);
        UNROLLED for (int n = 0; n < tokens; n++) x[n] = load_once(pass->lines + n * pass->stride + word);
        UNROLLED for (int row = 0; row < 4; row++) {
            Floats weights = load_once(pass->rows + row * SLAB + word);
            UNROLLED for (int n = 0; n < tokens; n++)
                sums[n][row] = fixed ? add_pair_products(sums[n][row], weights, x[n])
                                     : multiply_add(weights, x[n], sums[n][row]);
        }
    }
    UNROLLED for (int n = 0; n < tokens; n++, pass->out += PANEL, pass->lines += pass->stride) {
        Floats *own = sums[n];
        UNROLLED for (int row = 0; row < 4; row++) own[row] = fixed ? to_floats((Ints)own[row]) : own[row];
        STORE(pass->out, LOAD(FourFloats, pass->out) + four_sums(own[0], own[1], own[2], own[3]));
    }
}

// What the registers hold: there are 32, or 16 with AVX2.
INLINE int tile_tokens(int fixed) { return LANES != 8 ? 4 : fixed ? 2 : 3; }

INLINE void multiply_tiles(int fixed, Size tokens, Pass pass) {
    for (; tokens >= tile_tokens(fixed); tokens -= tile_tokens(fixed)) multiply_tile(fixed, tile_tokens(fixed), &pass);
    if (tokens & 2) multiply_tile(fixed, 2, &pass);
    if (tokens & 1) multiply_tile(fixed, 1, &pass);
}

static void multiply_many(Sums *out, const Panel *panel, const Job *job) {
    const Matrix *m = panel->matrix;
    Size tokens = job->product.tokens, blocks = m->columns / BLOCK, fixed = job->fixed, block_words = BLOCK >> fixed;
    Size block_bytes = 4 * BLOCK * low_bits(m->format) / 8;  // Of four rows.
    Size pace = CEIL_DIV(block_bytes * LANES / block_words, CEIL_DIV(tokens, tile_tokens(fixed)));
    const char *ahead = m->low + (panel->first + PANEL) * row_bytes(m);  // The next panel arrives during this one.
    _Alignas(64) float rows[4 * SLAB];
    memset(out, 0, tokens * sizeof *out);
    for (Size first = 0; first < blocks; first += job->slab_blocks)
        for (Size row = 0, count = MIN(job->slab_blocks, blocks - first); row < panel->count; row += 4) {
            for (int n = 0; n < 4; n++) decode(rows + n * SLAB, panel, row + n, first, first + count, fixed);
            const float *lines = job->lines + first * block_words;
            Pass pass = {rows, lines, count * block_words, job->stride, *out + row, ahead, pace};
            if (HAS_PAIRS && fixed) multiply_tiles(1, tokens, pass);
            else multiply_tiles(0, tokens, pass);
            ahead += count * block_bytes;
        }
}

static void multiply_panel(Sums *out, Panel *panel, Size first, Size count, const Job *job) {
    const Product *p = &job->product;
    open_panel(panel, first, count);
    if (job->fixed && !job->direct) amplify(panel, WEIGHT_PEAK);
    if (!job->direct) multiply_many(out, panel, job);
    else for (Size row = 0; row < PANEL; row += 4) STORE(*out + row, multiply_rows(panel, row, job->lines, job->fixed));
    Sums bias = {0};
    if (p->bias) widen(bias, element(p->bias, p->bias_type, first), p->bias_type, count);
    for (int row = 0; row < PANEL; row += LANES) {
        Floats units = 1 / LOAD(Floats, panel->gains + row), biases = LOAD(Floats, bias + row);
        for (Size token = 0; token < p->tokens; token++)
            STORE(out[token] + row, LOAD(Floats, out[token] + row) * units * job->units[token] + biases);
    }
}

static void multiply_panels(const void *shared, Size first_panel, Size end_panel) {
    const Job *job = shared;
    const Product *p = &job->product;
    Size width = job->width;
    _Alignas(64) Sums sums[TOKENS_AT_ONCE], gates[TOKENS_AT_ONCE];
    float room[panel_room(&p->matrix)];
    Panel panel = new_panel(&p->matrix, room);
    for (Size first = first_panel * PANEL; first < end_panel * PANEL; first += PANEL) {
        Size count = MIN(PANEL, width - first);
        if (p->gated) multiply_panel(gates, &panel, job->first_row + first, count, job);
        multiply_panel(sums, &panel, job->first_row + first + p->gated * width, count, job);
        for (Size token = 0; token < p->tokens; token++) {
            for (int row = 0; p->gated && row < PANEL; row += LANES) {
                Floats gate = LOAD(Floats, gates[token] + row);
                STORE(sums[token] + row, gate / (1 + exponential(-gate)) * LOAD(Floats, sums[token] + row));
            }
            narrow(element(p->out, p->type, token * width + first), p->type, sums[token], count);
        }
    }
}

// Returns whether there was memory for it.
static int multiply_part(const Product *p, Size first_row, Size width) {
    const Matrix *m = &p->matrix;
    Size pieces = CEIL_DIV(p->tokens, TOKENS_AT_ONCE);
    Size stride = m->columns + 16;  // With a power of two, the lines would all fall into the same sets of the cache.
    float *lines = aligned_alloc(64, CEIL_DIV(p->tokens, pieces) * stride * sizeof *lines), units[TOKENS_AT_ONCE];
    if (!lines) return 0;
    int direct = p->tokens == 1 && !p->invariant && has_whole_blocks(m);
    int fixed = p->type != FLOAT32 && suits_fixed_point(m->format) && has_whole_blocks(m);
    if (direct) fixed &= !is_plain(m->format) && !is_fine(m);
    Size slab_blocks = CEIL_DIV(m->columns / BLOCK, CEIL_DIV(m->columns, SLAB));
    Job job = {*p, first_row, width, direct, fixed, slab_blocks, stride, lines, units};
    for (Size piece = 0; piece < pieces; piece++) {
        Size first = p->tokens * piece / pieces, tokens = p->tokens * (piece + 1) / pieces - first;
        job.product.tokens = tokens;
        job.product.x = element(p->x, p->type, first * m->inputs);
        job.product.out = element(p->out, p->type, first * width);
        in_parallel(prepare_lines, &job, tokens, 8);
        in_parallel(multiply_panels, &job, CEIL_DIV(width, PANEL), LEAST_PRODUCTS / (PANEL * m->columns * tokens));
    }
    free(lines);
    return 1;
}

int multiply(const Product *p) { return multiply_part(p, 0, p->matrix.rows >> p->gated); }

typedef struct {
    Product product;  // Its rows are those of all experts in turn, and so are its tokens.
    const int64_t *tokens;  // By expert.
    const int32_t *orders;  // By expert, or null.
    Size experts;
} Experts;

int multiply_experts(const Experts *job) {
    Product p = job->product;
    Size rows = p.matrix.rows / job->experts, width = rows >> p.gated;
    for (Size expert = 0; expert < job->experts; expert++) {
        p.tokens = job->tokens[expert];
        if (job->orders) p.matrix.order = job->orders + expert * p.matrix.columns;
        if (p.tokens && !multiply_part(&p, expert * rows, width)) return 0;
        p.x = element(p.x, p.type, p.tokens * p.matrix.inputs);
        p.out = element(p.out, p.type, p.tokens * width);
    }
    return 1;
}

typedef struct {
    Matrix matrix;
    char *out;
    const int64_t *rows;
    Size type, count;
} LookUp;

// Returns whether the matrix has all the rows.
int look_up(const LookUp *job) {
    const Matrix *m = &job->matrix;
    float decoded[m->columns], line[m->inputs + LANES], room[panel_room(m)];
    Panel panel = new_panel(m, room);
    for (Size n = 0; n < job->count; n++) {
        if (job->rows[n] < 0 || job->rows[n] >= m->rows) return 0;
        open_panel(&panel, job->rows[n], 1);
        decode(decoded, &panel, 0, 0, m->columns / BLOCK, 0);
        for (Size place = 0; place < m->columns; place++) {
            Size input = input_of(m, place - place % BLOCK + column_at(m->format, place % BLOCK));
            if (input >= 0) line[input] = decoded[place];
        }
        narrow(element(job->out, job->type, n * m->inputs), job->type, line, m->inputs);
    }
    return 1;
}
