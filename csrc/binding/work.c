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

bool fo_py_wait_for(fo_py_pipeline *self, const size_t *tensors, size_t count)
{
    fo_report report = {0};
    int rc = fo_py_wait(self, tensors, count, &report);
    return rc != -ETIMEDOUT && fo_py_check(rc, &report);
}

void fo_py_lend(fo_py_pipeline *pipeline, size_t tensor, PyObject *object)
{
    PyObject *key = PyLong_FromSize_t(tensor);
    PyObject *earlier = key ? Py_XNewRef(PyDict_GetItem(pipeline->loans, key)) : NULL;
    PyObject *all = key ? PyTuple_Pack(2, object, earlier ? earlier : Py_None) : NULL;
    if (!all || PyDict_SetItem(pipeline->loans, key, all) < 0) {
        WITHOUT_GIL((void)!fo_pipeline_wait(pipeline->core, &tensor, 1, -1, NULL));
        PyErr_Clear(); /* With no room to note the loan, the work was finished instead. */
    }
    Py_XDECREF(all);
    Py_XDECREF(earlier);
    Py_XDECREF(key);
}

/* A submitting call takes a pipeline, tensors, some lists with an item for each, and a stream. */
typedef struct call {
    fo_py_pipeline *self;
    size_t *tensors, count;
    void *values[2], *stream;
    fo_py_owner owner;
} call;

typedef struct list_form {
    /* `tensor` is NULL for an unknown one, which the core refuses. False after raising. */
    bool (*parse)(call *c, const fo_tensor *tensor, PyObject *item, void *out);
    size_t size;
    bool is_lent; /* The items name memory. */
} list_form;

static bool parse_number(call *c, const fo_tensor *tensor, PyObject *item, void *out)
{
    (void)c, (void)tensor;
    return fo_py_to_u64(item, out);
}

static bool parse_step(call *c, const fo_tensor *tensor, PyObject *item, void *out)
{
    (void)c;
    return !tensor || !tensor->rule || fo_py_parse_step(item, tensor->rule, out);
}

static bool parse_address(call *c, const fo_tensor *tensor, PyObject *item, void *out)
{
    fo_py_memory memory;
    if (!fo_py_parse_memory(item, &c->owner, &memory))
        return false;
    *(uint64_t *)out = memory.address;
    return !tensor || fo_py_has_room(&memory, fo_tensor_nbytes(tensor, FO_WEIGHT, tensor->count), 1,
                                     c->self->device_is_ram);
}

static const list_form numbers = {parse_number, sizeof(uint64_t), false};
static const list_form steps = {parse_step, sizeof(fo_step), false};
static const list_form addresses = {parse_address, sizeof(uint64_t), true};

/* Fills in `*values`, and returns the items as a tuple. NULL after raising. */
static PyObject *parse_list(call *c, const list_form *form, PyObject *list, void **values)
{
    PyObject *items = PySequence_Tuple(list);
    if (!items)
        return NULL;
    *values = PyMem_Calloc(c->count + 1, form->size);
    if (!*values)
        PyErr_NoMemory();
    else if ((size_t)PyTuple_Size(items) != c->count)
        PyErr_Format(PyExc_ValueError, "%zd values for %zu tensors", PyTuple_Size(items), c->count);
    bool parsed = *values && !PyErr_Occurred();
    for (size_t i = 0; parsed && i < c->count; i++) {
        size_t index = c->tensors[i];
        parsed =
            form->parse(c, index < c->self->count ? &c->self->tensors[index] : NULL,
                        PyTuple_GetItem(items, (Py_ssize_t)i), (char *)*values + i * form->size);
    }
    if (!parsed)
        Py_CLEAR(items);
    return items;
}

typedef int (*enqueuer)(const call *c, fo_report *report);

static void enqueue(const call *c, enqueuer how, PyObject *lent)
{
    fo_report report = {0};
    int rc = how(c, &report);
    while (rc == -EAGAIN && fo_py_wait_for(c->self, c->tensors, c->count))
        rc = how(c, &report);
    for (size_t i = 0; rc == 0 && lent && i < c->count; i++)
        fo_py_lend(c->self, c->tensors[i], PyTuple_GetItem(lent, (Py_ssize_t)i));
    if (!PyErr_Occurred())
        fo_py_check(rc, &report);
}

