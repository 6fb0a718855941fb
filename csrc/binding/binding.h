/* The CPython binding: parse, hold references, release the GIL, call. _native.pyi lists it. */
#ifndef FO_BINDING_BINDING_H
#define FO_BINDING_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "fastoffload.h"

#define WITHOUT_GIL(statement)                                                                     \
    do {                                                                                           \
        PyThreadState *saved_thread = PyEval_SaveThread();                                         \
        statement;                                                                                 \
        PyEval_RestoreThread(saved_thread);                                                        \
    } while (0)

/* A core object travels as a capsule that keeps alive all that the object borrows. Only the last
 * reference destroys it, so there is no use after that. */
typedef struct fo_py_kind {
    const char *name;
    void (*destroy)(void *object);
} fo_py_kind;

/* The result of a constructor that returned `rc`. Destroys `object` if it cannot be wrapped. */
PyObject *fo_py_wrap(int rc, const fo_report *report, const fo_py_kind *kind, void *object,
                     PyObject *borrowed);
void *fo_py_unwrap(PyObject *capsule, const fo_py_kind *kind); /* NULL after raising. */

/* Warn of the fallbacks in `report`, and raise its error if `rc` < 0. True if all is well. */
bool fo_py_check(int rc, const fo_report *report);

/* Converters for "O&". */
int fo_py_to_workers(PyObject *capsule, void *out);
int fo_py_to_device(PyObject *capsule, void *out);
int fo_py_to_pool(PyObject *capsule, void *out);
int fo_py_to_optional_pool(PyObject *capsule, void *out); /* None leaves `out` as it is. */
int fo_py_to_swap(PyObject *capsule, void *out);
int fo_py_to_rule(PyObject *name, void *out);
int fo_py_to_u64(PyObject *number, void *out);
int fo_py_to_stream(PyObject *stream, void *out); /* A torch.cuda.Stream, or None. */

/* Both are false after raising. A step is (settings, grad_scale, step). */
bool fo_py_is_tuple(PyObject *object);
bool fo_py_parse_step(PyObject *tuple, const fo_rule *rule, fo_step *out);

typedef struct fo_py_memory {
    uint64_t address, nbytes;
    bool in_ram;
} fo_py_memory;

/* From a contiguous torch tensor, a pool, a tuple of either and an offset in bytes, or None. */
int fo_py_to_memory(PyObject *object, void *out);
/* The same for a run of objects. One whose owner is that of the object before costs no call to
 * torch. Start from zeros, and keep each object alive until the next has been parsed. */
typedef struct fo_py_owner {
    PyObject *object;
    fo_py_memory memory;
} fo_py_owner;
bool fo_py_parse_memory(PyObject *object, fo_py_owner *last, fo_py_memory *out);
/* Whether it holds `count` elements of `size`, in RAM if that is asked. False after raising. */
bool fo_py_has_room(const fo_py_memory *memory, uint64_t count, size_t size, bool in_ram);

/* An array from PyMem_Calloc with `convert` applied to each item. NULL after raising. */
void *fo_py_to_array(PyObject *list, size_t size, int (*convert)(PyObject *, void *),
                     size_t *count);

extern PyMethodDef fo_py_resource_methods[], fo_py_kernel_methods[], fo_py_pipeline_methods[];
extern PyMethodDef fo_py_swap_methods[], fo_py_work_methods[], fo_py_block_methods[];
extern PyMethodDef fo_py_copy_methods[], fo_py_table_methods[];

#endif
