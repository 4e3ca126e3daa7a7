/* A mixture of experts. The batch is sorted by expert, so each one that has rows is read once.
 *
 * Each block of an expert's output is weighted and rounded onto the grid. Their total is then exact,
 * whichever ranks hold the experts or their blocks. */
#pragma once
#include "bands.h"
#include "matmul.h"
#include "rowwise.h"

/* More tasks balance the threads better, and each reads all rows again. A lone row waits for memory, and
 * is faster in one long strip. */
enum { STRIPS_PER_THREAD = 4 };

typedef struct {
    const experts_t *op;
    int64_t rows, bands, strips;
    int64_t gated_panels;      /* the most of any band, since experts may be stored in different ways */
    integer_job_t integers[2]; /* of the first expert's two ops */
} experts_job_t;

/* Highest first and, of equal ones, the lowest id. */
INLINE void choose(const experts_t *op, const float *logits, choice_t *choices) {
    for (int32_t expert = 0; expert < op->count; expert++) {
        int64_t place = least(expert, op->per_token);
        for (; place && logits[expert] > choices[place - 1].weight; place--)
            if (place < op->per_token) choices[place] = choices[place - 1];
        if (place < op->per_token) choices[place] = (choice_t){expert, logits[expert]};
    }
}

/* Turns the choices' logits into their weights. */
INLINE void weigh(const experts_t *op, const float *logits, choice_t *choices) {
    float peak = choices[0].weight, total = 0;
    if (op->gating == SOFTMAX)
        for (int64_t expert = 0; expert < op->count; expert++) total += exponential(logits[expert] - peak);
    else
        for (int64_t i = 0; i < op->per_token; i++) total += exponential(choices[i].weight - peak);
    for (int64_t i = 0; i < op->per_token; i++) {
        float logit = choices[i].weight;
        choices[i].weight = op->gating == SIGMOID ? 1.0f / (1.0f + exponential(-logit)) : exponential(logit - peak) / total;
    }
}

TARGET static void route_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const experts_job_t *job = argument;
    const experts_t *op = job->op;
    for (int64_t row = task * ROUNDED_ROWS; row < least(job->rows, (task + 1) * ROUNDED_ROWS); row++) {
        choose(op, op->logits + row * op->count, op->choices + row * op->per_token);
        weigh(op, op->logits + row * op->count, op->choices + row * op->per_token);
        if (op->matrices->matmul.type == INTEGER)
            round_row(job->integers, op->input + row * op->width, op->rounded + row * job->integers->pieces, 1);
    }
}

/* Sorts the choices of this rank's experts into routes. Returns the count of bands. */
INLINE int64_t sort_by_expert(const experts_t *op, int64_t rows) {
    const int64_t choices = rows * op->per_token;
    memset(op->places, 0, (size_t)op->held * sizeof(int32_t));
    for (int64_t i = 0; i < choices; i++) {
        int64_t own = op->choices[i].expert - op->first;
        if (own >= 0 && own < op->held) op->places[own]++;
    }
    band_t *end = op->bands;
    for (int32_t own = 0, first = 0; own < op->held; own++) {
        int32_t count = op->places[own];
        end = add_bands(end, own, first, count);
        op->places[own] = first, first += count;
    }
    for (int64_t i = 0; i < choices; i++) {
        int64_t own = op->choices[i].expert - op->first;
        if (own >= 0 && own < op->held)
            op->routes[op->places[own]++] = (route_t){(int32_t)(i / op->per_token), op->choices[i].weight};
    }
    return end - op->bands;
}

INLINE const op_t *matrix_of(const experts_job_t *job, band_t band, int is_down) {
    return job->op->matrices + 2 * band.matrix + is_down;
}

INLINE integer_job_t integers_of(const experts_job_t *job, band_t band, int is_down) {
    integer_job_t integers = job->integers[is_down];
    integers.op = &matrix_of(job, band, is_down)->matmul;
    return integers;
}

INLINE void multiply_band(const experts_job_t *job, band_t band, int is_down, int64_t panel) {
    const op_t *op = matrix_of(job, band, is_down);
    const route_t *routes = is_down ? job->op->routes : NULL;
    integer_job_t integers = integers_of(job, band, is_down);
    if (op->matmul.type == INTEGER) multiply_integer_band(&integers, panel, band.first, band.rows, routes);
    else multiply_float_band(&op->matmul, op->kind, panel, band.first, band.rows, routes);
}

