/* A pipeline's blocks. One buffer is checked for a whole block, and one call waits for it. */
#include "binding/pipeline.h"

#include <errno.h>

#include "pipeline/job.h"

static int to_divided(PyObject *capsule, void *out)
{
    if (!fo_py_to_pipeline(capsule, out))
        return 0;
    if (!(*(fo_py_pipeline **)out)->blocks)
        PyErr_SetString(PyExc_ValueError, "the pipeline has not been divided into blocks");
    return !PyErr_Occurred();
}

static int to_i64(PyObject *number, void *out)
{
    *(int64_t *)out = PyLong_AsLongLong(number);
    return !PyErr_Occurred();
}

static PyObject *list_of(const uint64_t *numbers, size_t count)
{
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i]);
        if (!number || PyList_SetItem(list, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *divide_into_blocks(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    PyObject *list = NULL;
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "O&O", fo_py_to_pipeline, &self, &list))
        return NULL;
    size_t *block_of = fo_py_to_array(list, sizeof count, fo_py_to_index, &count);
    uint64_t *sizes = block_of ? PyMem_Calloc(count + 1, sizeof *sizes) : NULL;
    fo_report report = {0};
    if (block_of && !sizes) {
        PyErr_NoMemory();
    } else if (sizes && (self->blocks || count != self->count)) {
        PyErr_SetString(PyExc_ValueError, "give each tensor's block, and only once");
    } else if (sizes) {
        for (size_t i = 0; i < count; i++)
            sizes[i] = fo_tensor_nbytes(&self->tensors[i], FO_WEIGHT, self->tensors[i].count);
        fo_py_check(fo_blocks_create(&self->blocks, self->core, block_of, sizes, count, &report),
                    &report);
    }
    PyMem_Free(sizes);
    PyMem_Free(block_of);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *block_layout(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t block = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_divided, &self, fo_py_to_index, &block))
        return NULL;
    fo_block_layout layout = fo_blocks_layout(self->blocks, block);
    return Py_BuildValue("KN", (unsigned long long)layout.nbytes,
                         list_of(layout.offsets, layout.count));
}

static PyObject *fetch_block(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t block = 0;
    PyObject *buffer = NULL;
    void *stream = NULL;
    fo_py_memory memory;
    if (!PyArg_ParseTuple(args, "O&O&OO&", to_divided, &self, fo_py_to_index, &block, &buffer,
                          fo_py_to_stream, &stream) ||
        !fo_py_to_memory(buffer, &memory))
        return NULL;
    fo_block_layout layout = fo_blocks_layout(self->blocks, block);
    if (!fo_py_has_room(&memory, layout.nbytes, 1, self->device_is_ram))
        return NULL;
    fo_report report = {0};
    int rc = fo_blocks_fetch(self->blocks, block, memory.address, stream, &report);
    while (rc == -EAGAIN && fo_py_wait_for(self, layout.tensors, layout.count))
        rc = fo_blocks_fetch(self->blocks, block, memory.address, stream, &report);
    for (size_t i = 0; rc == 0 && i < layout.count; i++)
        fo_py_lend(self, layout.tensors[i], buffer);
    return !PyErr_Occurred() && fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *wait_block(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t block = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_divided, &self, fo_py_to_index, &block))
        return NULL;
    fo_block_layout layout = fo_blocks_layout(self->blocks, block);
    return fo_py_wait_for(self, layout.tensors, layout.count) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *plan_prefetch(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    PyObject *list = NULL;
    uint64_t capacity = 0;
    size_t count = 0;
    if (!PyArg_ParseTuple(args, "O&OO&", to_divided, &self, &list, fo_py_to_u64, &capacity))
        return NULL;
    int64_t *costs = fo_py_to_array(list, sizeof *costs, to_i64, &count);
    if (costs && count == fo_blocks_count(self->blocks))
        fo_blocks_plan(self->blocks, costs, capacity);
    else if (costs)
        PyErr_Format(PyExc_ValueError, "%zu costs for %zu blocks", count,
                     fo_blocks_count(self->blocks));
    PyMem_Free(costs);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *visit_block(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    Py_ssize_t block = 0;
    int pass = 0;
    if (!PyArg_ParseTuple(args, "O&ni", to_divided, &self, &block, &pass))
        return NULL;
    size_t window[FO_PREFETCH_HORIZON];
    return list_of(window, fo_blocks_visit(self->blocks, (size_t)block, (fo_pass)pass, window));
}

static PyObject *drain_grads(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    int64_t room = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_divided, &self, to_i64, &room))
        return NULL;
    size_t *due = PyMem_Malloc((self->count + 1) * sizeof *due);
    if (!due)
        return PyErr_NoMemory();
    size_t count = fo_blocks_due_grads(self->blocks, room, due);
    if (count && fo_py_wait_for(self, due, count))
        fo_blocks_retire_grads(self->blocks, due, count);
    PyMem_Free(due);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyMethodDef fo_py_block_methods[] = {
    {"divide_into_blocks", divide_into_blocks, METH_VARARGS, NULL},
    {"block_layout", block_layout, METH_VARARGS, NULL},
    {"fetch_block", fetch_block, METH_VARARGS, NULL},
    {"wait_block", wait_block, METH_VARARGS, NULL},
    {"plan_prefetch", plan_prefetch, METH_VARARGS, NULL},
    {"visit_block", visit_block, METH_VARARGS, NULL},
    {"drain_grads", drain_grads, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
