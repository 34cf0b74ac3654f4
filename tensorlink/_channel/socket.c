/* One of pyzmq's sockets, read and written through libzmq itself at times when nobody holds the client's lock.
 *
 * ZeroMQ cannot show a message without taking it, so one that a channel has looked at and left is held here for the
 * link. And any call may swallow the socket's signal, so input that a sleeping thread would miss is reported.
 */
#include "native.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <sched.h>

struct Zmq zmq;

#define LOAD(library, name) (*(void **)&found.name = dlsym(library, "zmq_" #name))

/* From the very copy that pyzmq has loaded, by way of its extension module. */
PyObject *load_zmq(PyObject *Py_UNUSED(module), PyObject *path) {
    Span name;
    if (!as_span(path, &name)) {
        return NULL;
    }
    struct Zmq found;
    void *it = dlopen(name.data, RTLD_LAZY | RTLD_NOLOAD);
    bool has_all = it && LOAD(it, msg_init) && LOAD(it, msg_init_size) && LOAD(it, msg_copy) &&
                   LOAD(it, msg_close) && LOAD(it, msg_move) && LOAD(it, msg_data) && LOAD(it, msg_size) &&
                   LOAD(it, msg_more) && LOAD(it, msg_send) && LOAD(it, msg_recv) && LOAD(it, send) &&
                   LOAD(it, getsockopt);
    if (has_all) {
        zmq = found;
    }
    return PyBool_FromLong(has_all);
}

static bool move(Socket *socket, int (*direction)(Part *, void *, int), Part *part, int flags) {
    int result;
    do {
        result = direction(part, socket->zmq, ZMQ_DONTWAIT | flags);
    } while (result < 0 && errno == EINTR);
    return result >= 0;
}

static void look_for_input(Socket *socket) {
    int events = 0, result;
    size_t size = sizeof events;
    do {
        result = zmq.getsockopt(socket->zmq, ZMQ_EVENTS, &events, &size);
    } while (result < 0 && errno == EINTR);
    socket->has_input = result < 0 || (events & ZMQ_POLLIN); /* Python's read then raises the error */
    atomic_fetch_add(&socket->reads, socket->has_input);
}

/* It fails only at the connection's end, which the monitor reports. */
void socket_send(Socket *socket, Span identity, Part *kept) {
    if (socket->zmq) {
        Part part;
        int result = 0;
        zmq.msg_init(&part);
        zmq.msg_copy(&part, kept);
        while (identity.size && (result = zmq.send(socket->zmq, identity.data, (size_t)identity.size,
                                                   ZMQ_DONTWAIT | ZMQ_SNDMORE)) < 0 && errno == EINTR) {
        }
        if (result >= 0) {
            move(socket, zmq.msg_send, &part, 0);
        }
        zmq.msg_close(&part);
        look_for_input(socket);
    }
}

static bool is_holding(const Socket *socket) {
    return socket->has_identity || socket->has_body;
}

/* The body of another connection's message stays in ZeroMQ, where Python can ask for its source. */
Sighting socket_peek(Socket *socket, Span identity) {
    if (!socket->zmq) {
        return FOR_THE_LINK;
    }
    if (identity.size) {
        socket->has_identity = socket->has_identity || move(socket, zmq.msg_recv, &socket->identity, 0);
    }
    if (!identity.size || (socket->has_identity && zmq.msg_size(&socket->identity) == (size_t)identity.size &&
                           !memcmp(zmq.msg_data(&socket->identity), identity.data, (size_t)identity.size))) {
        socket->has_body = socket->has_body || move(socket, zmq.msg_recv, &socket->body, 0);
        if (socket->has_body) {
            atomic_fetch_add(&socket->reads, 1);
            return WHOLE;
        }
    }
    atomic_fetch_add(&socket->reads, is_holding(socket));
    return is_holding(socket) ? FOR_THE_LINK : NOTHING;
}

static void let_go(Socket *socket) {
    socket->has_identity = socket->has_body = false;
    zmq.msg_close(&socket->body);
    zmq.msg_init(&socket->body);
}

/* The held message has been dealt with. */
void socket_pass(Socket *socket) {
    let_go(socket);
    look_for_input(socket);
}