/* The forms are NULL for the lists that the call does not take. */
static PyObject *submit(PyObject *args, enqueuer how, const list_form *first,
                        const list_form *second)
{
    const list_form *forms[] = {first, second};
    Py_ssize_t list_count = (first != NULL) + (second != NULL);
    PyObject *given[5] = {NULL, NULL, Py_None, Py_None, Py_None};
    call c = {0};
    if (!PyArg_UnpackTuple(args, "a pipeline's call", 2 + list_count, 3 + list_count, &given[0],
                           &given[1], &given[2], &given[3], &given[4]) ||
        !fo_py_to_pipeline(given[0], (void *)&c.self) ||
        !fo_py_to_stream(given[2 + list_count], (void *)&c.stream))
        return NULL;
    c.tensors = fo_py_to_array(given[1], sizeof(size_t), fo_py_to_index, &c.count);
    PyObject *items[2] = {NULL, NULL};
    bool parsed = c.tensors != NULL;
    for (size_t i = 0; parsed && i < 2 && forms[i]; i++) {
        items[i] = parse_list(&c, forms[i], given[2 + i], &c.values[i]);
        parsed = items[i] != NULL;
    }
    if (parsed)
        enqueue(&c, how, first && first->is_lent ? items[0] : NULL);
    for (size_t i = 0; i < 2; i++) {
        Py_XDECREF(items[i]);
        PyMem_Free(c.values[i]);
    }
    PyMem_Free(c.tensors);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static int enqueue_fetch(const call *c, fo_report *report)
{
    return fo_pipeline_fetch(c->self->core, c->tensors, c->values[0], c->count, c->stream, report);
}

static int enqueue_put_weight(const call *c, fo_report *report)
{
    return fo_pipeline_put_weight(c->self->core, c->tensors, c->values[0], c->count, c->stream,
                                  report);
}

static int enqueue_put_grads(const call *c, fo_report *report)
{
    if (!c->self->blocks)
        return fo_pipeline_put_grads(c->self->core, c->tensors, c->values[0], c->values[1],
                                     c->count, c->stream, report);
    return fo_blocks_queue_grads(c->self->blocks, c->tensors, c->values[0], c->values[1], c->count,
                                 c->stream, report);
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
    return fo_pipeline_follow(c->self->core, c->tensors, c->values[0], c->count, report);
}

static int enqueue_update(const call *c, fo_report *report)
{
    return fo_pipeline_update(c->self->core, c->tensors, c->values[0], c->count, c->stream, report);
}

static int enqueue_read_ahead(const call *c, fo_report *report)
{
    return fo_pipeline_read_ahead(c->self->core, c->tensors, c->count, report);
}

#define SUBMITTER(name, first, second)                                                             \
    static PyObject *name(PyObject *Py_UNUSED(module), PyObject *args)                             \
    {                                                                                              \
        return submit(args, enqueue_##name, first, second);                                        \
    }

SUBMITTER(fetch, &addresses, NULL)
SUBMITTER(put_weight, &addresses, NULL)
SUBMITTER(put_grads, &addresses, &numbers)
SUBMITTER(measure_grads, NULL, NULL)
SUBMITTER(publish, NULL, NULL)
SUBMITTER(follow, &numbers, NULL)
SUBMITTER(update, &steps, NULL)
SUBMITTER(read_ahead, NULL, NULL)

static PyObject *wait_tensors(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    PyObject *list = Py_None;
    if (!PyArg_ParseTuple(args, "O&|O", fo_py_to_pipeline, &self, &list))
        return NULL;
    size_t count = 0;
    size_t *tensors =
        list == Py_None ? NULL : fo_py_to_array(list, sizeof count, fo_py_to_index, &count);
    bool done = !PyErr_Occurred() && fo_py_wait_for(self, tensors, count);
    PyMem_Free(tensors);
    return done ? Py_NewRef(Py_None) : NULL;
}

static PyObject *grad_sum_squares(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_py_pipeline *self = NULL;
    PyObject *list = NULL;
    if (!PyArg_ParseTuple(args, "O&O", fo_py_to_pipeline, &self, &list))
        return NULL;
    size_t count = 0;
    size_t *tensors = fo_py_to_array(list, sizeof count, fo_py_to_index, &count);
    PyObject *sums =
        tensors && fo_py_wait_for(self, tensors, count) ? PyList_New((Py_ssize_t)count) : NULL;
    for (size_t i = 0; sums && i < count; i++) {
        PyObject *sum = PyFloat_FromDouble(fo_pipeline_grad_sum_squares(self->core, tensors[i]));
        if (!sum || PyList_SetItem(sums, (Py_ssize_t)i, sum) < 0)
            Py_CLEAR(sums);
    }
    PyMem_Free(tensors);
    return sums;
}

PyMethodDef fo_py_work_methods[] = {
    {"fetch", fetch, METH_VARARGS, NULL},
    {"put_weight", put_weight, METH_VARARGS, NULL},
    {"put_grads", put_grads, METH_VARARGS, NULL},
    {"measure_grads", measure_grads, METH_VARARGS, NULL},
    {"publish", publish, METH_VARARGS, NULL},
    {"follow", follow, METH_VARARGS, NULL},
    {"update", update, METH_VARARGS, NULL},
    {"read_ahead", read_ahead, METH_VARARGS, NULL},
    {"wait", wait_tensors, METH_VARARGS, NULL},
    {"grad_sum_squares", grad_sum_squares, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
