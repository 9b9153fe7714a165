// Reads plain and packed matrices, four rows at a time. See packed/layout.py and packed/planes.py.
//
// Narrow codes are decoded in the order that costs least, and the activations are permuted to match.

#include "vectors.h"

enum { FLOAT8 = INT8 + 1, TABLE, BITS2, BITS3, BITS4, BITS5, BITS6 };  // Formats, after the types of vectors.h.
enum { NO_SHIFT, ZEROS, OFFSETS };
enum { BLOCK = 32, STEP = 16, VECTORS = BLOCK / LANES };
enum { PANEL = 16 };  // Rows whose scales are worked out together.
enum { AHEAD = 4096 };  // Bytes from the weights in use to those being fetched.

typedef struct {
    Size format, rows, inputs, columns;
    const char *low, *high, *scales, *shifts, *steps, *tables;  // A plain matrix is all in `low`.
    const int32_t *order;
    Size group, scale_type, shift, row_tables;
} Matrix;

// Some rows of a matrix. A weight is value * scales[n] + offsets[n], for n = row * per_row + scale_of_step[step].
typedef struct {
    const Matrix *matrix;
    Size first, count, per_row;
    int32_t *scale_of_step;
    float *scales, *offsets;
    float gains[PANEL];  // What `amplify` has multiplied the rows by.
} Panel;

INLINE int is_plain(Size format) { return format < INT8; }
INLINE int high_bits(Size format) { return format == BITS6 ? 2 : format == BITS3 || format == BITS5; }
INLINE int low_bits(Size format) {
    return format <= INT8 ? 8 * bytes_of(format) : format == FLOAT8 ? 8 : format == BITS2 || format == BITS3 ? 2 : 4;
}
INLINE int centre(Size format) { return format < BITS2 ? 0 : 1 << (low_bits(format) + high_bits(format) - 1); }
INLINE Size row_bytes(const Matrix *m) {
    return (is_plain(m->format) ? m->inputs : m->columns) * low_bits(m->format) / 8;
}

// The column of a block that `values` yields at a place.
INLINE int column_at(Size format, int place) {
    int word = place % 4, byte = place / 4 % 4;
    return format < TABLE ? place : place / STEP * STEP + 8 * (byte % 2) + 2 * word + byte / 2;
}

// The input that a column multiplies, or a negative number.
INLINE Size input_of(const Matrix *m, Size column) { return m->order ? m->order[column] : column; }

// In the lowest bits of each lane, those of a code: a step's lane 4 * byte + word has that byte of that 4-bit word.
// With `paired`, the upper half of a lane has another, and the codes are in the order of their columns.
INLINE Words plane_bits(const char *plane, int bits, Size block, int vector, int paired) {
    const char *from = plane + block * 4 * bits;
    uint32_t first = LOAD(uint32_t, from), second = bits > 1 ? LOAD(uint32_t, from + 4) : first;
    FourWords words = bits == 4 ? LOAD(FourWords, from) : (FourWords){first, first, second, second};
    Words lane = (Words)LANE_NUMBERS + vector * LANES;
    uint32_t per_step = STEP >> paired;
    Words shifts = lane % per_step / 4 * 8 + lane / per_step * 4 + bits * lane % 4;
    return (bits == 1 ? (Words){0} + first : repeat(words)) >> shifts;
}

typedef struct {
    const char *low, *high;
    const float *scales, *offsets;
    float gain;
    Floats table[16 / LANES];
} Row;

// Rows come in fours. The last one stands in for those that the panel lacks.
INLINE Row row_of(Size format, const Panel *panel, Size index) {
    const Matrix *m = panel->matrix;
    Size own = MIN(index, panel->count - 1), number = panel->first + own;
    Row row = {
        .low = m->low + number * row_bytes(m),
        .high = m->high + number * m->columns / 8 * high_bits(format),
        .scales = panel->scales + own * panel->per_row,
        .offsets = panel->offsets + own * panel->per_row,
        .gain = panel->gains[own],
    };
    Size type = m->row_tables ? m->scale_type : FLOAT32;
    const char *table = element(m->tables, type, 16 * number * m->row_tables);
    UNROLLED for (int n = 0; n < 16 / LANES; n++)
        row.table[n] = format == TABLE ? load(element(table, type, n * LANES), type) : to_floats(LANE_NUMBERS);
    return row;
}

INLINE Words narrow_codes(Size format, const Row *row, Size block, int vector, int paired) {
    uint32_t low = low_bits(format), high = high_bits(format), ones = paired ? 0x10001 : 1;
    Words codes = plane_bits(row->low, low, block, vector, paired) & ((ones << low) - ones);
    return high ? codes | (plane_bits(row->high, high, block, vector, paired) & ((ones << high) - ones)) << low : codes;
}

