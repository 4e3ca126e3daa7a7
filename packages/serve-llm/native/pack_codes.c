/* From one byte for each code to the lines of `integers_t`. */
#include <string.h>

#include "codes.h"
#include "ops.h"

enum { STEPS = GROUP / 4 };

/* `bits` is a constant here. */
static inline __attribute__((always_inline)) void pack_rows(const conversion_t *job, int64_t rows, const int bits) {
    for (int64_t first = 0; first < rows; first += PANEL)
        for (int64_t group = 0; group < job->groups; group++) {
            uint32_t steps[STEPS][PANEL], lines[STEPS][PANEL];
            if (rows - first < PANEL) memset(steps, 0, sizeof steps);
            for (int column = 0; column < PANEL && first + column < rows; column++)
                for (int step = 0; step < STEPS; step++)
                    memcpy(&steps[step][column], job->source + ((first + column) * job->groups + group) * GROUP + 4 * step, 4);
            for (int column = 0; column < PANEL && bits < 8; column++) {
                uint32_t high[2] = {0};
                for (int step = 0; step < 4; step++)
                    lines[step][column] = (steps[step][column] & 0x0f0f0f0f) | (steps[step + 4][column] & 0x0f0f0f0f) << 4;
                for (int step = 0; step < STEPS; step++) {
                    if (bits == 5) high[0] |= (steps[step][column] >> 4 & 0x01010101) << step;
                    if (bits == 6) high[step / 4] |= (steps[step][column] >> 4 & 0x03030303) << step % 4 * 2;
                }
                for (int line = 4; line < bits; line++) lines[line][column] = high[line - 4];
            }
            size_t size = (size_t)bits * sizeof lines[0];
            memcpy(job->target + (size_t)(first / PANEL * job->groups + group) * size, bits < 8 ? lines : steps, size);
        }
}

bool pack_codes(const conversion_t *job) {
    int64_t bits = job->format;
    if (bits < 4 || bits == 7 || bits > 8 || job->groups < 1 || job->groups > job->source_bytes / GROUP) return false;
    int64_t rows = job->source_bytes / (job->groups * GROUP), panels = (rows + PANEL - 1) / PANEL;
    if (job->source_bytes != rows * job->groups * GROUP || job->target_bytes != panels * job->groups * bits * PANEL * 4)
        return false;
    if (bits == 4) pack_rows(job, rows, 4);
    else if (bits == 5) pack_rows(job, rows, 5);
    else if (bits == 6) pack_rows(job, rows, 6);
    else pack_rows(job, rows, 8);
    return true;
}
