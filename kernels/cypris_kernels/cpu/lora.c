// Adds each token's adapter to a product's result. lora/slots.py describes the tables. Arithmetic is float32.

#include "threads.h"
#include "vectors.h"

enum { GRAIN = 16, MOST_PARTS = 3, AT_ONCE = 4 };  // The last is ranks going down, and vectors going up.

typedef struct {
    int32_t rank, down, up;
} Entry;

typedef struct {
    char *out;
    const char *x, *weights;
    const Entry *directory;
    const int32_t *token_slots;
    Size type, tokens, slot_elements, entries, entry, inputs, parts, outputs[MOST_PARTS];
} LowRank;

// For the ends of lines that whole vectors do not cover.
static __attribute__((noinline)) float one(const void *matrix, Size type, Size index) {
    float line[LANES];
    widen(line, element(matrix, type, index), type, 1);
    return line[0];
}

INLINE void go_down(float *low, const void *x, const void *down, Size type, Size rank, Size width) {
    Size whole = width / LANES * LANES;
    for (Size first = 0; first < rank; first += AT_ONCE) {
        Floats sums[AT_ONCE] = {0};
        for (Size n = 0; n < whole; n += LANES) {
            Floats part = load(element(x, type, n), type);
            UNROLLED for (int k = 0; k < AT_ONCE; k++)
                sums[k] += part * load(element(down, type, (first + k) * width + n), type);
        }
        UNROLLED for (int k = 0; k < AT_ONCE; k++) low[first + k] = sum(sums[k]);
    }
    for (Size n = whole; n < width; n++)
        for (Size row = 0; row < rank; row++) low[row] += one(x, type, n) * one(down, type, row * width + n);
}

INLINE void go_up(void *out, const float *low, const void *up, Size type, Size rank, Size width) {
    Size whole = width / (AT_ONCE * LANES) * AT_ONCE * LANES;
    for (Size n = 0; n < whole; n += AT_ONCE * LANES) {
        Floats sums[AT_ONCE];
        UNROLLED for (int k = 0; k < AT_ONCE; k++) sums[k] = load(element(out, type, n + k * LANES), type);
        for (Size row = 0; row < rank; row++)
            UNROLLED for (int k = 0; k < AT_ONCE; k++)
                sums[k] += low[row] * load(element(up, type, row * width + n + k * LANES), type);
        UNROLLED for (int k = 0; k < AT_ONCE; k++) store(element(out, type, n + k * LANES), type, sums[k]);
    }
    for (Size n = whole; n < width; n++) {
        float total[LANES] = {one(out, type, n)};
        for (Size row = 0; row < rank; row++) total[0] += low[row] * one(up, type, row * width + n);
        narrow(element(out, type, n), type, total, 1);
    }
}

INLINE void adapt_token(const LowRank *job, Size token, Size type) {
    Size slot = job->token_slots[token], width = 0;
    for (Size part = 0; part < job->parts; part++) width += job->outputs[part];
    const char *x = element(job->x, type, token * job->inputs);
    for (Size part = 0, start = token * width; part < job->parts; start += job->outputs[part++]) {
        Entry own = job->directory[slot * job->entries + job->entry + part];
        if (!own.rank) continue;
        const char *weights = element(job->weights, type, slot * job->slot_elements);
        float low[own.rank];
        go_down(low, x, element(weights, type, (Size)own.down * GRAIN), type, own.rank, job->inputs);
        const char *up = element(weights, type, (Size)own.up * GRAIN);
        go_up(element(job->out, type, start), low, up, type, own.rank, job->outputs[part]);
    }
}

static void adapt_tokens(const void *shared, Size first, Size end) {
    const LowRank *job = shared;
    for (Size token = first; token < end; token++) {
        if (job->type == FLOAT32) adapt_token(job, token, FLOAT32);
        else if (job->type == FLOAT16) adapt_token(job, token, FLOAT16);
        else adapt_token(job, token, BFLOAT16);
    }
}

void add_low_rank(const LowRank *job) { in_parallel(adapt_tokens, job, job->tokens, 2); }
