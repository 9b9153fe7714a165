// The rest of a decoder layer: norm, rotary embedding with the KV write, and paged attention.
// Each takes its arguments as its torch reference does. Arithmetic is float32.

#include <math.h>

#include "threads.h"
#include "vectors.h"

#define PADDED(count) (CEIL_DIV(count, LANES) * LANES)

// In place. The line is padded with zeros.
static void normalize(float *line, Size width, const void *gain, Size type, float eps) {
    float gains[PADDED(width)];
    widen(gains, gain, type, width);
    Floats squares = {0};
    for (Size n = 0; n < width; n += LANES) squares += LOAD(Floats, line + n) * LOAD(Floats, line + n);
    float scale = 1 / sqrtf(sum(squares) / width + eps);
    for (Size n = 0; n < width; n += LANES) STORE(line + n, LOAD(Floats, line + n) * scale * LOAD(Floats, gains + n));
}

typedef struct {
    char *out, *stream;
    const char *update, *gain;
    Size type, tokens, width;
    double eps;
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
        normalize(line, width, job->gain, type, job->eps);
        narrow(element(job->out, type, start), type, line, width);
    }
}

void add_rms_norm(const Norm *job) { in_parallel(norm_tokens, job, job->tokens, 16); }

// A step's tokens and one layer's cache: see paged.py.
typedef struct {
    char *keys, *values;
    const int32_t *page_table;
    Size table_stride, type, kv_heads, page_size, head_size, window;
    const int32_t *rows, *positions;
    Size tokens, heads;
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
    const char *query_gain, *key_gain;
    double eps;
} Rope;

static void rotate_tokens(const void *shared, Size first, Size end) {
    const Rope *job = shared;
    const Paged *p = &job->paged;
    Size size = p->head_size, half = size / 2, type = p->type, all_heads = p->heads + 2 * p->kv_heads;
    float line[PADDED(size)], rotated[PADDED(size)];
    for (Size token = first; token < end; token++) {
        Size position = p->positions[token], kv_start = slot(p, token, position, 0);
        const float *cos = job->angles + position * size, *sin = cos + half;
        for (Size head = 0; head < p->heads + p->kv_heads; head++) {
            const char *from = element(job->qkv, type, (token * all_heads + head) * size);
            widen(line, from, type, size);
            const char *gain = head < p->heads ? job->query_gain : job->key_gain;
            if (gain) normalize(line, size, gain, type, job->eps);
            for (Size n = 0; n < half; n++) rotated[n] = line[n] * cos[n] - line[half + n] * sin[n];
            for (Size n = 0; n < half; n++) rotated[half + n] = line[half + n] * cos[n] + line[n] * sin[n];
            if (head < p->heads) {
                narrow(element(job->queries, type, (token * p->heads + head) * size), type, rotated, size);
                continue;
            }
            Size to = kv_start + (head - p->heads) * p->page_size * size;
            narrow(element(p->keys, type, to), type, rotated, size);
            memcpy(element(p->values, type, to), element(from, type, p->kv_heads * size), size * bytes_of(type));
        }
    }
}

void rope_and_store(const Rope *job) { in_parallel(rotate_tokens, job, job->paged.tokens, 16); }

enum {
    CHUNK = 16,  // Positions that are widened at once. It divides every page size.
    RUN = 16,  // The most tokens of one sequence that share the widened positions.
};

typedef struct {
    Paged paged;
    char *out;
    const char *queries;
    double scale;
} Attention;

// One query head of one token, part of the way through its context. Weights are relative to the peak score so far.
typedef struct {
    Floats weights;
    float peak, *query, *out;
    Size start;  // Its index among the step's queries.
} Query;

