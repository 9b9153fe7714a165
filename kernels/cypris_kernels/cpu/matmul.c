// Products with plain and packed matrices. Weights are decoded to float32, and all arithmetic is float32.
//
// One token multiplies the weights as they are decoded. For more, four rows at a time are decoded into the first-level
// cache and multiplied with every token. Narrow codes are decoded in the order that costs least, and the activations
// are permuted to match.

#include <stdlib.h>

#include "threads.h"
#include "vectors.h"

enum { FLOAT8 = INT8 + 1, TABLE, BITS2, BITS3, BITS4, BITS5, BITS6 };  // Formats, after the types of vectors.h.
enum { NO_SHIFT, ZEROS, OFFSETS };
enum { BLOCK = 32, STEP = 16, VECTORS = BLOCK / LANES };  // See packed/layout.py.
enum {
    PANEL = 16,  // Rows that are decoded, multiplied and written out together.
    SLAB = 768,  // Columns of four rows that stay in the first-level cache while the activations pass through it.
    TOKENS_AT_ONCE = 128,  // Their slab of activations stays in the second-level cache.
    TILE_TOKENS = LANES == 8 ? 3 : 4,  // Four sums each, in 16 or 32 registers.
    AHEAD = 2048,  // Bytes from the weights in use to those being fetched.
};

typedef struct {
    Size format, rows, inputs, columns, group, scale_type, shift, row_tables;
    const char *low, *high, *scales, *shifts, *steps, *tables;  // A plain matrix is all in `low`.
    const int32_t *order;
} Matrix;

// A weight in step s is value * scales[n] + offsets[n], where n is scale_of_step[s].
typedef struct { const Matrix *matrix; Size first, count, scale_count; const int32_t *scale_of_step; float *scales, *offsets; } Panel;

INLINE int is_plain(Size format) { return format < INT8; }
INLINE int high_bits(Size format) { return format == BITS6 ? 2 : format == BITS3 || format == BITS5; }
INLINE int low_bits(Size format) {
    return format <= INT8 ? 8 * bytes_of(format) : format == FLOAT8 ? 8 : format == BITS2 || format == BITS3 ? 2 : 4;
}
INLINE Size row_bytes(const Matrix *m) { return (is_plain(m->format) ? m->inputs : m->columns) * low_bits(m->format) / 8; }

// The input that the weight decoded at `place` multiplies, or a negative number. See `plane_bits`.
INLINE Size input_at(const Matrix *m, Size place) {
    Size word = place % 4, byte = place / 4 % 4;
    Size column = m->format < TABLE ? place : place - place % STEP + 8 * (byte % 2) + 2 * word + byte / 2;
    return m->order ? m->order[column] : column;
}

// In the lowest bits of each lane, those of a code. A step's lane 4 * byte + word has that byte of that 4-bit word.
INLINE Words plane_bits(const char *plane, int bits, Size block, int vector) {
    const char *from = plane + block * 4 * bits;
    uint32_t first = LOAD(uint32_t, from), second = bits > 1 ? LOAD(uint32_t, from + 4) : first;
    Words words = bits == 1 ? (Words){0} + first : repeat(bits == 4 ? LOAD(FourWords, from) : (FourWords){first, first, second, second});
    Words lane = (Words)LANE_NUMBERS + vector * LANES;
    return words >> (8 * (lane / 4 % 4) + 4 * (lane / STEP) + bits * lane % 4);
}

// A vector of a block's values, before scale and offset.
INLINE Floats values(Size format, const char *low, const char *high, const Floats *table, Size block, int vector) {
    if (format <= INT8) return load(element(low, format, block * BLOCK + vector * LANES), format);
    if (format == FLOAT8) {  // As a float16 with these bits it is 256 times too small, and a NaN lacks one of them.
        Shorts bits = __builtin_convertvector(LOAD(Bytes, low + block * BLOCK + vector * LANES), Shorts) << 7;
        return from_float16((bits & 0xBF80) | (((bits & 0x3F80) + 0x80) & 0x4000)) * 256;
    }
    Words codes = plane_bits(low, low_bits(format), block, vector);
    if (format == TABLE) return entries(table, codes);
    if (format == BITS4 && LANES == 16) return entries((Floats[16 / LANES]){to_floats(LANE_NUMBERS)}, codes);
    codes &= (1 << low_bits(format)) - 1;
    if (high_bits(format))
        codes |= (plane_bits(high, high_bits(format), block, vector) & ((1 << high_bits(format)) - 1)) << low_bits(format);
    return to_floats((Ints)codes);
}

