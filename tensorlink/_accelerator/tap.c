/* Reads and writes one of pyzmq's sockets through libzmq itself, at times when Python leaves it alone.
 *
 * ZeroMQ cannot peek, so the tap holds a message until a permit takes it or Python pops it. And any call may swallow
 * the socket's signal, so the tap reports input that a sleeping thread would miss.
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
    if (!(it && LOAD(it, msg_init) && LOAD(it, msg_init_size) && LOAD(it, msg_init_data) && LOAD(it, msg_close) &&
          LOAD(it, msg_data) && LOAD(it, msg_size) && LOAD(it, msg_more) && LOAD(it, msg_send) && LOAD(it, msg_recv) &&
          LOAD(it, send) && LOAD(it, getsockopt))) {
        Py_RETURN_FALSE;
    }
    zmq = found;
    Py_RETURN_TRUE;
}

static bool send_more(Tap *tap, Span span) {
    int result;
    do {
        result = zmq.send(tap->socket, span.data, (size_t)span.size, ZMQ_DONTWAIT | ZMQ_SNDMORE);
    } while (result < 0 && errno == EINTR);
    return result >= 0;
}

static bool move(Tap *tap, int (*direction)(Part *, void *, int), Part *part) {
    int result;
    do {
        result = direction(part, tap->socket, ZMQ_DONTWAIT);
    } while (result < 0 && errno == EINTR);
    return result >= 0;
}

static void look_for_input(Tap *tap) {
    int events = 0;
    size_t size = sizeof events;
    tap->has_input = zmq.getsockopt(tap->socket, ZMQ_EVENTS, &events, &size) < 0 || (events & ZMQ_POLLIN);
    atomic_fetch_add(&tap->reads, tap->has_input);
}

/* It uses `body` up. False if nothing has gone, which means that the connection has ended. */
bool tap_send(Tap *tap, Span identity, const Span *header, Part *body) {
    bool has_worked = tap->socket && (!identity.size || send_more(tap, identity)) &&
                      (!header || send_more(tap, *header)) && move(tap, zmq.msg_send, body);
    zmq.msg_close(body);
    if (tap->socket) {
        look_for_input(tap);
    }
    return has_worked;
}

static bool is_holding(const Tap *tap) {
    return tap->has_identity || tap->has_body;
}

/* The body of another connection's message stays in the socket, where Python can ask for its source. */
bool tap_peek(Tap *tap, Span identity, Window *packet) {
    if (!tap->socket) {
        return false;
    }
    if (identity.size) {
        tap->has_identity = tap->has_identity || move(tap, zmq.msg_recv, &tap->identity);
    }
    bool is_ours = !identity.size || (tap->has_identity && zmq.msg_size(&tap->identity) == (size_t)identity.size &&
                                      !memcmp(zmq.msg_data(&tap->identity), identity.data, (size_t)identity.size));
    if (is_ours) {
        tap->has_body = tap->has_body || move(tap, zmq.msg_recv, &tap->body);
    }
    atomic_fetch_add(&tap->reads, is_holding(tap));
    if (!is_ours || !tap->has_body) {
        return false;
    }
    *packet = (Window){zmq.msg_data(&tap->body), UINT64_MAX, 0, zmq.msg_size(&tap->body)};
    return true;
}

static void let_go(Tap *tap) {
    tap->has_identity = tap->has_body = tap->is_spoilt = false;
    zmq.msg_close(&tap->body);
    zmq.msg_init(&tap->body);
}

/* An attachment of the wrong size is dropped. Python then finds a header without one, and breaks the link. */
static bool take_attachment(Tap *tap, uint64_t size, void *to) {
    Part part;
    zmq.msg_init(&part);
    bool fits = move(tap, zmq.msg_recv, &part) && zmq.msg_size(&part) == size && !zmq.msg_more(&part);
    if (fits) {
        memcpy(to, zmq.msg_data(&part), size);
    }
    zmq.msg_close(&part);
    return fits;
}

bool tap_take(Tap *tap, const Incoming *message, void *to) {
    bool is_apart = message->payload.at == message->payload.end;
    if (tap->is_spoilt || is_apart != (zmq.msg_more(&tap->body) != 0) || message->payload_size > CHUNK_BYTES) {
        return false;
    }
    if (!is_apart) {
        window_get(message->payload, to);
    } else if (!take_attachment(tap, message->payload_size, to)) {
        tap->is_spoilt = true;
        return false;
    }
    let_go(tap);
    look_for_input(tap);
    return true;
}

