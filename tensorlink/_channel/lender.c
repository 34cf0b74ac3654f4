/* Gives the chunks of large payloads to one of pyzmq's sockets through libzmq itself, which can be lent memory. */
#include "native.h"

#include <dlfcn.h>
#include <errno.h>

#define MAX_IDENTITY_BYTES 255

struct Zmq zmq;

typedef struct {
    PyObject_HEAD
    void *socket; /* NULL once the lender is closed */
    Chunks chunks;
    Span identity;
    char identity_bytes[MAX_IDENTITY_BYTES];
} Lender;

#define LOAD(library, name) (*(void **)&found.name = dlsym(library, "zmq_" #name))

/* From the very copy that pyzmq has loaded, by way of its extension module. */
PyObject *load_zmq(PyObject *Py_UNUSED(module), PyObject *path) {
    Span name;
    if (!as_span(path, &name)) {
        return NULL;
    }
    struct Zmq found;
    void *it = dlopen(name.data, RTLD_LAZY | RTLD_NOLOAD);
    bool has_all = it && LOAD(it, msg_init_data) && LOAD(it, msg_close) && LOAD(it, msg_send) && LOAD(it, send);
    if (has_all) {
        zmq = found;
    }
    return PyBool_FromLong(has_all);
}

static bool send_more(void *socket, Span span) {
    int result;
    do {
        result = zmq.send(socket, span.data, (size_t)span.size, ZMQ_DONTWAIT | ZMQ_SNDMORE);
    } while (result < 0 && errno == EINTR);
    return result >= 0;
}

/* It uses `body` up. Sending fails only if the connection has ended, which the socket's monitor reports. */
static void send_chunk(Lender *lender, const Span *header, Part *body) {
    void *socket = lender->socket;
    if (socket && (!lender->identity.size || send_more(socket, lender->identity)) &&
        (!header || send_more(socket, *header))) {
        while (zmq.msg_send(body, socket, ZMQ_DONTWAIT) < 0 && errno == EINTR) {
        }
    }
    zmq.msg_close(body);
}

static bool send_chunks(Lender *lender, const Span *header, Span rest, bool may_lend) {
    lender->chunks.sent += header ? (uint64_t)header->size : 0; /* with its layout, it can outweigh the payload */
    while (rest.size && lender->socket) {
        Span chunk = {rest.data, Py_MIN(rest.size, (Py_ssize_t)CHUNK_BYTES)};
        size_t size = (size_t)chunk.size;
        bool lends = may_lend && size >= WORTH_LENDING && chunks_find_room(&lender->chunks, size);
        Part body;
        if (!chunks_wrap(&lender->chunks, &body, chunk, lends)) {
            return PyErr_NoMemory();
        }
        send_chunk(lender, header, &body);
        header = NULL;
        rest = (Span){rest.data + chunk.size, rest.size - chunk.size};
    }
    return true;
}

/* send_chunks(header, data, may_lend) */
static PyObject *Lender_send_chunks(Lender *lender, PyObject *arguments) {
    PyObject *given;
    Span header;
    Py_buffer view;
    int may_lend;
    if (!PyArg_ParseTuple(arguments, "Oy*p", &given, &view, &may_lend)) {
        return NULL;
    }
    bool has_worked = (given == Py_None || as_span(given, &header)) &&
                      send_chunks(lender, given == Py_None ? NULL : &header, (Span){view.buf, view.len}, may_lend);
    PyBuffer_Release(&view);
    return as_none(has_worked);
}

static PyObject *Lender_await_loans(Lender *lender, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit);
    if (PyErr_Occurred()) {
        return NULL;
    }
    return PyBool_FromLong(chunks_await_loans(&lender->chunks, seconds > 0 ? Py_MIN(seconds, 1) : 0));
}

static PyObject *Lender_close(Lender *lender, PyObject *Py_UNUSED(nothing)) {
    lender->socket = NULL;
    return Py_NewRef(Py_None);
}

static void Lender_dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    chunks_close(&((Lender *)self)->chunks);
    PyObject_Free(self);
    Py_DECREF((PyObject *)type);
}

static PyObject *Lender_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    unsigned long long socket, unsent_limit;
    PyObject *given;
    Span identity;
    int fd;
    if (!PyArg_ParseTuple(arguments, "KOiK", &socket, &given, &fd, &unsent_limit) || !as_span(given, &identity)) {
        return NULL;
    }
    if (!zmq.send || !socket || identity.size > MAX_IDENTITY_BYTES) {
        return PyErr_Format(PyExc_ValueError, "a lender needs load_zmq(), an open socket and one of its identities");
    }
    Lender *lender = (Lender *)PyType_GenericAlloc(type, 0);
    if (!lender || !chunks_open(&lender->chunks, fd, unsent_limit)) {
        Py_XDECREF((PyObject *)lender);
        return PyErr_NoMemory();
    }
    lender->socket = (void *)(uintptr_t)socket;
    lender->identity = (Span){memcpy(lender->identity_bytes, identity.data, (size_t)identity.size), identity.size};
    return (PyObject *)lender;
}

static PyMethodDef methods[] = {
    {"send_chunks", METHOD(Lender_send_chunks), METH_VARARGS, NULL},
    {"await_loans", METHOD(Lender_await_loans), METH_O, NULL},
    {"close", METHOD(Lender_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"sent", T_ULONGLONG, offsetof(Lender, chunks.sent), 0, NULL},
    {"last_loan_end", T_ULONGLONG, offsetof(Lender, chunks.last_loan_end), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Lender_new}, {Py_tp_dealloc, Lender_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0},
};

PyType_Spec lender_spec = {"tensorlink._channel.native.Lender", sizeof(Lender), 0, 0, slots};
