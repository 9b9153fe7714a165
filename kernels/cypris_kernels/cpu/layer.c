// The rest of a decoder layer: norm, rotary embedding with the KV write, and paged attention.
// Each takes its arguments as its torch reference does. Arithmetic is float32.

#include <math.h>

#include "float8.h"
#include "threads.h"
#include "vectors.h"

#define PADDED(count) (CEIL_DIV(count, LANES) * LANES)

typedef struct {
    Size centred, plus_one;
    double eps;
} Style;

// In place. The line is padded with zeros.
static void normalize(float *line, Size width, const void *gain, const void *bias, Size type, Style style) {
    float factors[PADDED(width)];
    if (style.centred) {
        Floats total = {0};
        for (Size n = 0; n < width; n += LANES) total += LOAD(Floats, line + n);
        float mean = sum(total) / width;
        for (Size n = 0; n < width; n++) line[n] -= mean;
    }
    widen(factors, gain, type, width);
    Floats squares = {0};
    for (Size n = 0; n < width; n += LANES) squares += LOAD(Floats, line + n) * LOAD(Floats, line + n);
    float scale = 1 / sqrtf(sum(squares) / width + (float)style.eps), one = style.plus_one;
    for (Size n = 0; n < width; n += LANES)
        STORE(line + n, LOAD(Floats, line + n) * scale * (LOAD(Floats, factors + n) + one));
    if (!bias) return;
    widen(factors, bias, type, width);
    for (Size n = 0; n < width; n += LANES) STORE(line + n, LOAD(Floats, line + n) + LOAD(Floats, factors + n));
}

typedef struct {
    char *out, *stream;
    const char *update, *gain, *bias;
    Size type, tokens, width;
    Style style;
} Norm;

static void norm_tokens(const void *shared, Size first, Size end) {
    const Norm *job = shared;
    Size width = job->width, type = job->type;
    float line[PADDED(width)], update[PADDED(width)];
    for (Size start = first * width; start < end * width; start += width) {
        char *stream = element(job->stream, type, start);
        widen(line, stream, type, width);
        if (job->update) {
            widen(update, element(job->update, type, start), type, width);
            for (Size n = 0; n < width; n += LANES) STORE(line + n, LOAD(Floats, line + n) + LOAD(Floats, update + n));
            narrow(stream, type, line, width);
        }
        normalize(line, width, job->gain, job->bias, type, job->style);
        narrow(element(job->out, type, start), type, line, width);
    }
}

void add_norm(const Norm *job) { in_parallel(norm_tokens, job, job->tokens, 16); }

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

typedef struct {
    Paged paged;
    char *queries;
    const char *qkv;
    const float *angles;
    const int32_t *angle_lines;
    Size turning, interleaved;  // The first is in pairs of lanes.
    const char *gains[2], *biases[2];  // The queries', and the keys'.
    Size gain_stride;
    Style style;
} Rope;

static void rotate_tokens(const void *shared, Size first, Size end) {
    const Rope *job = shared;
    const Paged *p = &job->paged;
    Size size = p->head_size, half = job->turning, type = p->type, all_heads = p->heads + 2 * p->kv_heads;
    float line[PADDED(size)], rotated[PADDED(size)];
    for (Size token = first; token < end; token++) {
        Size position = p->positions[token], kv_start = slot(p, token, position, 0);
        const float *cos = job->angles + (Size)job->angle_lines[token] * 2 * half, *sin = cos + half;
        for (Size head = 0; head < p->heads + p->kv_heads; head++) {
            const char *from = element(job->qkv, type, (token * all_heads + head) * size);
            widen(line, from, type, size);
            Size is_key = head >= p->heads, own = (head - is_key * p->heads) * job->gain_stride;
            const char *gain = job->gains[is_key], *bias = job->biases[is_key];
            if (gain)
                normalize(line, size, element(gain, type, own), bias ? element(bias, type, own) : 0, type, job->style);
            if (2 * half < size) memcpy(rotated, line, sizeof line);
            if (job->interleaved) {
                for (Size n = 0; n < half; n++) rotated[2 * n] = line[2 * n] * cos[n] - line[2 * n + 1] * sin[n];
                for (Size n = 0; n < half; n++) rotated[2 * n + 1] = line[2 * n + 1] * cos[n] + line[2 * n] * sin[n];
            } else {
                for (Size n = 0; n < half; n++) rotated[n] = line[n] * cos[n] - line[half + n] * sin[n];
                for (Size n = 0; n < half; n++) rotated[half + n] = line[half + n] * cos[n] + line[n] * sin[n];
            }
            if (head < p->heads) {
                narrow(element(job->queries, type, (token * p->heads + head) * size), type, rotated, size);
                continue;
            }
            Size to = kv_start + (head - p->heads) * p->page_size * size;
            if (is_float8(p->cache_type)) {
                const float *scale = p->scales + head - p->heads;
                widen(line, element(from, type, p->kv_heads * size), type, size);
                narrow_float8(p->keys + to, p->cache_type, rotated, 1 / scale[0], size);
                narrow_float8(p->values + to, p->cache_type, line, 1 / scale[p->kv_heads], size);
                continue;
            }
            narrow(element(p->keys, type, to), type, rotated, size);
            memcpy(element(p->values, type, to), element(from, type, p->kv_heads * size), size * bytes_of(type));
        }
    }
}

