/* Arithmetic on host arrays, which are named by address. */
#include "binding/binding.h"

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
    unsigned long long count = 0;
    unsigned long long at[5] = {0};
    PyObject *capsule = NULL;
    if (!PyArg_ParseTuple(args, "O&iK(KKKKK)iO", fo_py_to_adam, &adam, &dtype, &count, &at[0],
                          &at[1], &at[2], &at[3], &at[4], &isa, &capsule))
        return NULL;
    fo_workers *workers = fo_py_unwrap(capsule, &fo_py_workers);
    if (!workers)
        return NULL;
    fo_adam_span span = {.dtype = (fo_dtype)dtype,
                         .count = count,
                         .weight = fo_pointer(at[0]),
                         .low = fo_pointer(at[1]),
                         .exp_avg = fo_pointer(at[2]),
                         .exp_avg_sq = fo_pointer(at[3]),
                         .grad = fo_pointer(at[4])};
    fo_report report = {0};
    int rc = 0;
    WITHOUT_GIL(rc = fo_adam_update(&adam, &span, (fo_isa)isa, workers, &report));
    return fo_py_check(rc, &report) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *convert_master(PyObject *args, bool split)
{
    int dtype = 0;
    unsigned long long count = 0;
    unsigned long long master = 0;
    unsigned long long weight = 0;
    unsigned long long low = 0;
    if (!PyArg_ParseTuple(args, "iKKKK", &dtype, &count, &master, &weight, &low))
        return NULL;
    if (dtype != FO_FP16 && dtype != FO_BF16)
        return PyErr_Format(PyExc_ValueError, "dtype %d is not split: only 16-bit ones are", dtype);
    if (split)
        WITHOUT_GIL(
            fo_master_split(dtype, fo_pointer(master), fo_pointer(weight), fo_pointer(low), count));
    else
        WITHOUT_GIL(
            fo_master_join(dtype, fo_pointer(weight), fo_pointer(low), fo_pointer(master), count));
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
