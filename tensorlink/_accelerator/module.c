/* The extension module. native.pyi describes it. */

#include "native.h"

PyTypeObject *RingType, *GateType;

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

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tensorlink._accelerator.native", .m_size = -1};

PyMODINIT_FUNC PyInit_native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (!(RingType = add_type(module, &ring_spec)) || !(GateType = add_type(module, &gate_spec)) ||
                   !add_type(module, &permit_spec) ||
                   PyModule_AddIntConstant(module, "MAPPING_BYTES", 2 * sizeof(Stream)) < 0)) {
        Py_CLEAR(module);
    }
    return module;
}