// A vector of a block's values, before scale and offset.
INLINE Floats values(Size format, const Row *row, Size block, int vector) {
    Size column = block * BLOCK + vector * LANES;
    if (format <= INT8) return load(element(row->low, format, column), format);
    if (format == FLOAT8) {  // As a float16 with these bits it is 256 times too small, and a NaN lacks one of them.
        Shorts bits = __builtin_convertvector(LOAD(Bytes, row->low + column), Shorts) << 7;
        return from_float16((bits & 0xBF80) | (((bits & 0x3F80) + 0x80) & 0x4000)) * 256;
    }
    if (format == TABLE || (format == BITS4 && LANES == 16))
        return entries(row->table, plane_bits(row->low, 4, block, vector, 0));
    return to_floats((Ints)narrow_codes(format, row, block, vector, 0));
}

// Whether the two steps of a block may differ in their scales.
INLINE int is_fine(const Matrix *m) { return m->steps || m->group % BLOCK; }

// Adds the products of `count` vectors, which share a scale, with a line of activations.
INLINE void multiply_vectors(Size format, Floats *sums, const Row *rows, const int32_t *scale_of_step, Size block,
                             int first, int count, const float *line) {
    Floats x[VECTORS], total;
    UNROLLED for (int n = 0; n < count; n++) {
        x[n] = load_once(line + block * BLOCK + (first + n) * LANES);
        total = n ? total + x[n] : x[n];
    }
    Size scale = is_plain(format) ? 0 : scale_of_step[2 * block + (first > 0)];
    UNROLLED for (int row = 0; row < 4; row++) {
        Floats part = values(format, &rows[row], block, first) * x[0];
        UNROLLED for (int n = 1; n < count; n++) part += values(format, &rows[row], block, first + n) * x[n];
        if (is_plain(format)) sums[row] += part;
        else sums[row] = sums[row] + total * rows[row].offsets[scale] + part * rows[row].scales[scale];
    }
}

// The same for a whole block of integer codes, and a line in fixed point.
INLINE void multiply_codes(Size format, Floats *sums, const Row *rows, Size scale, Size block, const float *line) {
    Ints total = {0}, parts[4] = {0};
    UNROLLED for (int n = 0; n < VECTORS / 2; n++) {
        Floats x = load_once(line + block * BLOCK / 2 + n * LANES);
        total += pair_products((Words){0} + 0x10001, x);
        UNROLLED for (int row = 0; row < 4; row++)
            parts[row] += pair_products(format == INT8 ? load_int8_pairs(rows[row].low + block * BLOCK + 2 * n * LANES)
                                                       : narrow_codes(format, &rows[row], block, n, 1), x);
    }
    UNROLLED for (int row = 0; row < 4; row++) {
        sums[row] += to_floats(total) * rows[row].offsets[scale];
        sums[row] += to_floats(parts[row]) * rows[row].scales[scale];
    }
}

INLINE int suits_fixed_point(Size format) {
    return HAS_PAIRS && format != FLOAT32 && format != FLOAT8 && format != TABLE;
}

INLINE FourFloats multiply_rows_as(Size format, const Panel *panel, Size index, const float *line, int fixed) {
    const Matrix *m = panel->matrix;
    Row rows[4];
    UNROLLED for (int n = 0; n < 4; n++) rows[n] = row_of(format, panel, index + n);
    Floats sums[4] = {0};
    const int32_t *scale_of_step = panel->scale_of_step;
    int fine = !is_plain(format) && is_fine(m), bytes = 4 * BLOCK * low_bits(format) / 8;
    const char *ahead = rows[0].low + MAX(AHEAD, 4 * row_bytes(m));
    for (Size block = 0, blocks = m->columns / BLOCK; block < blocks; block++, ahead += bytes) {
        UNROLLED for (int byte = 0; byte < bytes; byte += 64) __builtin_prefetch(ahead + byte, 0, 2);
        if (fixed && suits_fixed_point(format) && !is_plain(format))
            multiply_codes(format, sums, rows, scale_of_step[2 * block], block, line);
        else if (fine) {
            multiply_vectors(format, sums, rows, scale_of_step, block, 0, VECTORS / 2, line);
            multiply_vectors(format, sums, rows, scale_of_step, block, VECTORS / 2, VECTORS / 2, line);
        } else multiply_vectors(format, sums, rows, scale_of_step, block, 0, VECTORS, line);
    }
    return four_sums(sums[0], sums[1], sums[2], sums[3]);
}