// Takes in the chunk's positions from `first` to `end`. The others may hold anything, NaN too.
INLINE void attend_to_chunk(Query *q, const float *keys, const float *values, int first, int end, Size size,
                            float scale) {
    _Alignas(64) float scores[CHUNK];
    for (int n = 0; n < CHUNK; n += 8) {
        Floats sums[8] = {0};
        for (Size d = 0; d < size; d += LANES)
            UNROLLED for (int k = 0; k < 8; k++)
                sums[k] += LOAD(Floats, q->query + d) * LOAD(Floats, keys + (n + k) * size + d);
        STORE(scores + n, four_sums(sums[0], sums[1], sums[2], sums[3]) * scale);
        STORE(scores + n + 4, four_sums(sums[4], sums[5], sums[6], sums[7]) * scale);
    }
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
    for (Size d = 0; d < size; d += 4 * LANES) {
        Floats sums[4];
        UNROLLED for (int k = 0; k < 4; k++) sums[k] = LOAD(Floats, q->out + d + k * LANES) * shrink;
        for (int n = first; n < end; n++)
            UNROLLED for (int k = 0; k < 4; k++)
                sums[k] += scores[n] * LOAD(Floats, values + n * size + d + k * LANES);
        UNROLLED for (int k = 0; k < 4; k++) STORE(q->out + d + k * LANES, sums[k]);
    }
}

// Into lines of `size` floats. It also starts to fetch the next chunk, which may lie anywhere.
static void widen_chunk(float *to, Size size, const Paged *p, const char *cache, Size from, Size next) {
    Size type = p->type, head_size = p->head_size;
    for (Size byte = 0; byte < CHUNK * head_size * bytes_of(type); byte += 64)
        __builtin_prefetch(cache + next * bytes_of(type) + byte, 0, 2);
    if (size == head_size) return widen(to, element(cache, type, from), type, CHUNK * size);
    for (Size n = 0; n < CHUNK; n++) widen(to + n * size, element(cache, type, from + n * head_size), type, head_size);
}

// `count` tokens of one sequence, and the query heads of one KV head.
static void attend_run(const Attention *job, Size token, Size count, Size kv_head) {
    const Paged *p = &job->paged;
    Size group = p->heads / p->kv_heads, type = p->type, size = CEIL_DIV(p->head_size, 4 * LANES) * 4 * LANES;
    Size first_position = p->positions[token], end_position = first_position + count;
    _Alignas(64) float lines[count * group][2][size], keys[CHUNK * size], values[CHUNK * size];
    Query queries[count * group];
    memset(lines, 0, sizeof lines);
    if (size > p->head_size) memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
    for (Size n = 0; n < count * group; n++) {
        Size start = ((token + n / group) * p->heads + kv_head * group + n % group) * p->head_size;
        queries[n] = (Query){splat(0), -INFINITY, lines[n][0], lines[n][1], start};
        widen(queries[n].query, element(job->queries, type, start), type, p->head_size);
    }
    for (Size chunk = MAX(0, first_position + 1 - p->window) / CHUNK * CHUNK; chunk < end_position; chunk += CHUNK) {
        Size from = slot(p, token, chunk, kv_head);
        Size next = chunk + CHUNK < end_position ? slot(p, token, chunk + CHUNK, kv_head) : from;
        widen_chunk(keys, size, p, p->keys, from, next);
        widen_chunk(values, size, p, p->values, from, next);
        for (Size n = 0; n < count; n++) {
            Size end = first_position + n + 1 - chunk, first = MAX(0, end - p->window);
            for (Size head = 0; first < MIN(end, CHUNK) && head < group; head++)
                attend_to_chunk(&queries[n * group + head], keys, values, first, MIN(end, CHUNK), size, job->scale);
        }
    }
    for (Size n = 0; n < count * group; n++) {
        float *out = queries[n].out, share = 1 / sum(queries[n].weights);
        for (Size d = 0; d < size; d += LANES) STORE(out + d, LOAD(Floats, out + d) * share);
        narrow(element(job->out, type, queries[n].start), type, out, p->head_size);
    }
}

INLINE int starts_run(const Paged *p, Size token) { return token % RUN == 0 || p->rows[token] != p->rows[token - 1]; }

// An item is a KV head and a token, and does nothing unless the token starts a run.
static void attend_items(const void *shared, Size first, Size end) {
    const Attention *job = shared;
    const Paged *p = &job->paged;
    for (Size item = first; item < end; item++) {
        Size token = item / p->kv_heads, count = 1;
        if (!starts_run(p, token)) continue;
        while (token + count < p->tokens && !starts_run(p, token + count)) count++;
        attend_run(job, token, count, item % p->kv_heads);
    }
}

void paged_attention(const Attention *job) {
    in_parallel(attend_items, job, job->paged.tokens * job->paged.kv_heads, 1);
}
