/* A pipeline's life: its places, its figures and its end. */
#include "binding/pipeline.h"

#include <errno.h>
#include <stdlib.h>

#include "pipeline/job.h"

#define SPAN_BATCH 4096

static void destroy_pipeline(void *object)
{
    fo_py_pipeline *self = object;
    fo_blocks_destroy(self->blocks);
    fo_pipeline_destroy(self->core);
    free((void *)self->names);
    free(self->tensors);
    free(self);
}

static const fo_py_kind pipeline_kind = {"fastoffload.Pipeline", destroy_pipeline};

int fo_py_to_pipeline(PyObject *capsule, void *out)
{
    *(fo_py_pipeline **)out = fo_py_unwrap(capsule, &pipeline_kind);
    return *(fo_py_pipeline **)out != NULL;
}

int fo_py_to_index(PyObject *number, void *out)
{
    *(size_t *)out = PyLong_AsSize_t(number);
    return !PyErr_Occurred();
}

/* Tuples throughout: what the pipeline keeps alive through them cannot then be taken out. */
static bool parse_place(PyObject *tuple, fo_place *place, fo_py_memory *memory)
{
    int tier = FO_TIER_NONE;
    PyObject *where = NULL;
    if (tuple == Py_None)
        return true;
    if (!fo_py_is_tuple(tuple) || !PyArg_ParseTuple(tuple, "iiO", &tier, &place->node, &where))
        return false;
    place->tier = (fo_tier)tier;
    if (tier == FO_TIER_SWAP)
        return fo_py_is_tuple(where) && PyArg_ParseTuple(where, "O&O&", fo_py_to_swap, &place->swap,
                                                         fo_py_to_u64, &place->address);
    bool parsed = fo_py_to_memory(where, memory);
    place->address = memory->address;
    return parsed;
}

static bool parse_tensor(PyObject *tuple, bool device_is_ram, fo_tensor *t)
{
    int dtype = 0;
    PyObject *rule = NULL;
    PyObject *places = NULL;
    int streams = 0;
    if (!fo_py_is_tuple(tuple) ||
        !PyArg_ParseTuple(tuple, "iO&OO!|p", &dtype, fo_py_to_u64, &t->count, &rule, &PyTuple_Type,
                          &places, &streams) ||
        (rule != Py_None && !fo_py_to_rule(rule, (void *)&t->rule)))
        return false;
    t->dtype = (fo_dtype)dtype;
    t->streams_update = streams;
    size_t count = (size_t)PyTuple_Size(places);
    if (count > FO_ARRAY_COUNT)
        return PyErr_Format(PyExc_ValueError, "%zu places: a tensor has at most %d arrays", count,
                            FO_ARRAY_COUNT);
    for (size_t i = 0; i < count; i++) {
        fo_py_memory memory = {0};
        if (!parse_place(PyTuple_GetItem(places, (Py_ssize_t)i), &t->places[i], &memory))
            return false;
        fo_tier tier = t->places[i].tier;
        if ((tier == FO_TIER_HOST || tier == FO_TIER_DEVICE) &&
            !fo_py_has_room(&memory, fo_tensor_nbytes(t, i, t->count), 1,
                            tier == FO_TIER_HOST || device_is_ram))
            return false;
    }
    return true;
}

/* Fills in `self`, but for its core, or raises. */
static bool parse_tensors(fo_py_pipeline *self, PyObject *names)
{
    self->count = (size_t)PyList_Size(self->descriptions);
    self->tensors = calloc(self->count + 1, sizeof *self->tensors);
    self->names = (const char **)calloc(self->count + 1, sizeof *self->names);
    if (!self->tensors || !self->names)
        return PyErr_NoMemory();
    for (size_t i = 0; i < self->count; i++) {
        PyObject *name = PyTuple_GetItem(names, (Py_ssize_t)i);
        self->names[i] = name ? PyBytes_AsString(name) : NULL;
        if (!self->names[i] || !parse_tensor(PyList_GetItem(self->descriptions, (Py_ssize_t)i),
                                             self->device_is_ram, &self->tensors[i]))
            return false;
    }
    return true;
}

