/* From rows of codes and scales to the panels of `integers_t`. */
#include <string.h>

#include "codes.h"
#include "ops.h"

enum { STEPS = GROUP / 4 };

#define FIXED static inline __attribute__((always_inline))

/* Writes one item of each of a panel's rows, and returns the place after them. */
FIXED uint8_t *pack_items(uint8_t *restrict target, const uint8_t *source, int64_t stride, int64_t rows, const int bytes) {
    if (rows < PANEL) memset(target, 0, (size_t)(PANEL * bytes));
    for (int64_t row = 0; row < rows; row++) memcpy(target + row * bytes, source + row * stride, (size_t)bytes);
    return target + PANEL * bytes;
}

typedef uint32_t quad_t __attribute__((vector_size(16), aligned(1), may_alias));

FIXED quad_t zip(quad_t a, quad_t b, const int lane) { return (quad_t){a[lane], b[lane], a[lane + 1], b[lane + 1]}; }

FIXED void transpose(quad_t rows[4]) {
    for (int round = 0; round < 2; round++) {
        quad_t a = rows[0], b = rows[1], c = rows[2], d = rows[3];
        rows[0] = zip(a, c, 0), rows[1] = zip(a, c, 2), rows[2] = zip(b, d, 0), rows[3] = zip(b, d, 2);
    }
}

/* Four rows at a time. `bits` is a constant here. */
FIXED void pack_group(quad_t *restrict lines, const uint8_t *source, int64_t stride, int64_t rows, const int bits) {
    for (int first = 0; first < PANEL; first += 4, lines++) {
        quad_t steps[STEPS], high[2] = {0};
        for (int half = 0; half < 2; half++) {
            for (int row = 0; row < 4; row++)
                steps[4 * half + row] = first + row < rows ? ((const quad_t *)(source + (first + row) * stride))[half] : (quad_t){0};
            transpose(steps + 4 * half);
        }
        for (int step = 0; step < STEPS; step++) {
            if (bits == 5) high[0] |= (steps[step] >> 4 & 0x01010101) << step;
            if (bits == 6) high[step / 4] |= (steps[step] >> 4 & 0x03030303) << step % 4 * 2;
        }
        for (int step = 0; step < 4 && bits < 8; step++)
            steps[step] = (steps[step] & 0x0f0f0f0f) | (steps[step + 4] & 0x0f0f0f0f) << 4;
        if (bits < 8) steps[4] = high[0], steps[5] = high[1];
        for (int line = 0; line < bits; line++) lines[line * PANEL / 4] = steps[line];
    }
}

bool pack_panels(const packing_t *job) {
    const int64_t rows = job->rows, groups = job->groups, bits = job->bits;
    if (rows < 1 || groups < 1 || bits < 4 || bits == 7 || bits > 8) return false;
    if (job->codes.size / GROUP / groups != rows || job->codes.size != rows * groups * GROUP) return false;
    if (job->skipped < 0 || job->skipped >= job->span_groups || job->span_groups > INT32_MAX) return false;
    const int64_t spans = (job->skipped + groups - 1) / job->span_groups + 1, panels = (rows + PANEL - 1) / PANEL;
    const int64_t scale_bytes = job->scales.size / (rows * spans), halves = job->subscales.size / (rows * groups);
    if ((scale_bytes != 2 && scale_bytes != 4) || job->scales.size != rows * spans * scale_bytes) return false;
    if ((job->mins.size && job->mins.size != job->scales.size) || job->subscales.size != rows * groups * halves) return false;
    if (job->submins.size && job->submins.size != rows * groups) return false;
    const int64_t size = (job->codes.size / 8 * bits + job->scales.size + job->mins.size + job->subscales.size +
                          job->submins.size) / rows * PANEL, stride = job->panels.size / panels;
    if (job->offset < 0 || job->offset > stride - size) return false;

    for (int64_t first = 0; first < rows; first += PANEL) {
        uint8_t *target = job->panels.bytes + first / PANEL * stride + job->offset;
        const int64_t count = rows - first < PANEL ? rows - first : PANEL;
        for (int64_t group = 0; group < groups; group++) {
            const int64_t place = job->skipped + group, index = first * groups + group;
            for (int which = 0; which < 1 + (job->mins.size > 0) && !(group && place % job->span_groups); which++) {
                const uint8_t *source = (which ? job->mins : job->scales).bytes + (first * spans + place / job->span_groups) * scale_bytes;
                target = scale_bytes == 2 ? pack_items(target, source, spans * 2, count, 2)
                                          : pack_items(target, source, spans * 4, count, 4);
            }
            const uint8_t *codes = job->codes.bytes + index * GROUP;
            if (bits == 4) pack_group((quad_t *)target, codes, groups * GROUP, count, 4);
            else if (bits == 5) pack_group((quad_t *)target, codes, groups * GROUP, count, 5);
            else if (bits == 6) pack_group((quad_t *)target, codes, groups * GROUP, count, 6);
            else pack_group((quad_t *)target, codes, groups * GROUP, count, 8);
            target += bits * PANEL * 4;
            for (int64_t half = 0; half < halves; half++)
                target = pack_items(target, job->subscales.bytes + index * halves + half, groups * halves, count, 1);
            if (job->submins.size) target = pack_items(target, job->submins.bytes + index, groups, count, 1);
        }
    }
    return true;
}
