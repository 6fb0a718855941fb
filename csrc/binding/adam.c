/* Arithmetic on arrays in RAM. */
#include "binding/binding.h"

#include "adam/kernels.h"
#include "base/util.h"

int fo_py_to_adam(PyObject *tuple, void *out)
{
    fo_adam *adam = out;
    unsigned long long step = 0;
    int decoupled = 0;
    int parsed = PyArg_Parse(tuple, "(ddddddKp)", &adam->lr, &adam->beta1, &adam->beta2, &adam->eps,
                             &adam->weight_decay, &adam->grad_scale, &step, &decoupled);
    adam->step = step;
    adam->decoupled = decoupled;
    return parsed;
}

static PyObject *adam_update(PyObject *Py_UNUSED(module), PyObject *args)
{
    fo_adam adam = {0};
    int dtype = 0;
    int isa = 0;
    uint64_t count = 0;
    fo_py_memory at[5] = {0};
    fo_workers *workers = NULL;
    if (!PyArg_ParseTuple(args, "O&iO&O&O&O&O&O&iO&", fo_py_to_adam, &adam, &dtype, fo_py_to_u64,
                          &count, fo_py_to_memory, &at[0], fo_py_to_memory, &at[1], fo_py_to_memory,
                          &at[2], fo_py_to_memory, &at[3], fo_py_to_memory, &at[4], &isa,
                          fo_py_to_workers, &workers))
        return NULL;
    size_t size = fo_dtype_size((fo_dtype)dtype);
    const size_t sizes[] = {size, dtype == FO_FP32 ? 0 : sizeof(int16_t), 4, 4, size};
    for (size_t i = 0; i < FO_COUNT_OF(sizes); i++)
        if (sizes[i] && !fo_py_has_room(&at[i], count, sizes[i], true))
            return NULL;
    fo_adam_span span = {.dtype = (fo_dtype)dtype,
                         .count = count,
                         .weight = fo_pointer(at[0].address),
                         .low = sizes[1] ? fo_pointer(at[1].address) : NULL,
                         .exp_avg = fo_pointer(at[2].address),
                         .exp_avg_sq = fo_pointer(at[3].address),
                         .grad = fo_pointer(at[4].address)};
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_adam_update(&adam, &span, (fo_isa)isa, workers, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *convert_master(PyObject *args, bool split)
{
    int dtype = 0;
    fo_py_memory at[3] = {0};
    if (!PyArg_ParseTuple(args, "iO&O&O&", &dtype, fo_py_to_memory, &at[0], fo_py_to_memory, &at[1],
                          fo_py_to_memory, &at[2]))
        return NULL;
    if (dtype != FO_FP16 && dtype != FO_BF16)
        return PyErr_Format(PyExc_ValueError, "dtype %d is not split: only 16-bit ones are", dtype);
    size_t count = at[0].nbytes / sizeof(float);
    for (size_t i = 0; i < FO_COUNT_OF(at); i++)
        if (!fo_py_has_room(&at[i], count, sizeof(int16_t), true))
            return NULL;
    void *master = fo_pointer(at[0].address);
    void *weight = fo_pointer(at[1].address);
    void *low = fo_pointer(at[2].address);
    if (split)
        WITHOUT_GIL(fo_master_split(dtype, master, weight, low, count));
    else
        WITHOUT_GIL(fo_master_join(dtype, weight, low, master, count));
    Py_RETURN_NONE;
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

PyMethodDef fo_py_adam_methods[] = {
    {"adam_update", adam_update, METH_VARARGS, NULL},
    {"split_master", split_master, METH_VARARGS, NULL},
    {"join_master", join_master, METH_VARARGS, NULL},
    {"supported_isas", supported_isas, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};