static PyObject *create_pipeline(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensors = NULL;
    PyObject *names = NULL;
    int isa = 0;
    fo_pipeline_options options = {0};
    fo_py_memory stream = {0};
    if (!PyArg_ParseTuple(args, "OO!O&O&O&iO&O&II|O&", &tensors, &PyTuple_Type, &names,
                          fo_py_to_workers, &options.workers, fo_py_to_device, &options.device,
                          fo_py_to_pool, &options.staging, &isa, fo_py_to_index,
                          &options.span_capacity, fo_py_to_optional_pool, &options.commons,
                          &options.member, &options.member_count, fo_py_to_memory, &stream))
        return NULL;
    bool device_is_ram = fo_device_ordinal(options.device) == FO_HOST_DEVICE;
    if (stream.nbytes && !fo_py_has_room(&stream, stream.nbytes, 1, device_is_ram))
        return NULL;
    options.stream_address = stream.address;
    options.stream_nbytes = stream.nbytes;
    PyObject *descriptions = PySequence_List(tensors);
    /* Without the first argument, whose places must be free to go when others replace them. */
    PyObject *kept = descriptions ? Py_BuildValue("NNN", descriptions, PyDict_New(),
                                                  PyTuple_GetSlice(args, 1, PyTuple_Size(args)))
                                  : NULL;
    fo_py_pipeline *self = kept ? malloc(sizeof *self) : NULL;
    if (!self) {
        Py_XDECREF(kept);
        return PyErr_Occurred() ? NULL : PyErr_NoMemory();
    }
    *self = (fo_py_pipeline){.device_is_ram = device_is_ram,
                             .descriptions = descriptions,
                             .loans = PyTuple_GetItem(kept, 1)};
    bool parsed = parse_tensors(self, names);
    options.tensors = self->tensors;
    options.tensor_count = self->count;
    options.names = self->names;
    options.isa = (fo_isa)isa;
    fo_report report = {0};
    int rc = parsed ? fo_pipeline_create(&self->core, &options, &report) : -EINVAL;
    if (rc < 0) {
        destroy_pipeline(self);
        self = NULL;
    }
    PyObject *capsule = parsed ? fo_py_wrap(rc, &report, &pipeline_kind, self, kept) : NULL;
    Py_DECREF(kept);
    return capsule;
}

static PyObject *relocate(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t tensor = 0;
    PyObject *given = NULL;
    fo_tensor moved = {0};
    if (!PyArg_ParseTuple(args, "O&O&O", fo_py_to_pipeline, &self, fo_py_to_index, &tensor,
                          &given) ||
        !parse_tensor(given, self->device_is_ram, &moved))
        return NULL;
    fo_report report = {0};
    int rc = fo_pipeline_relocate(self->core, tensor, &moved, &report);
    if (rc == 0) {
        self->tensors[tensor] = moved;
        PyList_SetItem(self->descriptions, (Py_ssize_t)tensor, Py_NewRef(given));
    }
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *abandon(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    const char *reason = NULL;
    if (!PyArg_ParseTuple(args, "O&s", fo_py_to_pipeline, &self, &reason))
        return NULL;
    fo_pipeline_abandon(self->core, reason);
    Py_RETURN_NONE;
}

/* Frees the places before the last reference goes. The core lives on, and refuses all work. */
static PyObject *close_pipeline(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_py_pipeline *self = NULL;
    if (!fo_py_to_pipeline(capsule, (void *)&self))
        return NULL;
    fo_pipeline_abandon(self->core, "the model has been released or prepared again since this "
                                    "computation began; run the forward pass again");
    if (fo_py_wait(self, NULL, 0, NULL) == -ETIMEDOUT)
        return NULL;
    for (size_t i = 0; i < self->count; i++)
        PyList_SetItem(self->descriptions, (Py_ssize_t)i, Py_NewRef(Py_None));
    Py_RETURN_NONE;
}

static PyObject *traffic(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_py_pipeline *self = NULL;
    if (!fo_py_to_pipeline(capsule, (void *)&self))
        return NULL;
    fo_traffic moved = fo_pipeline_traffic(self->core);
    return Py_BuildValue(
        "KKKKK", (unsigned long long)moved.h2d_nbytes, (unsigned long long)moved.d2h_nbytes,
        (unsigned long long)moved.swap_read_nbytes, (unsigned long long)moved.swap_write_nbytes,
        (unsigned long long)moved.d2d_nbytes);
}

static PyObject *take_spans(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    int stop = 0;
    if (!PyArg_ParseTuple(args, "O&p", fo_py_to_pipeline, &self, &stop))
        return NULL;
    if (stop)
        fo_pipeline_stop_recording(self->core);
    fo_span *spans = PyMem_Calloc(SPAN_BATCH, sizeof *spans);
    if (!spans)
        return PyErr_NoMemory();
    uint64_t lost = 0;
    size_t count = fo_pipeline_take_spans(self->core, spans, SPAN_BATCH, &lost);
    PyObject *result = Py_BuildValue("y#K", (const char *)spans,
                                     (Py_ssize_t)(count * sizeof *spans), (unsigned long long)lost);
    PyMem_Free(spans);
    return result;
}

static PyObject *staging_nbytes(PyObject *Py_UNUSED(module), PyObject *number)
{
    uint64_t count = 0;
    return fo_py_to_u64(number, &count) ? PyLong_FromSize_t(fo_staging_nbytes(count)) : NULL;
}

static PyObject *commons_nbytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    size_t tensor_count = 0;
    unsigned member_count = 0;
    if (!PyArg_ParseTuple(args, "O&I", fo_py_to_index, &tensor_count, &member_count))
        return NULL;
    return PyLong_FromSize_t(fo_commons_nbytes(tensor_count, member_count));
}

PyMethodDef fo_py_pipeline_methods[] = {
    {"create_pipeline", create_pipeline, METH_VARARGS, NULL},
    {"relocate", relocate, METH_VARARGS, NULL},
    {"abandon", abandon, METH_VARARGS, NULL},
    {"close_pipeline", close_pipeline, METH_O, NULL},
    {"traffic", traffic, METH_O, NULL},
    {"take_spans", take_spans, METH_VARARGS, NULL},
    {"staging_nbytes", staging_nbytes, METH_O, NULL},
    {"commons_nbytes", commons_nbytes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