void rope_and_store(const Rope *job) { in_parallel(rotate_tokens, job, job->paged.tokens, 16); }

enum {
    CHUNK = 16,  // Positions that are widened at once. It divides every page size.
    RUN = 16,  // The most tokens of one sequence that share the widened positions.
    GROUP = 16,  // The most query heads that do.
};

typedef struct {
    Paged paged;
    char *out;
    const char *queries, *sinks;
    const int32_t *reaches;  // The last position that each token sees.
    Size value_size;  // Less than the head size if the cache is latent: its values are then the keys' first lanes.
    double scale, soft_cap;
} Attention;

// One query head of one token, part of the way through its context. Weights are relative to the peak score so far.
typedef struct {
    Floats weights;
    float peak, *query, *out;
    Size line;  // Its index among the step's tokens and heads.
} Query;

INLINE Floats capped(Floats scores, float cap) {
    Floats small = exponential(size_of(scores) * (-2 / cap));
    return choose(scores < 0, small - 1, 1 - small) / (1 + small) * cap;
}

// Takes in the chunk's positions from `first` to `end`. The others may hold anything, NaN too.
INLINE void attend_to_chunk(Query *q, const float *keys, const float *values, int first, int end, Size size,
                            Size value_size, float scale, float cap) {
    _Alignas(64) float scores[CHUNK];
    for (int n = 0; n < CHUNK; n += 8) {
        Floats sums[8] = {0};
        for (Size d = 0; d < size; d += LANES)
            UNROLLED for (int k = 0; k < 8; k++)
                sums[k] += LOAD(Floats, q->query + d) * LOAD(Floats, keys + (n + k) * size + d);
        STORE(scores + n, four_sums(sums[0], sums[1], sums[2], sums[3]) * scale);
        STORE(scores + n + 4, four_sums(sums[4], sums[5], sums[6], sums[7]) * scale);
    }
    if (cap)
        for (int n = 0; n < CHUNK; n += LANES) STORE(scores + n, capped(LOAD(Floats, scores + n), cap));
    float peak = q->peak, shrink = 1;
    for (int n = first; n < end; n++) peak = MAX(scores[n], peak);
    if (peak > q->peak) shrink = expf(q->peak - peak), q->peak = peak;
    q->weights *= shrink;
    for (int n = 0; n < CHUNK; n += LANES) {
        Ints inside = (LANE_NUMBERS + n >= first) & (LANE_NUMBERS + n < end);
        Floats weights = choose(inside, exponential(LOAD(Floats, scores + n) - peak), splat(0));
        q->weights += weights;
        STORE(scores + n, weights);
    }
    for (Size d = 0; d < value_size; d += 4 * LANES) {
        Floats sums[4];
        UNROLLED for (int k = 0; k < 4; k++) sums[k] = LOAD(Floats, q->out + d + k * LANES) * shrink;
        for (int n = first; n < end; n++)
            UNROLLED for (int k = 0; k < 4; k++)
                sums[k] += scores[n] * LOAD(Floats, values + n * size + d + k * LANES);
        UNROLLED for (int k = 0; k < 4; k++) STORE(q->out + d + k * LANES, sums[k]);
    }
}

// Into lines of `size` floats. It also starts to fetch the next chunk, which may lie anywhere.
static void widen_chunk(float *to, Size size, const Paged *p, const uint8_t *cache, Size from, Size next) {
    Size type = p->cache_type, head_size = p->head_size, bytes = is_float8(type) ? 1 : bytes_of(type);
    for (Size byte = 0; byte < CHUNK * head_size * bytes; byte += 64)
        __builtin_prefetch(cache + next * bytes + byte, 0, 2);
    const void *chunk = cache + from * bytes;
    _Alignas(64) uint16_t halves[CHUNK * head_size];
    if (is_float8(type)) widen_float8(halves, chunk, type, CHUNK * head_size), chunk = halves, type = FLOAT16;
    if (size == head_size) return widen(to, chunk, type, CHUNK * size);
    for (Size n = 0; n < CHUNK; n++) widen(to + n * size, element(chunk, type, n * head_size), type, head_size);
}

