/* A pipeline, and the references that keep alive all the memory that it may touch. */
#ifndef FO_BINDING_PIPELINE_H
#define FO_BINDING_PIPELINE_H

#include "binding/binding.h"

typedef struct fo_py_pipeline {
    fo_pipeline *core;
    fo_blocks *blocks; /* NULL until it is divided into them. */
    bool device_is_ram;
    size_t count;
    fo_tensor *tensors; /* As the core has them. They tell how much memory a call must name. */
    const char **names;
    /* The capsule owns these two, and lets go of them after the core has stopped. */
    PyObject *descriptions; /* A list, with one for each tensor. */
    PyObject *loans; /* A dict from a tensor's index to a chain of the memory lent to its work. */
} fo_py_pipeline;

int fo_py_to_pipeline(PyObject *capsule, void *out);
int fo_py_to_index(PyObject *number, void *out);

/* Keep `object` alive until a wait has found `tensor` idle. Call it after submitting the work that
 * uses the object's memory. It never raises. */
void fo_py_lend(fo_py_pipeline *pipeline, size_t tensor, PyObject *object);

/* Wait for `tensors` (NULL: all), heeding signals, and end their loans. Returns the core's result,
 * which is in `report`, or -ETIMEDOUT after raising. */
int fo_py_wait(fo_py_pipeline *pipeline, const size_t *tensors, size_t count, fo_report *report);
/* The same, raising any failure. False after raising. */
bool fo_py_wait_for(fo_py_pipeline *self, const size_t *tensors, size_t count);

#endif