/* It yields all the time, because the message has ZeroMQ's thread still to pass. */
void tap_spin(Tap *tap, double seconds) {
    if (!tap->socket || is_holding(tap)) {
        return;
    }
    look_for_input(tap);
    if (tap->has_input) {
        return;
    }
    struct pollfd signal = {tap->fd, POLLIN, 0};
    unsigned reads = atomic_load(&tap->reads);
    Py_INCREF((PyObject *)tap);
    PyThreadState *thread = PyEval_SaveThread();
    double deadline = now() + seconds;
    int milliseconds = seconds > LONGEST_SPIN;
    while (!poll(&signal, 1, milliseconds) && atomic_load(&tap->reads) == reads && now() < deadline) {
        sched_yield();
    }
    PyEval_RestoreThread(thread);
    Py_DECREF((PyObject *)tap);
}

bool tap_report(Tap *tap) {
    if (!tap->socket || tap->has_reported || !(tap->has_input || is_holding(tap))) {
        return true;
    }
    tap->has_reported = true;
    PyObject *on_input = Py_NewRef(tap->on_input), *result = PyObject_CallNoArgs(on_input);
    if (!result) {
        tap->has_reported = false;
    }
    Py_DECREF(on_input);
    Py_XDECREF(result);
    return result != NULL;
}

static PyObject *as_bytes(Part *part) {
    return PyBytes_FromStringAndSize(zmq.msg_data(part), (Py_ssize_t)zmq.msg_size(part));
}

static PyObject *Tap_held(Tap *tap, PyObject *Py_UNUSED(nothing)) {
    tap->has_input = tap->has_reported = false;
    atomic_fetch_add(&tap->reads, 1);
    return is_holding(tap) ? as_bytes(&tap->identity) : Py_NewRef(Py_None);
}

static PyObject *Tap_pop(Tap *tap, PyObject *Py_UNUSED(nothing)) {
    PyObject *body = tap->has_body ? as_bytes(&tap->body) : Py_NewRef(Py_None);
    if (body && is_holding(tap)) {
        let_go(tap);
    }
    return body;
}

static int Tap_clear(Tap *tap) {
    if (tap->socket) {
        tap->socket = NULL;
        let_go(tap);
        zmq.msg_close(&tap->identity);
    }
    Py_CLEAR(tap->on_input);
    return 0;
}

static PyObject *Tap_close(Tap *tap, PyObject *Py_UNUSED(nothing)) {
    Tap_clear(tap);
    Py_RETURN_NONE;
}

static int Tap_traverse(Tap *tap, visitproc visit, void *arg) {
    Py_VISIT(Py_TYPE((PyObject *)tap));
    Py_VISIT(tap->on_input);
    return 0;
}

static PyObject *Tap_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    unsigned long long address;
    int fd;
    PyObject *on_input;
    if (!PyArg_ParseTuple(arguments, "KiO", &address, &fd, &on_input)) {
        return NULL;
    }
    if (!zmq.send || !address) {
        PyErr_SetString(PyExc_ValueError, "a tap needs load_zmq(), and an open socket");
        return NULL;
    }
    Tap *tap = (Tap *)PyType_GenericAlloc(type, 0);
    if (tap) {
        zmq.msg_init(&tap->identity);
        zmq.msg_init(&tap->body);
        tap->socket = (void *)(uintptr_t)address;
        tap->fd = fd;
        tap->on_input = Py_NewRef(on_input);
    }
    return (PyObject *)tap;
}

static PyMethodDef methods[] = {
    {"held", METHOD(Tap_held), METH_NOARGS, NULL},
    {"pop", METHOD(Tap_pop), METH_NOARGS, NULL},
    {"close", METHOD(Tap_close), METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Tap_new},     {Py_tp_dealloc, dealloc_cleared}, {Py_tp_traverse, Tap_traverse},
    {Py_tp_clear, Tap_clear}, {Py_tp_methods, methods},         {0},
};

PyType_Spec tap_spec = {"tensorlink._accelerator.native.Tap", sizeof(Tap), 0, Py_TPFLAGS_HAVE_GC, slots};
