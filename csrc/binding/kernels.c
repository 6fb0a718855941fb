/* The table of rules, and arithmetic outside a pipeline. */
#include "binding/binding.h"

#include "base/util.h"
#include "kernels/kernels.h"

int fo_py_to_rule(PyObject *name, void *out)
{
    const char *text = NULL;
    if (!PyArg_Parse(name, "s", &text))
        return 0;
    *(const fo_rule **)out = fo_rule_named(text);
    if (!*(const fo_rule **)out)
        PyErr_Format(PyExc_ValueError, "there is no rule %R: rules() lists them", name);
    return !PyErr_Occurred();
}

static Py_ssize_t setting_count(const fo_rule *rule)
{
    Py_ssize_t count = 0;
    while (count < FO_MAX_SETTINGS && rule->settings[count])
        count++;
    return count;
}

static bool parse_settings(PyObject *tuple, const fo_rule *rule, fo_step *out)
{
    Py_ssize_t count = setting_count(rule);
    if (!PyTuple_Check(tuple) || PyTuple_Size(tuple) != count)
        PyErr_Format(PyExc_TypeError, "%s takes a tuple of %zd settings, not %R", rule->name, count,
                     tuple);
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++)
        out->settings[i] = PyFloat_AsDouble(PyTuple_GetItem(tuple, i));
    return !PyErr_Occurred();
}

bool fo_py_parse_step(PyObject *tuple, const fo_rule *rule, fo_step *out)
{
    PyObject *settings = NULL;
    return fo_py_is_tuple(tuple) &&
           PyArg_ParseTuple(tuple, "OdO&", &settings, &out->grad_scale, fo_py_to_u64, &out->step) &&
           parse_settings(settings, rule, out);
}

/* Takes over `tuple` and `item`, which are NULL after an error. */
static PyObject *with_item(PyObject *tuple, Py_ssize_t index, PyObject *item)
{
    if (!item || PyTuple_SetItem(tuple, index, item) < 0)
        Py_CLEAR(tuple);
    return tuple;
}

static PyObject *describe_rule(const fo_rule *rule)
{
    PyObject *settings = PyTuple_New(setting_count(rule));
    for (Py_ssize_t i = 0; settings && i < setting_count(rule); i++)
        settings = with_item(settings, i, PyUnicode_FromString(rule->settings[i]));
    Py_ssize_t count = 0;
    while (count < FO_MAX_STATE && rule->state[count].name)
        count++;
    PyObject *state = settings ? PyTuple_New(count) : NULL;
    for (Py_ssize_t i = 0; state && i < count; i++) {
        const fo_state *array = &rule->state[i];
        state = with_item(state, i,
                          Py_BuildValue("ssI", array->name, array->item_type, array->item_count));
    }
    return Py_BuildValue("NN", settings, state);
}

static PyObject *rules(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *all = PyDict_New();
    for (size_t i = 0; all && fo_rule_at(i); i++) {
        PyObject *row = describe_rule(fo_rule_at(i));
        if (!row || PyDict_SetItemString(all, fo_rule_at(i)->name, row) < 0)
            Py_CLEAR(all);
        Py_XDECREF(row);
    }
    return all;
}

static PyObject *check_settings(PyObject *Py_UNUSED(module), PyObject *args)
{
    const fo_rule *rule = NULL;
    PyObject *settings = NULL;
    fo_step step = {.grad_scale = 1, .step = 1};
    if (!PyArg_ParseTuple(args, "O&O", fo_py_to_rule, &rule, &settings) ||
        !parse_settings(settings, rule, &step))
        return NULL;
    fo_report report = {0};
    if (fo_rule_check(rule, &step, &report) < 0)
        return PyErr_Format(PyExc_ValueError, "%s", report.error);
    Py_RETURN_NONE;
}

static PyObject *plain_sum_limit(PyObject *Py_UNUSED(module), PyObject *args)
{
    int dtype = 0;
    if (!PyArg_ParseTuple(args, "i", &dtype))
        return NULL;
    return PyLong_FromUnsignedLongLong(fo_plain_sum_limit((fo_dtype)dtype));
}

static int to_adam_step(PyObject *tuple, void *out)
{
    fo_step *step = out;
    double *given = step->settings;
    unsigned long long number = 0;
    int parsed = PyArg_Parse(tuple, "(ddddddKd)", &given[0], &given[1], &given[2], &given[3],
                             &given[4], &step->grad_scale, &number, &given[5]);
    step->step = number;
    return parsed;
}