// Decodes a row's blocks from `first` to `end`: into `line`, or else to return their products with it.
INLINE Floats walk_as(Size format, int multiply, const Panel *panel, Size index, Size first, Size end, float *line) {
    const Matrix *m = panel->matrix;
    Size row = panel->first + index;
    const char *low = m->low + row * row_bytes(m), *high = m->high + row * m->columns / 8 * high_bits(format);
    const float *scales = panel->scales + index * panel->scale_count, *offsets = panel->offsets + index * panel->scale_count;
    const int32_t *scale_of_step = panel->scale_of_step;
    Floats table[16 / LANES], sums[VECTORS] = {0};
    if (format == TABLE) widen((float *)table, element(m->tables, m->scale_type, 16 * row * m->row_tables), m->row_tables ? m->scale_type : FLOAT32, 16);
    for (Size block = first; block < end; block++, line += BLOCK) {
        if (multiply) __builtin_prefetch(low + block * 4 * low_bits(format) + AHEAD);
        Floats weights[VECTORS];
        UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
            weights[vector] = values(format, low, high, table, block, vector);
            if (is_plain(format)) continue;
            Size n = scale_of_step[2 * block + vector * LANES / STEP];
            weights[vector] = weights[vector] * scales[n] + offsets[n];
        }
        UNROLLED for (int vector = 0; vector < VECTORS; vector++) {
            if (multiply) sums[vector] += weights[vector] * LOAD(Floats, line + vector * LANES);
            else STORE(line + vector * LANES, weights[vector]);
        }
    }
    UNROLLED for (int vector = 1; vector < VECTORS; vector++) sums[0] += sums[vector];
    return sums[0];
}

#define WALK(format) case format: return walk_as(format, multiply, panel, index, first, end, line)
INLINE Floats walk(int multiply, const Panel *panel, Size index, Size first, Size end, float *line) {
    index = MIN(index, panel->count - 1);  // Rows come in fours; the results of the surplus are dropped.
    switch (panel->matrix->format) {
        WALK(FLOAT32); WALK(FLOAT16); WALK(BFLOAT16); WALK(INT8); WALK(FLOAT8); WALK(TABLE);
        WALK(BITS2); WALK(BITS3); WALK(BITS4); WALK(BITS5); WALK(BITS6);
    }
    __builtin_unreachable();
}

static void decode(float *to, const Panel *panel, Size index, Size first, Size end) {
    const Matrix *m = panel->matrix;
    if (!is_plain(m->format) || end * BLOCK <= m->inputs) return (void)walk(0, panel, index, first, end, to);
    const char *row = m->low + (panel->first + MIN(index, panel->count - 1)) * row_bytes(m);
    memset(to + (end - first - 1) * BLOCK, 0, BLOCK * sizeof *to);  // The last block is short.
    widen(to, element(row, m->format, first * BLOCK), m->format, m->inputs - first * BLOCK);
}

// Gives each step its own scale and offset. Going backwards, it never overwrites a group's before reading them.
static void apply_steps(Panel *panel, Size groups) {
    const Matrix *m = panel->matrix;
    Size count = panel->count * groups, per_row = m->columns / STEP, per_group = m->group / STEP;
    float steps[panel->count * per_row + LANES], scales[count], offsets[count];
    widen(steps, m->steps + panel->first * per_row, INT8, panel->count * per_row);
    memcpy(scales, panel->scales, sizeof scales), memcpy(offsets, panel->offsets, sizeof offsets);
    for (Size row = 0, group = 0; row < panel->count; row++)
        for (Size start = row * per_row, end = start + per_row; start < end; start += per_group, group++)
            for (Size n = start; n < MIN(start + per_group, end); n += LANES) {  // The next group mends an overrun.
                Floats step = LOAD(Floats, steps + n);
                Ints byte = __builtin_convertvector(step, Ints);
                int nibbles = m->shift == OFFSETS;
                STORE(panel->scales + n, scales[group] * (nibbles ? to_floats(byte & 15) : step));
                STORE(panel->offsets + n, offsets[group] * (nibbles ? to_floats(byte >> 4 & 15) : step));
            }
}

