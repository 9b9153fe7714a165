// Paged attention. It takes its arguments as its torch reference does. Arithmetic is float32.

#include <math.h>

#include "paged.h"
#include "threads.h"

enum {
    CHUNK = 16,  // Positions that are widened at once. It divides every page size.
    RUN = 16,  // The most tokens of one sequence that share the widened positions.
    GROUP = 16,  // The most query heads that do.
    SPAN_RUN = 2 * LANES,  // In place of RUN, where tokens may see ahead.
    BREADTH = LANES == 8 ? 4 : 8,  // Positions, or lanes of a head, whose sums for such a run the registers hold.
};

typedef struct {
    Paged paged;
    char *out;
    const char *queries, *sinks;
    const int32_t *reaches;  // The last position that each token sees.
    Size value_size;  // Less than the head size if the cache is latent: its values are then the keys' first lanes.
    Size invariant;  // Then no run takes the way for tokens that see alike, since a chunk's ends shape the runs.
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

// The sums of BREADTH lines gain `count` products: of a number in `factors`, and a line with a lane for each token.
INLINE void add_products(int vectors, Floats sums[][2], const Floats lines[][2], Size count, const float *factors,
                         Size sum_stride, Size line_stride) {
    for (Size line = 0; line < count; line++, factors += line_stride) {
        Floats own[2];
        UNROLLED for (int v = 0; v < vectors; v++) own[v] = load_once((const float *)&lines[line][v]);
        UNROLLED for (int n = 0; n < BREADTH; n++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[n][v] += factors[n * sum_stride] * own[v];
    }
}

// As `widen_chunk`, unless the cache itself will do.
INLINE const float *chunk_of(float *to, Size size, const Paged *p, const uint8_t *cache, Size from, Size next) {
    if (p->cache_type == FLOAT32 && size == p->head_size) return (const float *)cache + from;
    widen_chunk(to, size, p, cache, from, next);
    return to;
}

// For one head of tokens that all see the same positions, as an encoder's do. Each token is a lane of the `vectors`,
// so nothing is masked or summed across lanes.
INLINE void attend_alike(int vectors, const Attention *job, Size token, Size count, Size head) {
    const Paged *p = &job->paged;
    Size type = p->type, head_size = p->head_size, size = CEIL_DIV(head_size, 16) * 16;
    Size kv_head = head / (p->heads / p->kv_heads), end = job->reaches[token] + 1;
    Size stride = p->heads * head_size, start = token * stride + head * head_size;  // In the queries and the result.
    _Alignas(64) float lines[SPAN_RUN * size], keys[CHUNK * size], values[CHUNK * size];
    Floats queries[size][2], out[size][2], scores[CHUNK][2], peak[2], mass[2] = {0}, shrink[2];
    memset(lines, 0, sizeof lines), memset(out, 0, sizeof out);
    if (size > head_size) memset(keys, 0, sizeof keys), memset(values, 0, sizeof values);
    for (Size n = 0; n < count; n++)
        widen(lines + n * size, element(job->queries, type, start + n * stride), type, head_size);
    for (int v = 0; v < vectors; v++) {
        peak[v] = splat(-INFINITY);
        for (Size d = 0; d < size; d += LANES)
            transpose((float *)&queries[d][v], SPAN_RUN, lines + v * LANES * size + d, size);
    }
    float scale = job->scale * factor_of(p, 0, kv_head);
    for (Size chunk = 0, next = slot(p, token, 0, kv_head); chunk < end; chunk += CHUNK) {
        Size from = next, seen = MIN(CHUNK, end - chunk);
        if (chunk + CHUNK < end) next = slot(p, token, chunk + CHUNK, kv_head);
        const float *k = chunk_of(keys, size, p, p->keys, from, next);
        const float *x = chunk_of(values, size, p, p->values, from, next);
        for (Size first = 0; first < seen; first += BREADTH) {
            Floats sums[BREADTH][2] = {0};
            add_products(vectors, sums, queries, head_size, k + first * size, size, 1);
            UNROLLED for (int n = 0; n < BREADTH; n++)
                UNROLLED for (int v = 0; v < vectors; v++) scores[first + n][v] = sums[n][v] * scale;
        }
        UNROLLED for (int v = 0; v < vectors; v++) {
            Floats higher = peak[v];
            for (Size n = 0; n < seen; n++) higher = choose(scores[n][v] > higher, scores[n][v], higher);
            shrink[v] = exponential(peak[v] - higher), peak[v] = higher, mass[v] *= shrink[v];
            for (Size n = 0; n < seen; n++) mass[v] += scores[n][v] = exponential(scores[n][v] - higher);
        }
        for (Size d = 0; d < head_size; d += BREADTH) {
            Floats sums[BREADTH][2];
            UNROLLED for (int n = 0; n < BREADTH; n++)
                UNROLLED for (int v = 0; v < vectors; v++) sums[n][v] = out[d + n][v] * shrink[v];
            add_products(vectors, sums, scores, seen, x + d, 1, size);
            UNROLLED for (int n = 0; n < BREADTH; n++)
                UNROLLED for (int v = 0; v < vectors; v++) out[d + n][v] = sums[n][v];
        }
    }
    for (int v = 0; v < vectors; v++) {
        Floats share = factor_of(p, 1, kv_head) / mass[v];
        for (Size d = 0; d < size; d++) out[d][v] *= share;
        for (Size d = 0; d < size; d += LANES)
            transpose(lines + v * LANES * size + d, size, (float *)&out[d][v], SPAN_RUN);
    }
    for (Size n = 0; n < count; n++)
        narrow(element(job->out, type, start + n * stride), type, lines + n * size, head_size);
}

static void attend_alike_run(const Attention *job, Size token, Size count, Size group_index) {
    const Paged *p = &job->paged;
    Size sharing = p->heads / p->kv_heads, skipped = group_index % groups_per_kv_head(p) * GROUP;
    Size first_head = group_index / groups_per_kv_head(p) * sharing + skipped;
    for (Size head = first_head; head < first_head + MIN(GROUP, sharing - skipped); head++)
        if (count > LANES) attend_alike(2, job, token, count, head);
        else attend_alike(1, job, token, count, head);
}

INLINE int see_alike(const Attention *job, Size first, Size last) {
    const Paged *p = &job->paged;
    int is_plain = !job->invariant && !job->soft_cap && !job->sinks && job->value_size == p->head_size;
    return is_plain && first < last && job->reaches[first] == job->reaches[last] && p->positions[last] < p->window;
}

INLINE int starts_run(const Attention *job, Size token) {
    const Paged *p = &job->paged;
    int is_due = job->reaches == p->positions ? token % RUN == 0 : !token || p->positions[token] % SPAN_RUN == 0;
    return is_due || p->rows[token] != p->rows[token - 1];
}

// An item is a group of heads and a token, and does nothing unless the token starts a run.
static void attend_items(const void *shared, Size first, Size end) {
    const Attention *job = shared;
    const Paged *p = &job->paged;
    Size groups = p->kv_heads * groups_per_kv_head(p);
    for (Size item = first; item < end; item++) {
        Size token = item / groups, count = 1;
        if (!starts_run(job, token)) continue;
        while (token + count < p->tokens && !starts_run(job, token + count)) count++;
        (see_alike(job, token, token + count - 1) ? attend_alike_run : attend_run)(job, token, count, item % groups);
    }
}

void paged_attention(const Attention *job) {
    const Paged *p = &job->paged;
    in_parallel(attend_items, job, p->tokens * p->kv_heads * groups_per_kv_head(p), 1);
}
