#include "module.h"

#include "half.h"
#include "reduce.h"

#if defined(__x86_64__)
#define FOR_EACH_ISA __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define FOR_EACH_ISA
#endif

/* Running results for this many elements stay in the first-level cache. */
enum { BLOCK = 512 };

#define SAME(x) (x)
#define ADD(a, b) ((a) + (b))
#define MULTIPLY(a, b) (1u * (a) * (b)) /* unsigned, so that integers wrap as torch's do */
/* A NaN on either side wins, as in torch.minimum. */
#define LESSER(a, b) (((a) < (b)) | IS_NAN(a) ? (a) : (b))
#define GREATER(a, b) (((a) > (b)) | IS_NAN(a) ? (a) : (b))
#define IS_NAN(a) _Generic((a), float: __builtin_isnan((float)(a)), \
                                double: __builtin_isnan((double)(a)), default: 0)
#define KEEP(x, n) (x)
#define DIVIDE(x, n) ((x) / (n))

#define REDUCER(name, stored, wide, widen, narrow, combine, finish)                              \
    FOR_EACH_ISA static void name(void *result, const void *const *sources, int n, size_t count) { \
        stored *out = result;                                                                    \
        if (n == 2) {                                                                            \
            const stored *a = sources[0], *b = sources[1];                                       \
            _Pragma("GCC ivdep") for (size_t i = 0; i < count; i++) {                            \
                wide x = widen(a[i]), y = widen(b[i]);                                           \
                out[i] = (stored)narrow(finish(combine(x, y), 2));                               \
            }                                                                                    \
            return;                                                                              \
        }                                                                                        \
        for (size_t start = 0; start < count; start += BLOCK) {                                  \
            size_t size = count - start < BLOCK ? count - start : BLOCK;                         \
            wide running[BLOCK];                                                                 \
            const stored *in = (const stored *)sources[0] + start;                               \
            for (size_t i = 0; i < size; i++) running[i] = widen(in[i]);                         \
            for (int source = 1; source < n; source++) {                                         \
                in = (const stored *)sources[source] + start;                                    \
                for (size_t i = 0; i < size; i++) {                                              \
                    wide x = running[i], y = widen(in[i]);                                       \
                    running[i] = (wide)combine(x, y);                                            \
                }                                                                                \
            }                                                                                    \
            for (size_t i = 0; i < size; i++)                                                    \
                out[start + i] = (stored)narrow(finish(running[i], (wide)n));                    \
        }                                                                                        \
    }

#define ARITHMETIC(name, ...)                       \
    REDUCER(sum_##name, __VA_ARGS__, ADD, KEEP)     \
    REDUCER(product_##name, __VA_ARGS__, MULTIPLY, KEEP)
#define ORDER(name, ...)                            \
    REDUCER(min_##name, __VA_ARGS__, LESSER, KEEP)  \
    REDUCER(max_##name, __VA_ARGS__, GREATER, KEEP)
#define FLOATS(name, ...)                           \
    ARITHMETIC(name, __VA_ARGS__)                   \
    ORDER(name, __VA_ARGS__)                        \
    REDUCER(avg_##name, __VA_ARGS__, ADD, DIVIDE)
#define INTEGERS(bits)                                                 \
    ARITHMETIC(u##bits, uint##bits##_t, uint##bits##_t, SAME, SAME)    \
    ORDER(u##bits, uint##bits##_t, uint##bits##_t, SAME, SAME)         \
    ORDER(i##bits, int##bits##_t, int##bits##_t, SAME, SAME)

FLOATS(f32, float, float, SAME, SAME)
FLOATS(f64, double, double, SAME, SAME)
FLOATS(f16, uint16_t, float, from_f16, to_f16)
FLOATS(bf16, uint16_t, float, from_bf16, to_bf16)
INTEGERS(8)
INTEGERS(16)
INTEGERS(32)
INTEGERS(64)

#define FLOAT_ROW(name) {sum_##name, product_##name, min_##name, max_##name, avg_##name}
#define INTEGER_ROW(sign, bits) {sum_u##bits, product_u##bits, min_##sign##bits, max_##sign##bits}

static void (*const reducers[REDUCIBLE_TYPES][OP_COUNT])(void *, const void *const *, int, size_t) = {
    [F32] = FLOAT_ROW(f32),     [F64] = FLOAT_ROW(f64),     [F16] = FLOAT_ROW(f16),
    [BF16] = FLOAT_ROW(bf16),   [I8] = INTEGER_ROW(i, 8),   [I16] = INTEGER_ROW(i, 16),
    [I32] = INTEGER_ROW(i, 32), [I64] = INTEGER_ROW(i, 64), [U8] = INTEGER_ROW(u, 8),
    [U16] = INTEGER_ROW(u, 16), [U32] = INTEGER_ROW(u, 32), [U64] = INTEGER_ROW(u, 64),
    [BOOL] = {max_u8, min_u8, min_u8, max_u8},
};

bool can_reduce(long type, long op) {
    return type >= 0 && type < REDUCIBLE_TYPES && op >= 0 && op < OP_COUNT && reducers[type][op];
}

void reduce(void *result, const void *const *sources, int source_count, size_t count, int type,
            int op) {
    reducers[type][op](result, sources, source_count, count);
}

FASTCALL(py_reduce) {
    if (!has_arity(nargs, 5)) return NULL;
    void *result = PyLong_AsVoidPtr(args[0]);
    Py_ssize_t source_count = PyList_Size(args[1]);
    size_t count = PyLong_AsSize_t(args[2]);
    long type = PyLong_AsLong(args[3]), op = PyLong_AsLong(args[4]);
    if (PyErr_Occurred()) return NULL;
    if (source_count < 1 || !can_reduce(type, op))
        return PyErr_Format(PyExc_ValueError, "no such reduction");

    const void **sources = PyMem_Calloc((size_t)source_count, sizeof *sources);
    if (!sources) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < source_count; i++)
        sources[i] = PyLong_AsVoidPtr(PyList_GetItem(args[1], i));
    if (!PyErr_Occurred()) {
        Py_BEGIN_ALLOW_THREADS
        reduce(result, sources, (int)source_count, count, (int)type, (int)op);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(sources);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}