// Moves the panel to some rows, and works out their scales and offsets.
static void open_panel(Panel *panel, Size first, Size count) {
    const Matrix *m = panel->matrix;
    panel->first = first, panel->count = count;
    if (is_plain(m->format)) return;
    Size groups = CEIL_DIV(m->columns, m->group), shift_type = m->shift == ZEROS ? INT8 : m->scale_type;
    const char *scales = element(m->scales, m->scale_type, first * groups);
    for (Size n = 0; n < count * groups * bytes_of(m->scale_type); n += 64) __builtin_prefetch(scales + n + AHEAD);
    widen(panel->scales, scales, m->scale_type, count * groups);
    if (m->shift) widen(panel->offsets, element(m->shifts, shift_type, first * groups), shift_type, count * groups);
    float centre = m->format < BITS2 ? 0 : 1 << (low_bits(m->format) + high_bits(m->format) - 1);
    for (Size n = 0; n < count * groups && m->shift != OFFSETS; n += LANES) {
        Floats zeros = m->shift ? LOAD(Floats, panel->offsets + n) : splat(0);
        STORE(panel->offsets + n, (-centre - zeros) * LOAD(Floats, panel->scales + n));
    }
    if (m->steps) apply_steps(panel, groups);
}

// Declares a panel whose arrays lie on the stack.
#define DECLARE_PANEL(panel, m)                                                                        \
    Size steps_ = is_plain((m)->format) ? 1 : (m)->columns / STEP, shared_ = (m)->steps ? 1 : (m)->group / STEP; \
    int32_t scale_of_step_[steps_];                                                                    \
    for (Size step = 0, n = 0; step < steps_; n++)                                                     \
        for (Size end = MIN(step + shared_, steps_); step < end;) scale_of_step_[step++] = n;          \
    float scales_[2][PANEL * CEIL_DIV(steps_, shared_) + LANES];                                       \
    Panel panel = {m, 0, 0, CEIL_DIV(steps_, shared_), scale_of_step_, scales_[0], scales_[1]}

typedef struct {
    Matrix matrix;
    char *out;
    const char *x, *bias;
    Size type, bias_type, tokens, gated;
} Product;

typedef struct { Product product; float *lines; Size stride; } Job;  // Lines are activations, ready to multiply.
typedef float Sums[PANEL];  // Of one token.

static void prepare_lines(const void *shared, Size first, Size end) {
    const Job *job = shared;
    const Product *p = &job->product;
    const Matrix *m = &p->matrix;
    int permuted = m->order || m->format >= TABLE;
    float plain[permuted ? m->inputs + LANES : 1];
    for (Size token = first; token < end; token++) {
        float *line = job->lines + token * job->stride;
        memset(line + m->columns - BLOCK, 0, BLOCK * sizeof *line);
        widen(permuted ? plain : line, element(p->x, p->type, token * m->inputs), p->type, m->inputs);
        for (Size start = 0; permuted && start < m->columns; start += STEP)
            UNROLLED for (int lane = 0; lane < STEP; lane++) {
                Size input = input_at(m, start / STEP * STEP + lane);
                line[start + lane] = input < 0 ? 0 : plain[input];
            }
    }
}

// Adds the products of four decoded rows and some lines to their sums. Meanwhile it fetches weights for later.
INLINE void multiply_tile(int tokens, float *out, const float *rows, const float *lines, Size stride, Size columns, const char **ahead, Size pace) {
    Floats sums[TILE_TOKENS][4] = {0};
    const char *fetched = *ahead;
    for (Size column = 0; column < columns; column += LANES, fetched += pace) {
        __builtin_prefetch(fetched, 0, 2);
        UNROLLED for (int row = 0; row < 4; row++) {
            Floats weights = LOAD(Floats, rows + row * SLAB + column);
            UNROLLED for (int n = 0; n < tokens; n++) sums[n][row] += weights * LOAD(Floats, lines + n * stride + column);
        }
    }
    *ahead = fetched;
    UNROLLED for (int n = 0; n < tokens; n++, out += PANEL)
        STORE(out, LOAD(FourFloats, out) + four_sums(sums[n][0], sums[n][1], sums[n][2], sums[n][3]));
}