/* It yields all the time, because the message has ZeroMQ's thread still to pass. Other threads run meanwhile. */
bool socket_spin(Wire *line, double until, bool sleeps, const Ledger *ledger) {
    Socket *socket = (Socket *)line->owner;
    struct pollfd signal = {socket->fd, POLLIN, 0};
    unsigned reads = atomic_load(&socket->reads);
    bool has_come;
    Py_INCREF((PyObject *)line);
    Py_INCREF((PyObject *)socket);
    PyThreadState *thread = PyEval_SaveThread();
    while (!(has_come = poll(&signal, 1, sleeps) > 0 || atomic_load(&socket->reads) != reads) && now() < until) {
        sched_yield();
    }
    PyEval_RestoreThread(thread);
    /* A read takes in the socket's commands only now and then, and this always does. A line that has been closed
     * meanwhile reports nothing, so it must leave the signal, which may be for another connection. */
    if (has_come && line->owner == (PyObject *)socket && socket->zmq && !ledger->locked) {
        look_for_input(socket);
    }
    Py_DECREF((PyObject *)socket);
    Py_DECREF((PyObject *)line);
    return has_come && now() < until;
}

bool socket_report(Socket *socket) {
    if (!socket->zmq || socket->has_reported || !(socket->has_input || is_holding(socket))) {
        return true;
    }
    socket->has_reported = true;
    PyObject *on_input = Py_NewRef(socket->on_input), *result = PyObject_CallNoArgs(on_input);
    socket->has_reported = socket->has_reported && result;
    Py_DECREF(on_input);
    Py_XDECREF(result);
    return result;
}

static PyObject *as_bytes(Part *part) {
    return PyBytes_FromStringAndSize(zmq.msg_data(part), (Py_ssize_t)zmq.msg_size(part));
}

static PyObject *Socket_held(Socket *socket, PyObject *Py_UNUSED(nothing)) {
    socket->has_input = socket->has_reported = false;
    atomic_fetch_add(&socket->reads, 1);
    return is_holding(socket) ? as_bytes(&socket->identity) : Py_NewRef(Py_None);
}

static PyObject *Socket_pop(Socket *socket, PyObject *Py_UNUSED(nothing)) {
    PyObject *body = socket->has_body ? as_bytes(&socket->body) : Py_NewRef(Py_None);
    if (body && is_holding(socket)) {
        let_go(socket);
    }
    return body;
}

/* send(identity, record) */
static FAST(Socket_send) {
    Span identity;
    Record *record = takes(given, 2) && as_span(arguments[0], &identity) ? as_type(arguments[1], RecordType) : NULL;
    if (record) {
        socket_send((Socket *)self, identity, &record->part);
    }
    return as_none(record);
}

static PyObject *Socket_readable(Socket *socket, PyObject *Py_UNUSED(nothing)) {
    if (socket->zmq) {
        look_for_input(socket);
    }
    bool is_readable = socket->zmq && socket->has_input;
    socket->has_input = false;
    return PyBool_FromLong(is_readable);
}

static int Socket_clear(PyObject *self) {
    Socket *socket = (Socket *)self;
    if (socket->zmq) {
        socket->zmq = NULL;
        atomic_fetch_add(&socket->reads, 1); /* a spinning thread's descriptor is about to be somebody else's */
        let_go(socket);
        zmq.msg_close(&socket->identity);
    }
    Py_CLEAR(socket->on_input);
    return 0;
}

static PyObject *Socket_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    return as_none(Socket_clear(self) == 0);
}

static int Socket_traverse(Socket *socket, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)socket));
    Py_VISIT(socket->on_input);
    return 0;
}

static void Socket_dealloc(PyObject *self) {
    dealloc_cleared(self, Socket_clear);
}

static PyObject *Socket_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    unsigned long long address;
    int fd;
    PyObject *on_input;
    if (!PyArg_ParseTuple(arguments, "KiO", &address, &fd, &on_input)) {
        return NULL;
    }
    if (!zmq.send || !address) {
        return PyErr_Format(PyExc_ValueError, "it needs load_zmq(), and an open socket");
    }
    Socket *socket = (Socket *)PyType_GenericAlloc(type, 0);
    if (socket) {
        zmq.msg_init(&socket->identity);
        zmq.msg_init(&socket->body);
        socket->zmq = (void *)(uintptr_t)address;
        socket->fd = fd;
        socket->on_input = Py_NewRef(on_input);
    }
    return (PyObject *)socket;
}

static PyMethodDef methods[] = {
    {"held", METHOD(Socket_held), METH_NOARGS, NULL},
    {"pop", METHOD(Socket_pop), METH_NOARGS, NULL},
    FAST_METHOD(Socket, send),
    {"readable", METHOD(Socket_readable), METH_NOARGS, NULL},
    {"close", METHOD(Socket_close), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Socket_new},     {Py_tp_dealloc, Socket_dealloc}, {Py_tp_traverse, Socket_traverse},
    {Py_tp_clear, Socket_clear}, {Py_tp_methods, methods},        {0},
};

PyType_Spec socket_spec = {"tensorlink._channel.native.Socket", sizeof(Socket), 0, Py_TPFLAGS_HAVE_GC, slots};