// In fixed point, two vectors go into one.
INLINE void store_block(float *line, Size block, const Floats *vectors, int fixed) {
    UNROLLED for (int n = 0; n < VECTORS; n++)
        if (!fixed) STORE(line + block * BLOCK + n * LANES, vectors[n]);
        else if (n % 2) STORE(line + block * BLOCK / 2 + n / 2 * LANES, to_pairs(vectors[n - 1], vectors[n]));
}

INLINE void decode_blocks(Size format, int fixed, int fine, float *to, const Panel *panel, Size index, Size first,
                          Size end) {
    Row row = row_of(format, panel, index);
    const int32_t *scale_of_step = panel->scale_of_step;
    Floats weights[VECTORS];
    for (Size block = first; block < end; block++) {
        UNROLLED for (int n = 0; n < VECTORS; n++) {
            Size scale = is_plain(format) ? 0 : scale_of_step[2 * block + (fine && n >= VECTORS / 2)];
            Floats value = values(format, &row, block, n);
            if (is_plain(format)) weights[n] = fixed ? value * row.gain : value;
            else weights[n] = value * row.scales[scale] + row.offsets[scale];
        }
        store_block(to, block - first, weights, fixed);
    }
}

INLINE void decode_as(Size format, int fixed, float *to, const Panel *panel, Size index, Size first, Size end) {
    if (!fixed || !suits_fixed_point(format)) decode_blocks(format, 0, 1, to, panel, index, first, end);
    else if (!is_plain(format) && is_fine(panel->matrix)) decode_blocks(format, 1, 1, to, panel, index, first, end);
    else decode_blocks(format, 1, 0, to, panel, index, first, end);
}

// Has the compiler specialise a function for each format.
#define RETURN_BY_FORMAT(format, function, ...)                \
    switch (format) {                                          \
        case FLOAT32: return function(FLOAT32, __VA_ARGS__);   \
        case FLOAT16: return function(FLOAT16, __VA_ARGS__);   \
        case BFLOAT16: return function(BFLOAT16, __VA_ARGS__); \
        case INT8: return function(INT8, __VA_ARGS__);         \
        case FLOAT8: return function(FLOAT8, __VA_ARGS__);     \
        case TABLE: return function(TABLE, __VA_ARGS__);       \
        case BITS2: return function(BITS2, __VA_ARGS__);       \
        case BITS3: return function(BITS3, __VA_ARGS__);       \
        case BITS4: return function(BITS4, __VA_ARGS__);       \
        case BITS5: return function(BITS5, __VA_ARGS__);       \
        default: return function(BITS6, __VA_ARGS__);          \
    }

INLINE int has_whole_blocks(const Matrix *m) { return !is_plain(m->format) || m->inputs == m->columns; }

// The products of four rows, which have whole blocks, with one line. Fixed point needs a scale for each block.
static FourFloats multiply_rows(const Panel *panel, Size index, const float *line, int fixed) {
    RETURN_BY_FORMAT(panel->matrix->format, multiply_rows_as, panel, index, line, fixed)
}

// A row's blocks from `first` to `end`. Fixed point needs whole blocks.
static void decode(float *to, const Panel *panel, Size index, Size first, Size end, int fixed) {
    const Matrix *m = panel->matrix;
    if (has_whole_blocks(m)) RETURN_BY_FORMAT(m->format, decode_as, fixed, to, panel, index, first, end)
    const char *from = element(row_of(m->format, panel, index).low, m->format, first * BLOCK);
    memset(to + (end - first - 1) * BLOCK, 0, BLOCK * sizeof *to);
    widen(to, from, m->format, MIN(end * BLOCK, m->inputs) - first * BLOCK);
}

// Gives each step its own scale and offset, in place of its group's.
static void apply_steps(Panel *panel, Size groups) {
    const Matrix *m = panel->matrix;
    Size count = panel->count * groups, per_row = panel->per_row, per_group = m->group / STEP;
    float steps[panel->count * per_row + LANES], scales[count], offsets[count];
    widen(steps, m->steps + panel->first * per_row, INT8, panel->count * per_row);
    memcpy(scales, panel->scales, sizeof scales);
    memcpy(offsets, panel->offsets, sizeof offsets);
    int nibbles = m->shift == OFFSETS;
    for (Size row = 0, group = 0; row < panel->count; row++)
        for (Size start = row * per_row, end = start + per_row; start < end; start += per_group, group++)
            for (Size n = start; n < MIN(start + per_group, end); n += LANES) {  // The next group mends an overrun.
                Floats step = LOAD(Floats, steps + n);
                Ints byte = __builtin_convertvector(step, Ints);
                STORE(panel->scales + n, scales[group] * (nibbles ? to_floats(byte & 15) : step));
                STORE(panel->offsets + n, offsets[group] * (nibbles ? to_floats(byte >> 4 & 15) : step));
            }
}

