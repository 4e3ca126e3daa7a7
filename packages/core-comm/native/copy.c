// A copy whose result is not read soon. Its stores bypass the cache, so the processor needn't read
// the target first, which saves a third of the memory traffic.

#include "module.h"

#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum { LINE_BYTES = 64 };

static void copy_uncached(char *target, const char *source, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    if ((uintptr_t)target % LINE_BYTES == 0) {
        for (; done + LINE_BYTES <= size; done += LINE_BYTES) {
            for (size_t at = done; at < done + LINE_BYTES; at += sizeof(__m128i))
                _mm_stream_si128((void *)(target + at), _mm_loadu_si128((void *)(source + at)));
        }
        _mm_sfence();
    }
#endif
    if (done < size) memcpy(target + done, source + done, size - done);
}

FASTCALL(py_copy_uncached) {
    if (!has_arity(nargs, 3)) return NULL;
    char *target = PyLong_AsVoidPtr(args[0]), *source = PyLong_AsVoidPtr(args[1]);
    size_t size = PyLong_AsSize_t(args[2]);
    if (PyErr_Occurred()) return NULL;
    Py_BEGIN_ALLOW_THREADS
    copy_uncached(target, source, size);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}
