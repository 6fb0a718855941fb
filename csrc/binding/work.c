/* Giving a pipeline work and waiting for it. A wait can be interrupted, a full queue is waited for,
 * and device memory that a call names is kept alive until a wait has found its tensor idle. */
#include "binding/pipeline.h"

#include <errno.h>

#include "pipeline/job.h"

#define SIGNAL_CHECK_MS 100

static bool are_idle(const fo_py_pipeline *self, const size_t *tensors, size_t count)
{
    return fo_pipeline_wait(self->core, tensors, count, 0, NULL) != -ETIMEDOUT;
}

/* Asked again under the GIL, since another thread may have given them new work meanwhile. Freeing a
 * torch tensor lets go of the GIL, so none is freed before all are struck off. */
static void end_loans(const fo_py_pipeline *self, const size_t *tensors, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (tensors[i] >= self->count) /* The core would refuse that, and not look at the rest. */
            return;
    PyObject *ended = PyList_New(0);
    if (ended && are_idle(self, tensors, count)) {
        for (size_t i = 0; i < count && !PyErr_Occurred(); i++) {
            PyObject *key = PyLong_FromSize_t(tensors[i]);
            PyObject *loan = key ? PyDict_GetItem(self->loans, key) : NULL;
            if (loan && PyList_Append(ended, loan) == 0)
                PyDict_DelItem(self->loans, key);
            Py_XDECREF(key);
        }
    }
    PyErr_Clear(); /* Without memory they only last longer. */
    Py_XDECREF(ended);
}

static void end_all_loans(const fo_py_pipeline *self)
{
    PyObject *keys = PyDict_Keys(self->loans);
    for (Py_ssize_t i = 0; keys && i < PyList_Size(keys); i++) {
        size_t tensor = PyLong_AsSize_t(PyList_GetItem(keys, i));
        end_loans(self, &tensor, 1);
    }
    Py_XDECREF(keys);
    PyErr_Clear();
}

int fo_py_wait(fo_py_pipeline *pipeline, const size_t *tensors, size_t count, fo_report *report)
{
    int rc = fo_pipeline_wait(pipeline->core, tensors, count, 0, report);
    while (rc == -ETIMEDOUT) {
        if (PyErr_CheckSignals() < 0)
            return rc;
        WITHOUT_GIL(rc = fo_pipeline_wait(pipeline->core, tensors, count, SIGNAL_CHECK_MS, report));
    }
    if (tensors)
        end_loans(pipeline, tensors, count);
    else
        end_all_loans(pipeline);
    return rc;
}

static bool wait_for(fo_py_pipeline *self, const size_t *tensors, size_t count)
{
    fo_report report = {0};
    int rc = fo_py_wait(self, tensors, count, &report);
    return rc != -ETIMEDOUT && fo_py_check(rc, &report);
}

/* Every submitting call takes (pipeline, tensors, a value per tensor, stream), or leaves some out.
 */
typedef struct call {
    fo_py_pipeline *self;
    size_t *tensors, count;
    void *values, *stream;
} call;

typedef struct form {
    int (*enqueue)(const call *c, fo_report *report);
    int (*to_value)(PyObject *, void *); /* NULL if there are no values. */
    size_t value_size;
    void (*check_loans)(const call *c); /* NULL unless the values name memory. It may raise. */
} form;

static bool has_room(const call *c, size_t tensor, size_t array, uint64_t count,
                     const fo_py_memory *memory)
{
    if (tensor >= c->self->count) /* The core refuses it. */
        return true;
    const fo_tensor *known = &c->self->tensors[tensor];
    return fo_py_has_room(memory, fo_array_nbytes(known, array, fo_min(count, known->count)), 1,
                          c->self->device_is_ram);
}

/* Turns the values from memory into the addresses that the core takes, in place. */
static void check_memory(const call *c)
{
    for (size_t i = 0; i < c->count; i++) {
        fo_py_memory memory = ((fo_py_memory *)c->values)[i];
        if (!has_room(c, c->tensors[i], FO_WEIGHT, UINT64_MAX, &memory))
            return;
        memcpy((uint64_t *)c->values + i, &memory.address, sizeof memory.address);
    }
}

typedef struct piece {
    uint64_t first, count;
    fo_py_memory places[FO_ARRAY_COUNT];
    bool is_given[FO_ARRAY_COUNT]; /* An empty tensor has address 0, as None has. */
} piece;