// What the widened keys (part 0) or values (1) of a head lack.
INLINE float factor_of(const Paged *p, Size part, Size kv_head) {
    return p->scales ? p->scales[part * p->kv_heads + kv_head] * widening_factor(p->cache_type) : 1;
}

INLINE Size groups_per_kv_head(const Paged *p) { return CEIL_DIV(p->heads / p->kv_heads, GROUP); }

// `count` tokens of one sequence, and one group of a KV head's query heads.
static void attend_run(const Attention *job, Size token, Size count, Size group_index) {
    const Paged *p = &job->paged;
    Size kv_head = group_index / groups_per_kv_head(p), skipped = group_index % groups_per_kv_head(p) * GROUP;
    Size sharing = p->heads / p->kv_heads, first_head = kv_head * sharing + skipped;
    Size group = MIN(GROUP, sharing - skipped);
    Size value_size = job->value_size, latent = value_size < p->head_size;
    Size type = p->type, size = CEIL_DIV(p->head_size, 4 * LANES) * 4 * LANES;
    Size first_position = p->positions[token], end_position = job->reaches[token + count - 1] + 1;
    float scale = job->scale * factor_of(p, 0, kv_head), cap = job->soft_cap, sinks[PADDED(group)];
    if (job->sinks) widen(sinks, element(job->sinks, type, first_head), type, group);
    _Alignas(64) float lines[count * group][2][size], keys[CHUNK * size], values[CHUNK * size];
    Query queries[count * group];
    memset(lines, 0, sizeof lines);
    if (size > p->head_size) memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
    for (Size n = 0; n < count * group; n++) {
        Size line = (token + n / group) * p->heads + first_head + n % group;
        queries[n] = (Query){splat(0), -INFINITY, lines[n][0], lines[n][1], line};
        if (job->sinks) queries[n].weights[0] = 1, queries[n].peak = sinks[n % group];
        widen(queries[n].query, element(job->queries, type, line * p->head_size), type, p->head_size);
    }
    for (Size chunk = MAX(0, first_position + 1 - p->window) / CHUNK * CHUNK; chunk < end_position; chunk += CHUNK) {
        Size from = slot(p, token, chunk, kv_head);
        Size next = chunk + CHUNK < end_position ? slot(p, token, chunk + CHUNK, kv_head) : from;
        widen_chunk(keys, size, p, p->keys, from, next);
        if (!latent) widen_chunk(values, size, p, p->values, from, next);
        for (Size n = 0; n < count; n++) {
            Size end = job->reaches[token + n] + 1 - chunk, first = MAX(0, first_position + n + 1 - p->window - chunk);
            for (Size head = 0; first < MIN(end, CHUNK) && head < group; head++)
                attend_to_chunk(&queries[n * group + head], keys, latent ? keys : values, first, MIN(end, CHUNK), size,
                                value_size, scale, cap);
        }
    }
    for (Size n = 0; n < count * group; n++) {
        float *out = queries[n].out, share = factor_of(p, !latent, kv_head) / sum(queries[n].weights);
        for (Size d = 0; d < size; d += LANES) STORE(out + d, LOAD(Floats, out + d) * share);
        narrow(element(job->out, type, queries[n].line * value_size), type, out, value_size);
    }
}

INLINE int starts_run(const Paged *p, Size token) { return token % RUN == 0 || p->rows[token] != p->rows[token - 1]; }

// An item is a group of heads and a token, and does nothing unless the token starts a run.
static void attend_items(const void *shared, Size first, Size end) {
    const Attention *job = shared;
    const Paged *p = &job->paged;
    Size groups = p->kv_heads * groups_per_kv_head(p);
    for (Size item = first; item < end; item++) {
        Size token = item / groups, count = 1;
        if (!starts_run(p, token)) continue;
        while (token + count < p->tokens && !starts_run(p, token + count)) count++;
        attend_run(job, token, count, item % groups);
    }
}

void paged_attention(const Attention *job) {
    const Paged *p = &job->paged;
    in_parallel(attend_items, job, p->tokens * p->kv_heads * groups_per_kv_head(p), 1);
}
