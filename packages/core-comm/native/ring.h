/* A queue of bytes with one writer and one reader. A message is a frame count, then each frame's
 * size (64 bits, like the count) and bytes. It is published whole, except in a spill ring,
 * where the reader copies it out while the writer is still copying it in. */
#pragma once
#include "counter.h"

enum { RING_HEADER_BYTES = 256 };

typedef struct {
    _Alignas(128) counter_t written;
    _Alignas(128) counter_t consumed;
} ring_header_t;

_Static_assert(sizeof(ring_header_t) == RING_HEADER_BYTES, "");
