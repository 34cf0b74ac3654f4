/* The extension module, and the helpers of its types. */
#include "native.h"

#include <pthread.h>
#include <time.h>

PyTypeObject *RingType, *LineType, *SocketType, *RecordType;
PyTypeObject *LedgerType, *CountsType, *MessageType, *OutletType, *InletType, *ChannelType;
PyObject *InlineType, *EmptyPayload, *ProtocolError, *DequeType;

#define DEFINE(name) PyObject *name_##name;
NAMES(DEFINE)

int truth_of(PyObject *object, PyObject *name) {
    PyObject *value = PyObject_GetAttr(object, name);
    int truth = value ? PyObject_IsTrue(value) : -1;
    Py_XDECREF(value);
    return truth;
}

bool number_of(PyObject *object, PyObject *name, long long *number) {
    PyObject *value = PyObject_GetAttr(object, name);
    *number = value ? PyLong_AsLongLong(value) : -1;
    Py_XDECREF(value);
    return *number != -1 || !PyErr_Occurred();
}

bool set(PyObject *object, PyObject *name, PyObject *value) {
    return value && PyObject_SetAttr(object, name, value) == 0;
}

bool as_span(PyObject *bytes, Span *span) {
    char *data = NULL;
    bool is_bytes = PyBytes_AsStringAndSize(bytes, &data, &span->size) == 0;
    span->data = data;
    return is_bytes;
}

bool takes(Py_ssize_t given, Py_ssize_t expected) {
    if (given != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
    }
    return given == expected;
}

void *as_type(PyObject *object, PyTypeObject *type) {
    if (object && PyObject_TypeCheck(object, type)) {
        return object;
    }
    return PyErr_Format(PyExc_TypeError, "expected a %R", type);
}

PyObject *as_bool(bool has_happened) {
    return PyErr_Occurred() ? NULL : PyBool_FromLong(has_happened);
}

PyObject *as_none(bool has_worked) {
    return has_worked ? Py_NewRef(Py_None) : NULL;
}

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

/* A type's table of members also tells the collector what it holds. */
int visit_members(PyObject *self, const PyMemberDef *members, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE(self));
    for (; members->name; members++) {
        if (members->type == T_OBJECT) {
            Py_VISIT(*(PyObject **)((char *)self + members->offset));
        }
    }
    return 0;
}

int clear_members(PyObject *self, const PyMemberDef *members) {
    for (; members->name; members++) {
        if (members->type == T_OBJECT) {
            PyObject **field = (PyObject **)((char *)self + members->offset), *old = *field;
            *field = NULL;
            Py_XDECREF(old);
        }
    }
    return 0;
}

void dealloc_cleared(PyObject *self, inquiry clear) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    clear(self);
    PyObject_GC_Del(self);
    Py_DECREF((PyObject *)type);
}

static PyObject *set_up(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t given) {
    if (!takes(given, 3) || !as_type(arguments[0], &PyType_Type)) {
        return NULL;
    }
    InlineType = Py_NewRef(arguments[0]);
    EmptyPayload = Py_NewRef(arguments[1]);
    ProtocolError = Py_NewRef(arguments[2]);
    return Py_NewRef(Py_None);
}

/* The type lives as long as the process, like the module. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static bool fill(PyObject *module) {
    PyObject *collections = PyImport_ImportModule("collections");
    DequeType = collections ? PyObject_GetAttrString(collections, "deque") : NULL;
    Py_XDECREF(collections);
#define INTERN(name) &&(name_##name = PyUnicode_InternFromString(#name))
    return DequeType NAMES(INTERN) && (RingType = add_type(module, &ring_spec)) &&
           (LineType = add_type(module, &line_spec)) && (SocketType = add_type(module, &socket_spec)) &&
           (RecordType = add_type(module, &record_spec)) &&
           (LedgerType = add_type(module, &ledger_spec)) && (CountsType = add_type(module, &counts_spec)) &&
           (MessageType = add_type(module, &message_spec)) && (OutletType = add_type(module, &outlet_spec)) &&
           (InletType = add_type(module, &inlet_spec)) && (ChannelType = add_type(module, &channel_spec)) &&
           PyModule_AddIntConstant(module, "MAPPING_BYTES", ring_mapping_bytes) == 0;
}

static PyMethodDef functions[] = {
    {"set_up", METHOD(set_up), METH_FASTCALL, NULL},
    {"know_values", METHOD(know_values), METH_FASTCALL, NULL},
    {"recognise", METHOD(recognise), METH_FASTCALL, NULL},
    {"assemble", METHOD(assemble), METH_FASTCALL, NULL},
    {"load_zmq", load_zmq, METH_O, NULL},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorlink._channel.native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = pthread_atfork(NULL, NULL, on_fork) ? PyErr_NoMemory() : PyModule_Create(&definition);
    if (module && !fill(module)) {
        Py_CLEAR(module);
    }
    return module;
}
