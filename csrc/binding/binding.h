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

/* A core object travels as a capsule that keeps alive all that the object borrows. There is no
 * close, and so no use after one. */
typedef struct fo_py_kind {
    const char *name;
    void (*destroy)(void *object);
} fo_py_kind;

extern const fo_py_kind fo_py_topology, fo_py_workers, fo_py_device, fo_py_pool, fo_py_swap;

/* The result of a constructor that returned `rc`. Destroys `object` if it cannot be wrapped. */
PyObject *fo_py_wrap(int rc, const fo_report *report, const fo_py_kind *kind, void *object,
                     PyObject *borrowed);
void *fo_py_unwrap(PyObject *capsule, const fo_py_kind *kind); /* NULL after raising. */

/* Warn of the fallbacks in `report`, and raise its error if `rc` < 0. True if all is well. */
bool fo_py_check(int rc, const fo_report *report);

/* Converters for "O&". */
int fo_py_to_pool(PyObject *capsule, void *out);
int fo_py_to_adam(PyObject *tuple, void *out);

/* An array from PyMem_Calloc with `convert` applied to each item. NULL after raising. */
void *fo_py_to_array(PyObject *list, size_t size, int (*convert)(PyObject *, void *),
                     size_t *count);

extern PyMethodDef fo_py_resource_methods[], fo_py_adam_methods[], fo_py_pipeline_methods[];
extern PyMethodDef fo_py_transfer_methods[];

#endif
