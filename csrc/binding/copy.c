/* A copy between device memory and pages of RAM, which runs beside compute. */
#include "binding/binding.h"

#include <stdlib.h>

#include "device/device.h"

#define SIGNAL_CHECK_MS 100

typedef struct transfer {
    fo_device *device;
    fo_fence fence;
    fo_latch latch;
    fo_report report;
    PyObject *lent; /* A list that the capsule owns, with the memory until it has been copied. */
    fo_copy copies[];
} transfer;

static void destroy_transfer(void *object)
{
    transfer *self = object;
    fo_latch_wait(&self->latch);
    fo_fence_destroy(self->device, &self->fence);
    free(self);
}

static const fo_py_kind copy_kind = {"fastoffload.Copy", destroy_transfer};

/* False after raising. */
static bool lay_out(transfer *self, fo_py_memory data, PyObject *pages, uint64_t page_nbytes)
{
    uint64_t count = (uint64_t)PyTuple_Size(pages);
    if (!page_nbytes || fo_div_up(data.nbytes, page_nbytes) != count)
        return PyErr_Format(PyExc_ValueError, "%llu bytes do not take %llu pages of %llu",
                            (unsigned long long)data.nbytes, (unsigned long long)count,
                            (unsigned long long)page_nbytes);
    fo_py_owner owner = {0};
    for (uint64_t i = 0; i < count; i++) {
        fo_py_memory page;
        uint64_t nbytes = fo_min(page_nbytes, data.nbytes - i * page_nbytes);
        if (!fo_py_parse_memory(PyTuple_GetItem(pages, (Py_ssize_t)i), &owner, &page) ||
            !fo_py_has_room(&page, nbytes, 1, true))
            return false;
        self->copies[i] = (fo_copy){.request = {.done = fo_latch_done, .context = &self->latch},
                                    .address = data.address + i * page_nbytes,
                                    .host = fo_pointer(page.address),
                                    .nbytes = nbytes,
                                    .fence = &self->fence};
    }
    return fo_py_has_room(&data, 0, 1, fo_device_ordinal(self->device) == FO_HOST_DEVICE);
}

static PyObject *start_copy(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_device *device = NULL;
    int to_device = 0;
    fo_py_memory data;
    PyObject *pages = NULL;
    uint64_t page_nbytes = 0;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "O&pO&O!O&O&", fo_py_to_device, &device, &to_device,
                          fo_py_to_memory, &data, &PyTuple_Type, &pages, fo_py_to_u64, &page_nbytes,
                          fo_py_to_stream, &stream))
        return NULL;
    size_t count = (size_t)PyTuple_Size(pages);
    PyObject *kept = Py_BuildValue("O[O]", PyTuple_GetItem(args, 0), args);
    transfer *self = kept ? calloc(1, sizeof *self + count * sizeof(fo_copy)) : NULL;
    if (!self) {
        Py_XDECREF(kept);
        return PyErr_NoMemory();
    }
    self->device = device;
    self->lent = PyTuple_GetItem(kept, 1);
    fo_report report = {0};
    bool starts = lay_out(self, data, pages, page_nbytes) &&
                  fo_py_check(fo_fence_record(device, &self->fence, stream, &report), &report);
    fo_latch_init(&self->latch, starts ? count : 0, &self->report);
    for (size_t i = 0; starts && i < count; i++)
        fo_device_submit(device, to_device ? FO_H2D : FO_D2H, &self->copies[i]);
    PyObject *capsule = starts ? fo_py_wrap(0, &report, &copy_kind, self, kept) : NULL;
    if (!starts)
        destroy_transfer(self);
    Py_DECREF(kept);
    return capsule;
}

static PyObject *finish_copy(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    transfer *self = fo_py_unwrap(capsule, &copy_kind);
    if (!self)
        return NULL;
    bool is_done = fo_latch_opens_within(&self->latch, 0);
    while (!is_done) {
        if (PyErr_CheckSignals() < 0)
            return NULL;
        WITHOUT_GIL(is_done = fo_latch_opens_within(&self->latch, SIGNAL_CHECK_MS));
    }
    PyList_SetItem(self->lent, 0, Py_NewRef(Py_None));
    return fo_py_check(self->latch.rc, &self->report) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef fo_py_copy_methods[] = {
    {"start_copy", start_copy, METH_VARARGS, NULL},
    {"finish_copy", finish_copy, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};
