/* One connection of a tapped socket. It carries a permit's packets, and the chunks of large payloads. */

#include "native.h"

#define MAX_IDENTITY_BYTES 255
#define MAX_HEADER_BYTES 8192

typedef struct {
    Channel channel; /* its owner is the tap */
    Chunks chunks;
    unsigned long long sent_by_permits;
    bool has_lent; /* in the permit's call that is about to finish */
    Span identity;
    char identity_bytes[MAX_IDENTITY_BYTES];
} Line;

static Tap *tap_of(Channel *channel) {
    return (Tap *)channel->owner;
}

static bool send_apart(Line *line, Outgoing *message) {
    message->is_apart = true;
    unsigned char header[MAX_HEADER_BYTES];
    uint64_t size = packet_size(message);
    Part body;
    line->chunks.sent += size;
    if (size > sizeof header || !chunks_find_room(&line->chunks, (size_t)message->payload.size, false) ||
        !chunks_wrap(&line->chunks, &body, message->payload, true)) {
        return false;
    }
    packet_write((Window){header, UINT64_MAX, 0, size}, message);
    line->sent_by_permits += (uint64_t)message->payload.size;
    line->has_lent = tap_send(tap_of(&line->channel), line->identity, &(Span){(char *)header, (Py_ssize_t)size}, &body);
    return line->has_lent;
}

static bool send_packet(Channel *channel, Outgoing *message) {
    Line *line = (Line *)channel;
    if ((size_t)message->payload.size >= WORTH_LENDING) {
        return (size_t)message->payload.size <= CHUNK_BYTES && send_apart(line, message);
    }
    uint64_t size = packet_size(message);
    Part body;
    if (zmq.msg_init_size(&body, size) < 0) {
        return false;
    }
    packet_write((Window){zmq.msg_data(&body), UINT64_MAX, 0, size}, message);
    line->chunks.sent += size;
    line->sent_by_permits += size;
    return tap_send(tap_of(channel), line->identity, NULL, &body);
}

static bool peek(Channel *channel, Window *packet) {
    return tap_peek(tap_of(channel), ((Line *)channel)->identity, packet);
}

static bool take(Channel *channel, const Incoming *message, void *to) {
    return tap_take(tap_of(channel), message, to);
}

static void spin(Channel *channel, double seconds) {
    tap_spin(tap_of(channel), seconds);
}

/* The client's lock is free during the wait. If the connection ends, the loop closes it, which returns the loan. */
static bool finish(Channel *channel) {
    Line *line = (Line *)channel;
    bool has_lent = line->has_lent;
    Chunks ours = line->chunks; /* without the loans that other threads go on to make */
    line->has_lent = false;
    PyObject *tap = Py_XNewRef(channel->owner);
    bool has_worked = !tap || tap_report((Tap *)tap);
    Py_XDECREF(tap);
    while (has_lent && !chunks_await_loans(&ours, 1)) {
    }
    return has_worked;
}

static const Operations operations = {send_packet, peek, take, spin, finish};

static bool send_chunks(Line *line, const Span *header, Span rest, bool may_lend) {
    line->chunks.sent += header ? (uint64_t)header->size : 0; /* with its layout, it can outweigh the payload */
    while (rest.size && line->channel.owner) {
        Span chunk = {rest.data, Py_MIN(rest.size, (Py_ssize_t)CHUNK_BYTES)};
        size_t size = (size_t)chunk.size;
        bool lends = may_lend && size >= WORTH_LENDING && chunks_find_room(&line->chunks, size, true);
        Part body;
        if (!line->channel.owner || !chunks_wrap(&line->chunks, &body, chunk, lends)) {
            return !line->channel.owner;
        }
        tap_send(tap_of(&line->channel), line->identity, header, &body);
        header = NULL;
        rest = (Span){rest.data + chunk.size, rest.size - chunk.size};
    }
    return true;
}

/* send_chunks(header, data, may_lend) */
static PyObject *Line_send_chunks(Line *line, PyObject *arguments) {
    Span header;
    Py_buffer view;
    int may_lend;
    if (!PyArg_ParseTuple(arguments, "z#y*p", &header.data, &header.size, &view, &may_lend)) {
        return NULL;
    }
    bool has_worked = send_chunks(line, header.data ? &header : NULL, (Span){view.buf, view.len}, may_lend);
    PyBuffer_Release(&view);
    return has_worked ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *Line_await_loans(Line *line, PyObject *limit) {
    double seconds = PyFloat_AsDouble(limit);
    if (PyErr_Occurred()) {
        return NULL;
    }
    return PyBool_FromLong(chunks_await_loans(&line->chunks, seconds > 0 ? Py_MIN(seconds, 1) : 0));
}

static void Line_dealloc(Line *line) {
    chunks_close(&line->chunks);
    dealloc_cleared((PyObject *)line);
}

static PyObject *Line_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *tap;
    Span identity;
    int fd;
    unsigned long long unsent_limit;
    if (!PyArg_ParseTuple(arguments, "O!y#iK", TapType, &tap, &identity.data, &identity.size, &fd, &unsent_limit)) {
        return NULL;
    }
    if (identity.size > MAX_IDENTITY_BYTES) {
        PyErr_SetString(PyExc_ValueError, "not one of ZeroMQ's identities");
        return NULL;
    }
    Line *line = (Line *)PyType_GenericAlloc(type, 0);
    if (!line || !chunks_open(&line->chunks, fd, unsent_limit)) {
        Py_XDECREF((PyObject *)line);
        return PyErr_NoMemory();
    }
    line->channel.does = &operations;
    line->channel.owner = Py_NewRef(tap);
    line->identity = (Span){memcpy(line->identity_bytes, identity.data, (size_t)identity.size), identity.size};
    return (PyObject *)line;
}

static PyMethodDef methods[] = {
    {"send_chunks", METHOD(Line_send_chunks), METH_VARARGS, NULL},
    {"await_loans", METHOD(Line_await_loans), METH_O, NULL},
    {"close", METHOD(channel_close), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"taken", T_ULONGLONG, offsetof(Channel, taken), 0, NULL},
    {"sent", T_ULONGLONG, offsetof(Line, chunks.sent), 0, NULL},
    {"sent_by_permits", T_ULONGLONG, offsetof(Line, sent_by_permits), 0, NULL},
    {"last_loan_end", T_ULONGLONG, offsetof(Line, chunks.last_loan_end), READONLY, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, Line_new},        {Py_tp_dealloc, Line_dealloc}, {Py_tp_traverse, channel_traverse},
    {Py_tp_clear, channel_clear}, {Py_tp_methods, methods},      {Py_tp_members, members},
    {0},
};

PyType_Spec line_spec = {"tensorlink._accelerator.native.Line", sizeof(Line), 0, Py_TPFLAGS_HAVE_GC, slots};
