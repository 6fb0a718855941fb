/* Memory and streams, which are named by their owners and never by a bare address. */
#include "binding/binding.h"

#include "base/util.h"

/* Python caches a class's attributes only under interned names, and every gradient is asked. */
typedef struct member {
    const char *text;
    PyObject *name;
} member;

static PyObject *name_of(member *wanted)
{
    if (!wanted->name)
        wanted->name = PyUnicode_InternFromString(wanted->text);
    return wanted->name;
}

static PyObject *get(PyObject *object, member *wanted)
{
    return name_of(wanted) ? PyObject_GetAttr(object, wanted->name) : NULL;
}

static PyObject *call(PyObject *object, member *wanted)
{
    return name_of(wanted) ? PyObject_CallMethodObjArgs(object, wanted->name, NULL) : NULL;
}

static struct {
    member cuda_stream, data_ptr, is_contiguous, is_cpu, nbytes, untyped_storage;
} members = {{"cuda_stream", NULL}, {"data_ptr", NULL}, {"is_contiguous", NULL},
             {"is_cpu", NULL},      {"nbytes", NULL},   {"untyped_storage", NULL}};

/* A class of torch, which is kept once it has been found. */
typedef struct torch_class {
    const char *module, *name;
    PyObject *type;
} torch_class;

static torch_class tensor_class = {"torch", "Tensor", NULL};
static torch_class stream_class = {"torch.cuda", "Stream", NULL};

/* If the module was never imported, `object` cannot be of its class. */
static bool is_instance(PyObject *object, torch_class *kind)
{
    if (!kind->type) {
        PyObject *loaded = PyDict_GetItemString(PyImport_GetModuleDict(), kind->module);
        kind->type = loaded ? PyObject_GetAttrString(loaded, kind->name) : NULL;
        if (kind->type && !PyType_Check(kind->type))
            Py_CLEAR(kind->type);
        PyErr_Clear();
    }
    return kind->type && PyObject_TypeCheck(object, (PyTypeObject *)kind->type);
}

int fo_py_to_u64(PyObject *number, void *out)
{
    *(uint64_t *)out = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

/* Takes over `number`, which is NULL after an error. */
static bool take_u64(PyObject *number, uint64_t *out)
{
    bool converted = number && fo_py_to_u64(number, out);
    Py_XDECREF(number);
    return converted;
}

/* A storage can be shrunk under its tensor. */
static bool is_backed(PyObject *tensor, const fo_py_memory *memory)
{
    uint64_t start = 0;
    uint64_t nbytes = 0;
    PyObject *storage = call(tensor, &members.untyped_storage);
    bool known = storage && take_u64(call(storage, &members.data_ptr), &start) &&
                 take_u64(call(storage, &members.nbytes), &nbytes);
    Py_XDECREF(storage);
    return known && start && memory->address >= start && memory->nbytes <= nbytes &&
           memory->address - start <= nbytes - memory->nbytes;
}

static bool describe_tensor(PyObject *tensor, fo_py_memory *out)
{
    uint64_t contiguous = 0;
    uint64_t in_ram = 0;
    if (!take_u64(call(tensor, &members.is_contiguous), &contiguous) ||
        !take_u64(call(tensor, &members.data_ptr), &out->address) ||
        !take_u64(get(tensor, &members.nbytes), &out->nbytes) ||
        !take_u64(get(tensor, &members.is_cpu), &in_ram))
        return false;
    out->in_ram = in_ram;
    if (contiguous && (!out->nbytes || is_backed(tensor, out)))
        return true;
    PyErr_SetString(PyExc_ValueError, "the tensor is not contiguous, or has no memory");
    return false;
}

static bool describe(PyObject *owner, fo_py_memory *out)
{
    if (is_instance(owner, &tensor_class))
        return describe_tensor(owner, out);
    if (!PyCapsule_CheckExact(owner)) {
        PyErr_Format(PyExc_TypeError, "expected a tensor or a pool, not a %R", Py_TYPE(owner));
        return false;
    }
    fo_pool *pool = NULL;
    if (!fo_py_to_pool(owner, (void *)&pool))
        return false;
    *out = (fo_py_memory){(uintptr_t)fo_pool_base(pool), fo_pool_nbytes(pool), true};
    return true;
}

bool fo_py_parse_memory(PyObject *object, fo_py_owner *last, fo_py_memory *out)
{
    *out = (fo_py_memory){.in_ram = true};
    uint64_t offset = 0;
    if (object == Py_None)
        return true;
    if (PyTuple_Check(object) && !PyArg_ParseTuple(object, "OO&", &object, fo_py_to_u64, &offset))
        return false;
    if (object != last->object && !describe(object, &last->memory))
        return false;
    last->object = object;
    *out = last->memory;
    offset = fo_min(offset, out->nbytes);
    out->address += offset;
    out->nbytes -= offset;
    return true;
}

int fo_py_to_memory(PyObject *object, void *out)
{
    return fo_py_parse_memory(object, &(fo_py_owner){0}, out);
}

bool fo_py_has_room(const fo_py_memory *memory, uint64_t count, size_t size, bool in_ram)
{
    if (in_ram && !memory->in_ram)
        PyErr_SetString(PyExc_ValueError, "the tensor is not in RAM, and the CPU must reach it");
    else if (count > memory->nbytes / size)
        PyErr_Format(PyExc_ValueError, "%llu bytes cannot hold %llu elements of %zu",
                     (unsigned long long)memory->nbytes, (unsigned long long)count, size);
    return !PyErr_Occurred();
}

int fo_py_to_stream(PyObject *stream, void *out)
{
    uint64_t handle = 0;
    if (stream != Py_None && !is_instance(stream, &stream_class)) {
        PyErr_Format(PyExc_TypeError, "expected a CUDA stream or None, not a %R", Py_TYPE(stream));
        return 0;
    }
    if (stream != Py_None && !take_u64(get(stream, &members.cuda_stream), &handle))
        return 0;
    *(void **)out = fo_pointer(handle);
    return 1;
}