static int to_piece(PyObject *tuple, void *out)
{
    piece *p = out;
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != 2 + FO_ARRAY_COUNT) {
        PyErr_SetString(PyExc_TypeError, "a piece is a tuple of first, count and six places");
        return 0;
    }
    bool parsed = fo_py_to_u64(PyTuple_GetItem(tuple, 0), &p->first) &&
                  fo_py_to_u64(PyTuple_GetItem(tuple, 1), &p->count);
    for (Py_ssize_t i = 0; parsed && i < FO_ARRAY_COUNT; i++) {
        PyObject *place = PyTuple_GetItem(tuple, 2 + i);
        p->is_given[i] = place != Py_None;
        parsed = fo_py_to_memory(place, &p->places[i]);
    }
    return parsed;
}

static void check_piece(const call *c)
{
    const piece *p = c->values;
    for (size_t i = 0; c->count && i < FO_ARRAY_COUNT; i++)
        if (p->is_given[i] && !has_room(c, c->tensors[0], i, p->count, &p->places[i]))
            return;
}

static void lend(const call *c, PyObject *values)
{
    for (size_t i = 0; i < c->count; i++) {
        PyObject *key = PyLong_FromSize_t(c->tensors[i]);
        PyObject *earlier = key ? Py_XNewRef(PyDict_GetItem(c->self->loans, key)) : NULL;
        PyObject *memory = PyTuple_GetItem(values, (Py_ssize_t)i);
        PyObject *all = key ? PyTuple_Pack(2, memory, earlier ? earlier : Py_None) : NULL;
        if (!all || PyDict_SetItem(c->self->loans, key, all) < 0) {
            WITHOUT_GIL((void)!fo_pipeline_wait(c->self->core, &c->tensors[i], 1, -1, NULL));
            PyErr_Clear(); /* With no room to note the loan, the work was finished instead. */
        }
        Py_XDECREF(all);
        Py_XDECREF(earlier);
        Py_XDECREF(key);
    }
}

static void enqueue(const call *c, form how, PyObject *values)
{
    fo_report report = {0};
    int rc = how.enqueue(c, &report);
    while (rc == -EAGAIN && wait_for(c->self, c->tensors, c->count))
        rc = how.enqueue(c, &report);
    if (rc == 0 && how.check_loans)
        lend(c, values);
    if (!PyErr_Occurred())
        fo_py_check(rc, &report);
}

