/* The pipeline. Waits can be interrupted, and a full queue is waited for. */
#include "binding/binding.h"

#include <errno.h>

#include "base/util.h"

#define SIGNAL_CHECK_MS 100

static void destroy_pipeline(void *pipeline)
{
    fo_pipeline_destroy(pipeline);
}

static const fo_py_kind pipeline_kind = {"fastoffload.Pipeline", destroy_pipeline};

static int to_pipeline(PyObject *capsule, void *out)
{
    *(fo_pipeline **)out = fo_py_unwrap(capsule, &pipeline_kind);
    return *(fo_pipeline **)out != NULL;
}

static int to_index(PyObject *number, void *out)
{
    *(size_t *)out = PyLong_AsSize_t(number);
    return !PyErr_Occurred();
}

static int to_address(PyObject *number, void *out)
{
    *(uint64_t *)out = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

static int to_swap(PyObject *capsule, void *out)
{
    *(fo_swap **)out = capsule == Py_None ? NULL : fo_py_unwrap(capsule, &fo_py_swap);
    return !PyErr_Occurred();
}

static int to_home(PyObject *tuple, void *out)
{
    fo_home *home = out;
    int tier = FO_TIER_NONE;
    int parsed = tuple == Py_None || PyArg_Parse(tuple, "(iiO&O&)", &tier, &home->node, to_address,
                                                 &home->address, to_swap, &home->swap);
    home->tier = (fo_tier)tier;
    return parsed;
}

static int to_tensor(PyObject *tuple, void *out)
{
    fo_tensor *t = out;
    int dtype = 0;
    int parsed = PyArg_Parse(tuple, "(iO&O&O&O&O&O&O&)", &dtype, to_address, &t->count, to_home,
                             &t->weight, to_home, &t->low, to_home, &t->exp_avg, to_home,
                             &t->exp_avg_sq, to_home, &t->grad, to_home, &t->scales);
    t->dtype = (fo_dtype)dtype;
    return parsed;
}

static PyObject *create_pipeline(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *tensors = NULL;
    PyObject *workers = NULL;
    PyObject *device = NULL;
    PyObject *memory = NULL; /* Only kept alive, as part of `args`. */
    int isa = 0;
    fo_pipeline_options options = {0};
    if (!PyArg_ParseTuple(args, "OOOO&iO|(O&II)", &tensors, &workers, &device, fo_py_to_pool,
                          &options.staging, &isa, &memory, fo_py_to_pool, &options.commons,
                          &options.member, &options.member_count))
        return NULL;
    options.isa = (fo_isa)isa;
    options.workers = fo_py_unwrap(workers, &fo_py_workers);
    if (options.workers)
        options.device = fo_py_unwrap(device, &fo_py_device);
    if (PyErr_Occurred())
        return NULL;
    fo_tensor *table = fo_py_to_array(tensors, sizeof *table, to_tensor, &options.tensor_count);
    if (!table)
        return NULL;
    options.tensors = table;
    fo_pipeline *pipeline = NULL;
    fo_report report = {0};
    int rc = fo_pipeline_create(&pipeline, &options, &report);
    PyMem_Free(table);
    return fo_py_wrap(rc, &report, &pipeline_kind, pipeline, args);
}

static bool wait_for(fo_pipeline *pipeline, const size_t *tensors, size_t count)
{
    fo_report report = {0};
    int rc = fo_pipeline_wait(pipeline, tensors, count, 0, &report);
    while (rc == -ETIMEDOUT) {
        if (PyErr_CheckSignals() < 0)
            return false;
        WITHOUT_GIL(rc = fo_pipeline_wait(pipeline, tensors, count, SIGNAL_CHECK_MS, &report));
    }
    return fo_py_check(rc, &report);
}

/* Every submitting call takes (pipeline, tensors, a value per tensor, stream), or a prefix. */
typedef struct call {
    fo_pipeline *pipeline;
    size_t *tensors, count;
    void *values, *stream;
} call;

static PyObject *submit(PyObject *args, size_t value_size, int (*to_value)(PyObject *, void *),
                        int (*enqueue)(const call *, fo_report *))
{
    call c = {0};
    PyObject *tensors = NULL;
    PyObject *values = NULL;
    uint64_t stream = 0;
    if (!(to_value ? PyArg_ParseTuple(args, "O&OO|O&", to_pipeline, &c.pipeline, &tensors, &values,
                                      to_address, &stream)
                   : PyArg_ParseTuple(args, "O&O|O&", to_pipeline, &c.pipeline, &tensors,
                                      to_address, &stream)))
        return NULL;
    c.stream = fo_pointer(stream);
    c.tensors = fo_py_to_array(tensors, sizeof(size_t), to_index, &c.count);
    size_t value_count = c.count;
    if (c.tensors && to_value)
        c.values = fo_py_to_array(values, value_size, to_value, &value_count);
    if (!PyErr_Occurred() && value_count != c.count)
        PyErr_Format(PyExc_ValueError, "%zu values for %zu tensors", value_count, c.count);
    if (!PyErr_Occurred()) {
        fo_report report = {0};
        int rc = enqueue(&c, &report);
        while (rc == -EAGAIN && wait_for(c.pipeline, c.tensors, c.count))
            rc = enqueue(&c, &report);
        if (!PyErr_Occurred())
            fo_py_check(rc, &report);
    }
    PyMem_Free(c.values);
    PyMem_Free(c.tensors);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int enqueue_fetch(const call *c, fo_report *report)
{
    return fo_pipeline_fetch(c->pipeline, c->tensors, c->values, c->count, c->stream, report);
}

static PyObject *fetch(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, sizeof(uint64_t), to_address, enqueue_fetch);
}

static int enqueue_put_weight(const call *c, fo_report *report)
{
    return fo_pipeline_put_weight(c->pipeline, c->tensors, c->values, c->count, c->stream, report);
}

static PyObject *put_weight(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, sizeof(uint64_t), to_address, enqueue_put_weight);
}