static void multiply_many(Sums *out, const Panel *panel, const Job *job) {
    const Matrix *m = panel->matrix;
    Size tokens = job->product.tokens, blocks = m->columns / BLOCK, slab = CEIL_DIV(blocks, CEIL_DIV(m->columns, SLAB));
    const char *ahead = m->low + (panel->first + PANEL) * row_bytes(m);  // The next panel arrives during this one.
    Size pace = CEIL_DIV(4 * LANES * low_bits(m->format) / 8, CEIL_DIV(tokens, TILE_TOKENS));
    _Alignas(64) float rows[4 * SLAB];
    memset(out, 0, tokens * sizeof *out);
    for (Size first = 0; first < blocks; first += slab)
        for (Size row = 0, end = MIN(first + slab, blocks); row < panel->count; row += 4) {
            for (int n = 0; n < 4; n++) decode(rows + n * SLAB, panel, row + n, first, end);
#define TILE(count) multiply_tile(count, &out[token][row], rows, job->lines + token * job->stride + first * BLOCK, job->stride, (end - first) * BLOCK, &ahead, pace)
            Size token = 0;
            for (; token + TILE_TOKENS <= tokens; token += TILE_TOKENS) TILE(TILE_TOKENS);
            if (tokens - token == 3) TILE(3);
            if (tokens - token == 2) TILE(2);
            if (tokens - token == 1) TILE(1);
        }
}

static void multiply_one(Sums out, const Panel *panel, float *line) {
    Floats sums[PANEL];
    for (Size row = 0; row < PANEL; row++) sums[row] = walk(1, panel, row, 0, panel->matrix->columns / BLOCK, line);
    for (Size row = 0; row < PANEL; row += 4) STORE(out + row, four_sums(sums[row], sums[row + 1], sums[row + 2], sums[row + 3]));
}

static void multiply_panel(Sums *out, Panel *panel, Size first, Size count, const Job *job) {
    const Product *p = &job->product;
    open_panel(panel, first, count);
    if (p->tokens == 1 && (!is_plain(p->matrix.format) || p->matrix.inputs % BLOCK == 0)) multiply_one(*out, panel, job->lines);
    else multiply_many(out, panel, job);
    if (!p->bias) return;
    Sums bias = {0};
    widen(bias, element(p->bias, p->bias_type, first), p->bias_type, count);
    for (Size token = 0; token < p->tokens; token++)
        for (int row = 0; row < PANEL; row++) out[token][row] += bias[row];
}

static void multiply_panels(const void *shared, Size first_panel, Size end_panel) {
    const Job *job = shared;
    const Product *p = &job->product;
    Size width = p->matrix.rows >> p->gated;
    _Alignas(64) Sums sums[TOKENS_AT_ONCE], gates[TOKENS_AT_ONCE];
    DECLARE_PANEL(panel, &p->matrix);
    for (Size first = first_panel * PANEL; first < end_panel * PANEL; first += PANEL) {
        Size count = MIN(PANEL, width - first);
        if (p->gated) multiply_panel(gates, &panel, first, count, job);
        multiply_panel(sums, &panel, first + p->gated * width, count, job);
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
int multiply(const Product *p) {
    const Matrix *m = &p->matrix;
    Size width = m->rows >> p->gated, at_once = CEIL_DIV(p->tokens, CEIL_DIV(p->tokens, TOKENS_AT_ONCE));
    Size stride = m->columns + 16;  // With a power of two, the lines would all fall into the same sets of the cache.
    Job job = {*p, aligned_alloc(64, at_once * stride * sizeof(float)), stride};
    if (!job.lines) return 0;
    for (Size first = 0; first < p->tokens; first += at_once) {
        job.product.tokens = MIN(at_once, p->tokens - first);
        job.product.x = element(p->x, p->type, first * m->inputs);
        job.product.out = element(p->out, p->type, first * width);
        in_parallel(prepare_lines, &job, job.product.tokens, 16);
        in_parallel(multiply_panels, &job, CEIL_DIV(width, PANEL), 65536 / (PANEL * m->columns * job.product.tokens));
    }
    free(job.lines);
    return 1;
}

typedef struct { Matrix matrix; char *out; const int64_t *rows; Size type, count; } LookUp;

// Returns whether the matrix has all the rows.
int look_up(const LookUp *job) {
    const Matrix *m = &job->matrix;
    float decoded[m->columns], line[m->inputs + LANES];
    DECLARE_PANEL(panel, m);
    for (Size n = 0; n < job->count; n++) {
        if (job->rows[n] < 0 || job->rows[n] >= m->rows) return 0;
        open_panel(&panel, job->rows[n], 1);
        decode(decoded, &panel, 0, 0, m->columns / BLOCK);
        for (Size place = 0; place < m->columns; place++)
            if (input_at(m, place) >= 0) line[input_at(m, place)] = decoded[place];
        narrow(element(job->out, job->type, n * m->inputs), job->type, line, m->inputs);
    }
    return 1;
}