static PyObject *adam_update(PyObject *Py_UNUSED(module), PyObject *args)
{
    const fo_rule *rule = fo_rule_named("adam");
    fo_step step = {0};
    fo_task task = {0};
    int dtype = 0;
    int isa = 0;
    fo_py_memory at[FO_ARRAY_COUNT] = {0};
    fo_workers *workers = NULL;
    if (!PyArg_ParseTuple(args, "O&iO&O&O&O&O&O&iO&", to_adam_step, &step, &dtype, fo_py_to_u64,
                          &task.count, fo_py_to_memory, &at[FO_WEIGHT], fo_py_to_memory,
                          &at[FO_LOW], fo_py_to_memory, &at[FO_STATE], fo_py_to_memory,
                          &at[FO_STATE + 1], fo_py_to_memory, &at[FO_GRAD], &isa, fo_py_to_workers,
                          &workers))
        return NULL;
    task.dtype = (fo_dtype)dtype;
    for (size_t i = 0; i < FO_ARRAY_COUNT; i++) {
        if (i == FO_CARRY || !fo_array_nbytes(task.dtype, rule, i, 1))
            continue;
        if (!fo_py_has_room(&at[i], task.count, fo_array_nbytes(task.dtype, rule, i, 1), true))
            return NULL;
        task.arrays[i] = fo_pointer(at[i].address);
    }
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_update_in_ram(rule, &step, task, (fo_isa)isa, workers, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static int to_optional_device(PyObject *capsule, void *out)
{
    return capsule == Py_None || fo_py_to_device(capsule, out);
}

static PyObject *convert_master(PyObject *args, bool split)
{
    int dtype = 0;
    fo_py_memory at[3] = {0};
    fo_device *device = NULL;
    void *stream = NULL;
    if (!PyArg_ParseTuple(args, "iO&O&O&|O&O&", &dtype, fo_py_to_memory, &at[0], fo_py_to_memory,
                          &at[1], fo_py_to_memory, &at[2], to_optional_device, &device,
                          fo_py_to_stream, &stream))
        return NULL;
    if (!fo_dtype_is_split((fo_dtype)dtype))
        return PyErr_Format(PyExc_ValueError, "dtype %d is not split: only 16-bit ones are", dtype);
    size_t count = at[0].nbytes / sizeof(float);
    bool on_gpu = device && fo_device_ordinal(device) != FO_HOST_DEVICE && !at[0].in_ram &&
                  !at[1].in_ram && !at[2].in_ram;
    for (size_t i = 0; i < FO_COUNT_OF(at); i++)
        if (!fo_py_has_room(&at[i], count, sizeof(int16_t), !on_gpu))
            return NULL;
    uint64_t master = at[0].address;
    uint64_t weight = at[1].address;
    uint64_t low = at[2].address;
    fo_report report = {0};
    int rc = 0;
    if (on_gpu && split)
        WITHOUT_GIL(rc = fo_device_master_split(device, dtype, master, weight, low, count, stream,
                                                &report));
    else if (on_gpu)
        WITHOUT_GIL(
            rc = fo_device_master_join(device, dtype, weight, low, master, count, stream, &report));
    else if (split)
        WITHOUT_GIL(
            fo_master_split(dtype, fo_pointer(master), fo_pointer(weight), fo_pointer(low), count));
    else
        WITHOUT_GIL(
            fo_master_join(dtype, fo_pointer(weight), fo_pointer(low), fo_pointer(master), count));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *split_master(PyObject *Py_UNUSED(module), PyObject *args)
{
    return convert_master(args, true);
}

static PyObject *join_master(PyObject *Py_UNUSED(module), PyObject *args)
{
    return convert_master(args, false);
}

static PyObject *supported_isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    PyObject *names = PyList_New(0);
    for (fo_isa isa = FO_ISA_PORTABLE; names && isa <= FO_ISA_AVX512; isa++) {
        if (!fo_isa_supported(isa))
            continue;
        PyObject *name = PyUnicode_FromString(fo_isa_name(isa));
        if (!name || PyList_Append(names, name) < 0)
            Py_CLEAR(names);
        Py_XDECREF(name);
    }
    return names;
}

PyMethodDef fo_py_kernel_methods[] = {
    {"rules", rules, METH_NOARGS, NULL},
    {"check_settings", check_settings, METH_VARARGS, NULL},
    {"plain_sum_limit", plain_sum_limit, METH_VARARGS, NULL},
    {"adam_update", adam_update, METH_VARARGS, NULL},
    {"split_master", split_master, METH_VARARGS, NULL},
    {"join_master", join_master, METH_VARARGS, NULL},
    {"supported_isas", supported_isas, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
