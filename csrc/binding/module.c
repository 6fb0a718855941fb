#include "binding/binding.h"

#include "../../bench/bench.h"
#include "base/request.h"

static PyObject *set_jitter(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned microseconds = 0;
    if (!PyArg_ParseTuple(args, "I", &microseconds))
        return NULL;
    fo_jitter_set(microseconds);
    Py_RETURN_NONE;
}

static int to_argument(PyObject *text, void *out)
{
    PyObject *bytes = NULL;
    if (!PyUnicode_FSConverter(text, (void *)&bytes))
        return 0;
    *(char **)out = strdup(PyBytes_AsString(bytes));
    Py_DECREF(bytes);
    return *(char **)out || PyErr_NoMemory();
}

static PyObject *bench(PyObject *Py_UNUSED(module), PyObject *list)
{
    size_t count = 0;
    char **argv = (char **)fo_py_to_array(list, sizeof *argv, to_argument, &count);
    if (!argv)
        return NULL;
    int status = 2;
    if (count)
        WITHOUT_GIL(status = fo_bench_main((int)count, argv));
    for (size_t i = 0; i < count; i++)
        free(argv[i]);
    PyMem_Free((void *)argv);
    return PyLong_FromLong(status);
}

static PyMethodDef methods[] = {
    {"set_jitter", set_jitter, METH_VARARGS, NULL},
    {"bench", bench, METH_O, NULL},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "fastoffload._native",
    .m_doc = "The C core. Private.",
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__native(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddFunctions(module, fo_py_resource_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_copy_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_swap_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_work_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_block_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_table_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_kernel_methods) < 0 ||
                   PyModule_AddFunctions(module, fo_py_pipeline_methods) < 0))
        Py_CLEAR(module);
    return module;
}
