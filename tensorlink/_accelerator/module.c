/* The extension module. native.pyi describes it. */

#include "native.h"

#include <time.h>

PyTypeObject *RingType, *LineType, *TapType, *GateType;

double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

bool as_span(PyObject *bytes, Span *span) {
    char *data = NULL;
    bool is_bytes = PyBytes_AsStringAndSize(bytes, &data, &span->size) == 0;
    span->data = data;
    return is_bytes;
}

int channel_traverse(Channel *channel, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)channel));
    Py_VISIT(channel->owner);
    return 0;
}

int channel_clear(Channel *channel) {
    Py_CLEAR(channel->owner);
    return 0;
}

PyObject *channel_close(Channel *channel, PyObject *Py_UNUSED(nothing)) {
    channel_clear(channel);
    Py_RETURN_NONE;
}

/* For a type whose `tp_clear` lets go of all that it holds. */
void dealloc_cleared(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_GC_UnTrack(self);
    ((inquiry)PyType_GetSlot(type, Py_tp_clear))(self);
    PyObject_GC_Del(self);
    Py_DECREF((PyObject *)type);
}

/* The type lives as long as the process, like the module. */
static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

static PyMethodDef functions[] = {{"load_zmq", load_zmq, METH_O, NULL}, {0}};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorlink._accelerator.native", .m_size = -1,
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (!(RingType = add_type(module, &ring_spec)) || !(LineType = add_type(module, &line_spec)) ||
                   !(TapType = add_type(module, &tap_spec)) || !(GateType = add_type(module, &gate_spec)) ||
                   !add_type(module, &permit_spec) ||
                   PyModule_AddIntConstant(module, "MAPPING_BYTES", ring_mapping_bytes) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
