// The small kernels of a layer: norm, activation, and rotary embedding with the KV write.
// Each takes its arguments as its torch reference does. Arithmetic is float32.

#include <math.h>

#include "paged.h"
#include "threads.h"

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

enum { SILU, GELU, GELU_TANH, RELU, RELU2 };

typedef struct {
    char *out;
    const char *x;
    Size type, tokens, width, function, gated;
} Activation;

// The normal distribution's tail is Abramowitz and Stegun's 7.1.26, within 1e-7.
INLINE Floats gelu(Floats x) {
    Floats t = 1 / (1 + 0.231641888f * size_of(x)), series = splat(0.5307027145f);
    const float terms[] = {-0.7265760135f, 0.7107068705f, -0.142248368f, 0.127414796f};
    UNROLLED for (int term = 0; term < 4; term++) series = series * t + terms[term];
    Floats tail = series * t * exponential(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

INLINE Floats activated(Floats x, Size function) {
    if (function == GELU) return gelu(x);
    if (function >= RELU) return choose(x < 0, splat(0), function == RELU2 ? x * x : x);
    return x / (1 + exponential(function == SILU ? -x : -1.59576912f * (x + 0.044715f * x * x * x)));
}

static void activate_tokens(const void *shared, Size first, Size end) {
    const Activation job = *(const Activation *)shared;
    float line[PADDED(job.width)], up[PADDED(job.width)];
    for (Size token = first; token < end; token++) {
        const char *from = element(job.x, job.type, token * job.width << job.gated);
        widen(line, from, job.type, job.width);
        if (job.gated) widen(up, element(from, job.type, job.width), job.type, job.width);
        for (Size n = 0; n < job.width; n += LANES) {
            Floats value = activated(LOAD(Floats, line + n), job.function);
            STORE(line + n, job.gated ? value * LOAD(Floats, up + n) : value);
        }
        narrow(element(job.out, job.type, token * job.width), job.type, line, job.width);
    }
}

void activate(const Activation *job) { in_parallel(activate_tokens, job, job->tokens, 8); }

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