static PyObject *submit(PyObject *args, form how)
{
    call c = {0};
    PyObject *tensors = NULL;
    PyObject *given = NULL;
    if (!(how.to_value ? PyArg_ParseTuple(args, "O&OO|O&", fo_py_to_pipeline, &c.self, &tensors,
                                          &given, fo_py_to_stream, &c.stream)
                       : PyArg_ParseTuple(args, "O&O|O&", fo_py_to_pipeline, &c.self, &tensors,
                                          fo_py_to_stream, &c.stream)))
        return NULL;
    c.tensors = fo_py_to_array(tensors, sizeof(size_t), fo_py_to_index, &c.count);
    PyObject *values = c.tensors && given ? PySequence_Tuple(given) : NULL;
    size_t value_count = c.count;
    if (values)
        c.values = fo_py_to_array(values, how.value_size, how.to_value, &value_count);
    if (!PyErr_Occurred() && value_count != c.count)
        PyErr_Format(PyExc_ValueError, "%zu values for %zu tensors", value_count, c.count);
    if (c.tensors && c.values && !PyErr_Occurred() && how.check_loans)
        how.check_loans(&c);
    if (c.tensors && !PyErr_Occurred())
        enqueue(&c, how, values);
    Py_XDECREF(values);
    PyMem_Free(c.values);
    PyMem_Free(c.tensors);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int enqueue_fetch(const call *c, fo_report *report)
{
    return fo_pipeline_fetch(c->self->core, c->tensors, c->values, c->count, c->stream, report);
}

static int enqueue_put_weight(const call *c, fo_report *report)
{
    return fo_pipeline_put_weight(c->self->core, c->tensors, c->values, c->count, c->stream,
                                  report);
}

/* The core takes pieces one at a time. */
static size_t only_tensor(const call *c)
{
    return c->count == 1 ? c->tensors[0] : SIZE_MAX;
}

static fo_piece only_piece(const call *c)
{
    const piece *p = c->values;
    const fo_py_memory *at = p->places;
    return (fo_piece){p->first,      p->count,      at[0].address, at[1].address,
                      at[2].address, at[3].address, at[4].address, at[5].address};
}

static int enqueue_check_out(const call *c, fo_report *report)
{
    fo_piece moved = only_piece(c);
    return fo_pipeline_check_out(c->self->core, only_tensor(c), &moved, c->stream, report);
}

static int enqueue_check_in(const call *c, fo_report *report)
{
    fo_piece moved = only_piece(c);
    return fo_pipeline_check_in(c->self->core, only_tensor(c), &moved, c->stream, report);
}

static int enqueue_put_grads(const call *c, fo_report *report)
{
    return fo_pipeline_put_grads(c->self->core, c->tensors, c->values, c->count, false, c->stream,
                                 report);
}

static int enqueue_add_grads(const call *c, fo_report *report)
{
    return fo_pipeline_put_grads(c->self->core, c->tensors, c->values, c->count, true, c->stream,
                                 report);
}

static int enqueue_measure_grads(const call *c, fo_report *report)
{
    return fo_pipeline_measure_grads(c->self->core, c->tensors, c->count, c->stream, report);
}

static int enqueue_publish(const call *c, fo_report *report)
{
    return fo_pipeline_publish(c->self->core, c->tensors, c->count, report);
}

static int enqueue_follow(const call *c, fo_report *report)
{
    return fo_pipeline_follow(c->self->core, c->tensors, c->values, c->count, report);
}

static int enqueue_update(const call *c, fo_report *report)
{
    return fo_pipeline_update(c->self->core, c->tensors, c->values, c->count, c->stream, report);
}

static int enqueue_read_ahead(const call *c, fo_report *report)
{
    return fo_pipeline_read_ahead(c->self->core, c->tensors, c->count, report);
}

#define SUBMITTER(name, to_value, value_type, check_loans)                                         \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)                             \
    {                                                                                              \
        return submit(args, (form){enqueue_##name, to_value, sizeof(value_type), check_loans});    \
    }

SUBMITTER(fetch, fo_py_to_memory, fo_py_memory, check_memory)
SUBMITTER(put_weight, fo_py_to_memory, fo_py_memory, check_memory)
SUBMITTER(check_out, to_piece, piece, check_piece)
SUBMITTER(check_in, to_piece, piece, check_piece)
SUBMITTER(put_grads, fo_py_to_memory, fo_py_memory, check_memory)
SUBMITTER(add_grads, fo_py_to_memory, fo_py_memory, check_memory)
SUBMITTER(measure_grads, NULL, char, NULL)
SUBMITTER(publish, NULL, char, NULL)
SUBMITTER(follow, fo_py_to_u64, uint64_t, NULL)
SUBMITTER(update, fo_py_to_adam, fo_adam, NULL)
SUBMITTER(read_ahead, NULL, char, NULL)

static PyObject *wait_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    PyObject *list = Py_None;
    if (!PyArg_ParseTuple(args, "O&|O", fo_py_to_pipeline, &self, &list))
        return NULL;
    size_t count = 0;
    size_t *tensors =
        list == Py_None ? NULL : fo_py_to_array(list, sizeof count, fo_py_to_index, &count);
    bool done = !PyErr_Occurred() && wait_for(self, tensors, count);
    PyMem_Free(tensors);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *is_busy(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t tensor = 0;
    if (!PyArg_ParseTuple(args, "O&O&", fo_py_to_pipeline, &self, fo_py_to_index, &tensor))
        return NULL;
    return PyBool_FromLong(!are_idle(self, &tensor, 1));
}

static PyObject *grad_sum_squares(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    size_t tensor = 0;
    if (!PyArg_ParseTuple(args, "O&O&", fo_py_to_pipeline, &self, fo_py_to_index, &tensor) ||
        !wait_for(self, &tensor, 1))
        return NULL;
    return PyFloat_FromDouble(fo_pipeline_grad_sum_squares(self->core, tensor));
}

PyMethodDef fo_py_work_methods[] = {
    {"fetch", fetch, METH_VARARGS, NULL},
    {"put_weight", put_weight, METH_VARARGS, NULL},
    {"check_out", check_out, METH_VARARGS, NULL},
    {"check_in", check_in, METH_VARARGS, NULL},
    {"put_grads", put_grads, METH_VARARGS, NULL},
    {"add_grads", add_grads, METH_VARARGS, NULL},
    {"measure_grads", measure_grads, METH_VARARGS, NULL},
    {"publish", publish, METH_VARARGS, NULL},
    {"follow", follow, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {"read_ahead", read_ahead, METH_VARARGS, NULL},
    {"wait", wait_tensors, METH_VARARGS, NULL},
    {"is_busy", is_busy, METH_VARARGS, NULL},
    {"grad_sum_squares", grad_sum_squares, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