/* Whether rows that were rounded for one gated op serve the other too. */
INLINE bool rounds_alike(const matmul_t *one, const matmul_t *other) {
    bool is_alike = one->type == other->type;
    for (int which = 0; which < 2; which++)
        is_alike &= one->integers[which].coding == other->integers[which].coding &&
                    one->integers[which].zero == other->integers[which].zero;
    return is_alike;
}

TARGET static void gather_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const experts_job_t *job = argument;
    const experts_t *op = job->op;
    const band_t band = op->bands[task];
    const integer_job_t integers = integers_of(job, band, 0);
    const matmul_t *gated = integers.op;
    const int64_t pieces = integers.pieces;
    const bool is_rounded = rounds_alike(gated, &op->matrices->matmul);
    for (int64_t i = 0; i < band.rows; i++) {
        int64_t row = op->routes[band.first + i].row;
        if (gated->type != INTEGER)
            memcpy((float *)gated->input + (band.first + i) * op->width, op->input + row * op->width, (size_t)op->width * sizeof(float));
        else if (!is_rounded)
            round_row(&integers, op->input + row * op->width, gated->activations + band.first * pieces + i, band.rows);
        else
            for (int64_t piece = 0; piece < pieces; piece++)
                gated->activations[band.first * pieces + piece * band.rows + i] = op->rounded[row * pieces + piece];
    }
}

TARGET static void gated_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const experts_job_t *job = argument;
    const band_t band = job->op->bands[task / job->gated_panels];
    const int64_t panel = task % job->gated_panels;
    if (panel < panels_of(matrix_of(job, band, 0))) multiply_band(job, band, 0, panel);
}

TARGET static void round_inner_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const experts_job_t *job = argument;
    const band_t band = job->op->bands[task];
    const integer_job_t integers = integers_of(job, band, 1);
    const matmul_t *down = integers.op;
    for (int64_t i = 0; down->type == INTEGER && i < band.rows; i++)
        round_row(&integers, down->input + (band.first + i) * down->depth, down->activations + band.first * integers.pieces + i, band.rows);
}

/* One strip of the outputs, from all experts, so that no two threads add to one number. */
TARGET static void down_task(const void *argument, int64_t task, int thread) {
    (void)thread;
    const experts_job_t *job = argument;
    const experts_t *op = job->op;
    const int64_t panels = divide_up(op->width, PANEL), first = task * panels / job->strips, end = (task + 1) * panels / job->strips;
    for (int64_t row = 0; !op->adds && row < job->rows; row++)
        memset(op->output + row * op->width + first * PANEL, 0, (size_t)(least(end * PANEL, op->width) - first * PANEL) * sizeof(double));
    for (int64_t band = 0; band < job->bands; band++)
        for (int64_t panel = first; panel < end; panel++) multiply_band(job, op->bands[band], 1, panel);
}

TARGET static void run_experts(pool_t *pool, const experts_t *op, int64_t rows) {
    const int64_t strips = (rows == 1 ? 1 : STRIPS_PER_THREAD) * pool_threads(pool);
    experts_job_t job = {op, rows, .strips = least(divide_up(op->width, PANEL), strips)};
    if (op->held) {
        job.integers[0] = integer_job(op->matrices), job.integers[1] = integer_job(op->matrices + 1);
        pool_run(pool, route_task, &job, divide_up(rows, ROUNDED_ROWS));
        job.bands = sort_by_expert(op, rows);
        for (const band_t *band = op->bands; band < op->bands + job.bands; band++) {
            int64_t panels = panels_of(matrix_of(&job, *band, 0));
            job.gated_panels = panels > job.gated_panels ? panels : job.gated_panels;
        }
        pool_run(pool, gather_task, &job, job.bands);
        pool_run(pool, gated_task, &job, job.bands * job.gated_panels);
        pool_run(pool, round_inner_task, &job, job.bands);
    }
    pool_run(pool, down_task, &job, job.strips);
}