static int enqueue_publish(const call *c, fo_report *report)
{
    return fo_pipeline_publish(c->pipeline, c->tensors, c->count, report);
}

static PyObject *publish(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, 0, NULL, enqueue_publish);
}

static int enqueue_follow(const call *c, fo_report *report)
{
    return fo_pipeline_follow(c->pipeline, c->tensors, c->values, c->count, report);
}

static PyObject *follow(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, sizeof(uint64_t), to_address, enqueue_follow);
}

static int enqueue_update(const call *c, fo_report *report)
{
    return fo_pipeline_update(c->pipeline, c->tensors, c->values, c->count, c->stream, report);
}

static PyObject *update(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, sizeof(fo_adam), fo_py_to_adam, enqueue_update);
}

static int enqueue_read_ahead(const call *c, fo_report *report)
{
    return fo_pipeline_read_ahead(c->pipeline, c->tensors, c->count, report);
}

static PyObject *read_ahead(PyObject *Py_UNUSED(module), PyObject *args)
{
    return submit(args, 0, NULL, enqueue_read_ahead);
}

/* A gradient with no address is measured where it is. */
static PyObject *send_grad(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_pipeline *pipeline = NULL;
    size_t tensor = 0;
    uint64_t address = 0;
    int accumulate = 0;
    uint64_t stream = 0;
    if (!PyArg_ParseTuple(args, "O&O&O&pO&", to_pipeline, &pipeline, to_index, &tensor, to_address,
                          &address, &accumulate, to_address, &stream))
        return NULL;
    fo_report report = {0};
    for (;;) {
        int rc = address ? fo_pipeline_put_grad(pipeline, tensor, address, accumulate,
                                                fo_pointer(stream), &report)
                         : fo_pipeline_measure_grad(pipeline, tensor, fo_pointer(stream), &report);
        if (rc != -EAGAIN)
            return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
        if (!wait_for(pipeline, &tensor, 1))
            return NULL;
    }
}

static PyObject *rehome(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_pipeline *pipeline = NULL;
    size_t tensor = 0;
    fo_tensor homes = {0};
    if (!PyArg_ParseTuple(args, "O&O&O&", to_pipeline, &pipeline, to_index, &tensor, to_tensor,
                          &homes))
        return NULL;
    fo_report report = {0};
    int rc = fo_pipeline_rehome(pipeline, tensor, &homes, &report);
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *wait_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_pipeline *pipeline = NULL;
    PyObject *list = Py_None;
    if (!PyArg_ParseTuple(args, "O&|O", to_pipeline, &pipeline, &list))
        return NULL;
    size_t count = 0;
    size_t *tensors = list == Py_None ? NULL : fo_py_to_array(list, sizeof count, to_index, &count);
    bool done = !PyErr_Occurred() && wait_for(pipeline, tensors, count);
    PyMem_Free(tensors);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_busy(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_pipeline *pipeline = NULL;
    size_t tensor = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_pipeline, &pipeline, to_index, &tensor))
        return NULL;
    return PyBool_FromLong(fo_pipeline_wait(pipeline, &tensor, 1, 0, NULL) == -ETIMEDOUT);
}

static PyObject *grad_sum_squares(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_pipeline *pipeline = NULL;
    size_t tensor = 0;
    if (!PyArg_ParseTuple(args, "O&O&", to_pipeline, &pipeline, to_index, &tensor) ||
        !wait_for(pipeline, &tensor, 1))
        return NULL;
    return PyFloat_FromDouble(fo_pipeline_grad_sum_squares(pipeline, tensor));
}

static PyObject *traffic(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    fo_pipeline *pipeline = fo_py_unwrap(capsule, &pipeline_kind);
    if (!pipeline)
        return NULL;
    fo_traffic moved = fo_pipeline_traffic(pipeline);
    return Py_BuildValue(
        "KKKK", (unsigned long long)moved.h2d_nbytes, (unsigned long long)moved.d2h_nbytes,
        (unsigned long long)moved.swap_read_nbytes, (unsigned long long)moved.swap_write_nbytes);
}

static PyObject *staging_nbytes(PyObject *Py_UNUSED(module), PyObject *number)
{
    uint64_t count = 0;
    return to_address(number, &count) ? PyLong_FromSize_t(fo_staging_nbytes(count)) : NULL;
}

static PyObject *commons_nbytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    size_t tensor_count = 0;
    unsigned member_count = 0;
    if (!PyArg_ParseTuple(args, "O&I", to_index, &tensor_count, &member_count))
        return NULL;
    return PyLong_FromSize_t(fo_commons_nbytes(tensor_count, member_count));
}

PyMethodDef fo_py_pipeline_methods[] = {
    {"create_pipeline", create_pipeline, METH_VARARGS, NULL},
    {"fetch", fetch, METH_VARARGS, NULL},
    {"put_weight", put_weight, METH_VARARGS, NULL},
    {"publish", publish, METH_VARARGS, NULL},
    {"follow", follow, METH_VARARGS, NULL},
    {"rehome", rehome, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {"read_ahead", read_ahead, METH_VARARGS, NULL},
    {"send_grad", send_grad, METH_VARARGS, NULL},
    {"wait", wait_tensors, METH_VARARGS, NULL},
    {"is_busy", is_busy, METH_VARARGS, NULL},
    {"grad_sum_squares", grad_sum_squares, METH_VARARGS, NULL},
    {"traffic", traffic, METH_O, NULL},
    {"staging_nbytes", staging_nbytes, METH_O, NULL},
    {"commons_nbytes", commons_nbytes, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