// Moves the panel to some rows, and works out their scales and offsets.
static void open_panel(Panel *panel, Size first, Size count) {
    const Matrix *m = panel->matrix;
    panel->first = first, panel->count = count;
    for (int row = 0; row < PANEL; row++) panel->gains[row] = 1;
    if (is_plain(m->format)) return;
    Size groups = CEIL_DIV(m->columns, m->group), shift_type = m->shift == ZEROS ? INT8 : m->scale_type;
    Size scale_bytes = count * groups * bytes_of(m->scale_type);
    const char *scales = element(m->scales, m->scale_type, first * groups);
    for (Size byte = 0; byte < scale_bytes; byte += 64) __builtin_prefetch(scales + scale_bytes + byte, 0, 2);
    widen(panel->scales, scales, m->scale_type, count * groups);
    if (m->shift) widen(panel->offsets, element(m->shifts, shift_type, first * groups), shift_type, count * groups);
    for (Size n = 0, end = m->shift == OFFSETS ? 0 : count * groups; n < end; n += LANES) {
        Floats zeros = (m->shift ? LOAD(Floats, panel->offsets + n) : splat(0)) + (float)centre(m->format);
        STORE(panel->offsets + n, -zeros * LOAD(Floats, panel->scales + n));
    }
    if (m->steps) apply_steps(panel, groups);
}

// No weight of the row is larger in size. It is not finite if a weight is not.
static float row_peak(const Panel *panel, Size index) {
    const Matrix *m = panel->matrix;
    Row row = row_of(FLOAT32, panel, index);  // Any format that has no table will do.
    Floats peaks = {0};
    if (is_plain(m->format)) {  // Sizes of floats are in the order of their bits.
        int16_t largest = 0;
        for (Size n = 0; n < m->inputs; n++) {
            int16_t bits = ((const int16_t *)row.low)[n] & INT16_MAX;
            largest = MAX(largest, bits);
        }
        return load(&(Shorts){largest}, m->format == FLOAT16 ? FLOAT16 : BFLOAT16)[0];
    }
    float lowest = m->format == INT8 ? -128 : 0, highest = m->format == INT8 ? 127 : 2 * centre(m->format) - 1;
    for (Size n = 0; n < panel->per_row; n += LANES) {
        Floats scales = LOAD(Floats, row.scales + n), offsets = LOAD(Floats, row.offsets + n);
        Floats own = larger_size(scales * lowest + offsets, scales * highest + offsets);
        peaks = larger_size(peaks, choose(LANE_NUMBERS < (int)(panel->per_row - n), own, splat(0)));
    }
    return largest_size(peaks);
}

// Makes `size` come out as `target`, unless it is so small that the gain would overflow.
INLINE float gain_for(float size, float target) { return target / (size < 1e-30f ? 1e-30f : size); }

// Scales each row so that its weights reach up to `peak`.
static void amplify(Panel *panel, float peak) {
    for (Size row = 0; row < panel->count; row++) panel->gains[row] = gain_for(row_peak(panel, row), peak);
    if (is_plain(panel->matrix->format)) return;
    Size count = panel->count * panel->per_row;
    float gains[count + LANES];
    for (Size row = 0; row < panel->count; row++)  // The next row mends an overrun.
        for (Size n = 0; n < panel->per_row; n += LANES)
            STORE(gains + row * panel->per_row + n, splat(panel->gains[row]));
    for (Size n = 0; n < count; n += LANES) {
        STORE(panel->scales + n, LOAD(Floats, panel->scales + n) * LOAD(Floats, gains + n));
        STORE(panel->offsets + n, LOAD(Floats, panel->offsets + n) * LOAD(Floats, gains + n));
    }
}

// The floats that a panel's arrays take.
INLINE Size panel_room(const Matrix *m) {
    return is_plain(m->format) ? 1 : (2 * PANEL + 1) * m->columns / STEP + 2 * LANES;
}

static Panel new_panel(const Matrix *m, float *room) {
    if (is_plain(m->format)) return (Panel){.matrix = m};
    Size steps = m->columns / STEP, per_scale = m->steps ? 1 : m->group / STEP, per_row = CEIL_DIV(steps, per_scale);
    Panel panel = {.matrix = m, .per_row = per_row, .scale_of_step = (int32_t *)room, .scales = room + steps};
    panel.offsets = panel.scales + PANEL * per_row + LANES;
    for (Size step = 0, scale = 0; step < steps; scale++)
        for (Size end = MIN(step + per_scale, steps); step < end; step++) panel.scale_of_step[step] = scale;
    return panel;
}
